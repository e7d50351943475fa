"""Result files: JSON Lines, one record for each tool on each case, added as they come."""

import contextlib
import datetime
import json
import platform
import subprocess
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.processes import CHECKOUT

Record = dict[str, Any]

PUBLISHED_FILE = "benchmarks/results.jsonl"
_MEASUREMENT = ("model", "workload", "variant")
# What the published file keeps of a record.
_PUBLISHED_FIELDS = (
    *_MEASUREMENT,
    *("case", "family", "precision", "run", "commit", "hardware", "versions", "seconds"),
    *("cold_seconds", "cold_compilations", "peak_bytes", "run_peak_bytes", "batch_size", "cost"),
    *("bleu", "log_prob", "equal_texts", "texts", "bytes_per_second", "flops_per_second"),
    *("latency_50", "latency_95", "latency_99", "seconds_to_idle", "texts_with_unknown"),
    *("word_errors", "listed_errors", "unlisted_errors", "lost_or_repeated", "added_words"),
    *("words_in_place", "accuracy", "features_error", "logits_error"),
    *("ill_formed", "changed", "without_own", "unfilled", "chrf"),
)
_INSTRUCTION_SETS = {"avx512f": "AVX-512", "avx2": "AVX2", "asimd": "NEON"}


def describe_run(device: str, threads: int) -> Record:
    """The fields that every record of one invocation shares."""
    hardware = f"{processor_name()}, {threads} {'core' if threads == 1 else 'cores'}"
    if device == "cuda":
        gpu = _output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"])
        hardware = f"{gpu or 'CUDA device'} (host: {hardware})"
    return {
        "run": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": _output(["git", "-C", str(CHECKOUT), "rev-parse", "--short", "HEAD"]),
        "hardware": hardware,
    }


def processor_name(cpuinfo: Path = Path("/proc/cpuinfo")) -> str:
    """With its numbers and widest instruction set, as a virtual machine may name only the brand."""
    facts: dict[str, str] = {}
    with contextlib.suppress(OSError):
        lines = (line.partition(":") for line in cpuinfo.read_text().splitlines())
        facts = {key.strip(): value.strip() for key, _, value in lines}
    name = facts.get("model name") or platform.processor() or platform.machine()
    if {"cpu family", "model"} <= facts.keys():
        name += f" (family {facts['cpu family']}, model {facts['model']})"
    flags = facts.get("flags", facts.get("Features", "")).split()
    return next(
        (f"{name} with {s}" for flag, s in _INSTRUCTION_SETS.items() if flag in flags), name
    )


def append(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(as_lines([record]))


def read(path: Path) -> list[Record]:
    return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]


def measurement(record: Record) -> tuple[str, ...]:
    """What the records that are compared with each other share. A comma starts a part of a case."""
    return (*(record[field] for field in _MEASUREMENT), record["case"].partition(",")[0])


def merged(published: Iterable[Record], new: Iterable[Record]) -> list[Record]:
    """Each measurement's newest run, whether or not it is the best, in place of the published one.

    A run replaces another whole, so that a tool is never compared with a peer of another day.
    """
    runs: dict[tuple[str, ...], list[Record]] = {}
    for record in sorted(new, key=lambda record: record["run"]):
        run = runs.setdefault(measurement(record), [])
        run[:] = [*(each for each in run if each["run"] == record["run"]), record]
    kept = [record for record in published if measurement(record) not in runs]
    records = [*kept, *(record for run in runs.values() for record in run)]
    # Of several interpreters, the last stands.
    latest = {(*measurement(r), r["case"], r["family"], r.get("precision", "")): r for r in records}
    return [_compact(latest[key]) for key in sorted(latest) if latest[key]["family"] != "baseline"]


def _compact(record: Record) -> Record:
    kept = {name: record[name] for name in _PUBLISHED_FIELDS if record.get(name) is not None}
    if record["workload"] == "correct":  # Its goal is that no output changes.
        kept["outputs"] = record["outputs"]
    return json.loads(json.dumps(kept), parse_float=lambda text: float(f"{float(text):.4g}"))


def as_lines(records: Iterable[Record]) -> str:
    return "".join(json.dumps(record, separators=(",", ":")) + "\n" for record in records)


def _output(command: list[str]) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
