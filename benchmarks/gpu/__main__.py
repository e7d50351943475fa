"""Checks the results of an NVIDIA GPU, and then times it. It needs no network."""

import argparse
import math
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import cache
from benchmarks.options import available_cores
from benchmarks.processes import child_environment
from benchmarks.protocol import KERNELS_OFF

# They are the keys of `checks.PARTS`, the slowest first. Importing that would start JAX here.
CHECKS = ("nllb", "bart", "t5", "marian", "whisper", "constraints", "batch256", "arrays")
PARTS = (*CHECKS, "training", "speed")
# Counted from the start, so that the whole takes under 8 minutes.
_CHECKS_END, _SPEED_ENDS = 220, 465
_TAIL_LINES = 20
_MAKE_WEIGHTS = """
import sys
from benchmarks import cache
cache.converted(str(cache.random_weights(sys.argv[1])), "ctranslate2", sys.argv[2])
"""

_writing = threading.Lock()


def run_part(
    name: str, arguments: Sequence[str], environment: Mapping[str, str], log: Path, end: float
) -> bool:
    """Runs Python in a process of its own, so that a crash or a hang stops nothing else."""
    began = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        try:
            status = subprocess.run(
                [sys.executable, "-u", *arguments],
                stdout=output,
                stderr=subprocess.STDOUT,
                env=environment,
                timeout=None if end == math.inf else end - began,
            ).returncode
            verdict = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED to end in time"
        output.seek(0)
        lines = output.read().splitlines()
    heading = f"{name}: {verdict}, {time.monotonic() - began:.0f} s"
    results = [line for line in lines if line.startswith(("ok: ", "FAILED", "|"))]
    shown = [*results, *lines[-_TAIL_LINES:]] if verdict != "passed" or not results else results
    with _writing, log.open("a") as file:
        print(heading, *lines, sep="\n", file=file)
        print(heading, *dict.fromkeys(shown), sep="\n  ", flush=True)
    return verdict == "passed"


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts")
    add(
        "--output", type=Path, default=cache.cache_folder() / "gpu", help="a folder for the results"
    )
    add("--rehearse", action="store_true", help="on the CPU, with no limit on the time")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> int:
    options = parse_options(arguments)
    start, logs = math.inf if options.rehearse else time.monotonic(), options.output
    device, shape, peer_precision = (
        ("cpu", "tiny", "int8") if options.rehearse else ("cuda", "base", "float16")
    )
    logs.mkdir(parents=True, exist_ok=True)
    (log := logs / "check-gpu.log").write_text("")
    environment = child_environment(device, 1) | {"HF_HUB_OFFLINE": "1"}

    def early(name: str, command: Sequence[str], own: Mapping[str, str]) -> bool:
        return run_part(name, command, {**environment, **own}, log, start + _CHECKS_END)

    info = ["-c", "from t5x_lite.cli import main; exit(main())", "info"]
    if not early("info", info, KERNELS_OFF):
        sys.exit("JAX cannot use a GPU. Install the cuda or cuda12 extra, or pass --rehearse.")
    parts = [
        (part + suffix, ["-m", "benchmarks.gpu.checks", part], own)
        for suffix, own in (("", {}), (" without kernels", KERNELS_OFF))
        for part in (*CHECKS, *(() if own else ["training"]))
        if part in options.only
    ]
    if "speed" in options.only:
        parts.insert(0, ("weights", ["-c", _MAKE_WEIGHTS, shape, peer_precision], {}))
    with ThreadPoolExecutor(available_cores() if options.rehearse else len(parts)) as pool:
        passed = list(pool.map(lambda part: early(*part), parts))
    if "speed" in options.only:
        tools = "t5x_lite:bfloat16", "xla:bfloat16", "transformers:bfloat16"
        command = [
            *("-m", "benchmarks", "greedy1", "beam8", "prompt8", "batch256", "--random", shape),
            *("--tools", *tools, f"ctranslate2:{peer_precision}", "--device", device),
            *("--concurrent", "--reuse-workers", "--budget", "3"),
            *("--output", str(logs / "runs.jsonl")),
        ]
        passed.append(run_part("speed", command, environment, log, start + _SPEED_ENDS))
    print(f"{sum(passed)} of {len(passed)} parts passed. The whole output is in {log}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
