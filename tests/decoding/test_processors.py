"""Users' logits processors against brute force, and the built-in ones against transformers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import t5x_lite
from t5x_lite import decoding
from t5x_lite.constraints import Regex
from t5x_lite.engine import connections
from tests import tiny

CONFIG, NUM_IDS, STEPS = tiny.make_config(), 259, 4
SOURCES, PROMPTS = [[5, 6, 7, 1], [9, 1], [40, 41, 1]], [[], [8, 9], [30]]
BEAMS = {"num_beams": 3, "num_return_sequences": 3, "early_stopping": "never"}


def ban(token, tokens, length, logits):
    return jnp.where(jnp.arange(len(logits)) == token, -jnp.inf, logits)


def no_token_twice_running(tokens, length, logits):
    return ban(jnp.where(length > 0, tokens[length - 1], -1), tokens, length, logits)


@pytest.fixture(scope="module")
def predictor(byte_predictor):
    return byte_predictor()


def generate(predictor, row, *processors, **options):
    options = {"max_new_tokens": STEPS, "allow_unknown": True, **options}
    source, prompt = (rows[row] for rows in (SOURCES, PROMPTS))
    return predictor.generate(source, prompts=prompt, logits_processors=processors, **options)


def brute_force_beams(row, banned):
    allowed = [token for token in range(NUM_IDS) if token != banned]
    finished, live = tiny.beam_search(
        CONFIG, SOURCES[row], PROMPTS[row], STEPS, 3, lambda _: allowed
    )
    live = [(score / tiny.penalty(len(PROMPTS[row]) + STEPS), tokens) for score, tokens in live]
    return [tokens for _, tokens in sorted(finished + live, reverse=True)[:3]]


def brute_force_sample(row, banned, seed):
    """The best token after Gumbel noise is a draw from the distribution."""
    tokens, key = [], jax.random.fold_in(jax.random.wrap_key_data(jnp.uint32([0, seed])), 0)
    while len(tokens) < STEPS and tiny.EOS not in tokens:
        noisy = tiny.log_probs(CONFIG, SOURCES[row], PROMPTS[row] + tokens)[-1]
        noisy += np.asarray(jax.random.gumbel(jax.random.fold_in(key, len(tokens)), noisy.shape))
        noisy[banned] = -np.inf
        tokens.append(int(noisy[:NUM_IDS].argmax()))
    return tokens


@pytest.mark.parametrize("sampling", [False, True], ids=["beams", "samples"])
def test_a_ban_gives_what_brute_force_gives_alone_and_in_a_mixed_batch(predictor, sampling):
    def call(row, banned=None):
        options = {"temperature": 1.0, "seed": row} if sampling else dict(BEAMS)
        options["logits_processors"] = [] if banned is None else [Partial(ban, np.int32(banned))]
        options |= {"max_new_tokens": STEPS, "allow_unknown": True}
        return predictor.calls.generate(SOURCES[row], PROMPTS[row], options)

    def tokens_of(result):
        return [each.tokens for each in result.hypotheses]

    def run(*case):
        alone = call(*case)
        return tokens_of(alone.answer(connections.run(predictor.engine, alone.requests)))

    free = [run(row) for row in range(3)]
    cases = [(row, token) for row in range(3) for token in free[row][0][:2]]
    expected = [
        [brute_force_sample(*case, seed=case[0])] if sampling else brute_force_beams(*case)
        for case in cases
    ]
    assert all(found != free[row] for (row, _), found in zip(cases, expected, strict=True))
    assert [run(*case) for case in cases] == expected
    # Each row of one batch has its own input, prompt and ban. Rows with no ban run beside it.
    calls = [call(*case) for case in [*cases, (0,), (1,), (2,)]]
    before = predictor.stats.decode_steps
    found = connections.run(predictor.engine, [each.requests[0] for each in calls])
    assert predictor.stats.decode_steps - before < len(calls) * STEPS // 2
    assert [tokens_of(each.answer(found)) for each in calls] == expected + free


def test_a_processor_sees_the_prompt_and_the_new_tokens_and_compiles_once(predictor):
    def count_up(step, tokens, length, logits):
        wanted = jnp.where(length > 0, tokens[length - 1] + step, 100)
        return jnp.where(jnp.arange(len(logits)) == wanted, logits, -jnp.inf)

    assert generate(predictor, 1, Partial(count_up, 1)).tokens == [10, 11, 12, 13]
    compilations = predictor.stats.compilations
    assert generate(predictor, 1, Partial(count_up, 5)).tokens == [14, 19, 24, 29]
    assert generate(predictor, 0, Partial(count_up, 2)).tokens == [100, 102, 104, 106]
    assert predictor.stats.compilations == compilations


def test_a_processor_goes_with_constraints_and_drafts(predictor):
    options = {"constraint": Regex("[ab]{4}"), "max_new_tokens": 5, "draft": "aaaa"}
    result = generate(predictor, 0, no_token_twice_running, **options)
    assert result.text in ("abab", "baba")


def branches_on_a_value(tokens, length, logits):
    return logits if length > 0 else -logits


class Changeable:
    def __call__(self, tokens, length, logits):
        return logits


def drops_an_id(tokens, length, logits):
    return logits[1:]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches_on_a_value, "branches_on_a_value cannot be traced"),
        (drops_an_id, r"drops_an_id returns float32\[263\]. Return float\[264\]"),
        (functools.partial(ban, 1, 2), "ban cannot be traced"),
        (Partial(ban, 2**40), "ban is bound to 1099511627776"),
        (Changeable(), "Changeable is an object"),
        (Partial(Changeable().__call__), "Changeable.__call__ is an object or a method"),
        (Partial(ban, "a word"), "ban is bound to 'a word'"),
        (lambda tokens, length, logits: None, "<lambda> returns None"),
        (3, "give a list of functions"),
    ],
)
def test_a_bad_processor_is_named_and_fails_only_its_own_call(predictor, function, message):
    stream = predictor.stream(SOURCES[0], max_new_tokens=STEPS, allow_unknown=True)
    with pytest.raises(t5x_lite.Error, match=message):
        generate(predictor, 0, no_token_twice_running, function)
    assert "".join(stream) == generate(predictor, 0).completion


def test_the_array_interface_takes_processors_under_jit():
    model, batch = tiny.make_model(CONFIG), tiny.make_batch(SOURCES[:1], [[]], STEPS)
    model.decode_fn = decoding.temperature_sample

    @jax.jit
    def predict(banned):
        search = {"logits_processors": [Partial(ban, banned)]}
        return model.predict_batch_with_aux(tiny.random_params(CONFIG), batch, None, search)[0]

    first, second = tiny.log_probs(CONFIG, SOURCES[0], [])[0].argsort()[::-1][:2]
    assert (predict(first)[0, 0], predict(second)[0, 0]) == (second, first)


@pytest.fixture(scope="module")
def peer(byte_folder):
    import transformers

    model = transformers.T5ForConditionalGeneration.from_pretrained(byte_folder)
    model.generation_config.use_cache = False  # Its cache has only as many layers as the encoder.
    return model


@pytest.mark.parametrize("beams", [1, 3])
def test_sequence_bias_gives_what_transformers_gives(predictor, peer, beams):
    import torch

    options = {"num_beams": beams, "max_new_tokens": 6, "repetition_penalty": 1.3}
    options |= {"length_penalty": 1.0} if beams > 1 else {}
    for source in SOURCES:
        free = predictor.generate(source, allow_unknown=True, **options).tokens
        biases = {(free[0],): -9.0, (77,): 7.0, (77, 78): 12.0, (77, 78, 79): 14.0, (0, 50): 3.0}
        inputs, without_text = torch.tensor([source]), list(range(NUM_IDS, CONFIG.vocab_size))
        expected = peer.generate(
            inputs, sequence_bias=biases, suppress_tokens=without_text, **options
        )
        found = predictor.generate(source, sequence_bias=biases, allow_unknown=True, **options)
        assert found.tokens == expected[0, 1:].tolist() != free
    with pytest.raises(t5x_lite.Error, match=r"sequence_bias\. It has the id 999"):
        predictor.generate(source, sequence_bias=[[[999], 1.0]])


@pytest.mark.parametrize(("min_p", "top_p"), [(0.05, 1.0), (0.3, 1.0), (0.05, 0.6)])
def test_min_p_samples_from_the_tokens_that_transformers_keeps(predictor, min_p, top_p):
    import torch
    from transformers import MinPLogitsWarper, TopPLogitsWarper

    scores = torch.tensor(tiny.log_probs(CONFIG, SOURCES[0], [])[:, :NUM_IDS] / 0.8)
    scores = MinPLogitsWarper(min_p)(None, TopPLogitsWarper(top_p)(None, scores))[0]
    options = {"temperature": 0.8, "min_p": min_p, "top_p": top_p, "max_new_tokens": 1, "seed": 0}
    samples = generate(predictor, 0, num_return_sequences=600, **options).hypotheses
    shares = np.bincount([each.tokens[0] for each in samples], minlength=NUM_IDS) / len(samples)
    assert np.array_equal(shares > 0, scores.isfinite()) and 1 < (shares > 0).sum() < 50
    assert shares == pytest.approx(scores.softmax(0).numpy(), abs=0.06)
