"""Tags, values and fillers: with a made-up alignment, and through t5-small."""

import random
import re
import xml.etree.ElementTree as ET

import numpy as np
import pytest

import t5x_lite
from t5x_lite.engine import connections
from t5x_lite.text import sentences
from t5x_lite.text.options import GenerateOptions
from t5x_lite.text.translation.alignment import Alignment, Side
from t5x_lite.text.translation.markup import Markup
from t5x_lite.text.translation.offsets import TracedText, word_spans
from t5x_lite.text.translation.placeholders import USUAL, find_marks
from t5x_lite.text.translation.values import Values
from t5x_lite.vocabulary.stand_ins import edited

TASK = "translate English to German: "
PATTERN = r"\{\w+\}|</?\w+>|%s|\n|\p{So}"


def through(text, order=lambda words: words):
    """Returns the text as a model that only reorders its words would translate it."""
    markup = Markup(text, find_marks(USUAL + r"|\n", text))
    bare = TracedText.of(text).edited(markup.hiding)
    words = bare.text.split()
    rows = order(list(range(len(words))))
    output = " ".join(words[row] for row in rows)
    sides = (Side.of(each, word_spans(each)) for each in (bare.text, output))
    alignment = Alignment(*sides, np.eye(len(words), dtype=np.float32)[rows])
    return edited(output, markup.restoring(output, 0, bare, alignment)), output


def random_markup(rng, names, depth=0):
    parts = []
    for _ in range(rng.randint(1, 3)):
        if depth < 3 and rng.random() < 0.5:
            tag = rng.choice("biu")
            parts.append(f"<{tag}>{random_markup(rng, names, depth + 1)}</{tag}>")
        else:
            parts.append(next(names))
        parts.append(rng.choice([" ", " ", " ", "<br/>", " <i></i>", " 🌙 "]))
    return "".join(parts[:-1])


def test_pairs_stay_paired_and_nested_in_any_order_of_words():
    rng = random.Random(0)
    for _ in range(200):
        text = random_markup(rng, (f"w{n}w" for n in range(999)))
        assert through(text)[0] == text
        for order in (lambda rows: rows[::-1], lambda rows: rng.sample(rows, len(rows))):
            result, bare = through(text, order)
            ET.fromstring(f"<p>{result}</p>")
            assert len(re.findall(r"<(.)></\1>", result)) == text.count("<i></i>")
            assert sorted(re.findall("<.*?>|🌙", result)) == sorted(re.findall("<.*?>|🌙", text))
            assert re.sub("<.*?>|🌙", " ", result).split() == bare.split()


def test_each_pair_follows_its_words():
    result, _ = through("\n<a>one <b>two</b></a> three <i>four</i> 🌙\n", lambda rows: rows[::-1])
    assert result == "\n<i>four</i> three <a><b>two</b> one</a> 🌙\n"
    assert through("pure H<sub>2</sub>O", lambda rows: rows[::-1])[0] == "H<sub>2</sub>O pure"


def test_the_usual_placeholders_are_found_and_plain_text_is_not():
    wanted = ["%s", "%-5.2f", "%1$s", "%(n)d", "%<PRIu64>", "{0}", "{{a}}", "${b}", "&amp;", "👩‍👧"]
    wanted += ['<a href="x>y">', "https://a.org/b?c=%20", "me@a.org", "%d/%d", "'%s'"]
    assert [m.text for m in find_marks(USUAL, ", ".join(wanted))] == wanted
    assert not find_marks(USUAL, "50% of 3 < 4 > 2, $5 for R&D; © 2020.\nand so on")


def test_no_marker_is_left_and_none_looks_like_other_text():
    text = "Y2 {a} and {b}"
    values = Values.of(text, find_marks(USUAL, text), "BMW X1")
    assert edited(text, values.hiding()) == "Y2 Z1 and Z2"
    assert values.restored("Z2 Z3 und Z1 z1 Z Y2") == "{b} und {a} Y2"
    assert values.restored("Z1 , Z2 .") == "{a}, {b}."
    assert values.are_intact("Z2 Z1") and not any(map(values.are_intact, ["Z1", "Z1 Z2 Z2"]))


def test_sentences_end_where_they_would_without_their_tags():
    text = '<p><b>Hi.</b> See <a title="Save it. Then\nquit">Dr. Smith</a>.</p><p>Bye 🌙</p>'
    spans = sentences.split(text, "en", find_marks(USUAL, text))
    assert [text[start:end] for start, end in spans] == [
        "<b>Hi.</b>",
        'See <a title="Save it. Then\nquit">Dr. Smith</a>.',
        "Bye",
    ]


def test_a_pattern_that_takes_too_long_is_stopped(monkeypatch):
    monkeypatch.setattr("t5x_lite.text.translation.placeholders.MATCH_SECONDS", 0.01)
    with pytest.raises(t5x_lite.Error, match="Simplify"):
        find_marks(r"(a|aa)+\1$", "a" * 80 + "!")


@pytest.mark.parametrize("placeholders", [PATTERN, True])
def test_tags_go_around_their_own_words_and_change_nothing_else(german, placeholders):
    expected = {
        "Do <b>not</b> close the window.": ["<b>nicht</b>"],
        "Could not <b>open</b> the <i>file</i>.": ["<b>(geöffnet|öffnen)</b>", "<i>Datei</i>"],
        "Please read the <b>terms</b> first.": ["<b>Bedingungen</b>"],
        "He has <a>sold <b>his</b> car</a> today.": ["<b>sein</b> Auto"],
        "a <b>key</b> <i>file</i>": ["<b>Schlüssel</b><i>datei</i>"],
    }
    results = german(list(expected), placeholders=placeholders)
    bare = german([re.sub("<.*?>", "", each) for each in expected])
    for parts, result, own in zip(expected.values(), results, bare, strict=True):
        assert all(re.search(part, result.text) for part in parts), result.text
        assert re.sub("<.*?>", "", result.text) == own.text
        assert "".join(result.pieces) == result.text and len(result.pieces) == len(result.tokens)


@pytest.mark.parametrize("placeholders", [PATTERN, True])
def test_what_stands_at_an_end_stays_there(german, placeholders):
    cases = [
        ("", "Good night!", " 🌙"),
        ("", "Cannot create a temporary file", "\n"),
        ("\n\n  <b>", "Open the window.", "</b>\n"),
        ("%s: ", "Cannot open the file", ": %s\n"),
    ]
    results = german(["".join(each) for each in cases], placeholders=placeholders)
    bare = german([text for _, text, _ in cases])
    for (lead, _, trail), result, own in zip(cases, results, bare, strict=True):
        assert result.text == lead + own.text + trail
    assert bare[0].text == "Gute Nacht!"
    assert german("🌙 %s\n", placeholders=placeholders).text == "🌙 %s\n"


@pytest.mark.parametrize("num_beams", [1, 4])
def test_positional_values_keep_their_order(german, num_beams):
    sources = ["Cannot parse integer value %s for %d", "He gave %s to %d on %f"]
    sources += ['Show %s in <a href="%d">the list</a>', "See %s for more details on %d."]
    results = german(sources, placeholders=True, num_beams=num_beams)
    for source, result in zip(sources, results, strict=True):
        assert re.findall("%.|</a>", result.text) == re.findall("%.|</a>", source)
        assert "".join(result.pieces) == result.text
    # With names they change places, so the sentence was rebuilt, and not just relabelled.
    named = german("See {s} for more details on {d}.", placeholders=True, num_beams=num_beams).text
    assert named.index("{d}") < named.index("{s}")
    assert re.search(r"%s.* (Details|Einzelheiten|Informationen) \w+ %d", results[-1].text)
    said = german("The server refused the connection and said: %s", placeholders=True).text
    assert said.count(":") == 1
    same = german('Cannot parse integer value "%s" for %s', placeholders=PATTERN).text
    assert re.findall('"?%s"?', same) == ['"%s"', "%s"]


def test_values_tags_and_a_glossary_go_together_and_no_marker_is_seen(t5, german):
    glossary = {"client": "Auftraggeber", "invoice": "Rechnung"}
    options = {"placeholders": PATTERN, "glossary": glossary, "num_beams": 4, "align": True}
    source = "The <b>client</b> {name} has paid the invoice."
    whole, typed, inside = german(
        [source] * 3, prompts=[None, "Der <b>Kunde</b> {name}", "Der <b>"], **options
    )
    assert whole.text == inside.text == "Der <b>Auftraggeber</b> {name} hat die Rechnung bezahlt."
    assert typed.completion == " hat die Rechnung bezahlt."
    links = {word.text: source[word.start : word.end] for word in whole.words}
    assert links["Auftraggeber"] == "client" and links["{name}"] == "{name}"
    assert "".join(t5.stream(source, prefix=TASK, **options)) == whole.text


def test_a_prompt_loses_no_placeholder(german):
    cases = {
        "%s: cannot open %s now": "%s: kann",
        "%s: Cannot open the file": "Die",
        "Cannot open %s now: %s": "Kann %s",
        "🌙 Good night": "Gute",
        "Well done 🎉🎉": "Gut gemacht 🎉",
    }
    results = german(list(cases), prompts=list(cases.values()), placeholders=True)
    for source, result in zip(cases, results, strict=True):
        assert re.findall("%s|🌙|🎉", result.text) == re.findall("%s|🌙|🎉", source), result.text


def test_odd_markup_is_copied_shared_or_refused(t5, german):
    assert t5.translate("* * *\n42\n---", target_language="de").text == "* * *\n42\n---"
    assert not re.search(r"<(.)></\1>", german("<a>Thank</a> <b>you</b>", placeholders=True).text)
    assert "Dr. %s geschrieben" in german("I have written to Dr. %s", placeholders=True).text
    with pytest.raises(t5x_lite.Error, match="nested over 100 deep"):
        german("<b>" * 1500 + "Hi there" + "</b>" * 1500, placeholders=True)


def test_a_search_can_hold_markers_to_their_order(t5):
    """It is the last resort, so the terms are given directly."""
    text, maker = "See %s for more details on %d.", t5.calls.maker
    values = Values.of(text, find_marks(USUAL, text), "")
    options = GenerateOptions(num_beams=4, prefix=TASK)
    for required in ([], values.required("")):
        task = maker.task(edited(text, values.hiding()), None, options, t5.calls.defaults, required)
        output = task.result(connections.run(t5.engine, task.requests, lambda request: None)).text
        assert values.are_intact(output) == bool(required)
