"""A worker: loads one tool, then runs and times the jobs that arrive on standard input."""

import contextlib
import json
import os
import resource
import sys
import time
from pathlib import Path
from typing import Any

from benchmarks.protocol import Job, Setup
from benchmarks.tools import Answer, Tool, load_tool


class MemoryGauge:
    """Peak resident memory, of the whole process and since the last `restart`."""

    def __init__(self) -> None:
        self._earlier_peak = 0

    def restart(self) -> None:
        self._earlier_peak = self.process_peak()
        # Only Linux can lower the mark; elsewhere a run's peak is that of the process.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")

    def process_peak(self) -> int:
        return max(self._earlier_peak, self.run_peak())

    def run_peak(self) -> int:
        with contextlib.suppress(OSError):
            for line in Path("/proc/self/status").read_text().splitlines():
                if line.startswith("VmHWM:"):
                    return int(line.split()[1]) * 1024
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024


def run_job(tool: Tool, job: Job, memory: MemoryGauge) -> dict[str, Any]:
    """An `Outcome`'s fields, with when each call started and ended in place of `seconds`."""
    parts = [job.select([row]) for row in range(len(job.inputs))] if job.one_at_a_time else [job]
    calls = [tool.prepare(part) for part in parts]
    before = tool.counts()
    memory.restart()
    spans = []
    answers: list[Answer] = []
    for call in calls:
        start = time.monotonic()
        answers += call()
        spans.append((start, time.monotonic()))
    return {
        "spans": spans,
        "tokens": [answer.tokens for answer in answers],
        "longest": [max(answer.longest, len(answer.tokens)) for answer in answers],
        "texts": [answer.text for answer in answers],
        "log_probs": [answer.log_prob for answer in answers],
        "latencies": [answer.latency for answer in answers],
        "words": [answer.words for answer in answers],
        "counts": {name: count - before[name] for name, count in tool.counts().items()},
        "run_peak_bytes": memory.run_peak(),
        "process_peak_bytes": memory.process_peak(),
        "device_peak_bytes": tool.device_peak_bytes(),
    }


def main() -> None:
    # Replies get the real standard output; whatever a library prints goes to standard error.
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())

    def reply(message: dict[str, Any]) -> None:
        print(json.dumps(message), file=replies, flush=True)

    setup = Setup(**json.loads(sys.stdin.readline()))
    if setup.checkout:
        # Not sooner, as that checkout has a `benchmarks` of its own.
        sys.path.insert(0, setup.checkout)
    start = time.perf_counter()
    tool = load_tool(setup)
    load_seconds = time.perf_counter() - start
    reply({"load_seconds": load_seconds, "versions": tool.versions, "device": tool.device_name})
    memory = MemoryGauge()
    for line in sys.stdin:
        reply(run_job(tool, Job(**json.loads(line)), memory))


if __name__ == "__main__":
    main()
