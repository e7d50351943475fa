"""The `Backend` interface: the operations that the network and the searches need of a device."""

import abc
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import Mesh
from jaxtyping import Array, Bool, Float, Int, Shaped

from t5x_lite.base.state import Tree
from t5x_lite.base.tuning import Tuning

Rows = Float[Array, "*rows features"]
Heads = Float[Array, "batch tokens heads dim"]
Entries = Shaped[Array, "batch heads entries stored"]
Bias = Float[Array, "#batch #heads #tokens entries"]
Scores = Float[Array, "*rows vocab"]

HIDDEN = -1e10
"""The bias that hides an entry. It is finite, so that a row that sees nothing gives no NaN."""
_FEW_BANS = 12
PRODUCT = "product"
"""The `checkpoint_name` of a projection's result, which training keeps for the backward pass."""


@struct.dataclass
class Weights:
    """One product's weights, in whatever arrangement their back end multiplies fastest."""

    matrix: Array
    scale: Float[Array, " outputs"] | None = None
    bias: Float[Array, " outputs"] | None = None
    input_scale: Float[Array, " inputs"] | None = None
    """What each column was divided by before it was rounded to int8. See `quantisation.py`."""
    parts: int = struct.field(pytree_node=False, default=1)
    """The number of fused matrices. They have one shape and share an input, as Q, K and V do."""


@struct.dataclass
class LoraWeights(Weights):
    """Weights that stand for `matrix + b @ a`. Only training has them; prediction merges them."""

    a: Float[Array, "rank inputs"] = struct.field(kw_only=True)
    b: Float[Array, "outputs rank"] = struct.field(kw_only=True)


@struct.dataclass
class Norm:
    """An RMS norm; or with a bias, LayerNorm, which also subtracts the mean."""

    scale: Float[Array, " features"]
    bias: Float[Array, " features"] | None
    epsilon: float = struct.field(pytree_node=False)


class Unpacked(NamedTuple):
    """The input of `Backend.pack` for one `Weights`. Parts are read lazily, to save memory."""

    read_parts: Sequence[Callable[[], Float[np.ndarray, "outputs inputs"]]]
    shape: tuple[int, ...]
    axes: tuple[str, ...]
    bias: Float[np.ndarray, " all_outputs"] | None


class Bans(NamedTuple):
    """The ids that each row may not pick: those in `ids`, padded with -1, and all from `end` on."""

    ids: Int[Array, "*#rows count"]
    end: Int[Array, "*#rows 1"]

    @property
    def are_many(self) -> bool:
        """Whether one write for each ban is cheaper than comparing every id with every ban."""
        return self.ids.shape[-1] > _FEW_BANS

    def apply(self, scores: Scores, ids: Int[Array, "*#rows vocab"] | None = None) -> Scores:
        """Sets banned scores to -inf. `ids` labels the scores if they are not the vocabulary's."""
        *rows, vocab = scores.shape
        labels = jnp.arange(vocab) if ids is None else ids
        banned = labels >= self.end
        if not self.are_many:  # XLA fuses these comparisons into the pass that reads the scores.
            for column in range(self.ids.shape[-1]):
                banned |= labels == self.ids[..., column, None]
        elif ids is not None:
            banned |= (ids[..., None] == self.ids[..., None, :]).any(axis=-1)
        else:
            places = jnp.where(self.ids < 0, vocab, self.ids)
            index = *jnp.indices((*rows, 1), sparse=True)[:-1], places
            scores = jnp.asarray(scores).at[index].set(-jnp.inf, mode="drop")
        return jnp.where(banned, -jnp.inf, scores)


class Readout(NamedTuple):
    """The operands of the logits' product, for a back end that can do without its whole result."""

    x: Float[Array, "batch tokens features"]
    weights: Weights
    active: Bool[Array, "batch tokens"] | None = None


class Kernels(NamedTuple):
    """Identifies a back end's own kernels. A change to any field has them checked again."""

    name: str
    build: str
    machine: str


@dataclasses.dataclass(frozen=True)
class Backend(abc.ABC):
    """The arithmetic of one kind of device. It is hashable, to be a static argument of `jit`."""

    platform: str
    precision: str | None = None
    """The precision of the packed weights. With None, the network reads its stored parameters."""
    mesh: Mesh | None = None
    device: jax.Device | None = None
    """Where to compute without a mesh; None leaves it to JAX."""

    @property
    def kernels(self) -> Kernels | None:
        """The kernels that it runs in place of XLA's operations, if any."""
        return None

    @property
    def fuses(self) -> bool:
        """Whether matrices that share an input are packed as one.

        They stay apart in a partitioned model, as a fused matrix's shards would split its heads.
        """
        return self.precision is not None and (self.mesh is None or self.mesh.shape["model"] == 1)

    @property
    @abc.abstractmethod
    def tuning(self) -> Tuning: ...

    @property
    @abc.abstractmethod
    def cache_dtype(self) -> str:
        """The type of the cached keys and values."""

    def key_dtype(self, dtype: str) -> str:
        """Returns the type to cache keys in, beside values of `dtype`."""
        return dtype

    @abc.abstractmethod
    def memory_bytes(self) -> int:
        """Returns how much of the device's memory the process may use."""

    @abc.abstractmethod
    def compiler_options(self, *, reads_vocabulary: bool) -> dict[str, Any]:
        """Returns XLA's options for a search step.

        `reads_vocabulary` says whether a logits processor reads whole rows of logits in XLA.
        """

    @abc.abstractmethod
    def pack(self, matrices: Sequence[Unpacked]) -> Iterable[Weights]: ...

    @abc.abstractmethod
    def embed(self, table: Weights, tokens: Int[Array, "*rows"]) -> Rows: ...

    @abc.abstractmethod
    def normalise(self, x: Rows, norm: Norm) -> Rows: ...

    @abc.abstractmethod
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
        """Normalises `x` and multiplies it by each part of the weights.

        With an activation for each part, the one result is the product of the activated parts.
        `residual` is added last. A row that is not `active` may get any finite values.
        """

    @abc.abstractmethod
    def write_entries(
        self, old: Entries | None, new: Heads, offset: Int[Array, " batch"] | None, dtype: str
    ) -> Entries:
        """Overwrites each row from its offset on, and drops what does not fit.

        With no offset, `new` becomes all the entries. Only this back end can read the result.
        """

    def read_entries(self, entries: Entries, dim: int) -> Float[Array, "batch heads entries dim"]:
        """Returns what `write_entries` stored, in float32."""
        return entries.astype(jnp.float32)

    @abc.abstractmethod
    def attend(
        self,
        queries: Heads,
        keys: Entries,
        values: Entries,
        bias: Bias,
        scale: float,
        dropout: Callable[[Array], Array] | None = None,
    ) -> Heads:
        """Computes softmax(scale * queries . keys + bias) . values.

        The bias must hide the same entries from every head. `dropout` applies to the weights.
        """

    @abc.abstractmethod
    def empty_entries(self, shape: tuple[int, ...], dtype: str) -> Entries: ...

    @abc.abstractmethod
    def copy_rows(self, target: Tree, source: Tree, moves: Sequence[tuple[int, int]]) -> Tree:
        """Overwrites rows of each leaf with the source's, as far as both reach along each axis.

        A move is a row of the source and one of the target. It is called outside any program,
        and consumes the target, whose leaves may be NumPy's.
        """

    def logits(self, readout: Readout) -> Scores:
        return self.project(readout.x, readout.weights, active=readout.active)[0]

    def shortlist(
        self, readout: Readout, count: int, bans: Bans, watched: Int[Array, "*#rows watched"]
    ) -> Any:
        """Returns the logits, or as much of them as a search step needs.

        That is what `log_normaliser` reads, what `top_k` reads with this `count` and these `bans`,
        and what `take` reads at the ids that `top_k` finds and at `watched`, which -1 pads.
        """
        return self.logits(readout)

    def log_probs(
        self, readout: Readout, places: Int[Array, "batch count"], ids: Int[Array, "batch count"]
    ) -> Float[Array, "batch count"]:
        """Returns the log-probability of each id, after the token of its row at its place."""
        logits, rows = self.logits(readout), jnp.arange(len(ids))[:, None]
        return logits[rows, places, ids] - self.log_normaliser(logits)[rows, places, 0]

    def take(self, scores: Scores, ids: Int[Array, "*#rows count"]) -> Float[Array, "*rows count"]:
        return jnp.take_along_axis(scores, ids, axis=-1)

    @abc.abstractmethod
    def log_normaliser(self, logits: Scores) -> Float[Array, "*rows 1"]: ...

    @abc.abstractmethod
    def top_k(
        self, scores: Scores, count: int, bans: Bans
    ) -> tuple[Float[Array, "*rows count"], Int[Array, "*rows count"]]:
        """Returns the best scores and their ids, as `lax.top_k` does, without the banned ids."""

    @abc.abstractmethod
    def call_host(
        self, function: Callable[[Any], np.ndarray], result: jax.ShapeDtypeStruct, argument: Array
    ) -> Array:
        """Calls a Python function from inside a compiled program."""
