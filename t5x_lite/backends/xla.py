"""The back end for any device, in plain JAX. Its batch sizes are tuned for a CPU."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends import copying, meshes, packing, quantisation, selection
from t5x_lite.backends.base import (
    PRODUCT,
    Backend,
    Bans,
    Bias,
    Entries,
    Heads,
    LoraWeights,
    Norm,
    Rows,
    Scores,
    Unpacked,
    Weights,
)
from t5x_lite.base import buckets, memory, tuning
from t5x_lite.base.state import Tree

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": jax.nn.relu,
    "gelu": functools.partial(jax.nn.gelu, approximate=True),
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "linear": lambda x: x,
}
# XLA's CPU kernels repack their right operand at every call. Up to this many rows, that costs
# more than the product, so the weights go on the left and the few rows get repacked instead.
_FEW_ROWS = 64
_FEW_QUERIES = 16
_FLOAT16_PEAK = 2.0**14


@dataclasses.dataclass(frozen=True)
class XlaBackend(Backend):
    """Leaves every operation to XLA. It stores a matrix as `[outputs, inputs]`."""

    @property
    def tuning(self) -> tuning.Tuning:
        return tuning.CPU

    @property
    def cache_dtype(self) -> str:
        # XLA on a CPU would widen a bfloat16 cache to float32 at every step.
        return "float32"

    def memory_bytes(self) -> int:
        stats = (self.device or jax.local_devices()[0]).memory_stats() or {}
        return stats.get("bytes_limit") or memory.usable_bytes()

    def compiler_options(self, *, reads_vocabulary: bool) -> dict[str, Any]:
        return {}

    def pack(self, matrices: Sequence[Unpacked]) -> Iterator[Weights]:
        dtype = jnp.dtype(self.precision)
        sizes = [len(each.read_parts) * math.prod(each.shape) for each in matrices]
        in_place = self.platform == "cpu" and self.mesh is None
        rooms = (
            packing.side_by_side(sizes, dtype) if in_place else (np.empty(n, dtype) for n in sizes)
        )
        for each, room in zip(matrices, rooms, strict=True):
            scales, input_scale = [], None
            for read, part in zip(each.read_parts, room.reshape(-1, *each.shape), strict=True):
                source = read()
                input_scale = packing.input_scale(each, source, dtype)
                scales.append(packing.convert(source, part, input_scale))
                del source  # The next one is read without it.
            vectors = np.concatenate(scales) if dtype == np.int8 else None, each.bias
            scale, bias = (
                None if v is None else meshes.place(v, self.mesh, each.axes[:1]) for v in vectors
            )
            matrix = meshes.place(room.reshape(-1, each.shape[1]), self.mesh, each.axes)
            columns = None if input_scale is None else meshes.place(input_scale, self.mesh, ())
            yield Weights(matrix, scale, bias, columns, parts=len(scales))

    def embed(self, table: Weights, tokens: Int[Array, "*rows"]) -> Rows:
        vectors = jnp.asarray(table.matrix)[tokens].astype(jnp.float32)
        if isinstance(table, LoraWeights):
            vectors += einsum("...r,ri->...i", table.b[tokens], table.a)
        if table.scale is None:
            return vectors
        vectors = quantisation.rotate(vectors) * table.scale[tokens][..., None]
        return vectors if table.input_scale is None else vectors * table.input_scale

    def normalise(self, x: Rows, norm: Norm) -> Rows:
        if norm.bias is not None:
            x -= x.mean(axis=-1, keepdims=True)
        y = x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + norm.epsilon) * norm.scale
        return y if norm.bias is None else y + norm.bias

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
        y = self._multiply(x if norm is None else self.normalise(x, norm), weights)
        parts = jnp.split(y if weights.bias is None else y + weights.bias, weights.parts, axis=-1)
        if activations:
            parts = [activate(parts, activations)]
        return parts if residual is None else [residual + part for part in parts]

    def _multiply(self, x: Rows, weights: Weights) -> Rows:
        matrix = weights.matrix
        if self.precision is None:
            product = _bfloat16_product if matrix.dtype == jnp.bfloat16 else _product
            y = product(x, matrix)
            if isinstance(weights, LoraWeights):
                y += einsum("...r,or->...o", einsum("...i,ri->...r", x, weights.a), weights.b)
            return checkpoint_name(_settled(y) if self.platform == "cpu" else y, PRODUCT)
        rows = x.reshape(-1, x.shape[-1])
        if weights.input_scale is not None:
            rows *= weights.input_scale
        if matrix.dtype == jnp.float16:
            # T5's activations overflow float16, so each row is scaled down, and its result back up.
            size = jnp.maximum(jnp.abs(rows).max(axis=-1, keepdims=True) / _FLOAT16_PEAK, 1.0)
            y = self._times_transposed((rows / size).astype(matrix.dtype), matrix) * size
        elif weights.scale is None:
            y = self._times_transposed(rows.astype(matrix.dtype), matrix)
        else:
            quantised, row_scale = quantisation.quantise_activations(rows)
            y = self._times_transposed(quantised, matrix) * row_scale * weights.scale
        return y.reshape(*x.shape[:-1], -1)

    def _times_transposed(self, rows: Array, matrix: Array) -> Array:
        if self.platform != "cpu" or len(rows) > _FEW_ROWS:
            return einsum("ri,oi->ro", rows, matrix)
        if rows.dtype == jnp.float32:
            return _untransposed(einsum("oi,ri->or", matrix, rows))
        if len(rows) == 1:
            # For a single row, XLA would widen the whole matrix to float32 first.
            doubled = lax.optimization_barrier(jnp.concatenate([rows, rows]))
            return lax.optimization_barrier(einsum("ri,oi->ro", doubled, matrix))[:1]
        return einsum("ri,oi->ro", rows, matrix)

    def write_entries(
        self, old: Entries | None, new: Heads, offset: Int[Array, " batch"] | None, dtype: str
    ) -> Entries:
        new = new.swapaxes(1, 2).astype(dtype)
        if old is None or offset is None:
            return new
        rows, heads, tokens = jnp.indices(new.shape[:3], sparse=True)
        index = rows, heads, offset[:, None, None] + tokens
        return old.at[index].set(new, mode="drop", unique_indices=True)

    def attend(
        self,
        queries: Heads,
        keys: Entries,
        values: Entries,
        bias: Bias,
        scale: float,
        dropout: Callable[[Array], Array] | None = None,
    ) -> Heads:
        queries = (queries * scale).swapaxes(1, 2).astype(keys.dtype)
        if self.platform == "cpu" and 1 < queries.shape[2] <= _FEW_QUERIES:
            axes = ((3,), (3,)), ((0, 1), (0, 1))
            logits = _untransposed(
                lax.dot_general(keys, queries, axes, _precision(keys), "float32")
            )
        else:
            logits = einsum("bhqd,bhkd->bhqk", queries, keys)
        logits += bias
        weights = jnp.exp(logits - lax.stop_gradient(logits.max(axis=-1, keepdims=True)))
        kept = (weights if dropout is None else dropout(weights)).astype(values.dtype)
        # Normalising the output, not the weights, saves a pass over the larger array.
        mixed = einsum("bhqk,bhkd->bhqd", kept, values) / weights.sum(-1, keepdims=True)
        return mixed.swapaxes(1, 2)

    def empty_entries(self, shape: tuple[int, ...], dtype: str) -> Entries:
        return jnp.zeros(shape, dtype)

    def copy_rows(self, target: Tree, source: Tree, moves: Sequence[tuple[int, int]]) -> Tree:
        if self.platform == "cpu" and self.mesh is None:
            return copying.copy_rows(target, source, moves)
        spare = [(0, 2**30)] * (buckets.power_of_two(len(moves)) - len(moves))
        return _copy_rows(self.mesh, target, source, *np.array([*moves, *spare], np.int32).T)

    def log_normaliser(self, logits: Scores) -> Float[Array, "*rows 1"]:
        return selection.log_normaliser(logits)

    def top_k(self, scores: Scores, count: int, bans: Bans) -> tuple[Array, Array]:
        return selection.top_k(scores, count, bans)

    def call_host(
        self, function: Callable[[Any], np.ndarray], result: jax.ShapeDtypeStruct, argument: Array
    ) -> Array:
        return io_callback(function, result, argument)


def activate(parts: Sequence[Rows], activations: Sequence[str]) -> Rows:
    activated = (ACTIVATIONS[name](part) for name, part in zip(activations, parts, strict=True))
    return functools.reduce(jnp.multiply, activated)


def resize(array: Array, size: int, axis: int) -> Array:
    """Cuts one axis to `size`, or pads it with zeros."""
    padding = [(0, 0, 0)] * array.ndim
    padding[axis] = (0, size - array.shape[axis], 0)
    return lax.pad(array, jnp.zeros((), array.dtype), padding)


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _copy_rows(mesh: Mesh | None, target: Tree, source: Tree, origins: Array, slots: Array) -> Tree:
    def write(old: Array, new: Array) -> Array:
        common = [slice(size) for size in map(min, old.shape[1:], new.shape[1:])]
        return old.at[slots, *common].set(new[origins, *common], mode="drop")

    return meshes.spread(jax.tree.map(write, target, source), mesh)


def einsum(spec: str, left: Array, right: Array) -> Array:
    """Accumulates in 32 bits, and keeps accelerators from rounding float32 operands."""
    total = jnp.int32 if left.dtype == jnp.int8 else jnp.float32
    return jnp.einsum(spec, left, right, precision=_precision(left), preferred_element_type=total)


def _product(x: Rows, matrix: Float[Array, "outputs inputs"]) -> Rows:
    return einsum("...i,oi->...o", x.astype(matrix.dtype), matrix)


def _bfloat16_gradients(operands: tuple[Rows, Array], gradient: Rows) -> tuple[Rows, Array]:
    """Multiplies in bfloat16, as the forward pass does. JAX's own rule widens the matrix."""
    x, matrix = operands
    narrow = gradient.astype(matrix.dtype)
    of_matrix = einsum("...o,...i->oi", narrow, x.astype(matrix.dtype))
    return einsum("...o,oi->...i", narrow, matrix).astype(x.dtype), of_matrix.astype(matrix.dtype)


_bfloat16_product = jax.custom_vjp(_product)
_bfloat16_product.defvjp(lambda *operands: (_product(*operands), operands), _bfloat16_gradients)


def _settled(product: Rows) -> Rows:
    """Has a product, and its gradient, written once.

    XLA would otherwise keep both terms of an adapted product, and compute an activation's
    gradient inside a transposition, one number at a time.
    """
    return lax.optimization_barrier(product)


def _precision(operand: Array) -> lax.Precision | None:
    return lax.Precision.HIGHEST if operand.dtype == jnp.float32 else None


def _untransposed(product: Array) -> Array:
    """Transposes a product. The barrier keeps XLA from folding that back into the product."""
    return lax.optimization_barrier(product).mT
