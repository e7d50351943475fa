"""Word links and probabilities, `translate`, and a span's offsets."""

import asyncio
import math
import re

import pytest

import t5x_lite
from t5x_lite.constraints import Span
from t5x_lite.text.translation import languages
from t5x_lite.text.translation.offsets import token_spans
from t5x_lite.vocabulary import ByteVocabulary
from t5x_lite.vocabulary.languages import Code, Languages

TASK = "translate English to German: "
SOURCE = "Yesterday the children could not open the old door."


def links(source, words):
    return {w.text: None if w.start is None else source[w.start : w.end] for w in words}


def test_words_link_to_their_sources_across_a_change_of_order(t5, german):
    result = german(SOURCE, align=True)
    expected = {"Gestern": "Yesterday", "konnten": "could", "Kinder": "children", "nicht": "not"}
    assert links(SOURCE, result.words).items() >= (expected | {"öffnen": "open"}).items()
    assert "".join(word.text for word in result.words) == result.text.replace(" ", "")
    assert german(SOURCE).words is None and german(SOURCE).tokens == result.tokens
    assert asyncio.run(t5.agenerate(SOURCE, prefix=TASK, num_beams=4, align=True)) == result
    assert "Yesterday" in result._repr_html_()
    source = "Jiří  Dvořák lost the ﬁrst key file"
    found = links(
        source, t5.align(source, "Jiří Dvořák verlor die erste Schlüsseldatei", prefix=TASK)
    )
    assert (
        found.items() >= {"Dvořák": "Dvořák", "erste": "ﬁrst", "Schlüsseldatei": "key file"}.items()
    )


def test_probabilities_are_those_of_score_with_a_prompt_or_without(t5, german):
    result = german(SOURCE, align=True)
    total = math.fsum(t5.score(SOURCE, result.text, prefix=TASK, per_token=True)[:-1])
    prompted = german(SOURCE, prompts="Gestern konnten", align=True)
    for words in (result.words, prompted.words, t5.align(SOURCE, result.text, prefix=TASK)):
        assert sum(math.log(word.probability) for word in words) == pytest.approx(total, abs=1e-3)
        assert links(SOURCE, words) == links(SOURCE, result.words)


def test_links_do_not_depend_on_what_was_asked_before(byte_predictor):
    first, second = (byte_predictor(max_input_tokens=96, max_length=96) for _ in range(2))
    second.generate(["something else", "and more"], align=True, max_new_tokens=9)
    pair = "one two three", "drei zwei eins"
    assert first.align(*pair) == second.align(["a b", pair[0]], ["c", pair[1]])[1]
    assert first.align("", "") == [] and first.align("", "a")[0].start is None


def test_tokens_are_found_in_text_that_the_tokeniser_changes(t5):
    text = "Ａ  ﬁne 猫 day"
    spans = token_spans(text, [*t5.vocabulary.encode(text), 1], t5.vocabulary)
    assert [text[a:b] for a, b in spans][:2] == ["Ａ", "ﬁne"]
    assert [text[a:b] for a, b in spans][-3:] == ["猫", "day", ""]
    spans = token_spans("a ü", ByteVocabulary().encode("a ü"), ByteVocabulary())
    assert spans.tolist() == [[0, 1], [2, 3], [2, 3], [2, 3]]


def test_translate_keeps_every_sentence_and_what_is_between_them(t5):
    paragraph = "<i>The house is small. The garden is big.</i>\n\n  Hello {name}! 🌙 " * 9
    expected = "<i>Das Haus ist klein. Der Garten ist groß.</i>\n\n  Hallo {name}! 🌙 " * 9
    result, empty = t5.translate([paragraph, ""], target_language="de-AT", align=True)
    assert result.text == expected == "".join(result.pieces) and empty.text == ""
    gardens = [word.start for word in result.words if word.text == "Garten"]
    assert gardens == [match.start() for match in re.finditer("garden", paragraph)]
    french = t5.translate("The house is small.", target_language="French")
    assert french.text == "La maison est petite."


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "Set target_language"),
        ({"target_language": "fr", "prefix": TASK}, "but the prefix is"),
        ({"target_language": "es"}, "not English to Spanish"),
    ],
)
def test_translate_refuses_languages_that_t5_lacks(t5, options, message):
    with pytest.raises(t5x_lite.Error, match=message):
        t5.translate("Hello.", **options)


def test_iso_codes_become_the_models_own():
    def own(language, *codes):
        return languages.own_code(language, Languages({each: Code(each, 0) for each in codes}))

    nllb = "eng_Latn", "deu_Latn", "zho_Hans", "zho_Hant", "nob_Latn", "arb_Arab", "ary_Arab"
    asked = "de", "deu_Latn", "zh", "zh-TW", "no", "ar", "pt_BR"
    assert [own(each, *nllb) for each in asked] == [
        *("deu_Latn", "deu_Latn", "zho_Hans", "zho_Hant", "nob_Latn", "arb_Arab", "pt_BR")
    ]
    assert own("en", "en_XX", "de_DE") == "en_XX" and own("de_DE", "en", "de") == "de"


def test_a_span_says_where_it_is(flan_predictor):
    passage = "Annabel lost. The race was won by Jürgen Öztürk, in 1999."
    result = flan_predictor.generate(f"{passage} Who won?", constraint=Span(passage))
    assert passage[slice(*result.span)] == result.text and "Öztürk" in result.text
    assert Span("Annabel and Anna").find("Anna") == (12, 16)


def test_translate_mends_the_ends_of_fragments_and_splits_after_no(t5):
    sources = ["report only when files differ", "Written by %s, %s,", "Oh, no. Come on, Tom."]
    report, authors, both = (each.text for each in t5.translate(sources, target_language="de"))
    assert report[0].isalpha() and authors.endswith("%s,") and "Tom" in both
