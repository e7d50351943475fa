"""Text that the model cannot read comes out as it went in."""

import json
import random

import pytest

import t5x_lite
from t5x_lite import Terms
from t5x_lite.constraints import Choices, JsonSchema, Span
from t5x_lite.text.copying import rewritten
from t5x_lite.text.options import GenerateOptions
from t5x_lite.vocabulary.capitals import missing_capitals
from t5x_lite.vocabulary.detokeniser import Detokeniser

GERMAN = {"prefix": "translate English to German: ", "num_beams": 4}
WORDS = "Öztürk Łukasz Dvořák Dvořáks Åre García Garcia Garçía 中文 🌙 { } < Привет X1 house , . 7"


@pytest.fixture(scope="module")
def t5():
    return t5x_lite.Predictor.from_pretrained("google-t5/t5-small")


def random_text(rng, gaps):
    words = rng.choices([*WORDS.split(), "O\u0308land"], k=rng.randint(1, 12))
    return "".join(word + rng.choice(gaps) for word in words) + "Öztürk"


def restored(vocabulary, rewriting, tokens, rng):
    restorer = rewriting.restorer(Detokeniser(vocabulary.token_bytes, drops_space=True))
    cuts = sorted(rng.choices(range(len(tokens) + 1), k=4))
    pieces = []
    for start, end in zip([0, *cuts], cuts, strict=False):
        pieces += restorer.add(tokens[start:end], final=False)
    pieces += restorer.add([*tokens[cuts[-1] :], vocabulary.eos_id], final=True)
    assert len(pieces) == len(tokens) + 1
    return "".join(pieces)


def test_a_copy_of_the_input_is_the_input_however_it_is_streamed(t5):
    rng, vocabulary = random.Random(0), t5.vocabulary
    for _ in range(300):
        text = random_text(rng, [" ", " ", "", "-"])
        rewriting = rewritten(vocabulary, text, None, GenerateOptions(), has_unknown=True)
        tokens = vocabulary.encode(rewriting.source)
        assert vocabulary.unk_id not in tokens
        assert restored(vocabulary, rewriting, tokens, rng) == text


def test_a_span_of_the_whole_passage_is_the_passage(t5):
    rng, vocabulary = random.Random(0), t5.vocabulary
    for _ in range(300):
        text = random_text(rng, [" ", "", "\n", "  ", "\u00a0", "… ", " ﬁn ", "\u200b "])
        options = GenerateOptions(constraint=Span(text))
        rewriting = rewritten(vocabulary, text, None, options, has_unknown=True)
        passage = rewriting.options.constraint.text
        tokens = vocabulary.encode(passage)
        assert vocabulary.decode(tokens) == passage
        assert restored(vocabulary, rewriting, tokens, rng) == text


def test_a_translation_has_no_unknown_id_and_keeps_its_names(t5):
    expected = {
        "Open the file.": "Öffnen Sie die Datei.",
        "Change of name": "Namensänderung",
        "Jürgen Öztürk met Łukasz in Åre.": "Jürgen Öztürk traf Łukasz in Åre.",
        "I like Dvořák's music.": "Ich mag Dvořáks Musik.",
        "The word 中文 means Chinese.": "Das Wort 中文 bedeutet Chinesisch.",
    }
    for (source, text), result in zip(
        expected.items(), t5.generate(list(expected), **GERMAN), strict=True
    ):
        assert result.text == "".join(result.pieces) == "".join(t5.stream(source, **GERMAN)) == text
        assert t5.vocabulary.unk_id not in result.tokens
    assert t5.generate("Open the file.", allow_unknown=True, **GERMAN).text.startswith("<unk>ffnen")


@pytest.mark.parametrize("num_beams", [1, 4])
def test_a_word_whose_capital_the_vocabulary_lacks_is_still_written(t5, num_beams):
    """With only a ban on the unknown id, the first ended in Germany and the second in French."""
    options = GERMAN | {"num_beams": num_beams}
    expected = {
        "He lives in Austria.": "Er lebt in Österreich.",
        "Open it.": "Öffnen Sie es.",
        "Save your changes.": "Speichern Sie Ihre Änderungen.",
        "Egypt is hot.": "Ägypten ist heiß.",
        "The equator is long.": "Der Äquator ist lang.",
        "Ecological farming grows.": "Die ökologische Landwirtschaft wächst.",
    }
    for source, text in expected.items():
        result = t5.generate(source, **options)
        assert result.text == "".join(t5.stream(source, **options)) == text
        assert t5.vocabulary.unk_id not in result.tokens
        if num_beams == 1:
            assert t5.generate(source, draft=text.replace("Ö", "ö"), **options).text == text
    banned = t5.generate("He lives in Austria.", terms=Terms(banned=["Österreich"]), **options)
    assert "Österreich" not in banned.text


@pytest.mark.parametrize(
    ("guess", "word"),
    [("ö", "Änderungen"), ("ö", "Öl"), ("ä", "Äquator"), ("ä", "Și"), ("ä", "Être")],
)
def test_the_capital_is_the_one_that_the_vocabulary_knows_the_word_with(t5, guess, word):
    capitals, (_, _, after, *_) = missing_capitals(t5.vocabulary), t5.vocabulary.encode(word)
    capital = capitals.capital(t5.vocabulary.token_bytes.index(guess.encode()), after)
    assert capitals.token_bytes[capital].decode() == word[0]


@pytest.mark.parametrize("prompt", ["Ich mag Dvo", "Ich mag Dvoř", "Ich mag Dvořáks"])
def test_a_prompt_may_end_inside_such_a_name(t5, prompt):
    result = t5.generate("I like Dvořák's music.", prompts=prompt, heal_prompt=True, **GERMAN)
    assert result.text == "Ich mag Dvořáks Musik."


@pytest.mark.parametrize("name", ["Jürgen Öztürk", "Anna\nBerg", "中文"])
def test_a_span_has_the_passages_own_characters(t5, name):
    passage = f"The race was won by {name} in 2019."
    source = f"question: Who won the race? context: {passage}"
    options = {"constraint": Span(passage), "num_beams": 4}
    assert t5.generate(source, **options).text == "".join(t5.stream(source, **options)) == name
    begun = t5.generate(source, prompts="won by", constrain_prompt=True, **options)
    assert begun.text.startswith(f"won by {name}") and begun.text in passage


def test_a_name_is_restored_only_where_the_constraint_still_holds(t5):
    source = "question: Who won the race? context: The race was won by Łukasz in 2019."
    free, listed = JsonSchema({"type": "string"}), JsonSchema({"enum": ["Lukasz"]})
    results = t5.generate([source] * 3, constraint=[free, listed, Choices(["Lukasz"])], num_beams=4)
    assert "Łukasz" in json.loads(results[0].text)
    assert [each.text for each in results[1:]] == ['"Lukasz"', "Lukasz"]


def test_rank_and_score_refuse_what_the_model_cannot_read(t5):
    with pytest.raises(t5x_lite.Error, match=r"cannot tell apart.*'中文', '日本語', '한국어'"):
        t5.rank("Which language?", ["中文", "English", "日本語", "한국어"])
    with pytest.raises(t5x_lite.Error, match=r"cannot tell apart.*'Äl', 'Öl'"):
        t5.rank("What is it?", ["Äl", "Öl"])
    with pytest.raises(t5x_lite.Error, match="'猫!', of which the model can read nothing"):
        t5.rank("What is it?", ["cat", "猫!"])
    with pytest.raises(t5x_lite.Error, match="Input 1 has the target '犬', of which"):
        t5.score("What is it?", ["dog", "犬"])
    assert t5.score("Change the name.", "Änderung des Namens") < 0
