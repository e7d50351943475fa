import pytest

import t5x_lite
from t5x_lite.readers import read_glossary

HOUSE = {"house": ("Haus",)}


@pytest.fixture
def read(tmp_path):
    def read(text, **languages):
        (tmp_path / "terms.csv").write_text(text, encoding="utf-8")
        return read_glossary(tmp_path / "terms.csv", **languages)

    return read


@pytest.mark.parametrize(
    "entry",
    [
        *("German,Deutsch", "French,Français", "English,Englisch", "Deutsch,German"),
        *("original,Original", "source,source", "term,Begriff", "translation,Übersetzung"),
        *("key,Schlüssel", "it,es", "Hindi,Hindi", "source text,Ausgangstext", "text,Text"),
    ],
)
def test_a_first_entry_that_looks_like_a_header_is_kept(read, entry):
    term, translation = entry.split(",")
    assert read(f"{entry}\nhouse,Haus\n") == {term: (translation,), **HOUSE}


@pytest.mark.parametrize(
    "header",
    [
        *("source,target", "English,German", "Englisch,Deutsch", "English,Danish", "en-US,en-GB"),
        *("eng_Latn,deu_Latn", "Term (EN),Term (DE)", "source_term,target_term", "term,de"),
        *("English,Translation", "key,value", "src_text,tgt_text", "Terms\n\nen,de"),
        "Exported:,today\n\nen,de",
    ],
)
def test_a_header_is_not_an_entry(read, header):
    assert read(f"{header}\nhouse,Haus\n") == HOUSE


def test_a_title_and_split_accents_change_nothing(read):
    assert read("Our terms\n\nsize,Gro\u0308ße\n") == {"size": ("Größe",)}


def test_the_languages_choose_among_the_columns(read):
    text = "id,German,fr,English\n1,Haus,maison,house\n"
    assert read(text, source_language="en", target_language="de") == HOUSE
    assert read(text, source_language="eng_Latn", target_language="de_DE") == HOUSE
    with pytest.raises(t5x_lite.Error, match=r"line 1: .*'fr', 'English'.*--target-language"):
        read(text)


@pytest.mark.parametrize(
    "text", ["1,house,Haus\n", "a,b\nwell, then,also\n", "en,de\nwell, then,also\n"]
)
def test_a_third_cell_that_no_header_explains_is_refused(read, text):
    with pytest.raises(
        t5x_lite.Error, match=rf"line {text.count(chr(10))}: .*(more cells|has numbers)"
    ):
        read(text)
