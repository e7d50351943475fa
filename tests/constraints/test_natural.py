"""Text that a grammar fixes gets the tokeniser's own tokens, and no text is lost by that."""

import itertools
import json
import random
import re

import pytest

from t5x_lite.constraints import Gbnf, JsonSchema, Lark, Regex
from t5x_lite.constraints.runtime.lookahead import Lookahead
from t5x_lite.constraints.runtime.matcher import unpack_mask
from tests.constraints.test_closing import PERSON
from tests.constraints.walking import (
    accepts,
    all_completions,
    all_spellings,
    assert_mask_agrees,
    bpe,
    follows,
    make_start,
    t5,
)

each_vocabulary = pytest.mark.parametrize("get_vocabulary", [t5, bpe])
EMPLOYEE = Regex("Employee: [A-Z][a-z]{1,9}, headquarters: [A-Z][a-z]{1,9}")
PARTS = ["", " ", "head", "quarter", "s", "ing", " the", "re", "d", ":", '"', "ö", "12", "  ", "\n"]


def allowed_after(constraint, text, vocabulary):
    cursor = constraint.start(make_start(vocabulary=vocabulary))
    for token in vocabulary.encode(text):
        cursor.advance(token)
    return [vocabulary.token_bytes[token] for token in unpack_mask(cursor.mask())]


@each_vocabulary
@pytest.mark.parametrize(
    "text",
    ["Employee: Anna, headquarters: Oslo", "SELECT name FROM people WHERE age < 30", "größte Höhe"],
)
def test_a_fixed_text_has_only_the_tokenisers_spelling(get_vocabulary, text):
    vocabulary = get_vocabulary()
    start, quoted = make_start(vocabulary=vocabulary), json.dumps(text, ensure_ascii=False)
    for constraint in (
        Regex(re.escape(text)),
        Gbnf(f"root ::= {quoted}"),
        Gbnf(f'root ::= {quoted} | "東" root [^\\x00-\\U0010ffff]'),
        Lark(f"start: {quoted}"),
    ):
        assert all_spellings(constraint, start) == [vocabulary.encode(text)]


@pytest.mark.parametrize(
    "text", ["東京 枕 杭州", "the\n\nhead", "red   bread\n\n", "head" * 40, "a" + "京東" * 20]
)
def test_split_characters_white_space_and_long_words_are_spelled_as_bpe_does(text):
    spellings = all_spellings(Regex(re.escape(text)), make_start(vocabulary=bpe()))
    assert spellings == [bpe().encode(text)]


def test_only_a_last_token_that_could_merge_is_held_back():
    assert allowed_after(EMPLOYEE, "", t5()) == [b" Employee"]
    assert {b" ", b" Anna"} < set(allowed_after(EMPLOYEE, "Employee:", t5()))
    assert allowed_after(EMPLOYEE, "Employee: Anna,", t5()) == [b" headquarters"]
    first = allowed_after(Regex("international[a-z]*"), "", t5())
    assert {b" international", b" internationally"} <= set(first)
    assert not {b" ", b" in", b"international"} & set(first)


def test_fixed_text_after_free_text_and_among_alternatives_starts_with_its_own_token():
    after_number = allowed_after(Regex("[0-9]+ years old"), "36", t5())
    assert [text for text in after_number if not text.isdigit()] == [b" years"]
    columns = Gbnf('root ::= "SELECT " ("name" | "city" | "age") " FROM people"')
    assert sorted(allowed_after(columns, "SELECT", t5())) == [b" age", b" city", b" name"]


def test_the_optional_spaces_of_json_do_not_hide_its_keys_and_words():
    keys = {"headquarters": {"type": "boolean"}, "name": {"const": 1}}
    schema = JsonSchema({"properties": keys, "minProperties": 1})
    words = {t5().token_bytes[t].strip() for s in all_spellings(schema, make_start()) for t in s}
    expected = t5().encode('"headquarters" "name" true false :true :false')
    assert set(filter(bytes.isalpha, words)) == {
        word for token in expected if (word := t5().token_bytes[token].strip()).isalpha()
    }


def test_text_between_token_references_has_the_tokenisers_spelling():
    grammar = Gbnf('root ::= <extra_id_0> " headquarters" (<[100]> | <extra_id_1> " today")')
    first, last = map(t5().encode, ["<extra_id_0> headquarters", "<extra_id_1> today"])
    assert sorted(all_spellings(grammar, make_start())) == [[*first, 100], [*first, *last]]


@pytest.mark.parametrize(
    ("prompt", "options"),
    [("Our head", {"through": True, "pending": " head"}), ("Our ", {"through": True})],
)
def test_a_prompt_is_continued_with_the_tokenisers_spelling(prompt, options):
    spellings = all_spellings(Regex("Our headquarters today"), make_start(prompt, **options))
    assert spellings == [t5().encode("headquarters today")]


@each_vocabulary
def test_every_string_of_random_small_languages_stays_reachable(get_vocabulary):
    rng, vocabulary = random.Random(0), get_vocabulary()
    parts = PARTS if vocabulary is t5() else [*PARTS, "東", "枕", "京"]
    for _ in range(60):
        groups = [rng.sample(parts, rng.choice([1, 1, 2, 3])) for _ in range(3)]
        if rng.random() < 0.3:
            groups[rng.randrange(3)] = list("0123456789")
        language = set(map("".join, itertools.product(*groups)))
        regex = Regex("".join(f"({'|'.join(map(re.escape, group))})" for group in groups))
        start = make_start(rng.choice(["", "Answer: "]), vocabulary=vocabulary)
        assert set(all_completions(regex, start)) == language, regex
        for text in language:
            if vocabulary.decode(vocabulary.encode(text)) == text:
                assert accepts(regex, text, vocabulary), (regex, text)


@each_vocabulary
def test_the_tokenisers_spelling_is_allowed_wherever_the_fixed_text_stops(get_vocabulary):
    vocabulary = get_vocabulary()
    text = 'The unbelievable headquarters, {"name": "größer"} is heading there'
    text += "" if vocabulary is t5() else "\n\n東京  枕"
    for at in range(len(text)):
        head, tail = re.escape(text[:at]), re.escape(text[at + 3 :])
        assert accepts(Regex(f"(?s){head}.{{1,3}}{tail}"), text, vocabulary), at


def test_the_mask_is_what_allows_says_up_to_the_token_limit():
    rng, vocabulary = random.Random(0), bpe()
    for constraint, limit in [(EMPLOYEE, 99), *((JsonSchema(PERSON), n) for n in range(13, 24))]:
        cursor, token = constraint.start(make_start(vocabulary=vocabulary, limit=limit)), None
        while token != vocabulary.eos_id:
            assert_mask_agrees(cursor, vocabulary.vocab_size)
            token = int(rng.choice(unpack_mask(cursor.mask())))
            cursor.advance(token)


def test_a_step_costs_a_few_byte_masks_and_a_second_request_no_tokenising(monkeypatch):
    tokens = t5().encode('{"name": "Ada Lovelace, who lives in a house by the sea", "age": 36}')
    assert follows(JsonSchema(PERSON).start(make_start()), tokens)
    probes, following = [], Lookahead._following
    monkeypatch.setattr(Lookahead, "_following", lambda *a: probes.append(1) or following(*a))
    monkeypatch.setattr(type(t5()), "_encode", None)
    assert follows(JsonSchema(PERSON).start(make_start()), tokens)
    assert len(probes) < 3 * len(tokens)
