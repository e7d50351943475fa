"""The back end for a CPU: every part of a layer is one call to a C++ kernel.

XLA repacks an operand at every matrix product, which with few rows costs as much as the product.
Its attention is several passes over the whole bucket, and its top-k several over the vocabulary.
It also orders a sum by the shape of the whole batch, where the kernels have one order for each row.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends import copying, quantisation
from t5x_lite.backends.base import (
    Backend,
    Bans,
    Bias,
    Entries,
    Heads,
    Kernels,
    Norm,
    Readout,
    Rows,
    Scores,
    Unpacked,
    Weights,
)
from t5x_lite.backends.cpu import library, panels, processor
from t5x_lite.base import memory, tuning
from t5x_lite.base.state import Tree

# `layers.h` has the same order.
_ACTIVATIONS = ("linear", "relu", "gelu", "gelu_exact", "silu")
_LOGITS_BLOCK = 256  # As in `selection.h`.
_SCALE_BYTES = 4
_LEFT_OUT = np.zeros(0, np.float32)


def _array(*shape: int, dtype: Any = np.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


def _entries(shape: tuple[int, ...], dtype: str) -> jax.ShapeDtypeStruct:
    """Describes a cache as it is stored. An int8 entry is padded, and followed by its scale."""
    *rows, dim = shape
    stored = panels.STORED[jnp.dtype(dtype).name]
    return _array(
        *rows, panels.depth(dim) + _SCALE_BYTES if stored == "int8" else dim, dtype=stored
    )


def _norm_arguments(norm: Norm | None) -> tuple[Any, ...]:
    norm = norm or Norm(None, None, 0.0)  # type: ignore[arg-type]
    return norm.scale, norm.bias, np.float32(norm.epsilon)


def _ban_arguments(bans: Bans, rows: Sequence[int]) -> list[Array]:
    return [jnp.broadcast_to(ids, (*rows, ids.shape[-1])).astype(np.int32) for ids in bans]


class Shortlist(NamedTuple):
    """Stands for rows of logits that were never written. `shortlists.h` makes it."""

    best_values: Float[Array, "*rows count"]
    best_ids: Int[Array, "*rows count"]
    normaliser: Float[Array, "*rows 1"]
    watched_values: Array
    watched_ids: Array


@dataclasses.dataclass(frozen=True)
class CpuBackend(Backend):
    instructions: str = dataclasses.field(kw_only=True)
    """One of `building.FEATURES`. The layout of the weights depends on it."""

    @property
    def kernels(self) -> Kernels:
        return Kernels(self.instructions, library.build_of(self.instructions), processor.name())

    @property
    def tuning(self) -> tuning.Tuning:
        return tuning.CPU

    @property
    def cache_dtype(self) -> str:
        return "float32" if self.precision == "float32" else "bfloat16"

    def key_dtype(self, dtype: str) -> str:
        return "int8" if self.precision == "int8" else dtype

    def memory_bytes(self) -> int:
        return memory.usable_bytes()

    def compiler_options(self, *, reads_vocabulary: bool) -> dict[str, Any]:
        # With the heavy work in the kernels, waking XLA's threads costs more than it saves.
        options: dict[str, Any] = {}
        if not reads_vocabulary:
            options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
        if jax.__version_info__ < (0, 11):  # The older emitters compile in 60% of the time.
            options["xla_cpu_use_fusion_emitters"] = False
        return options

    def _call(self, handler: str, results: Any, *arguments: Any, **options: Any) -> Any:
        library.load(self.instructions)
        call = jax.ffi.ffi_call(library.target(self.instructions, handler), results, **options)
        return call(*(_LEFT_OUT if each is None else each for each in arguments))

    def pack(self, matrices: Sequence[Unpacked]) -> Iterator[Weights]:
        return panels.pack(library.load(self.instructions), matrices, str(self.precision))

    def embed(self, table: Weights, tokens: Int[Array, "*rows"]) -> Rows:
        assert isinstance(table, panels.Panels)
        arguments = tokens.astype(np.int32), table.matrix, table.scale, np.int32(table.outputs)
        vectors = self._call("embed", _array(*tokens.shape, table.inputs), *arguments)
        return vectors if table.input_scale is None else vectors * table.input_scale

    def normalise(self, x: Rows, norm: Norm) -> Rows:
        return self._call("normalise", _array(*x.shape), x, *_norm_arguments(norm))

    def project(
        self,
        x: Rows,
        weights: Weights,
        *,
        active: Bool[Array, "*rows"] | None = None,
        norm: Norm | None = None,
        activations: Sequence[str] = (),
        residual: Rows | None = None,
    ) -> list[Rows]:
        assert isinstance(weights, panels.Panels) and x.shape[-1] == weights.inputs
        if weights.input_scale is not None:
            x, norm = (x if norm is None else self.normalise(x, norm)) * weights.input_scale, None
        results = [_array(*x.shape[:-1], weights.outputs)] * (1 if activations else weights.parts)
        active = None if active is None else jnp.broadcast_to(active, x.shape[:-1])
        codes = np.array([_ACTIVATIONS.index(name) for name in activations], np.int32)
        arguments = x, weights.matrix, weights.scale, weights.bias, active, codes, residual
        return list(self._call("project", results, *arguments, *_norm_arguments(norm)))

    def write_entries(
        self, old: Entries | None, new: Heads, offset: Int[Array, " batch"] | None, dtype: str
    ) -> Entries:
        batch, tokens, heads, dim = new.shape
        if old is None or offset is None:
            return self._call("write_entries", _entries((batch, heads, tokens, dim), dtype), new)
        offset = jnp.broadcast_to(offset, batch).astype(np.int32)
        result = _array(*old.shape, dtype=old.dtype)
        return self._call("write_entries", result, new, offset, old, input_output_aliases={2: 0})

    def read_entries(self, entries: Entries, dim: int) -> Float[Array, "batch heads entries dim"]:
        if entries.dtype == panels.STORED["bfloat16"]:
            return jax.lax.bitcast_convert_type(entries, jnp.bfloat16).astype(jnp.float32)
        if entries.dtype != panels.STORED["int8"]:
            return entries
        offset = np.uint8(library.load(self.instructions).weight_offset()).view(np.int8)
        whole, scale = jnp.split(entries, [panels.depth(dim)], axis=-1)
        vectors = quantisation.rotate((whole ^ offset).astype(jnp.float32))[..., :dim]
        return vectors * jax.lax.bitcast_convert_type(scale, jnp.float32)[..., None]

    def attend(
        self,
        queries: Heads,
        keys: Entries,
        values: Entries,
        bias: Bias,
        scale: float,
        dropout: Callable[[Array], Array] | None = None,
    ) -> Heads:
        arguments = queries, keys, values, bias.astype(np.float32), np.float32(scale)
        return self._call("attend", _array(*queries.shape), *arguments)

    def empty_entries(self, shape: tuple[int, ...], dtype: str) -> Entries:
        return self._call("empty_entries", _entries(shape, dtype))

    def copy_rows(self, target: Tree, source: Tree, moves: Sequence[tuple[int, int]]) -> Tree:
        return copying.copy_rows(target, source, moves)

    def shortlist(
        self, readout: Readout, count: int, bans: Bans, watched: Int[Array, "*#rows watched"]
    ) -> Shortlist:
        rows = readout.x.shape[:-1]
        places = np.arange(math.prod(rows)).reshape(*rows, 1)
        return self._shortlist(readout, count, bans, *jnp.broadcast_arrays(places, watched))

    def log_probs(
        self, readout: Readout, places: Int[Array, "batch count"], ids: Int[Array, "batch count"]
    ) -> Float[Array, "batch count"]:
        batch, tokens, _ = readout.x.shape
        places, no_bans = places + tokens * jnp.arange(batch)[:, None], Bans(*jnp.zeros((2, 1)))
        found = self._shortlist(readout, 0, no_bans, places, ids)
        return found.watched_values - found.normaliser.ravel()[places]

    def _shortlist(
        self, readout: Readout, count: int, bans: Bans, places: Array, ids: Array
    ) -> Shortlist:
        """`places` numbers the rows of the logits, and pairs up with `ids`."""
        x, weights, active = readout
        assert isinstance(weights, panels.Panels) and x.shape[-1] == weights.inputs
        rows, count = x.shape[:-1], min(count, weights.outputs)
        results = _array(*rows, count), _array(*rows, count, dtype="int32"), _array(*rows, 1)
        found = self._call(
            "shortlist",
            (*results, _array(*ids.shape)),
            x if weights.input_scale is None else x * weights.input_scale,
            *(weights.matrix, weights.scale, weights.bias),
            None if active is None else jnp.broadcast_to(active, rows),
            np.int32(weights.outputs),
            *_ban_arguments(bans, rows),
            *(each.astype(np.int32) for each in (places, ids)),
        )
        return Shortlist._make((*found, ids))

    def take(self, scores: Scores | Shortlist, ids: Int[Array, "*#rows count"]) -> Array:
        if not isinstance(scores, Shortlist):
            return super().take(scores, ids)
        known = jnp.concatenate([scores.best_ids, scores.watched_ids], axis=-1)[..., None, :]
        values = jnp.concatenate([scores.best_values, scores.watched_values], axis=-1)
        return jnp.where(ids[..., None] == known, values[..., None, :], -jnp.inf).max(axis=-1)

    def log_normaliser(self, logits: Scores | Shortlist) -> Float[Array, "*rows 1"]:
        return logits.normaliser if isinstance(logits, Shortlist) else self._summarise(logits)[0]

    def top_k(self, scores: Scores | Shortlist, count: int, bans: Bans) -> tuple[Array, Array]:
        if isinstance(scores, Shortlist):
            return scores.best_values, scores.best_ids
        *rows, vocab = scores.shape
        results = [_array(*rows, min(count, vocab), dtype=each) for each in ("float32", "int32")]
        (_, maxima), bounds = self._summarise(scores), _ban_arguments(bans, rows)
        values, ids = self._call("top_k", results, scores.astype("float32"), maxima, *bounds)
        return values, ids

    def _summarise(self, logits: Scores) -> Sequence[Array]:
        """Returns each row's log-normaliser and its blocks' maxima.

        XLA merges equal calls, so `log_normaliser` and `top_k` share one pass over the logits.
        """
        *rows, vocab = logits.shape
        results = _array(*rows, 1), _array(*rows, math.ceil(vocab / _LOGITS_BLOCK))
        return self._call("summarise", results, logits.astype("float32"))

    def call_host(
        self, function: Callable[[Any], np.ndarray], result: jax.ShapeDtypeStruct, argument: Array
    ) -> Array:
        # The buffers are already on the host, and `io_callback` is slow to wrap them as arrays.
        def fill(_: object, out: Any, argument: Any) -> None:
            np.asarray(out)[...] = function(argument)

        return buffer_callback(fill, result, has_side_effect=True)(argument)
