"""Takes a group of requests from the encoder to the end of their prompts."""

import math
from collections.abc import Sequence
from typing import Any

from t5x_lite.base import buckets
from t5x_lite.engine.limits import Limits, Shape
from t5x_lite.engine.plans import Encode, Outcome, Prefill
from t5x_lite.engine.prefix_cache import Hit
from t5x_lite.engine.request import Finished, Output, Request


class Admission:
    """`hits` has a row of the prefix cache for every request, or for none."""

    def __init__(
        self, requests: Sequence[Request], hits: Sequence[Hit], rows: int, limits: Limits
    ) -> None:
        self.requests, self._limits = requests, limits
        self.wanted = set(requests)
        """Those not cancelled. The others keep their rows until the group is done."""
        self.staged: Sequence[Any] = [hit.block.rows[hit.row] for hit in hits]
        self.staged_bytes = 0
        """Of the rows that were computed for this group, if any were."""
        length = buckets.fit(limits.input_lengths, max(len(r.input) for r in requests))
        self._shape = Shape(rows, length, 0)
        self._filled = [hit.reused for hit in hits] or [0] * len(requests)
        self._resumed = any(self._filled)
        self._log_probs: list[list[float]] = [[] for _ in requests]

    @property
    def remaining(self) -> int:
        return max(len(r.prompt) - at for r, at in zip(self.requests, self._filled, strict=True))

    def encode(self) -> Encode:
        return Encode(self._shape, [request.input for request in self.requests])

    def next_chunk(self) -> Prefill:
        size = self._limits.chunk(self.remaining, resumed=self._resumed)
        capacity = buckets.fit(self._limits.prefill_lengths, max(self._filled_after(size)))
        shape, shared = self._shape._replace(capacity=capacity), not self.staged_bytes
        return Prefill(shape, size, self.requests, self.staged, self._filled, shared)

    def record(self, plan: Encode | Prefill, outcome: Outcome) -> None:
        self.staged, self.staged_bytes = outcome.staged, outcome.staged_bytes
        if isinstance(plan, Prefill):
            self._filled = self._filled_after(plan.size)
        for known, new in zip(self._log_probs, outcome.log_probs, strict=False):
            known += new

    def scores(self) -> list[Finished]:
        return [
            Finished(request, [Output(list(request.prompt), log_probs, math.fsum(log_probs))])
            for request, log_probs in zip(self.requests, self._log_probs, strict=True)
            if request in self.wanted
        ]

    def _filled_after(self, size: int) -> list[int]:
        rows = zip(self.requests, self._filled, strict=True)
        return [min(at + size, len(request.prompt)) for request, at in rows]
