"""The back ends of GPUs and TPUs: their numbers on any machine, and what their compilers make."""

import functools
import json
import subprocess
import sys
import types
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t5x_lite
from t5x_lite import backends
from t5x_lite.backends.accelerator import GpuBackend
from t5x_lite.backends.base import HIDDEN, Norm, Weights
from t5x_lite.backends.xla import ACTIVATIONS, XlaBackend
from t5x_lite.engine.runner import Runner
from tests import tiny
from tests.backends.conftest import needs_triton

ROOT = Path(__file__).parents[2]
COMPILERS = ROOT / ".venv-compilers"


def test_a_jax_without_triton_leaves_the_work_to_xla(monkeypatch):
    h100 = types.SimpleNamespace(device_kind="NVIDIA H100 80GB HBM3")
    choose = functools.partial(backends.for_platform, "gpu", "float32", device=h100)
    assert bool(choose().pallas) == (jax.__version_info__ < (0, 12, 2))
    monkeypatch.setitem(sys.modules, "jax.experimental.pallas.triton", None)
    assert choose().pallas is None


@needs_triton
@pytest.mark.parametrize(
    ("tokens", "heads_in_bias", "entries"), [(1, 3, 16), (4, 1, 96), (6, 3, 192)]
)
def test_the_fused_attention_is_xlas(tokens, heads_in_bias, entries):
    rng = np.random.default_rng(tokens)
    queries, keys, values, bias = (
        rng.normal(size=shape).astype("float32")
        for shape in [
            (2, tokens, 3, 8),
            *[(2, 3, entries, 8)] * 2,
            (2, heads_in_bias, tokens, entries),
        ]
    )
    visible = (rng.random((2, 1, tokens, entries)) < 0.5) & (
        np.arange(entries) < [[[[9]]], [[[150]]]]
    )
    visible[..., 0] = True
    arguments = queries, keys, values, np.where(visible, bias, np.float32(HIDDEN)), 0.5
    fused = GpuBackend("gpu", pallas="interpreted").attend
    assert "pallas_call" in str(jax.make_jaxpr(fused, static_argnums=4)(*arguments))
    np.testing.assert_allclose(fused(*arguments), XlaBackend("cpu").attend(*arguments), atol=1e-5)


@pytest.mark.usefixtures("masked_loads")
@pytest.mark.parametrize(
    ("rows", "inputs", "parts", "has_bias", "activations", "dtype"),
    [
        ((1, 1), 16, 3, False, (), "float32"),
        ((5, 4), 384, 2, False, ("gelu", "linear"), "bfloat16"),
        ((16, 4), 48, 1, True, ("silu",), "float32"),
    ],
)
def test_the_fused_projection_is_xlas(rows, inputs, parts, has_bias, activations, dtype):
    rng = np.random.default_rng(inputs)

    def normal(*shape):
        return jnp.float32(rng.normal(size=shape))

    matrix = (normal(parts * 96, inputs) * inputs**-0.5).astype(dtype)
    weights = Weights(matrix, bias=normal(parts * 96) if has_bias else None, parts=parts)
    x, norm = (
        normal(*rows, inputs) + 3,
        Norm(normal(inputs), normal(inputs) if has_bias else None, 1e-6),
    )
    for options in ({"norm": norm, "activations": activations}, {"activations": activations}):
        fused = functools.partial(GpuBackend("gpu", dtype, pallas="interpreted").project, **options)
        assert "pallas_call" in str(jax.make_jaxpr(fused)(x, weights))
        plain = GpuBackend("gpu", dtype).project(x, weights, **options)
        tolerance = 1e-2 if dtype == "bfloat16" else 1e-5
        np.testing.assert_allclose(fused(x, weights), plain, atol=tolerance, rtol=tolerance)


@pytest.mark.usefixtures("masked_loads")
@pytest.mark.skipif(jax.__version_info__ >= (0, 11), reason="Pallas would ask for the device.")
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation_lowers_for_a_gpu(activation):
    backend = GpuBackend("gpu", "bfloat16", pallas="compiled")
    project = jax.jit(functools.partial(backend.project, activations=[activation]))
    traced = project.trace(jnp.ones((2, 16)), Weights(jnp.ones((16, 16), "bfloat16")))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert ("xla.gpu.triton" in text) == (activation != "gelu_exact")


def test_float16_products_take_activations_that_float16_cannot_hold():
    x, matrix = np.float32([[3e6, -1e6], [0.5, 0.25]]), np.float16([[1, 2], [0.5, 0]])
    (y,) = GpuBackend("gpu", "float16").project(x, Weights(matrix))
    np.testing.assert_allclose(y, x @ matrix.T.astype("float32"), rtol=2e-3)


@pytest.fixture
def on_an_accelerator(monkeypatch):
    """Predictors get a real device's back end, or else a GPU's with its kernels interpreted.

    Afterwards it checks that the attention kernel was used, if the back end has one.
    """
    pallas, chosen, choose = "interpreted" if backends.has_triton() else None, [], backends.choose

    def for_prediction(precision, mesh=None):
        on_cpu = jax.default_backend() == "cpu"
        gpu = GpuBackend("gpu", precision, pallas=pallas)
        chosen.append(gpu if on_cpu else choose(precision, mesh).backend)
        return chosen[-1]

    monkeypatch.setattr(backends, "for_prediction", for_prediction)
    if not pallas:
        yield chosen
        return
    from t5x_lite.backends import fused_attention

    with mock.patch.object(fused_attention, "attend", wraps=fused_attention.attend) as attend:
        yield chosen
    assert attend.called == bool(chosen[-1].kernels)


def assert_float16_is_near_the_reference(folder):
    predictor = t5x_lite.Predictor.from_pretrained(folder, precision="float16", decode_buckets=[8])
    config, sources, prompt = tiny.make_config(32128), [[5, 9, 1], [6, 7, 8, 1]], [4, 11]
    options = {"num_beams": 2, "min_new_tokens": 5, "max_new_tokens": 5}
    results = predictor.generate(sources, prompts=[prompt] * 2, **options)
    for source, result in zip(sources, results, strict=True):
        exact = tiny.token_log_probs(config, source, prompt, result.tokens)
        assert 1e-5 < np.abs(np.subtract(result.token_log_probs, exact)).max() < 0.03


def test_float16_predicts_on_an_accelerators_back_end(tiny_folder, on_an_accelerator):
    assert_float16_is_near_the_reference(tiny_folder)
    assert on_an_accelerator[-1].empty_entries((1, 1, 1, 1), "bfloat16").dtype == "float16"


def test_float16_predicts_on_the_default_back_end(tiny_folder):
    assert_float16_is_near_the_reference(tiny_folder)


@pytest.mark.usefixtures("on_an_accelerator")
def test_the_engine_on_an_accelerators_back_end_gives_the_references_results(tiny_folder):
    """Each dispatch is queued before the last is read."""
    config, sources = tiny.make_config(32128), [[n, 9, 1] for n in range(5, 10)]
    limits = {"max_batch_size": 2, "max_input_tokens": 16, "decode_buckets": [8], "max_length": 16}
    predictor = t5x_lite.Predictor.from_pretrained(tiny_folder, **limits)
    lengths = [12, 2, 7, 1, 10]
    results = predictor.generate(sources, max_new_tokens=lengths)
    expected = [tiny.greedy(config, s, [], n, 32100) for s, n in zip(sources, lengths, strict=True)]
    assert [each.tokens for each in results] == expected
    assert "".join(predictor.stream(sources[0], max_new_tokens=12)) == results[0].completion
    for source, result in zip(
        sources, predictor.generate(sources, num_beams=2, max_new_tokens=4), strict=True
    ):
        exact = tiny.token_log_probs(config, source, [], result.tokens)
        np.testing.assert_allclose(result.token_log_probs, exact, atol=1e-4)


def test_running_out_of_memory_names_the_option_to_lower(byte_predictor, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(Runner, "_encode", exhausted)
    with pytest.raises(t5x_lite.Error, match=r"out of memory\. Lower max_batch_size"):
        byte_predictor().generate([5], max_new_tokens=2)


def report(*arguments):
    script = ROOT / "scripts/accelerator_report.py"
    command = [COMPILERS / "bin/python", script, "--json", *arguments]
    environment = {"PATH": "/usr/bin:/bin", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    return {row["program"]: row for row in map(json.loads, done.stdout.splitlines())}


@pytest.mark.skipif(not COMPILERS.exists(), reason="scripts/setup-compilers has not been run.")
def test_an_h100s_step_keeps_its_counts():
    rows = report("--chips=h100", "--programs", "beam", "predict_batch_with_aux", "regex")
    assert max(rows[name]["launches"] for name in ("beam", "predict_batch_with_aux")) <= 140
    assert not any(row["cache copies"] or row["vocabulary sorts"] for row in rows.values())
    assert not any(row["host callbacks"] for row in rows.values())
