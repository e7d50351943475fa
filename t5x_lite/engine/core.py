"""The engine: requests go in, and each `step` gives the events that it caused."""

import dataclasses
from collections.abc import Callable, Sequence

from t5x_lite.engine.plans import Outcome, Plan, Program, Release
from t5x_lite.engine.request import Event
from t5x_lite.engine.scheduler import Scheduler


@dataclasses.dataclass(frozen=True)
class Engine:
    """Plans, runs and records. Only one thread may use it."""

    scheduler: Scheduler
    run: Callable[[Plan], Outcome]
    prepare: Callable[[Program], object] = id
    """Starts to compile a program that is likely to be needed."""
    is_ready: Callable[[Program], bool] = lambda program: True
    """Whether a program can run now. If not, its compilation is started."""

    def step(self) -> Sequence[Event] | None:
        """Runs one plan. Returns None if every batch is waiting for a compilation."""
        for plan in self.scheduler.plans():
            try:
                is_ready = isinstance(plan, Release) or self.is_ready(plan.program)
                for upcoming in self.scheduler.upcoming():
                    self.prepare(upcoming.program)
                if not is_ready:
                    continue
                outcome = self.run(plan)
            except Exception as error:
                return self.scheduler.fail(plan, error)
            return self.scheduler.record(plan, outcome)
        return None
