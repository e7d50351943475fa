"""Takes a group of requests from the encoder to the end of their prompts."""

import math
from collections.abc import Sequence
from typing import Any

from t5x_lite.base import buckets
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.plans import Outcome, Prefill
from t5x_lite.engine.request import SCORING, Finished, Output, Request


class Admission:
    """`filled` says how many of each request's prefill tokens the cache holds."""

    def __init__(self, requests: Sequence[Request], filled: Sequence[int]) -> None:
        self.requests, self._filled, self._resumed = requests, filled, any(filled)
        self.wanted = set(requests)
        """Those not cancelled. The others keep their rows until the group is inserted."""
        self.staged: Any = None
        self.staged_bytes = 0
        self._log_probs: list[list[float]] = [[] for _ in requests]

    @property
    def remaining(self) -> int:
        return max(len(r.prompt) - at for r, at in zip(self.requests, self._filled, strict=True))

    def next_chunk(self, limits: Limits) -> Prefill:
        size, starts = limits.chunk(self.remaining, resumed=self._resumed), self._filled
        rows = list(zip(self.requests, starts, strict=True))
        self._filled = [min(at + size, len(request.prompt)) for request, at in rows]
        scoring = self.requests[0].kind == SCORING
        return Prefill(
            self.staged,
            [request.prefill_tokens[at : at + size] for request, at in rows],
            starts,
            size,
            buckets.fit(limits.prefill_lengths, max(self._filled)),
            [request.prompt[at : at + size] for request, at in rows] if scoring else None,
        )

    def record(self, outcome: Outcome) -> None:
        self.staged, self.staged_bytes = outcome.staged, outcome.staged_bytes
        for known, new in zip(self._log_probs, outcome.log_probs, strict=False):
            known += new

    def scores(self) -> list[Finished]:
        return [
            Finished(request, [Output(list(request.prompt), log_probs, math.fsum(log_probs))])
            for request, log_probs in zip(self.requests, self._log_probs, strict=True)
            if request in self.wanted
        ]
