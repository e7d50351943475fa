"""What a run trains: all of a model's weights, or an adapter beside frozen ones."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.experimental import multihost_utils
from jax.sharding import Mesh

from t5x_lite.base.types import Params
from t5x_lite.network.config import ModelConfig, Parameter
from t5x_lite.network.lora import Factors, Lora
from t5x_lite.training import placement


@dataclasses.dataclass(frozen=True)
class AllWeights:
    """Full fine-tuning, in which nothing is frozen. Each pair of trees is `(trained, frozen)`."""

    config: ModelConfig

    def abstract(self, mesh: Mesh) -> tuple[Params, Params]:
        return placement.abstract_params(self.config, mesh), {}

    def initial(self, weights: Params, seed: int) -> tuple[Params, Params]:
        """The trees of a run that starts from a model's `weights`."""
        return weights, {}

    def joined(self, trained: Params, frozen: Params) -> Params:
        """The parameters that the network computes with in training."""
        return trained

    def merged(self, trained: Params, frozen: Params) -> Params:
        """The parameters of the plain model, for prediction."""
        return trained


@dataclasses.dataclass(frozen=True)
class AdapterWeights(AllWeights):
    """LoRA. The model's own weights are frozen, and its matrices are held in the config's dtype."""

    lora: Lora

    def abstract(self, mesh: Mesh) -> tuple[Params, Params]:
        return (
            placement.abstract_tree(self.lora.parameters(self.config), mesh),
            placement.abstract_tree(self.config.parameters(), mesh, self.config.dtype),
        )

    def initial(self, weights: Params, seed: int) -> tuple[Params, Params]:
        return self.lora.init(self.config, seed), weights

    def joined(self, trained: Params, frozen: Params) -> Params:
        return self.lora.attach(self.config, frozen, trained)

    def merged(self, trained: Params, frozen: Params) -> Params:
        base, adapter = (traverse_util.flatten_dict(dict(tree)) for tree in (frozen, trained))
        for matrix, factors in self.lora.factors(self.config, base, adapter).items():
            base[matrix.path] = _Merged(matrix, base[matrix.path], factors)
        return traverse_util.unflatten_dict(base)


@dataclasses.dataclass(frozen=True)
class _Merged:
    """A matrix plus its update. The sum is made when it is read, so only one exists at a time."""

    matrix: Parameter
    frozen: jax.Array
    factors: Factors

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        update = jax.tree.map(_on_host, self.factors).update(self.matrix)
        return np.asarray(_on_host(self.frozen) + update, dtype)


def _on_host(array: jax.Array) -> np.ndarray:
    if not array.is_fully_addressable:
        array = multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array, np.float32)
