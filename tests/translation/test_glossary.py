"""Glossaries: which keys match, which words count as a term, and what t5-small makes of them."""

import math
import re

import pytest

import t5x_lite
from t5x_lite.text.translation.glossary import Glossary
from t5x_lite.text.translation.term_check import places_of

TASK = "translate English to German: "


def found(entries, text, language="en"):
    return [(text[k.start : k.end], k.stand_in) for k in Glossary.of(entries).find(text, language)]


def test_the_longest_key_wins_as_whole_words_in_any_case():
    entries = {"house": "Haus", "white house": "Weißes Haus", "house cat food": ["a", "b"]}
    entries |= {"Turkey": "Türkei", "turkey": "Pute", "C++": "C++", "建筑": "Bau"}
    assert found(entries, "The WHITE  House, a warehouse") == [("WHITE  House", "Weißes Haus")]
    assert found(entries, "white house cat food; house") == [
        ("house cat food", "a"),
        ("house", "Haus"),
    ]
    terms = [term for _, term in found(entries, "turkey in Turkey, c++ 大建筑物")]
    assert terms == ["Pute", "Türkei", "C++", "Bau"]
    assert Glossary.of(entries) is Glossary.of(dict(entries))
    entries["house cat food"].append("c")
    assert Glossary.of(entries).find("house cat food")[0].forms == ("a", "b", "c")


def test_a_key_matches_its_inflected_forms():
    entries = {"child": "Kind", "log file": "Protokoll", "open": "öffnen", "webhook": "Webhook"}
    matched = [key for key, _ in found(entries, "Children opened the log files of webhooks.")]
    assert matched == ["Children", "opened", "log files", "webhooks"]
    assert found({"file": "Datei", "files": "Akten"}, "He filed files.") == [("files", "Akten")]
    assert found({"open": "aufmachen"}, "He opens it") == [("opens", "aufmachen")]
    assert found({"Haus": "home"}, "in den Häusern", "de") == [("Häusern", "home")]


def test_a_key_in_capitals_matches_only_capitals():
    entries = {"US": "USA", "IT": "EDV", "API": "Schnittstelle"}
    assert [key for key, _ in found(entries, "It is us, Us, the US, apis, APIs")] == ["US", "APIs"]


@pytest.mark.parametrize("language", ["de", None])
def test_a_term_may_inflect_join_a_compound_or_take_a_capital(language):
    def has(term, text):
        return any(places_of([term], text.split(), language))

    for term, text in [
        ("Vertrag", "des Vertrages"),
        ("Vertrag", "die Verträge"),
        ("Vertrag", "das Vertragsende"),
        ("Vertrag", "den Mietverträgen"),
        ("Vertrag", "VERTRAG"),
        ("vielleicht", "Vielleicht"),
        ("Weißes Haus", "im Weißen Haus"),
        ("Schule", "das Schuljahr"),
    ]:
        assert has(term, text), text
    for term, text in [("Änderung", "Veränderung"), ("Treiber", "Betreiber"), ("USA", "usa")]:
        assert not has(term, text), text
    assert has("Karte", "Kartoffel") == has("Art", "Artikel") == (language is None)
    assert has("gehen", "sie gingen") == has("öffnen", "geöffnet") == (language == "de")


@pytest.mark.parametrize("num_beams", [1, 4])
def test_a_translation_that_has_its_terms_is_left_alone(german, num_beams):
    glossary = {"contract": "Vertrag", "key": "Schlüssel", "file": "Datei"}
    glossary |= {"maybe": "vielleicht", "US": "USA", "open": "öffnen"}
    sources = [
        "The end of the contract is near.",
        "a key file",
        "Maybe we will come tomorrow.",
        "Please send us the report.",
        "The file was opened.",
    ]
    free, held = (german(sources, num_beams=num_beams, glossary=g) for g in (None, glossary))
    assert [each.tokens for each in held] == [each.tokens for each in free]
    assert "des Vertrag" in held[0].text and held[1].text.lower() == "eine schlüsseldatei"


@pytest.mark.parametrize("num_beams", [1, 4])
def test_each_term_takes_the_place_of_the_models_own_word(german, num_beams):
    glossary = {"room": "Besprechungsraum", "client": "Auftraggeber", "driver": "Treiber"}
    glossary |= {"change": "Änderung", "decision": "Beschluss", "cat": "猫", "city": "Łódź"}
    expected = {
        "The room is free.": r"Der Besprechungsraum ist \w+\.",
        "If the client is late, we will send the client a reminder.": (
            r"\w+ der Auftraggeber .* dem Auftraggeber .*"
        ),
        "The drivers are old.": r"Die Treiber sind alt\.",
        "We like the change.": r".* die Änderung\b.*",
        "We all know that he was very happy with the decision.": r".* (dem|den) Beschluss .*",
        "The cat is black.": r"\w+ 猫 ist schwarz\.",
        "We live in the city.": r"Wir \w+ in (der )?Łódź\.",
    }
    results = german(list(expected), num_beams=num_beams, glossary=glossary, top_log_probs=1)
    for pattern, result in zip(expected.values(), results, strict=True):
        assert re.fullmatch(pattern, result.text), result.text
        assert "".join(result.pieces) == result.text
        assert len(result.tokens) == len(result.pieces) == len(result.top_log_probs)
        assert result.log_prob == pytest.approx(math.fsum(result.token_log_probs))


def test_a_term_that_is_there_for_another_word_does_not_count(german):
    text = german("The country has a new city.", glossary={"city": "Land"}).text
    assert text.count("Land") == 2 and "Stadt" not in text


def test_a_term_that_the_model_would_translate_is_put_in_its_place(t5, german):
    result = german("Today the old house is empty.", glossary={"house": "garden"})
    assert "garden" in result.text.lower() and "Haus" not in result.text
    assert t5.vocabulary.decode(result.tokens) == result.text == "".join(result.pieces)


def test_prompts_streams_ids_and_hypotheses_keep_the_glossary(t5, german):
    source, options = "The room is free.", {"glossary": {"room": "Saal"}, "num_beams": 4}
    whole = german(source, num_return_sequences=2, **options)
    assert all("Saal" in each.text for each in whole.hypotheses) and len(whole.hypotheses) == 2
    assert "".join(t5.stream(source, prefix=TASK, **options)) == whole.text
    assert t5.generate([*t5.vocabulary.encode(TASK + source), 1], **options).text == whole.text
    items = [source, ("Hello.", None), (source, None, {"glossary": {"room": "Platz"}})]
    first, _, last = t5.generate_iter(items, prefix=TASK, **options)
    assert first.text == whole.text and "Platz" in last.text
    begun, own = german([source] * 2, prompts=["Der ", "Das Zimmer"], heal_prompt=True, **options)
    assert begun.text.startswith("Der Saal") and begun.completion.startswith("Saal")
    assert "Saal" not in own.text
    with pytest.raises(t5x_lite.Error, match="'Saal' is required and banned"):
        german(source, terms=t5x_lite.Terms(banned=["Saal"]), **options)


def test_a_correction_keeps_the_rest_of_the_free_translation_without_searching_it(t5, german):
    source = "The police said that the old man had been found early on Monday, far from his home."
    steps = [t5.stats.decode_steps]
    free = german(source).text
    steps.append(t5.stats.decode_steps)
    result = german(source, glossary={"police": "Gendarmerie"}, align=True)
    assert result.text == free.replace("Polizei", "Gendarmerie") != free
    assert t5.stats.decode_steps - steps[1] < 1.6 * (steps[1] - steps[0])
    assert t5.vocabulary.decode(result.tokens) == result.text and result.finish_reason == "eos"
    assert source[result.words[1].start : result.words[1].end] == "police"
    assert (
        "die Gendarmerie"
        in german("It was over, police said.", glossary={"police": "Gendarmerie"}).text
    )
