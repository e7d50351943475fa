"""The engine: requests go in, and each `step` gives the events that it caused."""

import dataclasses
from collections.abc import Callable, Sequence

from t5x_lite.engine.plans import Outcome, Plan
from t5x_lite.engine.request import Event
from t5x_lite.engine.scheduler import Scheduler


@dataclasses.dataclass(frozen=True)
class Engine:
    """For one thread only."""

    scheduler: Scheduler
    run: Callable[[Plan], Outcome]

    def step(self) -> Sequence[Event]:
        plan = self.scheduler.plan()
        try:
            outcome = self.run(plan)
        except Exception as error:
            return self.scheduler.fail(plan, error)
        return self.scheduler.record(plan, outcome)
