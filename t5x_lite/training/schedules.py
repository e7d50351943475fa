"""T5X's learning-rate schedules."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from t5x_lite.base.checks import check_float, check_int
from t5x_lite.base.errors import InputError

Schedule = Callable[[ArrayLike], Float[Array, ""]]


def create_learning_rate_scheduler(
    factors: str = "constant * linear_warmup * rsqrt_decay",
    base_learning_rate: float = 0.5,
    warmup_steps: int = 1000,
    decay_factor: float = 0.5,
    steps_per_decay: int = 20000,
    steps_per_cycle: int = 100000,
    step_offset: int = 0,
    min_learning_rate: float = 1e-8,
) -> Schedule:
    """Returns a schedule: the product of the named `factors`, at the step minus `step_offset`."""
    check_float("base_learning_rate", base_learning_rate, minimum=0)
    check_float("min_learning_rate", min_learning_rate, minimum=0)
    check_float("decay_factor", decay_factor, minimum=0)
    check_int("step_offset", step_offset, minimum=0)
    check_int("steps_per_decay", steps_per_decay, minimum=1)
    check_int("steps_per_cycle", steps_per_cycle, minimum=1)
    warmup = max(check_int("warmup_steps", warmup_steps, minimum=0), 1)

    def linear_warmup(step: Array) -> ArrayLike:
        return jnp.minimum(1.0, step / warmup) if warmup_steps else 1.0

    def linear_decay(step: Array) -> Array:
        # As in T5X, this factor is a whole schedule: it has the base rate and the warm-up.
        falling = 1.0 - (step - warmup_steps) * decay_factor
        return base_learning_rate * jnp.minimum(linear_warmup(step), falling)

    known: dict[str, Callable[[Array], ArrayLike]] = {
        "constant": lambda step: base_learning_rate,
        "linear_warmup": linear_warmup,
        "linear_decay": linear_decay,
        "rsqrt_decay": lambda step: jnp.maximum(step, warmup) ** -0.5,
        "rsqrt_normalized_decay": lambda step: (jnp.maximum(step, warmup) / warmup) ** -0.5,
        "decay_every": lambda step: decay_factor ** (step // steps_per_decay),
        "cosine_decay": lambda step: _cosine((step - warmup_steps) / steps_per_cycle),
    }
    names = [name.strip() for name in str(factors).split("*")]
    for name in names:
        if name not in known:
            raise InputError(
                f"Unknown learning-rate factor {name!r}; choose from {', '.join(known)}."
            )

    def learning_rate(step: ArrayLike) -> Float[Array, ""]:
        elapsed = jnp.maximum(jnp.asarray(step) - step_offset, 0).astype(jnp.float32)
        rate = jnp.float32(1.0)
        for name in names:
            rate *= known[name](elapsed)
        return jnp.maximum(rate, min_learning_rate)

    return learning_rate


def _cosine(cycles: Array) -> Array:
    return 0.5 * (1.0 + jnp.cos(jnp.pi * (jnp.maximum(cycles, 0.0) % 1.0)))
