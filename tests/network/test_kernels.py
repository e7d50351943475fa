import concurrent.futures
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

from t5x_lite.network import kernels
from t5x_lite.network.kernels import library

pytestmark = pytest.mark.skipif(
    "avx2" not in library.processor_flags()
    or not shutil.which("g++")
    or jax.default_backend() != "cpu"
    or os.environ.get(library.ENVIRONMENT_VARIABLE) == "off",
    reason="The kernels need Linux, AVX2 and a compiler.",
)


@pytest.fixture(autouse=True)
def loaded():
    assert kernels.available()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize("outputs", [4, 36, 1156])
def test_products_match_numpy_for_any_number_of_rows(dtype, outputs):
    rng = np.random.default_rng(outputs)
    for rows, depth in [(1, 32), (2, 64), (4, 96), (5, 32), (7, 512), (33, 64), (203, 1024)]:
        x = rng.integers(-127, 128, (rows, depth)).astype("float32")
        weight = rng.integers(-127, 128, (outputs, depth))
        x[:, :2], weight[0, :2] = -127, -127  # The largest pair of int8 products.
        x[2::5] = x[3::10] = -0.0  # Padding.
        sizes = 2.0 ** rng.integers(-3, 3, (rows, 1)).astype("float32")
        scale = rng.uniform(1, 2, outputs).astype("float32") if dtype == "int8" else None
        actual = kernels.project(x * sizes, jnp.asarray(weight, dtype), scale)
        expected = (x * sizes).astype("float64") @ weight.T * (1 if scale is None else scale)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("tokens", [1, 4, 5, 50])
@pytest.mark.parametrize("shared", [(), (0,), (1, 2)])
def test_attention_matches_numpy_under_any_mask(tokens, shared):
    rng, (batch, heads, entries, dim) = np.random.default_rng(tokens), (3, 2, 72, 64)
    queries = rng.normal(size=(batch, tokens, heads, dim)).astype("float32")
    keys, values = rng.normal(size=(2, batch, heads, entries, dim)).astype("float32")
    shape = [1 if axis in shared else size for axis, size in enumerate((batch, heads, tokens))]
    visible = np.arange(entries) < rng.integers(1, entries + 1, (*shape, 1))
    visible &= (rng.random(visible.shape) < 0.5) | (np.arange(entries) == 0)
    bias = np.where(visible, rng.normal(size=visible.shape), -1e10).astype("float32")
    logits = np.einsum("bqhd,bhkd->bhqk", queries.astype("float64"), keys) + bias
    expected = np.einsum("bhqk,bhkd->bqhd", scipy.special.softmax(logits, axis=-1), values)
    np.testing.assert_allclose(kernels.attend(queries, keys, values, bias), expected, atol=2e-5)
    assert not kernels.attend(queries, keys, values, np.full_like(bias, -1e10)).any()


def test_callers_in_several_threads_get_their_own_products():
    weight, project = jnp.ones((2048, 64)), jax.jit(kernels.project)

    def is_right(value):
        return (np.asarray(project(np.full((3, 64), value, "f"), weight, None)) == 64 * value).all()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(2000)))


def test_with_no_compiler_xla_gives_the_same_result(flan_predictor, tmp_path):
    code = (
        "import t5x_lite\n"
        "result = t5x_lite.Predictor.from_pretrained('google/flan-t5-small')"
        ".generate('translate to German: Good day.', num_beams=4, max_new_tokens=8)\n"
        "print(result.score, *result.tokens)"
    )
    from huggingface_hub.constants import HF_HOME

    changes = {"PATH": "", "XDG_CACHE_HOME": str(tmp_path), "HF_HOME": HF_HOME}
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | changes, capture_output=True, text=True
    )
    assert "g++ or clang++" in done.stderr
    score, *tokens = done.stdout.split()
    result = flan_predictor.generate(
        "translate to German: Good day.", num_beams=4, max_new_tokens=8
    )
    assert list(map(int, tokens)) == result.tokens
    assert float(score) == pytest.approx(result.score, abs=1e-4)
