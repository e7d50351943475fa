import concurrent.futures
import math
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.linalg
import scipy.special

import t5x_lite
from t5x_lite.backends import cpu as kernels
from t5x_lite.backends.cpu import library
from t5x_lite.backends.quantisation import quantise_weights
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny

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
@pytest.mark.parametrize("outputs", [16, 1168])
def test_products_match_numpy_for_any_number_of_rows(dtype, outputs):
    rng = np.random.default_rng(outputs)
    for rows, depth in [(1, 32), (2, 64), (7, 96), (11, 32), (17, 512), (33, 64), (403, 1024)]:
        x = rng.integers(-32, 33, (rows, depth)).astype("float64")
        weight = rng.integers(-36, 37, (outputs, depth))
        x[:, :2], weight[0, :2] = (-64, -63), (127, 0)
        x[2::5] = x[3::10] = -0.0  # Padding.
        x *= 2.0 ** rng.integers(-3, 3, (rows, 1))
        expected, scale = x @ weight.T, None
        if dtype == "int8":
            # Rotating this gives back the whole numbers, so rounding loses nothing.
            x, scale = unrotated(x), rng.uniform(1, 2, outputs).astype("float32")
            expected *= scale
        actual = kernels.project(x.astype("float32"), jnp.asarray(weight, dtype), scale)
        np.testing.assert_allclose(actual, expected, rtol=1e-6)


def unrotated(x):
    block = scipy.linalg.hadamard(math.gcd(x.shape[-1], 128))
    return (x.reshape(-1, len(block)) @ block).reshape(x.shape) / len(block)


@pytest.mark.parametrize("rows", [4, 64])
def test_int8_sums_do_not_overflow_when_inputs_line_up_with_weights(rows):
    rng = np.random.default_rng(rows)
    rotated = (rng.random((64, 64)) < rng.random((64, 1)) ** 2) * rng.choice([-1.0, 1.0], (64, 1))
    rotated[:, 0] += rotated.sum(axis=1) == 0
    matrix = unrotated(rotated).astype("float32")
    weight, scale = quantise_weights(matrix)
    actual = kernels.project(matrix[:rows], weight.astype("int8"), scale)
    np.testing.assert_allclose(actual, matrix[:rows] @ matrix.T, rtol=0.03, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("rows", [2, 9])
def test_a_nan_spoils_its_own_row_and_no_other(dtype, rows):
    x = np.ones((rows, 256), "float32")
    x[1, 5] = np.nan
    y = kernels.project(x, jnp.ones((16, 256), dtype), np.ones(16, "float32"))
    assert (np.isnan(y) == (np.arange(rows) == 1)[:, None]).all()


@pytest.mark.parametrize("tokens", [1, 5, 8, 13, 50])
@pytest.mark.parametrize("shared", [(), (0,), (1, 2)])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_attention_matches_numpy_under_any_mask(tokens, shared, dtype):
    rng, (batch, heads, entries, dim) = np.random.default_rng(tokens), (3, 2, 72, 64)
    queries = rng.normal(size=(batch, tokens, heads, dim)).astype("float32")
    keys, values = rng.normal(size=(2, batch, heads, entries, dim)).astype(dtype)
    memory = [kernels.as_bits(array) for array in (keys, values)]
    keys, values = keys.astype("float64"), values.astype("float64")
    shape = [1 if axis in shared else size for axis, size in enumerate((batch, heads, tokens))]
    for density in (1, 0.5, 0.03, 0):
        visible = np.arange(entries) < rng.integers(0, entries + 1, (*shape, 1))
        visible &= rng.random(visible.shape) < density
        bias = np.where(visible, rng.normal(size=visible.shape), -1e10).astype("float32")
        logits = np.einsum("bqhd,bhkd->bhqk", queries.astype("float64"), keys) + bias
        weights = scipy.special.softmax(logits, axis=-1) * visible
        expected = np.einsum("bhqk,bhkd->bqhd", weights, values)
        np.testing.assert_allclose(kernels.attend(queries, *memory, bias), expected, atol=2e-5)


@pytest.mark.parametrize(("vocab", "count"), [(16, 16), (272, 1), (32128, 8)])
def test_picking_matches_a_stable_sort(vocab, count):
    rng = np.random.default_rng(vocab)
    scores = rng.normal(0, 4, (5, vocab)).round(1).astype("float32")
    normaliser = scipy.special.logsumexp(scores.astype("float64"), axis=-1, keepdims=True)
    np.testing.assert_allclose(kernels.log_normaliser(scores), normaliser, rtol=3e-7)
    scores[1, 3:], scores[2] = -np.inf, np.arange(vocab)
    banned, end = scores.argmax(axis=-1, keepdims=True), rng.integers(vocab // 2, vocab, (5, 1))
    ids = np.arange(vocab)
    allowed = np.where((ids == banned) | (ids >= end), -np.inf, scores)
    best = np.argsort(-allowed, kind="stable")[:, :count]
    expected = np.take_along_axis(allowed, best, axis=-1)
    values, picked = kernels.top_k(scores, count, banned, end)
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(picked, np.where(expected > -np.inf, best, 0))


@pytest.mark.parametrize(("precision", "error"), [("bfloat16", 0.1), ("int8", 0.25)])
def test_a_reduced_cache_survives_refills_chunks_and_odd_buckets(tmp_path, precision, error):
    config = tiny.FOR_KERNELS
    predictor = t5x_lite.Predictor.from_pretrained(
        tiny.write_folder(tmp_path, config),
        vocabulary=ByteVocabulary(),
        precision=precision,
        max_batch_size=2,
        prefill_buckets=[5],
        decode_buckets=[12],
    )
    sources, prompts = [[9, 8, 1], [7, 1], [6, 1]], [[4] * 3, [], [5] * 2]
    results = predictor.generate(sources, prompts=prompts, min_new_tokens=12, max_new_tokens=12)
    for source, prompt, result in zip(sources, prompts, results, strict=True):
        exact = tiny.token_log_probs(config, source, prompt, result.tokens)
        assert 0 < np.abs(np.subtract(result.token_log_probs, exact)).mean() < error


def test_64_bit_mode_changes_nothing(tmp_path):
    folder = tiny.write_folder(tmp_path, tiny.FOR_KERNELS)
    predictor = t5x_lite.Predictor.from_pretrained(folder, vocabulary=ByteVocabulary())
    with jax.enable_x64():
        result = predictor.generate([9, 1], max_new_tokens=3)
    assert result.tokens == tiny.greedy(tiny.FOR_KERNELS, [9, 1], [], 3, 259)


def test_a_failed_build_is_reported_by_its_error():
    stderr = "In file included from a.cc:1:\nb.h:2: error: no such thing\n"
    error = subprocess.CalledProcessError(1, "g++", stderr=stderr)
    assert library._cause(error) == "b.h:2: error: no such thing"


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
