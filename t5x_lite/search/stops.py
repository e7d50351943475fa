"""Stop strings, matched on the device against the last bytes of each hypothesis."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, UInt8

from t5x_lite.base.limits import MAX_STOP_BYTES, MAX_STOPS
from t5x_lite.base.state import replace
from t5x_lite.search.state import Lanes

LEADING_SPACE = -1
"""As `unseen_bytes`: the first byte, if it is a space."""


def stop_table(stops: Sequence[str]) -> Int[np.ndarray, "stops bytes"]:
    """Each string's bytes plus one, at the right of its row; 0 matches anything."""
    table = np.zeros((MAX_STOPS, MAX_STOP_BYTES), np.int16)
    for row, stop in zip(table, stops, strict=False):
        data = np.frombuffer(stop.encode(), np.uint8)
        row[-len(data) :] = data.astype(np.int16) + 1
    return table


def tail_of(text: bytes) -> UInt8[np.ndarray, " bytes"]:
    return np.frombuffer(text[-MAX_STOP_BYTES:].rjust(MAX_STOP_BYTES, b"\xff"), np.uint8)


@struct.dataclass
class Spellings:
    """The bytes of every token."""

    data: UInt8[Array, "vocab longest"]
    length: Int[Array, " vocab"]

    @classmethod
    def of(cls, token_bytes: Sequence[bytes]) -> "Spellings":
        lengths = np.array([len(piece) for piece in token_bytes], np.int32)
        padded = b"".join(piece.ljust(lengths.max(), b"\0") for piece in token_bytes)
        data = np.frombuffer(padded, np.uint8).reshape(len(lengths), -1)
        return cls(jnp.asarray(data), jnp.asarray(lengths))

    def append(
        self, lanes: Lanes, stops: Int[Array, "batch stops bytes"]
    ) -> tuple[Lanes, Bool[Array, "batch lanes"]]:
        """Adds each last token to its tail, and says whether a stop string ends inside it."""
        length, data = self.length[lanes.last_token], self.data[lanes.last_token]
        unseen = lanes.unseen_bytes
        unseen = jnp.where(unseen == LEADING_SPACE, data[..., 0] == ord(" "), unseen)
        text = jnp.concatenate([lanes.tail, data], axis=-1)
        ends = jnp.arange(1, data.shape[-1] + 1)
        window = jnp.arange(MAX_STOP_BYTES)
        tails = text[..., ends[:, None] + window].astype(stops.dtype)
        wanted = stops[:, None, None]
        matches = ((wanted == 0) | (wanted == tails[..., None, :] + 1)).all(axis=-1)
        seen = (ends > unseen[..., None]) & (ends <= length[..., None])
        stopped = (matches & (wanted[..., -1] != 0) & seen[..., None]).any(axis=(-2, -1))
        tail = jnp.take_along_axis(text, length[..., None] + window, -1)
        return replace(lanes, tail=tail, unseen_bytes=jnp.maximum(unseen - length, 0)), stopped
