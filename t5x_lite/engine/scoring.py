"""Scores given targets, in batches of like lengths and in chunks that bound the logits' memory."""

from collections.abc import Iterator, Sequence

from t5x_lite.base import buckets
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.network_calls import NetworkCalls

Pair = tuple[Sequence[int], Sequence[int]]


def score_pairs(network: NetworkCalls, limits: Limits, pairs: Sequence[Pair]) -> list[float]:
    """The log-probability of each pair's target, given its input."""
    totals = [0.0] * len(pairs)
    for indices, rows, input_length, size in _batches(limits, pairs):
        inputs, targets = zip(*(pairs[index] for index in indices), strict=True)
        staged = network.encode(inputs, rows, input_length)
        longest = max(map(len, targets))
        for start in range(0, longest, size):
            capacity = buckets.fit(limits.prefill_lengths, min(start + size, longest))
            log_probs, staged = network.score(staged, targets, start, size, capacity)
            for index, target, row in zip(indices, targets, log_probs, strict=False):
                totals[index] += float(row[: max(len(target) - start, 0)].sum(dtype="float64"))
    return totals


def _batches(limits: Limits, pairs: Sequence[Pair]) -> Iterator[tuple[list[int], int, int, int]]:
    groups: dict[tuple[int, int], list[int]] = {}
    # A lone short pair joins the larger ones, since padding it is cheaper than compiling.
    together = len(pairs) <= 8
    longest = [max((len(pair[side]) for pair in pairs), default=0) for side in (0, 1)]
    for index, pair in enumerate(pairs):
        source, target = longest if together else map(len, pair)
        key = buckets.fit(limits.input_lengths, source), limits.chunk(target, resumed=False)
        groups.setdefault(key, []).append(index)
    budget = limits.tuning.admission_tokens
    for (input_length, size), indices in groups.items():
        most = max(1, min(budget // input_length, budget // 4 // size, limits.max_slots(1)))
        rows = min(most, buckets.power_of_two(len(indices)))
        for first in range(0, len(indices), rows):
            yield indices[first : first + rows], rows, input_length, size
