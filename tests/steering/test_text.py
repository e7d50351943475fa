"""Glossaries, placeholders and spans, on Flan-T5."""

import random
import re

import pytest

import t5x_lite
from t5x_lite.constraints import Span
from t5x_lite.constraints.base import Start
from t5x_lite.constraints.runtime.matcher import unpack_mask
from t5x_lite.readers import read_glossary

TASK = "translate English to German: "
PATTERN = r"\{\w+\}|</?\w+>|%s"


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
