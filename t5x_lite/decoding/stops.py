"""Stop strings, matched on the device against the last bytes of each hypothesis."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from flax import struct
from jaxtyping import Array, Bool, Int, UInt8

from t5x_lite.decoding.state import MAX_STOP_BYTES, MAX_STOPS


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
        self,
        tail: UInt8[Array, "batch lanes bytes"],
        token: Int[Array, "batch lanes"],
        stops: Int[Array, "batch stops bytes"],
    ) -> tuple[UInt8[Array, "batch lanes bytes"], Bool[Array, "batch lanes"]]:
        """The tail after `token`, and whether a stop string ends anywhere inside that token."""
        length = self.length[token]
        text = jnp.concatenate([tail, self.data[token]], axis=-1)
        ends = jnp.arange(1, self.data.shape[1] + 1)
        window = jnp.arange(MAX_STOP_BYTES)
        tails = text[..., ends[:, None] + window].astype(stops.dtype)
        wanted = stops[:, None, None]
        matches = ((wanted == 0) | (wanted == tails[..., None, :] + 1)).all(axis=-1)
        matches &= (wanted[..., -1] != 0) & (ends <= length[..., None])[..., None]
        return jnp.take_along_axis(text, length[..., None] + window, -1), matches.any((-2, -1))
