"""Every family against transformers, and every feature on every family."""

import functools
import json
import re

import jax
import numpy as np
import pytest

import t5x_lite
from t5x_lite.constraints import Choices, JsonSchema, Regex
from tests.families.table import FAMILIES, POSITIONS, saved, slow_except

TEXTS = ["The small house stands near a river.", "good weather"]
PROMPT = "Das kleine"
every_family = pytest.mark.parametrize("name", FAMILIES, scope="module")
# Features compile many programs, so a quick run takes one family for each way to start the decoder.
QUICK = ("bart", "mbart", "marian", "nllb", "madlad")
some_families = pytest.mark.parametrize("name", slow_except(*QUICK), scope="module")


@functools.cache
def load(name, **options):
    """Each size has one bucket, so that few programs are compiled."""
    limits = {"max_input_tokens": 32, "max_length": 32, "prefill_chunk_size": 4}
    folder = saved(name).folder
    return t5x_lite.Predictor.from_pretrained(folder, defaults="model", **limits, **options)


def target_ids(model, text):
    return model.tokenizer(text_target=text, add_special_tokens=False).input_ids


def peer_tokens(model, text, prompt, **options):
    import torch

    start, *forced = model.first_ids
    given = [*model.first_ids, *prompt] if prompt else [start]
    rows = model.peer.generate(
        torch.tensor([model.tokenizer(text).input_ids]),
        decoder_input_ids=torch.tensor([given]),
        decoder_start_token_id=start,
        forced_bos_token_id=forced[0] if forced else None,
        **options,
    )
    return rows[0, len(given) :].tolist()


@every_family
def test_logits_are_those_of_transformers(name):
    import torch

    model = saved(name)
    ours, params = t5x_lite.load(model.folder)
    inputs = model.tokenizer(TEXTS, padding=True, return_tensors="pt")
    outputs = torch.tensor([[*model.first_ids, *range(20, 30)]] * 2)
    expected = model.peer(**inputs, decoder_input_ids=outputs).logits.detach()
    logits = jax.jit(ours.module.apply)(
        {"params": params}, inputs.input_ids.numpy(), outputs.numpy()
    )
    np.testing.assert_allclose(logits, expected, atol=1e-4)
    shapes = jax.eval_shape(ours.init_params, jax.random.key(0))
    assert jax.tree.map(np.shape, shapes) == jax.tree.map(np.shape, params)


@pytest.mark.parametrize("search", [{}, {"num_beams": 1}, {"length_penalty": 2.0}])
@every_family
def test_outputs_are_those_of_transformers(name, search):
    model, predictor = saved(name), load(name)
    assert predictor.vocabulary.encode(PROMPT) == target_ids(model, PROMPT)
    options = search | {"max_new_tokens": 12}
    for prompt in ("", PROMPT):
        results = predictor.generate(
            TEXTS, prompts=prompt, allow_unknown=True, **model.options, **options
        )
        for text, result in zip(TEXTS, results, strict=True):
            assert result.tokens == peer_tokens(model, text, target_ids(model, prompt), **options)
            assert not re.search(r"</?s>|<pad>|de_DE|deu_Latn|__de__", result.text)


@some_families
def test_steering_streams_and_scores_work(name):
    predictor = load(name)
    options = saved(name).options | {"num_beams": 1, "max_new_tokens": 20}
    schema = {"type": "array", "items": {"type": "boolean"}, "minItems": 1}
    constraints = [Choices(["ja", "nein"]), Regex("Haus [0-9]{2}"), JsonSchema(schema), None]
    before = predictor.stats.prefix_cache_tokens
    for _ in range(2):
        label, house, flags, healed = predictor.generate(
            [TEXTS[0]] * 4,
            prompts=["", "", "", "Das kleine Hau"],
            constraint=constraints,
            heal_prompt=True,
            temperature=1.0,
            seed=0,
            **options,
        )
    assert predictor.stats.prefix_cache_tokens > before
    assert label.text in ("ja", "nein") and re.fullmatch("Haus [0-9]{2}", house.text)
    assert all(isinstance(flag, bool) for flag in json.loads(flags.text))
    assert predictor.vocabulary.decode(healed.tokens).lstrip().startswith("Hau")
    scores = predictor.score(TEXTS[0], [label.tokens, house.tokens], **saved(name).options)
    assert scores == pytest.approx([label.log_prob, house.log_prob], abs=1e-4)
    whole = predictor.generate([TEXTS[0]] * 2, **options)[0]
    assert "".join(predictor.stream(TEXTS[0], **options)) == whole.completion


@some_families
def test_terms_and_ranking_work(name):
    predictor, languages = load(name), saved(name).options
    terms = [t5x_lite.Terms(["Haus", ("Kinder", "steht")]), t5x_lite.Terms(["kleine"])]
    limits = [14, 12]
    results = predictor.generate(
        TEXTS, prompts=["", "Das"], terms=terms, max_new_tokens=limits, **languages
    )
    first, second = (set(re.findall(r"\w+", each.text)) for each in results)
    assert "Haus" in first and first & {"Kinder", "steht"} and "kleine" in second
    choices = ["Das Haus", "Das Haus steht", "Kinder"]
    ranked = {each.text: each.log_prob for each in predictor.rank(TEXTS[0], choices, **languages)}
    scores = predictor.score(TEXTS[0], choices, **languages)
    assert ranked == pytest.approx(dict(zip(choices, scores, strict=True)), abs=1e-4)


@pytest.mark.parametrize(("precision", "error"), [("bfloat16", 0.02), ("int8", 0.05)])
@every_family
def test_reduced_precision_stays_close(name, precision, error):
    targets, languages = ["Das kleine Haus steht", "Kinder gehen"], saved(name).options
    exact = np.array(load(name).score(TEXTS, targets, **languages))
    reduced = load(name, precision=precision).score(TEXTS, targets, **languages)
    assert 0 < np.abs(reduced / exact - 1).max() < error


@some_families
def test_the_array_interface_gives_the_predictors_tokens_under_jit(name):
    model = saved(name)
    ours, params = t5x_lite.load(model.folder, decode_fn=t5x_lite.decoding.temperature_sample)
    padding, prompt = model.tokenizer.pad_token_id, target_ids(model, PROMPT)
    rows = [[*model.first_ids, *prompt], model.first_ids]
    batch = {
        "encoder_input_tokens": model.tokenizer(TEXTS, padding=True, return_tensors="np").input_ids,
        "decoder_input_tokens": np.array([row + [padding] * (12 - len(row)) for row in rows]),
    }
    predict = jax.jit(functools.partial(ours.predict_batch_with_aux, prompt_with_targets=True))
    plain = {"num_beams": 1, "forced_eos_token_id": None, "no_repeat_ngram_size": 0}
    for text, row, tokens in zip(TEXTS, rows, predict(params, batch)[0].tolist(), strict=True):
        given = row[len(model.first_ids) :]
        known = row[1:] if given else []
        expected = known + peer_tokens(model, text, given, max_new_tokens=12 - len(known), **plain)
        assert tokens == expected + [padding] * (12 - len(expected))


@every_family
def test_an_input_past_the_table_of_positions_is_refused_with_both_numbers(name):
    model = saved(name)
    predictor = t5x_lite.Predictor.from_pretrained(model.folder)
    if model.peer.config.model_type in ("m2m_100", "t5", "umt5"):
        assert predictor.calls.maker.limits.max_input_tokens == 2048
        return
    with pytest.raises(t5x_lite.Error, match=f"has 41 tokens; the limit is {POSITIONS}, where"):
        predictor.generate([5] * 41, **model.options)
    with pytest.raises(t5x_lite.Error, match=f"41 more.* is {POSITIONS}, where"):
        predictor.generate("a", max_new_tokens=41, **model.options)


@every_family
def test_words_are_aligned_and_scored(name):
    predictor, languages = load(name), saved(name).options
    words = predictor.align(TEXTS[1], PROMPT, **languages)
    scores = predictor.score(TEXTS[1], PROMPT, per_token=True, **languages)
    assert [word.text for word in words] == PROMPT.split()
    assert np.log([word.probability for word in words]).sum() == pytest.approx(
        sum(scores[:-1]), 1e-4
    )
    assert all(TEXTS[1][word.start : word.end] in (*TEXTS[1].split(), TEXTS[1]) for word in words)
