"""Checks the results of an NVIDIA GPU, and then times it. It needs no network."""

import argparse
import math
import subprocess
import sys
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


def run_part(
    name: str, arguments: Sequence[str], environment: Mapping[str, str], logs: Path, end: float
) -> bool:
    """Runs Python in a process of its own, so that a crash or a hang stops nothing else."""
    log, began = logs / f"{name}.log", time.monotonic()
    with log.open("w") as file:
        try:
            status = subprocess.run(
                [sys.executable, "-u", *arguments],
                stdout=file,
                stderr=subprocess.STDOUT,
                env=environment,
                timeout=None if end == math.inf else end - began,
            ).returncode
            verdict = f"FAILED with status {status}" if status else "passed"
        except subprocess.TimeoutExpired:
            verdict = "FAILED to end in time"
    lines = log.read_text(errors="replace").splitlines()
    shown = [f"  {line}" for line in lines if line.startswith(("ok: ", "FAILED", "|"))]
    print("\n".join([f"{name}: {verdict}, {time.monotonic() - began:.0f} s", *shown]), flush=True)
    return verdict == "passed"


def parse_options(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/check-gpu", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=PARTS, default=PARTS, help="these parts")
    add("--output", type=Path, default=cache.cache_folder() / "gpu", help="a folder for the logs")
    add("--rehearse", action="store_true", help="on the CPU, with no limit on the time")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str]) -> int:
    options = parse_options(arguments)
    start, logs = math.inf if options.rehearse else time.monotonic(), options.output
    device, shape, peer_precision = (
        ("cpu", "tiny", "int8") if options.rehearse else ("cuda", "base", "float16")
    )
    logs.mkdir(parents=True, exist_ok=True)
    environment = child_environment(device, 1) | {"HF_HUB_OFFLINE": "1"}
    info = ["-c", "from t5x_lite.cli import main; exit(main())", "info", "--precision", "bfloat16"]
    if not run_part("info", info, environment, logs, start + _CHECKS_END):
        print((logs / "info.log").read_text())
        sys.exit("JAX cannot use a GPU. Install the cuda or cuda12 extra, or pass --rehearse.")
    print((logs / "info.log").read_text())

    def check(part: str, has_kernels: bool) -> bool:
        name, own = (part, {}) if has_kernels else (f"{part}-without-kernels", KERNELS_OFF)
        command = ["-m", "benchmarks.gpu.checks", part]
        return run_part(name, command, environment | own, logs, start + _CHECKS_END)

    wanted = [(part, each) for each in (True, False) for part in CHECKS] + [("training", True)]
    with ThreadPoolExecutor(available_cores()) as pool:
        if "speed" in options.only:  # If this fails, the benchmark tries again and says why.
            pool.submit(
                lambda: cache.converted(
                    str(cache.random_weights(shape)), "ctranslate2", peer_precision
                )
            )
        checks = [pool.submit(check, *each) for each in wanted if each[0] in options.only]
    passed = [each.result() for each in checks]
    if "speed" in options.only:
        tools = "t5x_lite:bfloat16", "xla:bfloat16", "transformers:bfloat16"
        command = [
            *("-m", "benchmarks", "greedy1", "beam8", "prompt8", "batch256", "--random", shape),
            *("--tools", *tools, f"ctranslate2:{peer_precision}", "--device", device),
            *("--concurrent", "--reuse-workers", "--budget", "3"),
            *("--output", str(logs / "runs.jsonl")),
        ]
        passed.append(run_part("speed", command, environment, logs, start + _SPEED_ENDS))
    print(f"{sum(passed)} of {len(passed)} parts passed. The logs are in {logs}.")
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
