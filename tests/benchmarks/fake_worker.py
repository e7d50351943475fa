"""A real worker around a tool that needs no model. Its `model` names how it misbehaves."""

import threading
import time

from benchmarks import worker
from benchmarks.tools import Answer, Tool


class CountingTool(Tool):
    def __init__(self, setup):
        self.versions = {"jax": "1.0"}
        self.fault = setup.model
        if setup.checkout:
            import t5x_lite

            self.versions["t5x_lite"] = t5x_lite.__version__
        self.calls = 0
        print("Noise on standard output.")
        if self.fault == "spins":
            threading.Thread(target=self._spin, daemon=True).start()

    def prepare(self, job):
        def call():
            self.calls += 1
            if self.fault == "crashes":
                raise SystemExit(3)
            if self.fault == "hungry" and self.calls == 1:
                b"x".ljust(100_000_000)
            if self.fault == "slow":
                time.sleep(0.3)
            token = 9 if self.fault == "differs" else 7
            return [Answer([token] * (limit - (self.fault == "short"))) for limit in job.limits]

        return call

    def counts(self):
        return {"calls": self.calls}

    def _spin(self):
        while True:
            pass


if __name__ == "__main__":
    worker.load_tool = CountingTool
    worker.main()
