"""generation_config.json against transformers, and `split_sentences`."""

import copy
import functools
import json
import shutil

import pytest

import t5x_lite
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.constraints import Choices, Gbnf, Regex
from t5x_lite.text.sentences import split
from tests.families.table import POSITIONS, saved

TEXT = "The small house stands near a river."


@functools.cache
def peer():
    """A BART that often ends before the limit, or the rules on lengths would decide nothing."""
    model = copy.deepcopy(saved("bart").peer)
    model.final_logits_bias[0, model.config.eos_token_id] += 2.2
    return model


def with_settings(folder, **settings):
    shutil.copytree(saved("bart").folder, folder, dirs_exist_ok=True)
    peer().save_pretrained(folder)
    path = folder / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    return t5x_lite.Predictor.from_pretrained(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_length": 16, "min_length": 10, "length_penalty": 0.3},
        {"max_length": 20, "early_stopping": "never", "length_penalty": 0.5},
        {"max_length": 20, "min_new_tokens": 7, "early_stopping": False, "num_return_sequences": 3},
        {"max_new_tokens": 9, "repetition_penalty": 1.5},
    ],
    ids=str,
)
def test_a_call_with_no_options_gives_what_transformers_gives(tmp_path, settings):
    model, predictor = saved("bart"), with_settings(tmp_path, **settings)
    endings = set()
    for text in (TEXT, "good weather", "yes", "a river"):
        inputs = model.tokenizer(text, return_tensors="pt")
        rows = peer().generate(**inputs, **settings)[:, 1:].tolist()
        expected = [[t for t in row if t != model.tokenizer.pad_token_id] for row in rows]
        result = predictor.generate(text, allow_unknown=True)
        assert [each.tokens for each in result.hypotheses] == expected
        endings.add(result.finish_reason)
    # EOS is also the start token, so a penalty on repeats puts it off.
    assert "eos" in endings or "repetition_penalty" in settings


def test_a_setting_that_is_not_honoured_is_named(tmp_path, caplog):
    with_settings(tmp_path, typical_p=1.0, diversity_penalty=0.5, bad_words_ids=[[7], [8, 9]])
    assert [record.args[0] for record in caplog.records] == ["diversity_penalty"]


@pytest.mark.parametrize("beams", [1, 4])
def test_every_suppressed_token_and_bad_word_holds_as_in_transformers(tmp_path, beams):
    inputs = saved("bart").tokenizer(TEXT, return_tensors="pt")
    settings = {"max_length": 12, "min_length": 8, "num_beams": beams}

    def expected():
        return peer().generate(**inputs, **settings)[0, 1:].tolist()

    # Each setting rules out a part of the best answer so far. The first id is a forced one.
    unused = sorted(set(range(4, peer().config.vocab_size)) - set(expected()))
    settings["suppress_tokens"] = [*unused[:87], expected()[2]]
    settings["begin_suppress_tokens"] = [expected()[1]]
    settings["bad_words_ids"] = [expected()[2:4]]
    predictor = with_settings(tmp_path, **settings)
    assert predictor.generate(TEXT, allow_unknown=True).tokens == expected()


def test_the_old_name_for_a_forced_first_token_is_read(tmp_path):
    shutil.copytree(saved("bart").folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").unlink()
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["force_bos_token_to_be_generated"] = True
    (tmp_path / "config.json").write_text(json.dumps(settings))
    forced = open_checkpoint(tmp_path).vocabulary.special_tokens.forced_first
    assert forced == (saved("bart").tokenizer.bos_token_id,)


def test_the_callers_options_displace_the_models(tmp_path):
    predictor = with_settings(tmp_path, min_length=15, max_length=20, num_return_sequences=2)
    assert predictor.generate(TEXT, constraint=Choices(["ja"])).text == "ja"
    assert len(predictor.generate(TEXT, max_new_tokens=3).tokens) == 3
    whole = predictor.generate(TEXT).text
    assert "".join(predictor.stream(TEXT)) == whole
    assert predictor.generate(TEXT, split_sentences=True).text == whole
    stopped = predictor.generate(TEXT, stop=list("aeiou"), length_penalty=0)
    assert stopped.finish_reason == "stop" and len(stopped.tokens) < 14
    inputs = saved("bart").tokenizer(TEXT, return_tensors="pt")
    short = peer().generate(**inputs, max_length=20, length_penalty=0.0)[0, 1:].tolist()
    assert predictor.generate(TEXT, min_new_tokens=0, length_penalty=0).tokens == short
    assert len(short) < 14
    with pytest.raises(t5x_lite.Error, match=r"alpha chooses .* Leave one out"):
        predictor.generate(TEXT, alpha=0.6, length_penalty=1.0)


@pytest.mark.parametrize(
    ("text", "language", "sentences"),
    [
        (" Dr. Ng left.  It rained!\n\nWhy", None, ["Dr. Ng left.", "It rained!", "Why"]),
        ("Am 3. Mai kam er. Gut.\r\n", "deu_Latn", ["Am 3. Mai kam er.", "Gut."]),
        ("你好。再见。", "zh_CN", ["你好。", "再见。"]),
        (" \n", "<2xx>", []),
    ],
)
def test_sentences_are_found_without_the_white_space_around_them(text, language, sentences):
    assert [text[start:end] for start, end in split(text, language)] == sentences


def test_each_sentence_is_answered_as_if_it_were_alone(byte_predictor):
    predictor, options = byte_predictor(), {"max_new_tokens": 5, "split_sentences": True}
    first, second = (r.text for r in predictor.generate(["It rains.", "Why?"], max_new_tokens=5))
    text, expected = " It rains.\n\nWhy?", f" {first}\n\n{second}"
    assert [r.text for r in predictor.generate([text, ""], **options)] == [expected, ""]
    assert "".join(predictor.stream(text, **options)) == expected
    with pytest.raises(t5x_lite.Error, match="split_sentences takes only text"):
        predictor.generate(text, prompts="a", **options)


def test_renormalising_and_a_forced_end_treat_the_devices_constraints_as_the_hosts(tmp_path):
    predictor = with_settings(tmp_path, renormalize_logits=True)
    pairs = [
        (Regex("[a-e]{3,4}"), Gbnf("root ::= [a-e]{3,4}")),
        (Choices(["the", "house"]), Gbnf('root ::= "the" | "house"')),
    ]
    options = {"num_beams": 4, "num_return_sequences": 4}
    for limit, pair in [(4, pairs[0]), (5, pairs[0]), (12, pairs[1])]:
        results = predictor.generate([TEXT] * 2, constraint=pair, max_new_tokens=limit, **options)
        device, host = ({(h.text, h.finish_reason): h.score for h in r.hypotheses} for r in results)
        assert len(host) > 1 and device == pytest.approx(host, abs=1e-4)


def test_the_models_limit_on_new_tokens_shrinks_to_fit_beside_a_prompt(tmp_path):
    predictor = with_settings(tmp_path, max_new_tokens=POSITIONS, min_length=POSITIONS)
    result = predictor.generate(TEXT, prompts=[7, 8, 9], num_beams=1)
    forced = predictor.vocabulary.special_tokens.forced_first
    assert len(forced) + 3 + len(result.tokens) == POSITIONS


def test_a_limit_on_new_tokens_in_config_json_holds(tmp_path):
    shutil.copytree(saved("bart").folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").unlink()
    settings = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"max_new_tokens": 6}))
    (request,) = t5x_lite.Predictor.from_pretrained(tmp_path).calls.generate(TEXT, "a", {}).requests
    assert request.max_new_tokens == 6
