import jax
import numpy as np
import optax
import pytest

from t5x_lite.base.errors import InputError
from t5x_lite.training import Adafactor, create_learning_rate_scheduler


def rms(x):
    return np.sqrt(np.mean(x**2))


def adafactor_by_the_paper(param, gradients, rate, options):
    """Shazeer and Stern's algorithms 4 and 5, in float64, for one parameter."""
    factored = options.factored and param.ndim == 2 and min(param.shape) >= 128
    rows = columns = full = momentum = 0.0
    for step, gradient in enumerate(gradients, start=1):
        keep, square = 1 - step**-options.decay_rate, gradient**2 + 1e-30
        if factored:
            rows = keep * rows + (1 - keep) * square.sum(axis=1)
            columns = keep * columns + (1 - keep) * square.sum(axis=0)
            estimate = np.outer(rows, columns) / rows.sum()
        else:
            estimate = full = keep * full + (1 - keep) * square
        update = gradient / np.sqrt(estimate)
        update *= rate / max(1.0, rms(update))
        if options.multiply_by_parameter_scale:
            update *= max(rms(param), 1e-3)
        if options.beta1:
            update = momentum = options.beta1 * momentum + (1 - options.beta1) * update
        param = (1 - (options.weight_decay_rate or 0)) * param - update
    return param


@pytest.mark.parametrize(
    "options",
    [
        Adafactor(),
        Adafactor(factored=False, decay_rate=0.5, beta1=0.9, weight_decay_rate=0.01),
        Adafactor(multiply_by_parameter_scale=False),
        Adafactor(global_norm_clip_threshold=0, beta1=0, weight_decay_rate=0),
    ],
)
def test_adafactor_takes_the_steps_of_its_paper(options):
    rng = np.random.default_rng(0)
    start = [rng.normal(size=(128, 160)), rng.normal(size=(8, 32)), np.zeros(16)]
    # Gradients that grow make the clipping act.
    gradients = [[rng.normal(size=p.shape) * scale for p in start] for scale in (1, 10, 0.1, 100)]
    optimizer = options(0.05)
    params = [p.astype("float32") for p in start]
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for gradient in gradients:
        updates, state = update(gradient, state, params)
        params = optax.apply_updates(params, updates)
    for index, param in enumerate(start):
        expected = adafactor_by_the_paper(param, [g[index] for g in gradients], 0.05, options)
        np.testing.assert_allclose(params[index] - param, expected - param, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize(
    ("factors", "step", "expected"),
    [
        ("constant", 7, 2.0),
        ("constant * linear_warmup", 25, 0.5),
        ("constant * rsqrt_decay", 0, 0.2),
        ("constant * rsqrt_decay", 400, 0.1),
        ("constant*rsqrt_normalized_decay", 400, 1.0),
        ("constant * decay_every", 250, 2e-4),
        ("constant * cosine_decay", 300, 1.0),
        ("linear_decay", 50, 1.0),
        ("linear_decay", 175, 0.5),
        ("linear_decay", 900, 1e-8),
    ],
)
def test_a_schedule_is_the_product_of_its_factors(factors, step, expected):
    schedule = create_learning_rate_scheduler(
        factors, 2.0, 100, 0.01, steps_per_decay=100, steps_per_cycle=400, step_offset=1000
    )
    assert schedule(1000 + step) == pytest.approx(expected, rel=1e-5)


def test_an_unknown_factor_is_named():
    with pytest.raises(InputError, match=r"'rsqrt'.*rsqrt_decay"):
        create_learning_rate_scheduler("constant * rsqrt")


def test_a_threshold_that_would_stop_all_learning_is_refused():
    with pytest.raises(InputError, match="None turns clipping off"):
        Adafactor(clipping_threshold=0)
