"""Optimisers. An optimiser is a function from a learning rate to an Optax transformation."""

import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax

from t5x_lite.base.checks import check_flag, check_float, check_int
from t5x_lite.base.errors import InputError
from t5x_lite.network.lora import LORA

Optimizer = Callable[[Any], optax.GradientTransformation]


def standard_logical_factor_rules() -> dict[str, Any]:
    """Returns no rules. T5X's model files bind it, but no parameter here needs a rule."""
    return {}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adafactor:
    """Adafactor with T5X's parameter names and defaults.

    The second moments start afresh at a run's first step, which is what T5X users ask for by
    setting `step_offset` to that step. So that value and 0 are accepted, and no other.

    `logical_factor_rules` changes nothing: T5X consults them only for parameters of more than two
    dimensions, and these models have none.
    """

    factored: bool = True
    multiply_by_parameter_scale: bool = True
    beta1: float | None = None
    decay_rate: float = 0.8
    step_offset: int = 0
    clipping_threshold: float | None = 1.0
    weight_decay_rate: float | None = None
    min_dim_size_to_factor: int = 128
    epsilon1: float = 1e-30
    epsilon2: float = 1e-3
    global_norm_clip_threshold: float | None = None
    logical_factor_rules: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            name, value = f"Adafactor.{field.name}", getattr(self, field.name)
            if field.type is bool:
                check_flag(name, value)
            elif field.type is int:
                check_int(name, value, minimum=0)
            elif field.type is float or (field.type == float | None and value is not None):
                check_float(name, value, minimum=0)
        if self.clipping_threshold == 0:
            raise InputError(
                "Adafactor.clipping_threshold is 0, which makes every update zero. "
                "None turns clipping off."
            )

    def check_first_step(self, step: int) -> None:
        if self.step_offset not in (0, step):
            raise InputError(
                f"Adafactor.step_offset is {self.step_offset:,}, but this run starts at step "
                f"{step:,}, and the optimiser's state always starts with it. Remove the binding."
            )

    def __call__(self, learning_rate: Any) -> optax.GradientTransformation:
        parts = []
        if (threshold := self.global_norm_clip_threshold) is not None:
            # 0 is off, as in T5X. It keeps its place in the state, which checkpoints store.
            parts.append(optax.clip_by_global_norm(threshold) if threshold else optax.identity())
        parts.append(
            optax.scale_by_factored_rms(
                factored=self.factored,
                decay_rate=self.decay_rate,
                min_dim_size_to_factor=self.min_dim_size_to_factor,
                epsilon=self.epsilon1,
            )
        )
        if self.clipping_threshold is not None:
            parts.append(optax.clip_by_block_rms(self.clipping_threshold))
        parts.append(optax.scale(learning_rate))
        if self.multiply_by_parameter_scale:
            parts.append(optax.stateless(partial(jax.tree.map_with_path, self._times_scale)))
        if self.beta1 is not None:
            parts.append(optax.ema(self.beta1, debias=False))
        if self.weight_decay_rate is not None:
            parts.append(optax.add_decayed_weights(self.weight_decay_rate))
        return optax.chain(*parts, optax.scale(-1.0))

    def _times_scale(self, path: tuple[Any, ...], update: Any, param: Any) -> Any:
        if jax.tree_util.DictKey(LORA) in path:
            return update  # An adapter starts at zero, and would hardly move.
        # Optax's scale_by_param_block_rms copies each parameter, to be differentiable at zero.
        return update * jnp.maximum(jnp.sqrt(jnp.mean(param * param)), self.epsilon2)
