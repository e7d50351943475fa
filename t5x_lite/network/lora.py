"""LoRA (Hu et al., 2021): a frozen matrix plus the product of two thin ones, which are trained.

An adapter is a parameter tree of its own. `Lora.attach` puts its factors beside the matrices that
they adapt, and a layer that finds factors there computes with `LoraWeights`.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jaxtyping import Array, Float

from t5x_lite.backends.base import LoraWeights, Weights
from t5x_lite.base.checks import check_float, check_int
from t5x_lite.base.errors import InputError
from t5x_lite.base.types import Params
from t5x_lite.network.config import ModelConfig, Parameter, Path

LORA = "lora"
"""The key of a layer's factors in the parameter tree."""
# This many tokens' vectors give the typical size of a table's values.
_SAMPLED_TOKENS = 256


class Factors(NamedTuple):
    """The update of one matrix is `b @ a`. The shapes are PEFT's."""

    a: Float[Array, "rank inputs"]
    b: Float[Array, "outputs rank"]

    def update(self, matrix: Parameter) -> Any:
        """What is added to `matrix`, in its own shape: a kernel is `[inputs, outputs]`."""
        return self.a.T @ self.b.T if matrix.path[-1] == "kernel" else self.b @ self.a


def adapted(layer: nn.Module, weights: Weights) -> Weights:
    """Returns a layer's weights, as `LoraWeights` if an adapter is attached to it."""
    if not layer.has_variable("params", LORA):
        return weights
    factors: Factors = layer.get_variable("params", LORA)
    return LoraWeights(weights.matrix, bias=weights.bias, a=factors.a, b=factors.b)


@dataclasses.dataclass(frozen=True)
class Lora:
    """The shape of an adapter.

    Attributes:
        alpha: Each update is multiplied by `alpha / rank`.
        targets: The layers to adapt, by the last parts of their names, ours or transformers'.
            With none, every projection in attention and in the MLPs is adapted.
        new_tokens: Ids that the base model was not trained on. Their vectors are trained too, as
            an update whose `b` is fixed and selects their rows.
    """

    rank: int
    alpha: float
    targets: tuple[str, ...] = ()
    new_tokens: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        check_int("LORA_RANK", self.rank, minimum=1)
        check_float("LORA_ALPHA", self.alpha, minimum=1e-6)
        object.__setattr__(self, "targets", tuple(self.targets))
        object.__setattr__(self, "new_tokens", tuple(self.new_tokens))

    def matrices(self, config: ModelConfig) -> list[Parameter]:
        """The base model's parameters that the adapter changes."""
        every = [each for each in config.parameters() if each.path[-1] in ("kernel", "embedding")]
        projections = [each for each in every if "vocab" not in each.axes and len(each.shape) == 2]
        for target in self.targets:
            if not any(_is_named(each, target) for each in projections):
                names = dict.fromkeys(each.path[-2] for each in projections)
                raise InputError(
                    f"LORA_TARGETS has {target!r}, but this model has no such layer. Choose from "
                    f"{', '.join(names)}."
                )
        chosen = [
            each
            for each in projections
            if not self.targets or any(_is_named(each, target) for target in self.targets)
        ]
        # An encoder with a vocabulary of its own does not know the decoder's new tokens.
        tables = [
            each
            for each in every
            if dict(zip(each.axes, each.shape, strict=True)).get("vocab") == config.vocab_size
        ]
        return chosen + tables if self.new_tokens else chosen

    def parameters(self, config: ModelConfig) -> Iterator[Parameter]:
        """The table of the arrays that are trained. Each is sharded like its side of the matrix."""
        for matrix in self.matrices(config):
            layer = *matrix.path[:-1], LORA
            if "vocab" in matrix.axes:
                shape = len(self.new_tokens), config.emb_dim
                yield Parameter((*layer, "a"), ("rank", "embed"), shape, matrix.name)
                continue
            (input_axis, output_axis), (inputs, outputs) = matrix.axes, matrix.shape
            yield Parameter((*layer, "a"), ("rank", input_axis), (self.rank, inputs), matrix.name)
            yield Parameter((*layer, "b"), (output_axis, "rank"), (outputs, self.rank), matrix.name)

    def init(self, config: ModelConfig, seed: int) -> Params:
        """Draws an adapter that changes nothing yet, from PEFT's distribution."""
        generator = np.random.default_rng(seed)
        leaves = {each.path: np.zeros(each.shape, np.float32) for each in self.parameters(config)}
        for (*layer, name), leaf in leaves.items():
            if name == "a" and (*layer, "b") in leaves:
                leaf[...] = generator.uniform(-1, 1, leaf.shape) / np.sqrt(leaf.shape[1])
        return traverse_util.unflatten_dict(leaves)

    def factors(
        self, config: ModelConfig, base: Mapping[Path, Any], adapter: Mapping[Path, Any]
    ) -> dict[Parameter, Factors]:
        """The update of each matrix, with its scale. Both trees are flat, of any kind of array."""
        found = {}
        for matrix in self.matrices(config):
            layer = *matrix.path[:-1], LORA
            if "vocab" in matrix.axes:
                b = self._selector(matrix, base[matrix.path])
            else:
                b = adapter[*layer, "b"] * np.float32(self.alpha / self.rank)
            found[matrix] = Factors(adapter[*layer, "a"], b)
        return found

    def attach(self, config: ModelConfig, base: Params, adapter: Params) -> Params:
        """The parameters of the adapted network."""
        leaves = traverse_util.flatten_dict(dict(base))
        factors = self.factors(config, leaves, traverse_util.flatten_dict(dict(adapter)))
        leaves |= {(*matrix.path[:-1], LORA): each for matrix, each in factors.items()}
        return traverse_util.unflatten_dict(leaves)

    def _selector(self, table: Parameter, values: Any) -> Float[Array, "vocab new_tokens"]:
        """One column for each new token.

        It has the size of the table's values, so that one learning rate suits every table: those
        of T5 are a hundred times BART's.
        """
        axis = table.axes.index("vocab")
        sample = values[(slice(None),) * axis + (slice(_SAMPLED_TOKENS),)].astype(np.float32)
        xp = jnp if isinstance(sample, jax.Array) else np
        is_new = xp.arange(table.shape[axis])[:, None] == xp.array(self.new_tokens)
        return is_new * xp.sqrt(xp.mean(sample * sample))


def _is_named(matrix: Parameter, target: str) -> bool:
    """`wi` also stands for `wi_0` and `wi_1`, the two inputs of a gated MLP."""
    ours = ".".join(matrix.path[:-1])
    names = ours, ours.removesuffix("_0").removesuffix("_1"), matrix.name.removesuffix(".weight")
    return any(f".{name}".endswith(f".{target}") for name in names)
