"""Hints, against a count of each output's bonuses that knows nothing of the trie."""

import itertools
import math
import re

import pytest

import t5x_lite
from t5x_lite.constraints import Regex

LETTERS = Regex("[ab ]{4}")
HINTS = {"ab": 1.5, "ab a": 4.0, "bb": 2.0}


def earned(text):
    """With a token for each byte, a whole phrase earns its bonus once for each character."""
    phrases = "|".join(sorted(HINTS, key=len, reverse=True))
    return sum(HINTS[found] * len(found) for found in re.findall(rf"\b(?:{phrases})\b", text))


@pytest.fixture(scope="module")
def predictor(byte_predictor):
    return byte_predictor()


def test_only_whole_phrases_keep_their_bonus(predictor):
    everything = {"num_beams": 81, "num_return_sequences": 81, "alpha": 0.0, "max_new_tokens": 8}
    result = predictor.generate("input", constraint=LETTERS, hints=HINTS, **everything)
    bonuses = {each.text: each.score - each.log_prob for each in result.hypotheses}
    texts = ["".join(letters) for letters in itertools.product("ab ", repeat=4)]
    assert bonuses == pytest.approx({text: earned(text) for text in texts}, abs=1e-3)


def test_each_input_may_have_its_own_hints_and_new_ones_compile_nothing(predictor):
    options = {"max_new_tokens": 3, "num_beams": 1}
    plain = predictor.generate("input", **options).text
    found = predictor.generate(["input"] * 3, hints=[{"xyz": 50}, None, {"why": 50}], **options)
    assert [each.text.lower() for each in found] == ["xyz", plain.lower(), "why"]
    compilations = predictor.stats.compilations
    shared = predictor.generate(["input"] * 3, hints={"new": 50, "other": 0}, **options)
    assert {each.text.lower() for each in shared} == {"new"}
    assert predictor.stats.compilations == compilations
    assert predictor.generate("input", hints=[], **options).text == plain


def test_hints_bring_beams_unless_the_search_was_chosen(predictor):
    def lanes(**options):
        return predictor.calls.generate("a", None, options).requests[0].lanes

    assert lanes(hints=["a"]) == 5
    chosen = [{"num_beams": 1}, {"temperature": 0.5}, {"draft": True}]
    assert [lanes(hints=[]), *(lanes(hints=["a"], **each) for each in chosen)] == [1] * 4


def test_a_hint_chooses_a_translation(flan_predictor):
    text, options = "translate English to German: The car is old.", {"num_beams": 4}
    assert "Wagen" not in flan_predictor.generate(text, **options).text
    assert "Wagen" in flan_predictor.generate(text, hints={"Wagen": 6, "Banane": 3}, **options).text


@pytest.mark.parametrize(
    "hints, message",
    [({"a": math.nan}, "bonus of 'a'"), ({"a": -1}, "bonus"), (["a" * 201], "201"), (3, "a list")],
)
def test_bad_hints_are_named(predictor, hints, message):
    with pytest.raises(t5x_lite.Error, match=message):
        predictor.generate("input", hints=hints)
