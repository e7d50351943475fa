"""Pads lists of ids to compiled shapes and runs the network on them. It keeps no request."""

import functools
from collections.abc import Hashable, Sequence

import jax
import numpy as np

from t5x_lite.base import buckets
from t5x_lite.base.stats import Stats
from t5x_lite.base.types import Params
from t5x_lite.engine import programs
from t5x_lite.engine.limits import Shape
from t5x_lite.network.cache import Cache
from t5x_lite.search.state import replace
from t5x_lite.search.stops import Spellings
from t5x_lite.vocabulary import Vocabulary

Rows = Sequence[Sequence[int]]


def padded_rows(rows: Rows, count: int, width: int) -> np.ndarray:
    array = np.zeros((count, width), np.int32)
    for target, row in zip(array, rows, strict=False):
        target[: len(row)] = row
    return array


def padded(values: Sequence[int], count: int, fill: int = 0) -> np.ndarray:
    return np.array([*values, *[fill] * (count - len(values))], np.int32)


class NetworkCalls:
    def __init__(
        self, model: programs.Model, params: Params, vocabulary: Vocabulary, stats: Stats
    ) -> None:
        self.model = model
        self.params = params
        self.vocabulary = vocabulary
        self.stats = stats
        self._programs: set[Hashable] = set()

    @functools.cached_property
    def spellings(self) -> Spellings:
        vocab_size = self.model.module.config.vocab_size
        pieces = self.vocabulary.with_spare_characters(vocab_size).token_bytes
        return Spellings.of([*pieces, *[b""] * (vocab_size - len(pieces))])

    def count_program(self, *key: Hashable) -> None:
        self._programs.add(key)
        self.stats.compilations = len(self._programs)

    def encode(self, inputs: Rows, rows: int, length: int) -> Cache:
        self.count_program("encode", rows, length)
        lengths = padded([len(row) for row in inputs], rows)
        return programs.encode(self.model, self.params, padded_rows(inputs, rows, length), lengths)

    def restore(self, sources: Sequence[tuple[Cache, int]], rows: int) -> Cache:
        """A cache whose rows are copies of the given rows of earlier ones."""
        blocks = {id(block): block for block, _ in sources}.values()
        input_length = max(block.input_mask.shape[1] for block in blocks)
        shape = Shape(rows, input_length, max(block.capacity for block in blocks))
        staged = None
        for block in blocks:
            moves = [(row, at) for at, (source, row) in enumerate(sources) if source is block]
            count = rows if len(blocks) == 1 else buckets.power_of_two(len(moves))
            origins, targets = zip(*moves, strict=True)
            staged = programs.copy_rows(
                self.model,
                staged,
                block,
                padded(origins, count),
                padded(targets, count, rows),
                shape,
            )
        assert staged is not None
        return staged

    def prefill(
        self, staged: Cache, chunks: Rows, starts: Sequence[int], size: int, capacity: int
    ) -> Cache:
        rows = len(staged.input_mask)
        # A first chunk as large as the cache simply becomes the cache.
        whole = staged.capacity == 0 and size == capacity
        self.count_program("prefill", staged.input_mask.shape, size, capacity, whole)
        outputs = programs.prefill(
            self.model,
            self.params,
            replace(staged, outputs=()),
            staged.outputs if whole else self._outputs_with(staged, capacity),
            padded_rows(chunks, rows, size),
            None if whole else padded(starts, rows),
            padded([at + len(chunk) for at, chunk in zip(starts, chunks, strict=True)], rows),
        )
        return replace(staged, outputs=outputs)

    def score(
        self, staged: Cache, targets: Rows, start: int, size: int, capacity: int
    ) -> tuple[np.ndarray, Cache]:
        """The log-probabilities of one chunk of the targets, and the cache after it."""
        rows = len(staged.input_mask)
        self.count_program("score", staged.input_mask.shape, size, capacity)
        log_probs, outputs = programs.score(
            self.model,
            self.params,
            replace(staged, outputs=()),
            self._outputs_with(staged, capacity),
            padded_rows([(0, *row)[start : start + size] for row in targets], rows, size),
            padded_rows([row[start : start + size] for row in targets], rows, size),
            padded([], rows, start),
            padded([len(row) for row in targets], rows),
        )
        return np.asarray(log_probs), replace(staged, outputs=outputs)

    def size_in_bytes(self, staged: Cache) -> int:
        return sum(leaf.nbytes for leaf in jax.tree.leaves(staged))

    def _outputs_with(self, staged: Cache, capacity: int) -> programs.Outputs:
        if staged.capacity == capacity:
            return staged.outputs
        return programs.with_capacity(self.model, staged.outputs, capacity)
