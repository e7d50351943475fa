"""Glossaries, placeholders and spans."""

import random
import re

import pytest

import t5x_lite
from t5x_lite.constraints import Span
from t5x_lite.constraints.base import Start
from t5x_lite.constraints.runtime.matcher import unpack_mask
from t5x_lite.readers import read_glossary
from t5x_lite.text import sentences
from t5x_lite.text.glossary import Glossary
from t5x_lite.text.placeholders import Placeholders, Restorer
from t5x_lite.vocabulary import ByteVocabulary
from t5x_lite.vocabulary.detokeniser import Detokeniser

TASK = "translate English to German: "
PATTERN = r"\{\w+\}|</?\w+>|%s"


def test_the_longest_key_wins_as_whole_words_in_any_case():
    entries = {"house": "Haus", "white house": "Weißes Haus", "house cat food": ["a", "b"]}
    entries |= {"Turkey": "Türkei", "turkey": "Pute", "C++": "C++", "建筑": "Bau"}
    find = Glossary.of(entries).terms_in
    assert find("The WHITE  House, a warehouse and houses") == [("Weißes Haus",)]
    assert find("white house cat food; house") == [("a", "b"), ("Haus",)]
    assert find("turkey in Turkey, c++ 大建筑物") == [("Pute",), ("Türkei",), ("C++",), ("Bau",)]
    assert Glossary.of(entries) is Glossary.of(dict(entries))
    entries["house cat food"].append("c")
    assert Glossary.of(entries).terms_in("house cat food") == [("a", "b", "c")]


@pytest.mark.parametrize(
    "content",
    [
        "house,Gebäude\nsmall,winzig\nsmall,winzige\n",
        "\ufeffEN;DE;note\r\nhouse;Gebäude;a, b\r\n\r\n small ; winzig;\r\nsmall;winzige;\r\n",
        'Our terms\nid\tTarget\tSource\n1\tGebäude\thouse\n2\t"winzig"\tsmall\n3\twinzige\tsmall',
    ],
)
def test_a_glossary_is_read_as_people_save_it(tmp_path, content):
    (path := tmp_path / "terms.csv").write_bytes(content.encode())
    assert read_glossary(path) == {"house": ("Gebäude",), "small": ("winzig", "winzige")}
    path.write_bytes(f"{content}\nalone\n".encode())
    with pytest.raises(t5x_lite.Error, match=r"line \d: a term or its translation is missing"):
        read_glossary(path)


def test_a_copied_text_gets_its_placeholders_back_however_it_is_cut_into_pieces():
    rng, vocabulary = random.Random(0), ByteVocabulary()
    for _ in range(100):
        parts = rng.choices(
            ["{a}", "<b>", "%s", " ", "word", "X1", ".", "7", "ü"], k=rng.randint(1, 40)
        )
        text = re.sub(" +", " ", "".join(parts)) + "{z}"
        placeholders, hidden = Placeholders.hide(PATTERN, text)
        assert not re.search(PATTERN, hidden)
        restorer = Restorer(placeholders, Detokeniser(vocabulary.token_bytes))
        tokens, cut = vocabulary.encode(hidden), rng.randrange(len(hidden))
        pieces = restorer.add(tokens[:cut], final=False) + restorer.add(tokens[cut:], final=True)
        assert "".join(pieces) == text and len(pieces) == len(tokens)


def test_markers_avoid_other_text_and_no_sentence_ends_inside_a_placeholder():
    assert Placeholders.hide(PATTERN, "Y2 {a}", "BMW X1")[1] == "Y2 Z1"
    text = 'Click <a title="Save it. Then\nquit">here</a>. Thanks.'
    assert sentences.split(text, "en", "<[^>]+>")[0] == [text.removesuffix(" Thanks."), "Thanks."]


def test_a_pattern_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr("t5x_lite.text.placeholders.MATCH_SECONDS", 0.01)
    with pytest.raises(t5x_lite.Error, match="Simplify"):
        Placeholders.hide(r"(a|aa)+\1$", "a" * 80 + "!")


def test_a_translation_keeps_its_glossary_and_placeholders(flan_predictor):
    options = {"num_beams": 4, "placeholders": PATTERN, "glossary": {"house": "Gebäude"}}
    source = TASK + "Hello {name}, the <b>house</b> has %s rooms and %s doors."
    whole, typed = flan_predictor.generate(
        [source] * 2, prompts=[None, "Hallo {name}, das"], **options
    )
    for result in (whole, typed):
        assert sorted(re.findall(PATTERN, result.text)) == sorted(re.findall(PATTERN, source))
        assert "Gebäude" in result.text and not re.search(r"X\d|<unk>", result.text)
        assert "".join(result.pieces) == result.completion and result.unknown == ""
    assert "".join(flan_predictor.stream(source, **options)) == whole.text
    assert flan_predictor.generate(source, prompts="Öl", max_new_tokens=1).unknown == "{}<Ö"


@pytest.mark.parametrize(("prompt", "pending"), [("", ""), ("Answer:", ""), ("It is Be", " Be")])
def test_every_walk_through_a_span_is_a_stretch_of_whole_words(flan_predictor, prompt, pending):
    passage = "Anna Berg (born 1999) won;  Berger's son\nwon too, in Öland."
    vocabulary, rng, seen = (
        flan_predictor.vocabulary.with_spare_characters(32128),
        random.Random(0),
        set(),
    )
    start = Start(vocabulary, 32128, prompt, False, 99, pending)
    words = [match.span() for match in re.finditer(r"\w+|\S", passage)]
    stretches = {passage[a:b] for a, _ in words for _, b in words if a < b}
    for _ in range(150):
        cursor, tokens = Span(passage).start(start), []
        while tokens[-1:] != [1]:
            allowed = unpack_mask(cursor.mask()).tolist()
            others = set(rng.sample(range(32128), 20)) - set(allowed)
            assert all(map(cursor.allows, allowed)) and not any(map(cursor.allows, others))
            tokens.append(rng.choice(allowed))
            cursor.advance(tokens[-1])
        text = b"".join(vocabulary.token_bytes[token] for token in tokens).decode()
        seen.add(text.removeprefix(pending).removeprefix(" "))
    assert seen <= stretches and len(seen) > 40
