"""The decoder's explicit cache, and how the tokens of one call relate to its entries."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Bool, Int

from t5x_lite.backends.base import Entries
from t5x_lite.backends.xla import resize


@struct.dataclass
class KeysValues:
    keys: Entries
    values: Entries

    def with_entries(self, count: int) -> "KeysValues":
        return KeysValues(resize(self.keys, count, 2), resize(self.values, count, 2))


@struct.dataclass
class Cache:
    """The decoder's keys and values, for each layer. Every leaf leads with the batch axis."""

    input_mask: Bool[Array, "batch inputs"]
    cross_attention: tuple[KeysValues, ...]
    self_attention: tuple[KeysValues, ...]

    @property
    def capacity(self) -> int:
        return self.self_attention[0].keys.shape[2]

    def with_capacity(self, capacity: int) -> "Cache":
        resized = tuple(layer.with_entries(capacity) for layer in self.self_attention)
        return Cache(self.input_mask, self.cross_attention, resized)


@struct.dataclass
class Placement:
    """Where the tokens of one `decode` call stand. Axes of size 1 broadcast.

    An entry's index need not be its position: beams write side by side, and `visible` tells each
    which entries are its own ancestors.
    """

    offset: Int[Array, " batch"] | None
    """The entry that each row's first token is written to. None replaces all the entries."""
    positions: Int[Array, "#batch #tokens"]
    distance: Int[Array, "#batch #tokens entries"]
    """The entry's position minus the token's."""
    visible: Bool[Array, "#batch tokens entries"]
    visible_inputs: Bool[Array, "batch tokens inputs"] | None = None
    """Keeps packed examples apart; otherwise every token sees its row's whole input."""
    active: Bool[Array, "batch tokens"] | None = None
    """The tokens whose results are wanted. A back end may skip the others."""

    @classmethod
    def causal(
        cls,
        start: Int[Array, " batch"] | None,
        count: int,
        capacity: int,
        end: Int[Array, " batch"] | None = None,
    ) -> "Placement":
        """`count` consecutive tokens from each row's `start`, or from position 0.

        Those from position `end` on are padding.
        """
        first = jnp.zeros(1, jnp.int32) if start is None else start
        positions = first[:, None] + jnp.arange(count)
        distance = jnp.arange(capacity) - positions[..., None]
        active = None if end is None else positions < end[:, None]
        return cls(start, positions, distance, distance <= 0, active=active)
