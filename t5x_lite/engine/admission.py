"""Takes a group of requests through the encoder, and then through their prompts or trees."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from t5x_lite.base import buckets
from t5x_lite.engine.limits import LONG_INPUT, Limits, Shape
from t5x_lite.engine.plans import Align, DecoderPass, Encode, Outcome, Prefill, Rank, Score
from t5x_lite.engine.prefix_cache import Hit
from t5x_lite.engine.request import (
    AlignRequest,
    Finished,
    Output,
    RankRequest,
    Request,
    ScoreRequest,
    SearchRequest,
)
from t5x_lite.engine.trees import TREE_NODES


class Admission:
    """Readies a group for its search. `hits` has a prefix-cache row for each request, or none."""

    plan: ClassVar[type[DecoderPass]] = Prefill
    takes_slots: ClassVar[bool] = True
    """If not, the requests end with `results`, and never take a slot."""

    def __init__(
        self, requests: Sequence[Any], hits: Sequence[Hit], rows: int, limits: Limits
    ) -> None:
        self.requests, self.limits = requests, limits
        self.uncancelled = set(requests)
        """The cancelled ones keep their rows until the group is done."""
        self.staged: Sequence[Any] = [hit.block.rows[hit.row] for hit in hits]
        self.staged_bytes = 0
        """The size of the rows that were computed for this group, if any were."""
        length = buckets.fit(limits.input_lengths, max(r.input.length for r in requests))
        self._shape = Shape(rows, length, 0)
        self._encoded, self._hidden = 0.0, None
        self._done = [hit.reused for hit in hits] or [0] * len(requests)
        self._resumed = any(self._done)
        self._log_probs: list[list[float]] = [[] for _ in requests]

    @staticmethod
    def decoder_tokens(request: Any, limits: Limits) -> int:
        """The working memory of the request's row in a decoder pass, in tokens."""
        return limits.chunk(len(request.prompt), resumed=False)

    @property
    def remaining(self) -> int:
        return max(len(r.prompt) - at for r, at in zip(self.requests, self._done, strict=True))

    def encode(self) -> Encode:
        inputs, last = [request.input for request in self.requests], 1.0
        if len(inputs) == 1 and inputs[0].length > LONG_INPUT:
            share = self.limits.tuning.admission_tokens / inputs[0].length
            # A short rest is not worth a call of its own.
            last = self._encoded + share if self._encoded + 1.5 * share < 1 else 1.0
        return Encode(self._shape, inputs, self._encoded, last, self._hidden)

    def next_pass(self) -> DecoderPass:
        size = self.limits.chunk(self.remaining, resumed=self._resumed)
        capacity = buckets.fit(self.limits.prefill_lengths, max(self._done_after(size)))
        shape, shared = self._shape._replace(capacity=capacity), not self.staged_bytes
        return self.plan(shape, size, self.requests, self.staged, self._done, shared)

    def record(self, plan: Encode | DecoderPass, outcome: Outcome) -> None:
        self.staged, self.staged_bytes = outcome.staged, outcome.staged_bytes
        if isinstance(plan, Encode):
            self._encoded, self._hidden = plan.last, outcome.hidden
        else:
            self._done = self._done_after(plan.size)
        for known, new in zip(self._log_probs, outcome.log_probs, strict=False):
            known += new

    def results(self) -> list[Finished]:
        return [
            Finished(request, [Output(list(request.prompt), log_probs, math.fsum(log_probs))])
            for request, log_probs in zip(self.requests, self._log_probs, strict=True)
            if request in self.uncancelled
        ]

    def _done_after(self, size: int) -> list[int]:
        rows = zip(self.requests, self._done, strict=True)
        return [min(at + size, len(request.prompt)) for request, at in rows]


class ScoreAdmission(Admission):
    plan, takes_slots = Score, False

    @staticmethod
    def decoder_tokens(request: Any, limits: Limits) -> int:
        # A scored token has logits too, which take far more memory than its activations.
        return 4 * limits.chunk(len(request.prompt), resumed=False)


class RankAdmission(Admission):
    """Scores one tree of each request at a time."""

    plan, takes_slots = Rank, False

    @staticmethod
    def decoder_tokens(request: Any, limits: Limits) -> int:
        return 4 * limits.chunk(len(request.trees[0].tokens), resumed=False)

    @property
    def remaining(self) -> int:
        return max(len(r.trees) - at for r, at in zip(self.requests, self._done, strict=True))

    def next_pass(self) -> DecoderPass:
        rows = zip(self.requests, self._done, strict=True)
        trees = [tree for request, at in rows for tree in request.trees[at : at + 1]]
        needed = max(max(len(tree.tokens), -(-len(tree.edge_nodes) // 2)) for tree in trees)
        size = buckets.fit(buckets.automatic(max(self.limits.max_length, TREE_NODES)), needed)
        return Rank(self._shape, size, self.requests, self.staged, self._done)

    def _done_after(self, size: int) -> list[int]:
        return [at + 1 for at in self._done]


class AlignAdmission(Admission):
    """Takes each prompt in one pass, since its weights are wanted as one array."""

    plan, takes_slots = Align, False

    @staticmethod
    def decoder_tokens(request: Any, limits: Limits) -> int:
        # The weights of 8 heads over 128 inputs take about as much as a token's activations.
        weights = len(request.heads) * request.input.length // 1024
        return limits.whole_pass(len(request.prompt)) * (1 + 3 * request.scores + weights)

    def next_pass(self) -> DecoderPass:
        size = self.limits.whole_pass(self.remaining)
        return Align(self._shape, size, self.requests, self.staged, self._done)

    def record(self, plan: Encode | DecoderPass, outcome: Outcome) -> None:
        super().record(plan, outcome)
        self._weights = dict(zip(self.requests, outcome.weights, strict=False))

    def results(self) -> list[Finished]:
        return [
            Finished(request, [output._replace(weights=self._weights[request])])
            for request, (output,) in super().results()
        ]


ADMISSIONS: dict[type[Request], type[Admission]] = {
    SearchRequest: Admission,
    ScoreRequest: ScoreAdmission,
    RankRequest: RankAdmission,
    AlignRequest: AlignAdmission,
}
