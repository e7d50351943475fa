"""Each kernel, in every instruction set, against NumPy or plain XLA."""

import concurrent.futures
import dataclasses
import functools

import jax
import numpy as np
import pytest
import scipy.linalg
import scipy.special

from t5x_lite.backends.accelerator import GpuBackend
from t5x_lite.backends.base import HIDDEN, Bans, Norm, Readout, Unpacked
from t5x_lite.backends.cpu import CpuBackend, library, processor
from t5x_lite.backends.xla import ACTIVATIONS, XlaBackend

# The error's size beside the result's.
ERRORS = {"float32": 1e-6, "bfloat16": 0.005, "int8": 0.025}
each_precision = pytest.mark.parametrize("precision", ERRORS)


def backend_of(instructions, precision="float32"):
    return CpuBackend("cpu", precision, instructions=instructions)


def packed(backend, parts, bias=None, axes=("mlp", "embed")):
    reads = [functools.partial(np.asarray, part) for part in parts]
    return next(backend.pack([Unpacked(reads, parts[0].shape, axes, bias)]))


def normal(rng, *shape):
    return rng.normal(size=shape).astype("float32")


def assert_near(actual, expected, error):
    assert np.shape(actual) == np.shape(expected)
    assert np.linalg.norm(actual - expected) <= error * np.linalg.norm(expected)


@each_precision
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(9, 5, 3), (230, 130, 600)])
def test_a_rows_product_is_numpys_and_the_same_in_any_company(
    instructions, precision, rows, outputs, inputs
):
    rng, backend = np.random.default_rng(rows), backend_of(instructions, precision)
    x, matrices = normal(rng, rows, inputs), normal(rng, 3, outputs, inputs)
    bias = normal(rng, 3, 1, outputs)
    weights, project = packed(backend, matrices, bias.ravel()), jax.jit(backend.project)
    together = np.array(project(x, weights, active=np.ones(rows, bool)))
    assert_near(together, x.astype("float64") @ matrices.mT + bias, ERRORS[precision])
    try:
        for count in (0, 1, 2, 3, 4, 5, 6, 7, rows - 1):
            library.load(instructions).set_threads(1 + count % 3)
            active = rng.permutation(rows) < count
            y = project(np.where(active[:, None], x, np.nan), weights, active=active)
            np.testing.assert_array_equal(y, together * active[:, None])
    finally:
        library.load(instructions).set_threads(processor.usable_cores())


@pytest.mark.parametrize("centred", [False, True])
def test_the_fused_norm_gate_and_residual_match_xla(instructions, centred):
    rng = np.random.default_rng(0)
    x, residual = normal(rng, 2, 4, 70) + 2, normal(rng, 2, 4, 21)
    norm = Norm(normal(rng, 70), normal(rng, 70) if centred else None, 0.1)
    matrices, bias = normal(rng, 2, 21, 70), normal(rng, 42)

    def run(backend):
        def both(weights):
            gate = ("silu", "linear")
            (y,) = backend.project(x, weights, norm=norm, activations=gate, residual=residual)
            return y, backend.normalise(x, norm)

        return jax.jit(both)(packed(backend, matrices, bias))

    results = zip(run(backend_of(instructions)), run(XlaBackend("cpu", "float32")), strict=True)
    for actual, expected in results:
        assert_near(np.asarray(actual), np.asarray(expected), 1e-6)


def test_activations_match_xla_over_their_whole_range(instructions):
    backend = backend_of(instructions)
    x = np.array([*np.linspace(-12, 12, 999), -1e4, -90, 90, 1e4, np.nan], "float32")[:, None]
    one = packed(backend, np.ones((1, 1, 1), "float32"))
    actual = jax.jit(lambda: [backend.project(x, one, activations=[a])[0] for a in ACTIVATIONS])()
    expected = jax.jit(lambda x: [function(x) for function in ACTIVATIONS.values()])(x)
    np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-6)


@each_precision
def test_embedding_reads_the_packed_rows(instructions, precision):
    rng, backend = np.random.default_rng(0), backend_of(instructions, precision)
    table, tokens = normal(rng, 131, 72), np.array([[0, 130, 64], [17, 131, -1]])
    vectors = backend.embed(packed(backend, [table]), tokens)
    assert_near(np.asarray(vectors), table[tokens.clip(0, 130)], ERRORS[precision] / 2)


def assert_huge_features_cost_int8_logits_little(backend):
    """As in T5, the columns that they meet barely vary. One is constant, and one is all zeros."""
    rng = np.random.default_rng(0)
    table, x = normal(rng, 300, 256), normal(rng, 5, 256)
    table[:, :3] *= 0.03
    x[:, :3] += 100
    table[:, 3], table[:, 4] = 1, 0
    weights = packed(backend, [table], axes=("vocab", "embed"))
    assert_near(np.asarray(backend.project(x, weights)[0]), x @ table.T, 0.025)
    assert_near(np.asarray(backend.embed(weights, np.array([0, 299]))), table[[0, 299]], 0.02)
    (unbalanced,) = backend.project(x, packed(backend, [table]))
    assert np.linalg.norm(unbalanced - x @ table.T) > 0.05 * np.linalg.norm(x @ table.T)


def test_huge_features_cost_int8_logits_little(instructions):
    assert_huge_features_cost_int8_logits_little(backend_of(instructions, "int8"))


def test_huge_features_cost_int8_logits_little_in_xla():
    assert_huge_features_cost_int8_logits_little(XlaBackend("cpu", "int8"))


def test_int8_sums_do_not_overflow_when_inputs_line_up_with_weights(instructions):
    rng, backend = np.random.default_rng(0), backend_of(instructions, "int8")
    rotated = (rng.random((64, 64)) < rng.random((64, 1)) ** 2) * rng.choice([-1.0, 1.0], (64, 1))
    rotated[:, 0] += rotated.sum(axis=1) == 0
    matrix = (rotated @ scipy.linalg.hadamard(64) / 64).astype("float32")
    x = matrix.copy()
    x[1, 5] = np.nan  # It spoils its own row, and no other.
    (actual,) = backend.project(x, packed(backend, [matrix]))
    np.testing.assert_allclose(actual, x @ matrix.T, rtol=0.03, atol=1e-6)


@functools.partial(jax.jit, static_argnums=0)
def attend(backend, queries, keys, values, bias):
    keys = backend.write_entries(None, keys, None, backend.key_dtype(backend.cache_dtype))
    values = backend.write_entries(None, values, None, backend.cache_dtype)
    return backend.attend(queries, keys, values, bias, 0.25)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("tokens", "entries", "dim", "shared"),
    [(1, 5, 3, (0,)), (13, 83, 64, (1, 2)), (200, 70, 80, ())],
)
def test_attention_matches_numpy_under_any_mask(
    instructions, precision, tokens, entries, dim, shared
):
    rng, backend = np.random.default_rng(tokens), backend_of(instructions, precision)
    queries = normal(rng, 3, tokens, 2, dim).astype(precision).astype("float32")
    keys, values = normal(rng, 2, 3, entries, 2, dim)
    rounded_keys, rounded_values = (x.astype(precision).astype("float64") for x in (keys, values))
    shape = [1 if axis in shared else size for axis, size in enumerate((3, 2, tokens))]
    for density in (1, 0.5, 0.03, 0):
        visible = np.arange(entries) < rng.integers(0, entries + 1, (shape[0], 1, shape[2], 1))
        visible &= rng.random(visible.shape) < density
        bias = np.where(visible, normal(rng, *shape, entries), HIDDEN)
        logits = np.einsum("bqhd,bkhd->bhqk", queries * 0.25, rounded_keys) + bias
        weights = scipy.special.softmax(logits, axis=-1) * visible
        expected = np.einsum("bhqk,bkhd->bqhd", weights, rounded_values)
        actual = attend(backend, queries, keys, values, bias)
        np.testing.assert_allclose(actual, expected, atol=1e-5 if precision == "float32" else 8e-3)


@pytest.mark.parametrize(("tokens", "entries", "dim"), [(1, 5, 3), (13, 83, 64), (7, 70, 80)])
def test_attention_to_int8_keys_is_near_numpys(instructions, tokens, entries, dim):
    rng, backend = np.random.default_rng(tokens), backend_of(instructions, "int8")
    queries, (keys, values) = normal(rng, 3, tokens, 2, dim), normal(rng, 2, 3, entries, 2, dim)
    keys *= rng.uniform(0.1, 1, (3, entries, 2, 1)).astype("float32")  # Each has its own scale.
    bias = normal(rng, 3, 2, tokens, entries)
    bias[1, ..., -2:] = bias[2, ..., ::3] = HIDDEN
    weights = scipy.special.softmax(np.einsum("bqhd,bkhd->bhqk", queries / 4, keys) + bias, axis=-1)
    expected = np.einsum("bhqk,bkhd->bqhd", weights, values)
    assert_near(np.asarray(attend(backend, queries, keys, values, bias)), expected, 0.025)


@pytest.mark.parametrize("dim", [3, 128])
def test_int8_keys_are_read_back_from_where_they_were_written(instructions, dim):
    new, backend = normal(np.random.default_rng(0), 2, 3, 2, dim), backend_of(instructions, "int8")

    def write():
        empty = backend.empty_entries((2, 2, 5, dim), "int8")
        return backend.write_entries(empty, new, np.array([0, 3]), "int8")

    expected = np.zeros((2, 5, 2, dim))
    expected[0, :3], expected[1, 3:] = new[0], new[1, :2]
    actual = backend.read_entries(jax.jit(write)(), dim)
    assert_near(np.asarray(actual), expected.swapaxes(1, 2), 0.015)


@each_precision
def test_a_query_is_not_changed_by_other_queries_or_by_hidden_entries(instructions, precision):
    rng, backend = np.random.default_rng(0), backend_of(instructions, precision)
    queries, (keys, values) = normal(rng, 3, 200, 2, 80), normal(rng, 2, 3, 70, 2, 80)
    bias = np.where(rng.random((3, 1, 200, 70)) < 0.7, normal(rng, 3, 2, 200, 70), HIDDEN)
    together = np.asarray(attend(backend, queries, keys, values, bias))
    for token in (0, 77, 199):
        places = np.sort(rng.permutation(150)[:70])
        spread = np.full((2, 3, 150, 2, 80), np.nan, "float32")
        own_bias = np.full((3, 2, 1, 150), HIDDEN, "float32")
        spread[:, :, places], own_bias[..., places] = (keys, values), bias[:, :, [token]]
        alone = attend(backend, queries[:, [token]], *spread, own_bias)
        np.testing.assert_array_equal(alone, together[:, [token]])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_entries_are_written_and_moved_as_xla_does(instructions, precision):
    rng = np.random.default_rng(0)
    old, new = normal(rng, 3, 7, 2, 20), normal(rng, 3, 4, 2, 20)

    @functools.partial(jax.jit, static_argnums=0)
    def run(backend, old):
        first = backend.write_entries(None, old, None, precision)
        second = backend.write_entries(first, new, np.array([0, 5, 9]), precision)
        return first, second, *(backend.empty_entries((5, 2, n, 20), precision) for n in (6, 11))

    def moved(backend):
        first, second, *targets = run(backend, old)
        moves = [(2, 0), (0, 2), (1, 3), (1, 4)]
        return first, *backend.copy_rows(targets, [second, second], moves)

    results = zip(moved(backend_of(instructions)), moved(XlaBackend("gpu")), strict=True)
    for actual, expected in results:
        np.testing.assert_array_equal(np.asarray(actual).view(expected.dtype), expected)


@pytest.mark.parametrize(("vocab", "count"), [(7, 9), (50265, 8)])
def test_picking_matches_a_stable_sort(instructions, vocab, count):
    rng, backend = np.random.default_rng(vocab), backend_of(instructions)
    scores = rng.normal(0, 4, (5, vocab)).round(1).astype("float32")
    normaliser = scipy.special.logsumexp(scores.astype("float64"), axis=-1, keepdims=True)
    np.testing.assert_allclose(backend.log_normaliser(scores), normaliser, rtol=3e-7)
    scores[1, 3:], scores[2] = -np.inf, np.arange(vocab)
    banned = np.stack([scores.argmax(axis=-1), np.full(5, -1), np.full(5, 2)], axis=1)
    end, ids = rng.integers(vocab // 2, vocab + 9, (5, 1)), np.arange(vocab)
    allowed = np.where((ids == banned[..., None]).any(axis=1) | (ids >= end), -np.inf, scores)
    best = np.argsort(-allowed, kind="stable")[:, :count]
    expected = np.take_along_axis(allowed, best, axis=-1)
    values, picked = jax.jit(backend.top_k, static_argnums=1)(scores, count, Bans(banned, end))
    np.testing.assert_array_equal(values, expected)
    np.testing.assert_array_equal(picked, np.where(expected > -np.inf, best, 0))


@pytest.mark.parametrize("kind", ["kernels", "xla", "gpu"])
def test_a_long_list_of_bans_holds_even_if_it_has_all_the_best_ids(kernels, kind):
    rng = np.random.default_rng(0)
    backend = {"kernels": backend_of(kernels), "xla": XlaBackend("cpu"), "gpu": GpuBackend("gpu")}
    scores = normal(rng, 2, 3, 9000)
    scores[..., -1] = 3.5  # The padding must not ban the last id.
    order = np.argsort(-scores[:, :1, :-1], axis=-1)
    bans = Bans(np.where(rng.random(150) < 0.9, order[..., :150], -1), np.array([9000]))
    allowed = np.where((np.arange(9000) == bans.ids[..., None]).any(axis=-2), -np.inf, scores)
    _, picked = jax.jit(backend[kind].top_k, static_argnums=1)(scores, 20, bans)
    np.testing.assert_array_equal(picked, np.argsort(-allowed)[..., :20])
    some = order[..., :200].repeat(3, axis=1)
    np.testing.assert_array_equal(
        bans.apply(np.take_along_axis(scores, some, -1), some),
        np.take_along_axis(allowed, some, -1),
    )


@each_precision
@pytest.mark.parametrize(("tokens", "vocab", "count"), [(3, 7, 9), (110, 700, 8), (2, 9001, 3)])
def test_picking_inside_the_product_gives_the_bits_of_picking_after_it(
    instructions, precision, tokens, vocab, count
):
    rng, backend = np.random.default_rng(vocab), backend_of(instructions, precision)
    # Every row of the matrix comes several times, far apart, so the best scores are ties.
    kinds = rng.integers(0, vocab // 3, vocab)
    matrix, bias = normal(rng, vocab, 40)[kinds], normal(rng, vocab)[kinds]
    weights = packed(backend, [matrix], bias, axes=("vocab", "embed"))
    active = rng.random((2, tokens)) < 0.9
    readout = Readout(normal(rng, 2, tokens, 40), weights, active)
    logits = jax.jit(backend.logits)(readout)
    banned = np.stack([np.argmax(logits, axis=-1), np.full(active.shape, -1)], axis=-1)
    bans = Bans(banned, rng.integers(vocab // 2, vocab + 9, (2, 1, 1)))
    watched = np.append(rng.integers(0, vocab, (2, 1, 4)), np.full((2, 1, 1), vocab - 1), axis=-1)

    @jax.jit
    def read(scores):
        values, ids = backend.top_k(scores, count, bans)
        taken = backend.take(scores, watched), backend.take(scores, ids[..., :1])
        return values, ids, backend.log_normaliser(scores), *taken

    shortlist = jax.jit(backend.shortlist, static_argnums=1)(readout, count, bans, watched)
    for actual, expected in zip(read(shortlist), read(logits), strict=True):
        np.testing.assert_array_equal(actual[active], expected[active])
        assert np.isfinite(actual[~active]).all()
    places, ids = rng.integers(0, tokens, (2, 300)), rng.integers(0, vocab, (2, 300))
    expected = scipy.special.log_softmax(np.float64(logits), axis=-1) * active[..., None]
    np.testing.assert_allclose(
        jax.jit(backend.log_probs)(readout, places, ids),
        expected[[[0], [1]], places, ids],
        atol=1e-5,
    )


def test_the_normaliser_and_the_best_ids_come_from_one_pass(kernels):
    backend, bans = backend_of(kernels), Bans(np.array([3]), np.array([900]))
    pick = jax.jit(lambda x: (backend.log_normaliser(x), backend.top_k(x, 4, bans)))
    program = pick.lower(zeros(2, 1000)).compile().as_text()
    assert program.count(library.target(kernels, "summarise")) == 1


def zeros(*shape, dtype="float32"):
    return np.zeros(shape, dtype)


CACHE, HEADS, BIAS = zeros(2, 3, 5, 4), zeros(2, 1, 3, 4), zeros(2, 3, 1, 5)
MISUSES = {
    "input type": lambda b, w: b.project(zeros(2, 8, dtype="float16"), w),
    "residual": lambda b, w: b.project(zeros(2, 8), w, residual=zeros(1, 6)),
    "activations": lambda b, w: b.project(zeros(2, 8), w, activations=["relu", "relu"]),
    "outputs": lambda b, w: b.project(zeros(2, 8), dataclasses.replace(w, outputs=99)),
    "scales": lambda b, w: b.project(zeros(2, 8), dataclasses.replace(w, scale=None)),
    "bias": lambda b, w: b.project(zeros(2, 8), dataclasses.replace(w, bias=zeros(7))),
    "table": lambda b, w: b.embed(dataclasses.replace(w, inputs=99), zeros(2, dtype="int32")),
    "norm": lambda b, w: b.normalise(zeros(2, 8), Norm(zeros(7), None, 0.1)),
    "key heads": lambda b, w: b.attend(HEADS, CACHE[:, :1], CACHE[:, :1], BIAS, 1),
    "value type": lambda b, w: b.attend(HEADS, CACHE, CACHE.astype("uint16"), BIAS, 1),
    "int8 keys": lambda b, w: b.attend(HEADS, CACHE.astype("i1"), CACHE.astype("u2"), BIAS, 1),
    "bias heads": lambda b, w: b.attend(HEADS, CACHE, CACHE, BIAS[:, :2], 1),
    "bias entries": lambda b, w: b.attend(HEADS, CACHE, CACHE, BIAS[..., :4], 1),
    "cache": lambda b, w: b.write_entries(CACHE[:1], HEADS, zeros(2, dtype="int32"), "float32"),
    "no heads": lambda b, w: b.empty_entries((2, 5), "float32"),
    "logits": lambda b, w: b._call("summarise", [jax.ShapeDtypeStruct((3,), "f")] * 2, zeros(2, 8)),
    "active": lambda b, w: b.log_probs(Readout(zeros(1, 2, 8), w, zeros(1, 2)), *zeros(2, 1, 3)),
    "ends": lambda b, w: b.top_k(zeros(2, 8), 1, Bans(zeros(1, 1), zeros(1, 2))),
}


@pytest.mark.parametrize("misuse", MISUSES)
def test_a_kernel_refuses_arrays_that_do_not_fit(kernels, misuse):
    backend = backend_of(kernels, "int8")
    with pytest.raises(Exception, match="A CPU kernel was given arrays that fail its check"):
        jax.block_until_ready(MISUSES[misuse](backend, packed(backend, zeros(1, 6, 8))))


def test_callers_in_several_threads_get_their_own_products(kernels):
    backend = backend_of(kernels)
    weights, project = packed(backend, np.ones((1, 2048, 64))), jax.jit(backend.project)

    def is_right(value):
        return (np.asarray(project(np.full((3, 64), value, "f"), weights)) == 64 * value).all()

    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(is_right, range(2000)))
