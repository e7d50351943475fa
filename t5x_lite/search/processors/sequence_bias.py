"""transformers' `sequence_bias`: a number added to the token that completes a run of ids."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t5x_lite.base.errors import InputError
from t5x_lite.search.processors.base import Logits, LogitsProcessor, Memory, Order, Step
from t5x_lite.search.settings import any_length, leaf

_SEQUENCES, _LENGTH = any_length(16), any_length(4, growth=4)


class SequenceBias(LogitsProcessor):
    backwards: Int[Array, "batch sequences length"] = leaf("int32", _SEQUENCES, _LENGTH, default=-1)
    """Each sequence, from its last id to its first."""
    bias: Float[Array, "batch sequences"] = leaf("float32", _SEQUENCES)

    order = Order.BIAS
    allows_pruning = False

    @classmethod
    def from_option(
        cls, value: Sequence[tuple[tuple[int, ...], float]], vocab_size: int
    ) -> "SequenceBias":
        backwards = np.full((len(value), max(len(ids) for ids, _ in value)), -1)
        for row, (ids, _) in zip(backwards, value, strict=True):
            if max(ids) >= vocab_size:
                raise InputError(
                    f"It has the id {max(ids)}; the model's ids end at {vocab_size - 1}."
                )
            row[: len(ids)] = ids[::-1]
        return cls(backwards, np.array([bias for _, bias in value]))  # type: ignore[arg-type]

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        last, before = self.backwards[:, None, :, 0], self.backwards[:, None, :, 1:]
        places = step.state.position[:, None, None] - jnp.arange(before.shape[-1])
        recent = jnp.take_along_axis(step.state.history, places, axis=-1, mode="clip")
        recent = jnp.where(places >= 0, recent, -1)[:, :, None]
        matches = ((before == recent) | (before < 0)).all(axis=-1) & (last >= 0)
        rows, lanes, _ = jnp.indices(matches.shape, sparse=True)
        return logits.at[rows, lanes, last].add(jnp.where(matches, self.bias[:, None], 0.0))
