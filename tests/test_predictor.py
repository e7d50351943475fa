"""What users ask of `Predictor`, on real models where the text matters."""

import contextlib
import dataclasses
import json
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import t5x_lite
from t5x_lite.constraints import Regex
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny
from tests.checkpoints.helpers import edit_tensors
from tests.compiled import compiled_programs

HOUSE = "translate English to German: The house is small."
WALK = "translate English to German: We walked along the river until the sun went down."
CONFIG = tiny.make_config()


@contextlib.contextmanager
def x64_everywhere():
    """JAX's own context manager would not reach the engine's thread."""
    jax.config.update("jax_enable_x64", True)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", False)


def transformers_tokens(model, sources, prompt=(), **options):
    import torch

    rows = []
    for source in sources:
        start = torch.tensor([[0, *prompt]])
        output = model.generate(
            torch.tensor([source]), decoder_input_ids=start, use_cache=False, **options
        )
        rows.append(output[0, start.shape[1] :].tolist())
    return rows


@pytest.fixture(scope="module")
def byte_peer(byte_folder):
    import transformers

    return transformers.T5ForConditionalGeneration.from_pretrained(byte_folder)


@pytest.mark.parametrize(
    "name",
    [
        "google-t5/t5-small",
        "google/flan-t5-small",
        pytest.param("google/flan-t5-base", marks=pytest.mark.slow),
    ],
)
def test_greedy_output_equals_that_of_transformers(name):
    import transformers

    texts = [WALK, "The <extra_id_0> walks in <extra_id_1> park"]
    tokeniser = transformers.AutoTokenizer.from_pretrained(name)
    peer = transformers.T5ForConditionalGeneration.from_pretrained(name)
    expected = transformers_tokens(peer, tokeniser(texts).input_ids, max_new_tokens=20)
    results = t5x_lite.Predictor.from_pretrained(name).generate(
        texts, max_new_tokens=20, allow_unknown=True
    )
    assert [result.tokens for result in results] == expected
    assert results[0].text == tokeniser.decode(expected[0], skip_special_tokens=True)
    if name == "google-t5/t5-small":
        assert results[1].text.startswith("<extra_id_0>")


def test_a_finished_answer_as_the_prompt_ends_at_once(flan_predictor):
    answer = flan_predictor.generate(HOUSE)
    for prompt in (answer.text, answer.tokens):
        result = flan_predictor.generate(HOUSE, prompts=prompt)
        assert (result.text, result.completion, result.finish_reason) == (answer.text, "", "eos")


def test_beam_log_probs_sum_up_and_agree_with_score(flan_predictor):
    result = flan_predictor.generate(HOUSE, num_beams=4, num_return_sequences=4)
    scores = flan_predictor.score(HOUSE, [each.tokens for each in result.hypotheses])
    assert dataclasses.replace(result, hypotheses=[]) == result.hypotheses[0]
    assert flan_predictor.score(HOUSE, result.text) == pytest.approx(result.log_prob, abs=1e-4)
    for each, score in zip(result.hypotheses, scores, strict=True):
        assert sum(each.token_log_probs) == pytest.approx(each.log_prob)
        assert each.log_prob == pytest.approx(score, abs=1e-4)
        assert each.score == pytest.approx(score / tiny.penalty(len(each.tokens)), abs=1e-4)
    assert json.loads(json.dumps(dataclasses.asdict(result)))["hypotheses"][3]["tokens"]


def test_at_the_limit_a_live_beam_beats_an_improbable_ending(flan_predictor):
    result = flan_predictor.generate(WALK, prompts="Wir", num_beams=4, max_new_tokens=3)
    assert (len(result.tokens), result.finish_reason) == (3, "length")


def test_min_new_tokens_counts_after_the_prompt(flan_predictor):
    prompt = flan_predictor.vocabulary.encode("Das Haus ist klein. " * 4)
    assert len(prompt) == 20
    result = flan_predictor.generate(HOUSE, prompts=prompt, min_new_tokens=10, max_new_tokens=12)
    assert len(result.tokens) >= 10 and 1 not in result.tokens[:10]


@pytest.mark.parametrize(
    "prompt", ["Das Haus ", "Das  Haus", "Das ☃ Haus", " Das Haus", " ", "Das\n"]
)
@pytest.mark.parametrize("heal_prompt", [False, True])
def test_the_prompt_is_kept_as_typed_with_no_doubled_space(flan_predictor, prompt, heal_prompt):
    result = flan_predictor.generate(
        HOUSE, prompts=prompt, heal_prompt=heal_prompt, max_new_tokens=4
    )
    assert result.text == prompt + result.completion and result.completion
    if prompt[-1].isspace() or not heal_prompt:
        assert result.completion.startswith(" ") != prompt[-1].isspace()


@pytest.mark.parametrize(
    ("prompt", "start"), [("Das Ha", "Das Haus ist"), ("Das Haus ist kle", "Das Haus ist klein")]
)
def test_a_healed_prompt_continues_its_word(flan_predictor, prompt, start):
    result = flan_predictor.generate(HOUSE, prompts=prompt, heal_prompt=True)
    assert result.text.startswith(start) and result.text == prompt + result.completion
    assert (
        "".join(flan_predictor.stream(HOUSE, prompts=prompt, heal_prompt=True)) == result.completion
    )


@pytest.mark.parametrize(("precision", "error"), [("bfloat16", 0.02), ("int8", 0.15)])
def test_reduced_precision_stays_close_over_whole_outputs(flan_predictor, precision, error):
    reduced = t5x_lite.Predictor.from_pretrained("google/flan-t5-small", precision=precision)
    sources = [HOUSE, WALK]
    results = reduced.generate(sources, min_new_tokens=24, max_new_tokens=24)
    for source, result in zip(sources, results, strict=True):
        ids = [*flan_predictor.vocabulary.encode(source), 1]
        prefixes = [result.tokens[:count] for count in range(1, 25)]
        exact = np.diff(flan_predictor.score(ids, prefixes), prepend=0)
        assert 0 < np.abs(result.token_log_probs - exact).mean() < error


def test_an_id_with_no_text_is_never_drawn(byte_predictor):
    result = byte_predictor().generate(
        "a", temperature=100.0, seed=0, num_return_sequences=256, max_new_tokens=20
    )
    drawn = [token for each in result.hypotheses for token in each.tokens]
    assert len(drawn) > 4000 and max(drawn) == 258


def test_one_seed_gives_input_i_the_seed_plus_i(byte_predictor):
    predictor, options = byte_predictor(), {"temperature": 1.5, "max_new_tokens": 8}
    together = [result.tokens for result in predictor.generate(["a"] * 3, seed=7, **options)]
    assert together == [predictor.generate("a", seed=7 + i, **options).tokens for i in range(3)]
    assert together == [r.tokens for r in predictor.generate_iter(["a"] * 3, seed=7, **options)]
    assert together[0] != together[1]


@pytest.mark.parametrize("num_beams", [1, 3])
@pytest.mark.parametrize(
    "rule", [{"repetition_penalty": 1.8}, {"no_repeat_ngram_size": 1}, {"no_repeat_ngram_size": 2}]
)
def test_repetition_rules_match_transformers(byte_predictor, byte_peer, num_beams, rule):
    sources, prompt = [[token, 9, 1] for token in (20, 80, 140, 200)], [30, 31]
    options = {"num_beams": num_beams, "max_new_tokens": 24, "min_new_tokens": 24}
    banned = [2, *range(259, 264)]
    expected = transformers_tokens(
        byte_peer, sources, prompt, suppress_tokens=banned, **options, **rule
    )
    results = byte_predictor().generate(sources, prompts=prompt, **options, **rule)
    assert [result.tokens for result in results] == expected
    unruled = transformers_tokens(byte_peer, sources, prompt, suppress_tokens=banned, **options)
    assert unruled != expected


def test_early_stopping_matches_transformers(flan_predictor):
    import torch
    import transformers

    peer = transformers.T5ForConditionalGeneration.from_pretrained("google/flan-t5-small")
    options = {"num_beams": 4, "num_return_sequences": 4, "max_new_tokens": 30}
    source = [*flan_predictor.vocabulary.encode(HOUSE), 1]
    rows = peer.generate(torch.tensor([source]), length_penalty=0.0, early_stopping=True, **options)
    before = flan_predictor.stats.decode_steps
    result = flan_predictor.generate(
        source, alpha=0.0, early_stopping=True, allow_unknown=True, **options
    )
    assert [each.tokens for each in result.hypotheses] == [
        row[1 : row.index(1) + 1] for row in rows.tolist()
    ]
    assert flan_predictor.stats.decode_steps - before == rows.shape[1] - 1


@pytest.mark.parametrize(
    ("stop", "prompt", "text"),
    [
        (["never", "s is"], "Das", "Das Haus ist"),
        ("Hau", "Das", "Das Haus"),
        ("Das H", "Das", "Das Haus"),
        (["Das", "t k"], "Das", "Das Haus ist kleine"),
    ],
)
def test_the_token_that_completes_a_stop_string_is_the_last(flan_predictor, stop, prompt, text):
    result = flan_predictor.generate(HOUSE, prompts=prompt, stop=stop)
    assert (result.text, result.finish_reason) == (text, "stop")


@pytest.mark.parametrize("prompt", [None, "Das ", "Das Ha", "Das 3.Ha"])
def test_a_stop_string_cannot_end_in_what_the_completion_leaves_out(flan_predictor, prompt):
    options = {"prompts": prompt, "heal_prompt": bool(prompt), "max_new_tokens": 8}
    stopped = flan_predictor.generate(HOUSE, stop=[" ", "."], **options)
    assert stopped.finish_reason == "stop" and set(stopped.completion) & set(" .")
    assert flan_predictor.generate(HOUSE, **options).text.startswith(stopped.text)


def test_a_warm_up_covers_healing_and_a_constrained_prompt(tiny_folder, monkeypatch):
    # A trailing space outgrows this table, as it does the real one in BART's vocabulary.
    monkeypatch.setattr("t5x_lite.search.processors.automaton._SMALLEST_TABLE", 1 << 12)
    predictor = t5x_lite.Predictor.from_pretrained(tiny_folder)
    constrained = {"constraint": Regex("SELECT [a-z]+"), "constrain_prompt": True}
    for options in ({"heal_prompt": True}, constrained):
        predictor.warm_up(input_tokens=32, max_new_tokens=2, **options)
        with compiled_programs() as names:
            for prompt in ("SELECT ", "SELECT na", "SELECT namely"):
                predictor.generate("a", prompts=prompt, max_new_tokens=2, **options)
        assert names == []


def test_numpy_numbers_and_64_bit_mode_change_nothing(tiny_folder):
    predictor = t5x_lite.Predictor.from_pretrained(tiny_folder, prefix_cache_bytes=0)
    expected = predictor.generate("a", num_beams=2, max_new_tokens=3)
    with x64_everywhere():
        result = predictor.generate("a", num_beams=np.int64(2), max_new_tokens=np.int32(3))
    assert result.tokens == expected.tokens


def test_weights_that_are_not_finite_are_refused_by_name(byte_folder, tmp_path):
    folder = shutil.copytree(byte_folder, tmp_path / "diverged")
    edit_tensors(folder, {"encoder.final_layer_norm.weight": np.full(16, np.nan, "float32")})
    with pytest.raises(t5x_lite.Error, match="encoder/encoder_norm/scale has NaN"):
        t5x_lite.Predictor.from_pretrained(folder, vocabulary=ByteVocabulary())


def test_a_stop_string_ends_beams_as_eos_does(byte_predictor):
    predictor, options = (
        byte_predictor(),
        {"num_beams": 3, "num_return_sequences": 3, "max_new_tokens": 20},
    )
    letters = [chr(t - 3) for t in predictor.generate("a", **options).tokens if 35 < t < 130][:4]
    result = predictor.generate("a", stop=letters, **options)
    assert any(each.finish_reason == "stop" for each in result.hypotheses)
    for each in result.hypotheses:
        assert not set(each.text[:-1]) & set(letters)
        assert (each.finish_reason == "stop") == (each.text[-1:] in letters)


def test_empty_lists_and_strings_are_inputs_too(byte_predictor):
    predictor = byte_predictor()
    assert predictor.generate([]) == predictor.score([], []) == []
    assert predictor.generate("", max_new_tokens=3).tokens == tiny.greedy(CONFIG, [1], [], 3, 259)


def test_a_long_input_is_cut_only_on_request(byte_predictor):
    predictor = byte_predictor(max_input_tokens=4, max_length=5)
    with pytest.raises(t5x_lite.Error, match="Input 1 has 7 tokens; the limit is 4"):
        predictor.generate(["abc", "abcdef"])
    whole, cut = predictor.generate(
        ["abc", "abcdef"], prompts="xy", min_new_tokens=3, truncate=True
    )
    assert (whole.truncated, cut.truncated, len(cut.tokens)) == (False, True, 3)
    assert whole.tokens == cut.tokens


def test_scores_in_chunks_match_the_plain_network(byte_predictor):
    rng = np.random.default_rng(0)
    sources = [rng.integers(0, 259, length).tolist() for length in rng.choice([1, 5, 40], 10)]
    targets = [rng.integers(0, 259, length).tolist() for length in rng.choice([1, 7, 8, 40], 10)]
    pairs = zip(sources, targets, strict=True)
    expected = [tiny.token_log_probs(CONFIG, source, [], target).sum() for source, target in pairs]
    scores = byte_predictor(prefill_chunk_size=7).score(sources, targets)
    np.testing.assert_allclose(scores, expected, rtol=1e-5)


def test_the_progress_bar_counts_inputs_on_standard_error(byte_predictor, capsys):
    byte_predictor().generate(["a", "b", "c"], max_new_tokens=1, progress=True)
    out, err = capsys.readouterr()
    assert out == "" and "3/3" in err


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ("a", {"num_beams": 0}, "num_beams is 0"),
        ([], {"num_beams": 2.0}, "num_beams is 2.0"),
        ("a", {"temperature": float("nan")}, "temperature is nan"),
        (["a", "b"], {"temperature": [1.0, -1.0]}, "Input 1 .*temperature is -1"),
        ("a", {"temperature": 1.0, "num_beams": 2}, "does not sample"),
        ("a", {"top_p": 0.9}, "top_p only applies to sampling"),
        ("a", {"num_return_sequences": 2}, "Raise num_beams"),
        ("a", {"min_new_tokens": 5, "max_new_tokens": 4}, "min_new_tokens is 5"),
        ("a", {"prompts": "abc", "max_new_tokens": 2046}, "3 tokens and asks for 2,046.*2,048"),
        (["a", "b"], {"prompts": ["x"]}, "2 inputs, but prompts has 1"),
        (["a", "b"], {"seed": [1, 2, 3]}, "2 inputs, but seed has 3"),
        ([[5, 264]], {}, "Input 0 .*id 264"),
        ("a", {"prompts": [-1]}, "prompt .*id -1"),
        ([[]], {}, "empty list"),
        (["a", 2.5], {}, "Input 1 is 2.5"),
        (b"a", {}, "inputs is a bytes"),
        ("\ud800", {}, "surrogate"),
        ("a", {"stop": ["\ud800"]}, "not valid Unicode"),
        ("a", {"stop": [""]}, "not empty"),
        ("a", {"stop": "x" * 65}, "over 64 bytes"),
        ("a", {"constraint": "yes"}, "Choices"),
        ("a", {"constrain_prompt": True}, "no constraint"),
    ],
)
def test_bad_input_is_named_before_any_work(byte_predictor, inputs, options, message):
    predictor = byte_predictor()
    with pytest.raises(t5x_lite.Error, match=message) as error:
        predictor.generate(inputs, **options)
    assert isinstance(error.value, ValueError) and predictor.stats.compilations == 0


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "int4"},
        {"prefill_chunk_size": 0},
        {"decode_buckets": 64},
        {"max_batch_size": 0},
        {"prefix_cache_bytes": -1},
        {"num_partitions": 7},
        {"compilation_cache": 1},
    ],
)
def test_bad_settings_are_named(byte_predictor, options):
    with pytest.raises(t5x_lite.Error, match=next(iter(options))):
        byte_predictor(**options)


def test_prediction_imports_no_training_stack(tiny_folder):
    code = (
        "import sys, t5x_lite\n"
        "t5x_lite.Predictor.from_pretrained(sys.argv[1]).generate('a', max_new_tokens=1)\n"
        "print({'tensorflow', 'seqio', 'gin', 'torch', 'transformers'} & sys.modules.keys())"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code, tiny_folder], text=True) == "set()\n"
    )
