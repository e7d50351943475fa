"""Records what the machine can do at best, with each interpreter's JAX."""

import json
import logging
import subprocess

from benchmarks.bench import Bench
from benchmarks.processes import child_environment

logger = logging.getLogger(__name__)


def run(bench: Bench) -> None:
    environment = child_environment(bench.options.device, bench.options.threads)
    for python in bench.options.python:
        command = [python, "-m", "benchmarks.machine"]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
        if done.returncode:
            bench.fail(f"The measurement ended with status {done.returncode}.")
            continue
        ceilings = json.loads(done.stdout.splitlines()[-1])
        tool = f"JAX {ceilings['versions']['jax']}"
        bench.record({"model": "", "case": "", "tool": tool, "family": "machine", **ceilings})
        rates = {name: round(rate / 1e9) for name, rate in ceilings["flops_per_second"].items()}
        logger.info("  %s: %.1f GB/s; GFLOP/s %s", tool, ceilings["bytes_per_second"] / 1e9, rates)
