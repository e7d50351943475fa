"""Result files: JSON Lines, one record for each tool on each case, added as they come."""

import contextlib
import datetime
import json
import platform
import shlex
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from benchmarks.processes import CHECKOUT

Record = dict[str, Any]

RESULTS_FOLDER = CHECKOUT / "benchmarks" / "measurements"
IDENTITY = ("hardware", "model", "workload", "variant", "case", "tool")
PLACEHOLDERS = {"--data": "DATA", "--python": "PYTHON", "--output": "FILE"}


def describe_run(arguments: Sequence[str], device: str, threads: int) -> Record:
    """The fields that every record of one invocation shares."""
    hardware = f"{processor_name()}, {threads} {'core' if threads == 1 else 'cores'}"
    if device == "cuda":
        gpu = _output(["nvidia-smi", "--query-gpu=name", "--format=csv,noheader", "--id=0"])
        hardware = f"{gpu or 'CUDA device'} (host: {hardware})"
    return {
        "run": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": public_command(arguments),
        "commit": _output(["git", "-C", str(CHECKOUT), "rev-parse", "--short", "HEAD"]),
        "hardware": hardware,
    }


def processor_name() -> str:
    with contextlib.suppress(OSError):
        for line in Path("/proc/cpuinfo").read_text().splitlines():
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def public_name(model: str) -> str:
    """A hub name as it is; a local folder without the way to it."""
    return Path(model).resolve().name if Path(model).exists() else model


def public_command(arguments: Sequence[str]) -> str:
    """The command line, with placeholders for the paths of this machine."""
    words = ["scripts/benchmark"]
    flag = ""
    for argument in arguments:
        for word in argument.split("=", 1) if argument.startswith("--") else [argument]:
            if word.startswith("--"):
                flag = word
                words.append(word)
            elif flag == "--models":
                words.append(public_name(word))
            else:
                words.append(PLACEHOLDERS.get(flag, word))
    return shlex.join(words)


def append(path: Path, record: Record) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(record) + "\n")


def read_latest(paths: Iterable[Path]) -> list[Record]:
    """The newest record of each measurement, whether or not it is the best."""
    lines = [line for path in paths for line in path.read_text(encoding="utf-8").splitlines()]
    records = sorted((json.loads(line) for line in lines if line.strip()), key=lambda r: r["run"])
    return list({tuple(record[name] for name in IDENTITY): record for record in records}.values())


def _output(command: list[str]) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return None
