"""What a vocabulary can write, with added tokens, at length, and after a trailing space."""

import functools
import json
import tracemalloc

import pytest

from t5x_lite import Predictor
from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints import Choices, Gbnf, JsonSchema, Lark, Regex
from t5x_lite.constraints.runtime.healing import can_heal, healing_automaton
from t5x_lite.vocabulary import SentencePieceVocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken
from tests.constraints.walking import EOS, AutomatonCursor, all_spellings, make_start, t5

TESTS = ["a < b", "a <= b", "a > b"]


@functools.cache
def sql_vocabulary():
    """As text-to-SQL models have it: `<` is only in two added tokens, and no id is spare."""
    added = [AddedToken(" <=", 32100), AddedToken(" <", 32101)]
    return SentencePieceVocabulary(t5().sp_model, extra_ids=100, added_tokens=added)


@pytest.mark.parametrize(
    "constraint",
    [
        Regex("a < b|a <= b|a > b"),
        Regex("a ([<>]|<=) b"),
        Gbnf('root ::= "a " test " b"\ntest ::= "<" | "<=" | ">"'),
        Gbnf('root ::= "a" (" <" "="? | " >" | "x<") " b"'),
        Lark('start: "a " TEST " b"\nTEST: /<=?|>/'),
        Choices(TESTS),
    ],
    ids=str,
)
def test_a_character_that_only_added_tokens_have_is_written_with_them(constraint):
    vocabulary = sql_vocabulary()
    spellings = all_spellings(constraint, make_start(vocabulary=vocabulary))
    assert {vocabulary.decode(tokens) for tokens in spellings} == set(TESTS)
    assert all(vocabulary.encode(text) in spellings for text in TESTS)


@pytest.mark.parametrize("schema", [{"enum": TESTS}, {"pattern": "^a ([<>]|<=) b$"}])
def test_json_is_written_and_closed_with_added_tokens(schema):
    vocabulary = sql_vocabulary()
    spellings = all_spellings(JsonSchema(schema), make_start(vocabulary=vocabulary, limit=9))
    assert {json.loads(vocabulary.decode(tokens)) for tokens in spellings} == set(TESTS)


@pytest.mark.parametrize("constraint", [Regex("a<b"), Gbnf('root ::= "a<b"'), Choices(["a<b"])])
def test_such_a_character_is_named_where_no_added_token_fits(constraint):
    with pytest.raises(ConstraintError, match="'<'"):
        constraint.start(make_start(vocabulary=sql_vocabulary()))


def test_an_added_token_is_healed_with_no_dead_end():
    assert can_heal(sql_vocabulary(), " <")
    assert not can_heal(sql_vocabulary(), "<")
    assert list(AutomatonCursor(healing_automaton(sql_vocabulary(), " <")).edges()) == [
        32100,
        32101,
    ]


@pytest.mark.parametrize("part", ["headquarters ", "la"])
def test_a_long_choice_that_the_tokeniser_rewrites_takes_linear_memory(part):
    def peak(count):
        choices = Choices([part * count + "  "])
        tracemalloc.start()
        choices.start(make_start())
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    peak(1)
    assert peak(2000) < 6 * peak(500)


def test_a_choice_with_a_trailing_space_keeps_the_tokenisers_spelling_of_its_words():
    text = "the unbelievable card_arrival of Barack Obama"
    (tokens,) = all_spellings(Choices([text + " "]), make_start())
    assert tokens == [*t5().encode(text), t5().token_bytes.index(b" ")]


@pytest.mark.parametrize("constraint", [Regex("Ja\\. (Nein)?"), Choices(["Ja. ", "Ja. Nein"])])
def test_a_constraint_may_end_at_once_after_a_healed_trailing_space(constraint):
    spellings = all_spellings(constraint, make_start("Ja. ", through=True, pending=" "))
    assert [] in spellings
    assert t5().encode("Nein") in spellings


def test_a_healed_word_must_be_written_before_eos():
    assert not AutomatonCursor(healing_automaton(t5(), " Ha")).allows(EOS)
    assert not Regex("Ha").start(make_start("Ha", through=True, pending=" Ha")).allows(EOS)


def test_a_finished_translation_with_a_trailing_space_is_not_written_again():
    predictor = Predictor.from_pretrained("google-t5/t5-small", max_length=32, decode_buckets=[32])
    source, prompt = "translate English to German: The house is small.", "Das Haus ist klein. "
    for constraint in (None, Regex(".*")):
        result = predictor.generate(source, prompts=prompt, heal_prompt=True, constraint=constraint)
        assert (result.text, result.finish_reason) == (prompt, "eos")
