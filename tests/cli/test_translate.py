import re
import sys
from pathlib import Path

import pytest
import regex

from tests.cli.conftest import ROOT
from tests.localisation.fake import in_capitals, result

CATALOGUE = 'msgid ""\nmsgstr "Language: fr\\n"\n\nmsgid "The house"\nmsgstr ""\n'


@pytest.fixture
def fake(fake):
    def translate(texts, **options):
        fake.options.append(options)
        for index, text in enumerate(texts):
            fake._admit(index, text, truncate=False)
        return [result(in_capitals(t), "length" if t == "Endless" else "eos") for t in texts]

    fake.translate = translate
    return fake


def test_arguments_are_paragraphs(cli, fake):
    outcome = cli("translate 'The house.' --target-language de 'It is small.' --num-beams 2")
    assert outcome.out == "THE HOUSE.\n\nIT IS SMALL.\n"
    assert fake.options == [{"target_language": "de", "num_beams": 2, "progress": None}]


def test_a_catalogues_language_chooses_the_target_and_the_glossarys_column(cli, fake):
    Path("fr.po").write_text(CATALOGUE)
    Path("terms.csv").write_text("en,de,fr\nhouse,Haus,maison\n")
    line = "translate fr.po --source-language en --glossary terms.csv --output new.po"
    assert cli(line).status == 0
    assert 'msgstr "THE HOUSE"' in Path("new.po").read_text()
    assert fake.options[0]["target_language"] == "fr"
    assert "maison" in str(fake.options[0]["glossary"])


def test_the_input_is_never_replaced_and_another_file_only_when_asked(cli, fake):
    Path("a.txt").write_text("One\n")
    Path("link.txt").symlink_to("a.txt")
    Path("b.txt").write_text("old")
    line = "translate a.txt --target-language de --output "
    assert "is the input file" in cli(line + "link.txt --overwrite").error
    assert "--overwrite" in cli(line + "b.txt").error
    assert not fake.loads
    assert cli(line + "b.txt --overwrite").status == 0
    assert {p.name: p.read_text() for p in Path().iterdir()} == {
        "a.txt": "One\n",
        "link.txt": "One\n",
        "b.txt": "ONE\n",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [("long " * 50, "a.txt, line 3: the text is too long"), ("ctrl-c", "interrupted.")],
)
def test_a_run_that_stops_leaves_the_old_output(cli, fake, text, message):
    Path("a.txt").write_text(f"One\n\n{text}\n")
    Path("b.txt").write_text("old")
    error = cli("translate a.txt --target-language de --output b.txt --overwrite").error
    assert message in error and "--resume" not in error
    assert Path("b.txt").read_text() == "old"


def test_a_full_disk_leaves_the_old_output(cli, fake, monkeypatch):
    def write_half(path, data):
        path.write_text("ha")
        raise OSError(28, "No space left on device")

    Path("b.txt").write_text("old")
    monkeypatch.setattr(Path, "write_bytes", write_half)
    assert "No space" in cli("translate One --target-language de -o b.txt --overwrite").error
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"b.txt": "old"}


def test_a_translation_that_is_cut_off_is_left_out_and_reported(cli, fake):
    outcome = cli("translate One Endless --target-language de --quiet")
    assert (outcome.status, outcome.out) == (3, "ONE\n\nEndless\n")
    assert cli("translate One --target-language de").status == 0
    assert "line 3 is left untranslated" in outcome.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("missing.po", "Cannot read missing.po"),
        ("broken.srt", "broken.srt, line 1"),
        ("latin.txt", "latin.txt, line 2: the byte 0xE9"),
        ("catalogue", "--input-format po"),
        ("a.docx", "cannot be translated"),
        ("broken.srt -o a.vtt", "the same format"),
        ("broken.srt latin.txt", "Give one file"),
        ("One --placeholders (", "--placeholders"),
    ],
)
def test_mistakes_show_before_the_model_loads(cli, fake, arguments, message):
    Path("broken.srt").write_text("No cue\n")
    Path("latin.txt").write_bytes(b"One\r\nCaf\xe9")
    Path("catalogue").write_text(CATALOGUE)
    assert message in cli(f"translate {arguments} --target-language de").error
    assert not fake.loads


def test_a_file_with_nothing_to_translate_is_copied_with_a_warning(cli, fake):
    Path("a.html").write_text("<pre>Code</pre>")
    outcome = cli("translate a.html --target-language de")
    assert outcome.out == "<pre>Code</pre>" and "nothing to translate" in outcome.err
    assert not fake.loads


def test_the_manuals_commands_run(cli, fake):
    Path("messages.pot").write_text(CATALOGUE)
    Path("terms.csv").write_text("house,Haus\n")
    Path("page.html").write_text("<p>The house</p>")
    page = (ROOT / "docs" / "translating-files.md").read_text()
    lines = re.findall(r"^t5x-lite (.*)", page, re.MULTILINE)
    assert [cli(line).status for line in lines] == [0, 0, 0]


def test_a_missing_library_names_the_extra(cli, fake, monkeypatch):
    Path("fr.po").write_text(CATALOGUE)
    monkeypatch.setitem(sys.modules, "polib", None)
    assert 'pip install ".[translate]"' in cli("translate fr.po").error


def test_a_users_placeholders_come_before_the_usual_ones(cli, fake):
    cli("translate 'Hello %USER%, %d new' --target-language de --placeholders '%\\w+%'")
    assert regex.findall(fake.options[0]["placeholders"], "%USER%, %d") == ["%USER%", "%d"]
