"""Takes a group of requests from the encoder to the end of their prompts."""

import math
from collections.abc import Sequence
from typing import Any

from t5x_lite.base import buckets
from t5x_lite.engine.limits import LONG_INPUT, Limits, Shape
from t5x_lite.engine.plans import Encode, Outcome, Prefill
from t5x_lite.engine.prefix_cache import Hit
from t5x_lite.engine.request import Finished, Output, Request
from t5x_lite.engine.trees import TREE_NODES


class Admission:
    """`hits` has a row of the prefix cache for every request, or for none."""

    def __init__(
        self, requests: Sequence[Request], hits: Sequence[Hit], rows: int, limits: Limits
    ) -> None:
        self.requests, self.limits = requests, limits
        self._encoded, self._hidden = 0.0, None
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
        inputs, last = [request.input for request in self.requests], 1.0
        if len(inputs) == 1 and len(inputs[0]) > LONG_INPUT:
            last = min(self._encoded + self.limits.tuning.admission_tokens / len(inputs[0]), 1.0)
        return Encode(self._shape, inputs, self._encoded, last, self._hidden)

    def next_chunk(self) -> Prefill:
        size = self.limits.chunk(self.remaining, resumed=self._resumed)
        capacity = buckets.fit(self.limits.prefill_lengths, max(self._filled_after(size)))
        shape, shared = self._shape._replace(capacity=capacity), not self.staged_bytes
        return Prefill(shape, size, self.requests, self.staged, self._filled, shared)

    def record(self, plan: Encode | Prefill, outcome: Outcome) -> None:
        self.staged, self.staged_bytes = outcome.staged, outcome.staged_bytes
        if isinstance(plan, Prefill):
            self._filled = self._filled_after(plan.size)
        else:
            self._encoded, self._hidden = plan.last, outcome.hidden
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


class TreeAdmission(Admission):
    """Scores one tree of each request at a time, in place of a chunk of its prompt."""

    @property
    def remaining(self) -> int:
        return max(len(r.trees) - at for r, at in zip(self.requests, self._filled, strict=True))

    def next_chunk(self) -> Prefill:
        rows = zip(self.requests, self._filled, strict=True)
        trees = [tree for request, at in rows for tree in request.trees[at : at + 1]]
        needed = max(max(len(tree.tokens), -(-len(tree.edge_nodes) // 2)) for tree in trees)
        size = buckets.fit(buckets.automatic(max(self.limits.max_length, TREE_NODES)), needed)
        return Prefill(self._shape, size, self.requests, self.staged, self._filled)

    def _filled_after(self, size: int) -> list[int]:
        return [at + 1 for at in self._filled]
