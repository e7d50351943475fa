import functools
import itertools

import gin
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t5x_lite
from t5x_lite import decoding
from t5x_lite.models import DecoderParams, prefill
from t5x_lite.network import Transformer
from tests import tiny

CONFIG = tiny.make_config()
PARAMS = tiny.random_params(CONFIG)
RNG = np.random.default_rng(0)
INPUTS = [[*RNG.integers(3, 259, length), 1] for length in (3, 11, 1, 7)]
LONG = RNG.integers(3, 259, 150).tolist()
RAGGED = [LONG[:length] for length in (0, 1, 5, 40)]
CALLS = []


class CountingTransformer(Transformer):
    """Notes (rows, tokens, cache entries) whenever the decoder really runs."""

    def decode(self, tokens, cache, placement, **options):
        shape = (*tokens.shape, cache.capacity)
        jax.debug.callback(lambda: CALLS.append(shape), ordered=True)
        return super().decode(tokens, cache, placement, **options)


def predict(model, batch, **options):
    options = {"prompt_with_targets": True, "return_all_decodes": True, **options}
    tokens, aux = model.predict_batch_with_aux(PARAMS, batch, **options)
    return np.asarray(tokens), np.asarray(aux["scores"])


def decoder_calls(batch, decoder_params, num_decodes=3, **model_options):
    CALLS.clear()
    model = tiny.make_model(CONFIG, CountingTransformer, **model_options)
    predict(model, batch, num_decodes=num_decodes, decoder_params=decoder_params)
    jax.effects_barrier()
    return list(CALLS)


def own_search(alpha=0.5, **keywords):
    """Registering `beam_search` itself would take its name from the jobs' tests."""
    return decoding.beam_search(alpha=alpha, **keywords)


def assert_same(first, second):
    np.testing.assert_array_equal(first[0], second[0])
    np.testing.assert_allclose(first[1], second[1], rtol=1e-4)


@pytest.mark.parametrize("length", [0, 1, 6, 7, 8, 14, 15, 40])
def test_a_prompt_costs_one_call_for_each_chunk_and_no_steps(length):
    batch = tiny.make_batch(INPUTS[:2], [LONG[:length], LONG[: length // 2]], 48)
    calls = decoder_calls(batch, {"max_decode_step": 1}, prefill_chunk_size=7)
    assert [call[:2] for call in calls] == [(2, 7)] * -(-length // 7) + [(2, 3)]


@pytest.mark.parametrize(
    "decode_fn",
    [
        functools.partial(decoding.beam_search, alpha=0.5),
        lambda **keywords: decoding.beam_search(**keywords),
        gin.configurable(own_search),
    ],
    ids=["partial", "lambda", "gin"],
)
def test_a_wrapped_search_still_prefills_and_shares_the_cache(decode_fn):
    batch = tiny.make_batch(INPUTS[:2], [LONG[:40], LONG[:9]], 48)
    calls = decoder_calls(batch, {"max_decode_step": 2}, decode_fn=decode_fn)
    assert [call[:2] for call in calls] == [(2, 48), (2, 3), (2, 3)]


def test_a_generous_width_is_not_attended_to_until_it_is_used():
    def never_ending(logits, state):
        return logits.at[:, tiny.EOS].set(-jnp.inf)

    calls = decoder_calls(
        tiny.make_batch(INPUTS[:1], [LONG[:10]], 1024),
        {"max_decode_steps": 8, "logit_callback_fn": never_ending},
        num_decodes=1,
        decode_fn=decoding.temperature_sample,
        prefill_chunk_size=4,
        prefill_buckets=[8, 12, 8],
        decode_buckets=[16, 5000, 64],
    )
    assert calls == [(1, 4, 8)] * 2 + [(1, 4, 12)] + [(1, 1, 16)] * 6 + [(1, 1, 64)] * 2


@pytest.mark.parametrize("chunk_size", [1, 7, 64, 149, 150, 151])
def test_any_chunk_size_gives_the_logits_of_an_uncached_pass(chunk_size):
    seen = {}

    def first_step(inputs, cache, tokens_to_logits, initial_index, **_):
        token = inputs[jnp.arange(2), initial_index][:, None]
        state = decoding.DecodingState(initial_index, inputs, token, cache)
        seen["logits"], _ = jax.jit(lambda state: tokens_to_logits(state))(state)
        return inputs[:, None], jnp.zeros((2, 1))

    prompts = [LONG, LONG[:64]]
    model = tiny.make_model(
        CONFIG, decode_fn=first_step, prefill_chunk_size=chunk_size, prefill_buckets=[]
    )
    predict(model, tiny.make_batch(INPUTS[:2], prompts, 160))
    expected = [tiny.log_probs(CONFIG, *row)[-1] for row in zip(INPUTS, prompts, strict=False)]
    np.testing.assert_allclose(jax.nn.log_softmax(seen["logits"]), expected, atol=1e-4)


def test_chunked_prefill_needs_memory_in_proportion_to_the_prompt():
    def working_memory(width, chunk_size):
        module, tokens = Transformer(CONFIG), jnp.ones((1, width), jnp.int32)
        cache = jax.eval_shape(module.bind({"params": PARAMS}).encode, tokens[:, :8], tokens[:, :8])
        lowered = prefill.prefill.lower(
            module, PARAMS, cache, tokens, tokens[:, 0], chunk_size=chunk_size, context_buckets=()
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert working_memory(4096, 64) < 4.5 * working_memory(1024, 64)
    assert working_memory(4096, 64) < working_memory(4096, 4096) / 20


def test_ragged_prompts_match_solo_runs_of_a_plain_search():
    model = tiny.make_model(CONFIG, prefill_chunk_size=16, decode_buckets=[4, 16])
    tokens, scores = predict(model, tiny.make_batch(INPUTS, RAGGED, 44), num_decodes=3)
    for row, (source, prompt) in enumerate(zip(INPUTS, RAGGED, strict=True)):
        finished, live = tiny.beam_search(CONFIG, source, prompt, 44 - len(prompt), 3)
        found = (finished or live)[::-1]
        spare = 3 - len(found)
        expected = tiny.pad([[]] * spare + [prompt + new for _, new in found], 44)
        assert_same((tokens[row], scores[row]), (expected, [-1e7] * spare + [s for s, _ in found]))


@pytest.mark.parametrize("seed", range(3))
def test_a_beam_as_wide_as_the_space_finds_what_brute_force_finds(seed):
    config, rng = tiny.make_config(4), np.random.default_rng(seed)
    source, prompt = rng.integers(1, 4, 5).tolist(), rng.integers(2, 4, 2).tolist()
    endings = [[*body, 1] for n in range(4) for body in itertools.product((0, 2, 3), repeat=n)]
    scored = sorted(
        (tiny.token_log_probs(config, source, prompt, new).sum() / tiny.penalty(2 + len(new)), new)
        for new in endings
    )
    tokens, aux = tiny.make_model(config).predict_batch_with_aux(
        tiny.random_params(config),
        tiny.make_batch([source], [prompt], 6),
        num_decodes=108,
        return_all_decodes=True,
        prompt_with_targets=True,
    )
    expected = tiny.pad([prompt + new for _, new in scored], 6), [score for score, _ in scored]
    assert_same((tokens[0, -40:], aux["scores"][0, -40:]), expected)
    assert not tokens[0, :-40].any() and (aux["scores"][0, :-40] == -1e7).all()


@pytest.mark.parametrize("search", [decoding.beam_search, decoding.temperature_sample])
@pytest.mark.parametrize("replay", [False, True])
def test_a_callers_own_callback_on_the_plain_cache_agrees_with_the_shared_one(search, replay):
    def own(tokens_to_logits, cache, initial_index, **keywords):
        assert {len(leaf) for leaf in jax.tree.leaves(cache)} == {4}
        return search(
            tokens_to_logits=lambda state: tokens_to_logits(state),
            cache=cache,
            initial_index=None if replay else initial_index,
            **keywords,
        )

    batch = tiny.make_batch(INPUTS, RAGGED, 44)
    sampling = {"topk": 0} if search is decoding.temperature_sample else {}
    options = {"num_decodes": 3, "rng": jax.random.key(1), "decoder_params": sampling}
    assert_same(
        predict(tiny.make_model(CONFIG, decode_fn=own), batch, **options),
        predict(tiny.make_model(CONFIG, decode_fn=search), batch, **options),
    )


def test_a_prompt_that_fills_the_width_gets_one_token_and_loses_its_eos():
    model = tiny.make_model(CONFIG, decode_fn=decoding.temperature_sample)
    prompts = [LONG[:5], [*LONG[:2], 1, 0, 0], [LONG[0], 1, LONG[1]]]
    tokens, _ = predict(model, tiny.make_batch(INPUTS[:1] * 3, prompts, 6))
    rows = [p + tiny.greedy(CONFIG, INPUTS[0], p, 6 - len(p)) for p in (LONG[:5], *[LONG[:2]] * 2)]
    np.testing.assert_array_equal(tokens[:, 0], tiny.pad(rows, 6))


def test_defaults_apply_prompts_are_opt_in_and_arguments_are_left_alone():
    model = tiny.make_model(CONFIG, default_decoder_params=DecoderParams(True, 2))
    keywords = {"alpha": 0.6}
    prompted, _ = model.predict_batch_with_aux(
        PARAMS, tiny.make_batch(INPUTS, RAGGED, 44), jax.random.key(0), keywords
    )
    bare = model.predict_batch(PARAMS, tiny.make_batch(INPUTS, [[]] * 4, 44))
    assert bare.shape == (4, 2, 44) and keywords == {"alpha": 0.6}
    np.testing.assert_array_equal(prompted, bare)


def test_decoder_features_of_different_widths_are_refused():
    batch = {**tiny.make_batch(INPUTS[:1], [[]], 1), "decoder_target_tokens": [[5, 6, 1]]}
    with pytest.raises(t5x_lite.Error, match="one shape"):
        tiny.make_model(CONFIG).score_batch(PARAMS, batch)


def test_scores_are_those_of_the_plain_network():
    targets = [[*prompt, 1] for prompt in RAGGED]
    batch = {**tiny.make_batch(INPUTS, RAGGED, 44), "decoder_target_tokens": tiny.pad(targets, 44)}
    scores, extra = tiny.make_model(CONFIG).score_batch(PARAMS, batch, return_intermediates=True)
    rows = [tiny.token_log_probs(CONFIG, s, [], t) for s, t in zip(INPUTS, targets, strict=True)]
    np.testing.assert_allclose(scores, [row.sum() for row in rows], rtol=1e-5)
    np.testing.assert_allclose(extra["decoder"]["token_scores"][0][3, :41], rows[3], atol=1e-4)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("search", [decoding.beam_search, decoding.temperature_sample])
def test_prediction_lowers_for_accelerators_in_true_float32(platform, search):
    method = functools.partial(
        tiny.make_model(CONFIG, decode_fn=search).predict_batch_with_aux,
        num_decodes=2,
        prompt_with_targets=True,
        decoder_params={"constraint": t5x_lite.constraints.Choices(["yes", "no"])},
    )
    export = jax.export.export(jax.jit(method), platforms=[platform])
    text = export(PARAMS, tiny.make_batch(INPUTS, RAGGED, 44)).mlir_module()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)
    assert "callback" not in text.replace("callbacks.py", "")


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"encoder_input_tokens": np.array([[264]])}, {}, "id 264"),
        ({"decoder_input_tokens": np.array([[0, -1]])}, {}, "id -1"),
        ({"decoder_input_tokens": np.zeros((2, 4), int)}, {}, "same batch"),
        ({"encoder_input_tokens": [[1.0]]}, {}, "integers"),
        ({}, {"decoder_params": {"alpha": "x"}}, "alpha is x"),
        ({}, {"decoder_params": {"max_decode_len": "x"}}, "max_decode_len is 'x'"),
        ({}, {"decoder_params": {"max_decode_step": "x"}}, "max_decode_step is x"),
        ({}, {"decoder_params": {"min_log_prob": "x"}}, "min_log_prob is x"),
        ({}, {"num_decodes": 0}, "num_decodes is 0"),
        ({}, {"decoder_params": {"max_decode_len": 9}}, "max_decode_len is 9.*8 wide"),
        ({}, {"decoder_params": {"alpha": float("nan")}}, "alpha is nan"),
        ({}, {"decoder_params": {"constraint": "yes"}}, "t5x_lite.constraints"),
    ],
)
def test_bad_arrays_and_options_are_named(changes, options, message):
    batch = tiny.make_batch(INPUTS[:1], [[]], 8) | changes
    with pytest.raises(t5x_lite.Error, match=message):
        tiny.make_model(CONFIG).predict_batch_with_aux(PARAMS, batch, **options)
