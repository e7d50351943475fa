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
    is_ready: Callable[[Plan], bool] = lambda plan: True
    """Whether a plan has a compiled program. If not, one is started."""

    def step(self) -> Sequence[Event] | None:
        """None if every batch is waiting for a compilation."""
        for plan in self.scheduler.plans():
            try:
                is_ready = self.is_ready(plan)
                for upcoming in self.scheduler.upcoming():
                    self.prepare(upcoming)
                if not is_ready:
                    continue
                outcome = self.run(plan)
            except Exception as error:
                return self.scheduler.fail(plan, error)
            return self.scheduler.record(plan, outcome)
        return None
