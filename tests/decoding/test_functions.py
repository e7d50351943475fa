"""The searches on a caller's own model: a table of next-token logits, with a cache that counts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import t5x_lite
from t5x_lite.backends.base import Bans
from t5x_lite.backends.selection import top_k
from t5x_lite.decoding import beam_search, temperature_sample
from t5x_lite.search.processors.truncation import keep_best

TABLE = np.random.default_rng(3).normal(size=(6, 6)).astype("float32") * 1.5


def from_table(table):
    return lambda state: (jnp.asarray(table)[state.cur_token[:, 0]], state.cache)


def draw(count=4000, **options):
    tokens, scores = temperature_sample(
        np.zeros((count // 4, 1), int), {}, from_table(TABLE), 1, jax.random.key(0), 4, **options
    )
    return np.asarray(tokens).ravel(), np.asarray(scores).ravel()


def cut(logits, temperature=1.0, topk=0, topp=0.0):
    order = np.argsort(-logits)[: topk or None]
    probabilities = scipy.special.softmax(logits[order] / temperature)
    if topp:
        probabilities[np.cumsum(probabilities) - probabilities >= topp] = 0
    expected = np.zeros(len(logits))
    expected[order] = probabilities / probabilities.sum()
    return expected


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 2.0, "topk": 0},
        {"temperature": 3.0, "topk": 3},
        {"temperature": 3.0, "topp": 0.8},
        {"temperature": 4.0, "topk": 4, "topp": 0.7},
    ],
)
def test_samples_and_their_scores_follow_the_cut_distribution(options):
    tokens, scores = draw(**options)
    expected = cut(TABLE[0], **options)
    np.testing.assert_allclose(np.bincount(tokens, minlength=6) / 4000, expected, atol=0.03)
    np.testing.assert_allclose(scores, np.log(expected[tokens]), atol=1e-4)
    assert (np.diff(scores.reshape(-1, 4)) >= 0).all()


def test_sampling_is_greedy_until_told_otherwise():
    tokens, scores = draw(8, rescale_log_probs=False)
    assert set(tokens) == {TABLE[0].argmax()}
    np.testing.assert_allclose(scores, scipy.special.log_softmax(TABLE[0]).max(), rtol=1e-5)


def test_each_row_has_its_own_limit_and_a_generated_zero_is_a_token():
    table = np.full((3, 3), -np.inf, "float32")
    table[0, 2] = table[2, 0] = 0
    tokens, scores = temperature_sample(
        np.zeros((2, 8), int),
        {},
        from_table(table),
        1,
        max_decode_steps=np.array([3, 9]),
        max_decode_steps_hard_limit=5,
    )
    assert tokens[:, 0].tolist() == [[2, 0, 2, 0, 0, 0, 0, 0], [2, 0, 2, 0, 2, 0, 0, 0]]
    assert scores.tolist() == [[0], [0]]


def test_logits_of_minus_infinity_are_never_chosen():
    table = np.full((4, 4), -np.inf, "float32")
    table[0, 2] = table[2, 1] = table[2, 3] = 0
    tokens, scores = beam_search(np.zeros((1, 4), int), {}, from_table(table), 1, 3, alpha=0)
    assert tokens[0].tolist() == [[0, 0, 0, 0], [0, 0, 0, 0], [2, 1, 0, 0]]
    np.testing.assert_allclose(scores[0], [-1e7, -1e7, np.log(0.5)], rtol=1e-5)


@pytest.mark.parametrize("offset", [0, 1])
def test_the_callback_sees_absolute_positions_the_prompt_and_its_own_beams_cache(offset):
    inputs, lengths = np.array([[0, 3, 4, 0, 0, 0], [0, 0, 0, 0, 0, 0]]), np.array([2, 0])
    checks = []

    def tokens_to_logits(state):
        fed = state.cache["sum"].ravel() + state.cur_token[:, 0]
        current = jnp.take_along_axis(state.sequences, state.cur_index[:, None], 1)
        agrees = (fed == state.sequences.sum(axis=1)) & (current == state.cur_token)[:, 0]
        jax.debug.callback(lambda x: checks.append(x.all()), agrees | (state.cache["steps"] > 3))
        cache = {"sum": fed.reshape(state.cache["sum"].shape), "steps": state.cache["steps"] + 1}
        return jnp.asarray(TABLE)[state.cur_token[:, 0]].at[:, 1].set(-jnp.inf), cache

    cache = {"sum": np.array([3, 0]).reshape((1,) * offset + (2,)), "steps": np.array(0)}
    beam_search(inputs, cache, tokens_to_logits, 1, 3, cache_offset=offset, initial_index=lengths)
    jax.effects_barrier()
    assert checks == [True] * 6


@pytest.mark.parametrize("options", [{"min_log_prob": -2.5}, {"max_decode_len": 5}])
def test_rows_stop_on_their_own(options):
    inputs = np.array([[0, 3, 4, 2, 0, 0, 0, 0], [0] * 8, [0, 5, 0, 0, 0, 0, 0, 0]])
    together = beam_search(inputs, {}, from_table(TABLE), 1, 2, **options)
    assert together[0].shape == (3, 2, options.get("max_decode_len", 8))
    for row in range(3):
        alone = beam_search(inputs[row : row + 1], {}, from_table(TABLE), 1, 2, **options)
        np.testing.assert_array_equal(together[0][row], alone[0][0])
        np.testing.assert_allclose(together[1][row], alone[1][0], rtol=1e-6)


def test_a_state_callback_changes_what_the_model_sees():
    def always_three(state):
        return state.replace(cur_token=jnp.full_like(state.cur_token, 3))

    table = 5 * np.roll(np.eye(6, dtype="float32"), 1, axis=1)
    tokens, _ = temperature_sample(
        np.zeros((1, 3), int), {}, from_table(table), 1, state_callback_fn=always_three
    )
    assert tokens.tolist() == [[[4, 4, 4]]]


@pytest.mark.parametrize("options", [{"temperature": np.nan}, {"topp": 1.5}, {"topk": -1}])
def test_bad_sampling_options_are_named(options):
    with pytest.raises(t5x_lite.Error, match=next(iter(options))):
        draw(4, **options)


@pytest.mark.parametrize(("vocab", "count"), [(32128, 8), (5000, 1), (5, 8)])
def test_selection_agrees_with_sorting(vocab, count):
    scores = np.random.default_rng(vocab).normal(size=(3, vocab)).astype("float32")
    scores[1, -count:] += 9
    expected = np.argsort(-scores)[:, :count]
    no_bans = Bans(np.array([-1]), np.array([vocab]))
    _, ids = jax.jit(lambda scores: top_k(scores, count, no_bans))(scores)
    np.testing.assert_array_equal(ids, expected)
    kept = jax.jit(keep_best)(scores, 1.0, jnp.full(3, count))
    assert [np.flatnonzero(row).tolist() for row in kept] == np.sort(expected).tolist()
