"""Constrained searches on the byte model, against enumeration and against masking first."""

import collections
import functools
import json

import jax
import numpy as np
import pytest

from t5x_lite import decoding
from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import Choices, Gbnf, JsonSchema, Regex
from t5x_lite.search.processors import grammar_runs
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny
from tests.decoding.test_functions import cut
from tests.masking import masking_first

CONFIG = tiny.make_config()
SOURCE = [40, 90, 77, 1]
WORDS = ["a", "ab", "abc", "b", "ba", "bd", "ca", "cb", "d", "ec"]
SAME_LANGUAGE = [Choices(WORDS), Gbnf("root ::= " + " | ".join(f'"{word}"' for word in WORDS))]
SEQUENCES = [[*(byte + 3 for byte in word.encode()), 1] for word in WORDS]
each_engine = pytest.mark.parametrize("constraint", SAME_LANGUAGE, ids=["device", "host"])


def allowed(tokens):
    return sorted({each[len(tokens)] for each in SEQUENCES if each[: len(tokens)] == tokens})


@pytest.fixture(scope="module")
def predictor(byte_predictor):
    """With few shapes, since each is compiled."""
    return byte_predictor(
        max_length=32, max_batch_size=8, decode_buckets=[32], prefix_cache_bytes=0
    )


@each_engine
@pytest.mark.parametrize("cuts", [{}, {"top_k": 2}, {"top_p": 0.7}])
def test_sampled_frequencies_match_the_masked_distribution(predictor, constraint, cuts):
    def probability(sequence):
        product, rows = 1.0, tiny.log_probs(CONFIG, SOURCE, sequence)
        for step, token in enumerate(sequence):
            ids = allowed(sequence[:step])
            chances = cut(rows[step, ids], 3.0, cuts.get("top_k", 0), cuts.get("top_p", 0))
            product *= chances[ids.index(token)]
        return product

    result = predictor.generate(
        SOURCE, constraint=constraint, temperature=3.0, seed=0, num_return_sequences=1024, **cuts
    )
    counts = collections.Counter(each.text for each in result.hypotheses)
    assert counts.keys() <= set(WORDS)
    expected = [probability(sequence) for sequence in SEQUENCES]
    np.testing.assert_allclose([counts[word] / 1024 for word in WORDS], expected, atol=0.05)


@each_engine
@pytest.mark.parametrize("prompt", [[], [50, 60]])
def test_constrained_beams_equal_a_plain_search_that_masks_every_step(
    predictor, constraint, prompt
):
    result = predictor.generate(
        SOURCE, prompts=prompt, constraint=constraint, num_beams=3, num_return_sequences=3
    )
    # After a prompt, a grammar allows one space that it does not see.
    spaced = [[35, *each] for each in SEQUENCES] if prompt and isinstance(constraint, Gbnf) else []

    def next_ids(tokens):
        return {s[len(tokens)] for s in SEQUENCES + spaced if s[: len(tokens)] == tokens}

    expected, _ = tiny.beam_search(CONFIG, SOURCE, prompt, 6, 3, next_ids)
    assert [each.tokens for each in result.hypotheses] == [tokens for _, tokens in expected]
    np.testing.assert_allclose([h.score for h in result.hypotheses], [s for s, _ in expected], 1e-4)


@pytest.mark.parametrize("search", [{}, {"temperature": 1.0, "seed": 5}, {"num_beams": 3}])
def test_masks_are_computed_only_on_rejection_and_change_nothing(predictor, search):
    def run():
        before = predictor.stats
        inputs = [[token, 1] for token in range(10, 18)]
        results = predictor.generate(inputs, constraint=Gbnf("root ::= [ -~é]{4,12}"), **search)
        after = predictor.stats
        masks = after.grammar_masks - before.grammar_masks
        rejections = after.grammar_rejections - before.grammar_rejections
        return [result.tokens for result in results], masks, rejections

    tokens, masks, rejections = run()
    with masking_first():
        expected, every_step, _ = run()
    assert tokens == expected
    assert 0 < masks == rejections < 0.9 * every_step


@pytest.mark.parametrize("search", [{"temperature": 2.0, "seed": 0}, {"num_beams": 4}], ids=str)
def test_a_small_regex_needs_no_host_call_for_the_same_tokens(flan_predictor, monkeypatch, search):
    regexes = [Regex(each) for each in (r"\d{4}-\d\d", "(Das|Ein) Haus( ist){1,2}[.!]?", "[ä-ü]+x")]
    options = {
        **search,
        "num_return_sequences": search.get("num_beams", 1),
        "max_new_tokens": 9,
        "constraint": regexes * 2,
    }
    options["prompts"] = [""] * 3 + ["So", "So ", "So"]
    before = flan_predictor.stats.grammar_checks
    on_device = flan_predictor.generate(["Hello"] * 6, **options)
    assert flan_predictor.stats.grammar_checks == before
    monkeypatch.setattr(Regex, "guide", lambda self, start, num_beams: self.start(start))
    on_host = flan_predictor.generate(["Hello"] * 6, **options)
    assert flan_predictor.stats.grammar_checks > before
    for ours, hosts in zip(on_device, on_host, strict=True):
        assert [h.tokens for h in ours.hypotheses] == [h.tokens for h in hosts.hypotheses]


def test_a_model_that_obeys_anyway_costs_no_mask(flan_predictor):
    before = flan_predictor.stats
    source = "translate English to German: The house is small."
    result = flan_predictor.generate(source, constraint=Regex(r"[A-Za-z ]+\."))
    after = flan_predictor.stats
    assert result.finish_reason == "eos"
    assert after.grammar_checks - before.grammar_checks == len(result.tokens)
    assert after.grammar_masks == before.grammar_masks


@pytest.mark.parametrize("num_beams", [1, 3])
def test_mixed_constraints_dead_ends_and_limits_leave_each_other_alone(predictor, num_beams):
    schema = JsonSchema({"type": "array", "items": {"type": "integer"}})
    options = {
        "constraint": [
            None,
            *SAME_LANGUAGE,
            Choices(["xyz"]),
            schema,
            *SAME_LANGUAGE,
            Regex("x+y"),
        ],
        "min_new_tokens": [0, 0, 0, 0, 0, 5, 5, 0],
        "max_new_tokens": [9, 9, 9, 2, 12, 9, 9, 2],
    }
    together = predictor.generate([SOURCE] * 8, num_beams=num_beams, **options)
    reasons = [result.finish_reason for result in together[1:]]
    assert reasons == ["eos", "eos", "length", "eos", "dead_end", "dead_end", "length"]
    assert isinstance(json.loads(together[4].text), list)
    for row, result in enumerate(together):
        own = {name: values[row] for name, values in options.items()}
        alone = predictor.generate([SOURCE] * 8, num_beams=num_beams, **own)[0]
        assert (alone.tokens, alone.finish_reason) == (result.tokens, result.finish_reason)
    assert not grammar_runs._runs


@each_engine
@pytest.mark.parametrize("search", [decoding.beam_search, decoding.temperature_sample])
def test_constraints_work_on_arrays_under_jit(constraint, search):
    predict = functools.partial(
        tiny.make_model(CONFIG, decode_fn=search).predict_batch_with_aux,
        decoder_params={"constraint": constraint},
        prompt_with_targets=True,
    )
    jitted = jax.jit(predict)
    for prompts in ([[], [50, 60]], [[70], []]):
        tokens, _ = jitted(tiny.random_params(CONFIG), tiny.make_batch([SOURCE] * 2, prompts, 8))
        for row, prompt in zip(tokens.tolist(), prompts, strict=True):
            new = row[len(prompt) : row.index(1) + 1]
            assert row[: len(prompt)] == prompt
            assert new in SEQUENCES or (prompt and new[0] == 35 and new[1:] in SEQUENCES)
            if not prompt and search is decoding.beam_search:
                assert new == tiny.beam_search(CONFIG, SOURCE, [], 8, 1, allowed)[0][0][1]
    jax.effects_barrier()
    assert not grammar_runs._runs


def sample_evenly(inputs, constraint):
    def tokens_to_logits(state):
        return np.zeros((len(state.cur_token), 264), "float32"), {}

    return decoding.temperature_sample(
        inputs, {}, tokens_to_logits, 1, constraint=constraint, vocabulary=ByteVocabulary()
    )


def test_several_processes_refuse_a_grammar_by_name_and_take_choices(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ConstraintError, match=r"Gbnf .*several processes.*Choices"):
        sample_evenly(np.zeros((1, 2), int), Gbnf('root ::= "a"'))
    tokens, _ = sample_evenly(np.zeros((1, 2), int), Choices(["a"]))
    assert tokens.tolist() == [[[100, 1]]]


def test_exporting_a_grammar_fails_with_the_error_that_the_manual_quotes():
    search = jax.jit(functools.partial(sample_evenly, constraint=Gbnf('root ::= "a"')))
    with pytest.raises(NotImplementedError, match="serialization of host_callbacks"):
        jax.export.export(search)(np.zeros((1, 2), "int32"))
    small = jax.jit(functools.partial(sample_evenly, constraint=Regex("a|b")))
    assert jax.export.export(small)(np.zeros((1, 2), "int32")).out_avals[0].shape == (1, 1, 2)


def test_samples_that_ended_rank_above_those_that_were_cut_off():
    tokens, _ = decoding.temperature_sample(
        np.zeros((1, 2), int),
        {},
        lambda state: (np.zeros((16, 264), "float32") - 9 * (np.arange(264) == 1), {}),
        1,
        num_decodes=16,
        topk=0,
        rescale_log_probs=False,
        constraint=Choices(["a", "bbb"]),
        vocabulary=ByteVocabulary(),
    )
    ended = (tokens[0, :, 1] == 1).tolist()
    assert ended == sorted(ended) and 0 < sum(ended) < 16
