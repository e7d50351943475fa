"""The engine: requests go in, and each `step` gives the events that it caused."""

import dataclasses
from collections.abc import Callable, Sequence

from t5x_lite.engine.plans import Outcome, Plan, Work
from t5x_lite.engine.request import Event
from t5x_lite.engine.scheduler import Scheduler


@dataclasses.dataclass(frozen=True)
class Engine:
    """For one thread only."""

    scheduler: Scheduler
    run: Callable[[Plan], Outcome]
    prepare: Callable[[Work], object] = id
    """Starts to compile for a plan that is likely to come."""

    def step(self) -> Sequence[Event]:
        plan = self.scheduler.plan()
        try:
            for upcoming in self.scheduler.upcoming():
                self.prepare(upcoming)
            outcome = self.run(plan)
        except Exception as error:
            return self.scheduler.fail(plan, error)
        return self.scheduler.record(plan, outcome)
