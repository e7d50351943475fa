import re
import shutil
import subprocess

import polib
import pytest

from t5x_lite.base.errors import InputError
from tests.localisation.fake import translate

TEMPLATE = r"""# A comment about the program.
#, fuzzy
msgid ""
msgstr ""
"Project-Id-Version: tool 1.0\n"
"Language-Team: A team whose name is so long that its line is wrapped <list@"
"example.org>\n"
"Language: \n"
"Content-Type: text/plain; charset=CHARSET\n"
"Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"

#no space
#. For the translator.
#: b.c:2   a.c:1
#,  c-format
msgid "\nCannot read %s: % d bytes of %<PRIu64> are left\n"
msgstr ""

#, c-format
#~ msgid "An old %s"
#~ msgstr ""

#| msgid "Shut"
msgctxt "door"
msgid "Close"
msgstr ""

#, c-format
msgid "one file"
msgid_plural "%d files"
msgstr[0] ""
msgstr[1] ""

#, python-format
msgid "%(count)d day"
msgid_plural "%(count)d days"
msgstr[0] ""
msgstr[1] ""
"""
HEADER = 'msgid ""\nmsgstr ""\n"Language: de\\n"\n"Content-Type: text/plain; charset=UTF-8\\n"\n\n'


def filled(message, answers=(), flags="", others=""):
    """Returns the translation of one message, and the outcome."""
    entry = polib.POEntry(msgid=message, flags=flags.split())
    outcome = translate("po", f"{HEADER}{entry}\n{others}", answers)
    return polib.pofile(outcome.text)[0].msgstr, outcome


def test_a_template_changes_only_in_its_header_flags_and_translations():
    expected = (
        TEMPLATE.replace("Language: ", "Language: de")
        .replace("CHARSET", "UTF-8")
        .replace("INTEGER; plural=EXPRESSION", "2; plural=(n != 1)")
        .replace("#,  c-format", "#,  fuzzy, c-format")
        .replace(
            'left\\n"\nmsgstr ""',
            'left\\n"\nmsgstr ""\n"\\n"\n"CANNOT READ %s: % d BYTES OF %<PRIu64> ARE LEFT\\n"',
        )
        .replace("#| msgid", "#, fuzzy\n#| msgid")
        .replace('Close"\nmsgstr ""', 'Close"\nmsgstr "CLOSE"')
        .replace('c-format\nmsgid "one', 'fuzzy, c-format\nmsgid "one')
        .replace("python-format", "fuzzy, python-format")
    )
    for form in ("ONE FILE", "%d FILES", "%(count)d DAY", "%(count)d DAYS"):
        expected = re.sub(r'\] ""', f'] "{form}"', expected, count=1)
    assert translate("po", TEMPLATE).text == expected
    assert translate("po", expected).text == expected


@pytest.mark.parametrize(
    ("language", "files", "days"),
    [
        ("ja", ["%d FILES"], ["DAYS"]),
        ("pl", ["ONE FILE", "%d FILES", "%d FILES"], ["DAY", "DAYS", "DAYS"]),
        ("ru", ["%d FILES"] * 3, ["DAY", "DAYS", "DAYS"]),
        ("arb_Arab", ["%d FILES", "ONE FILE", *["%d FILES"] * 4], ["DAYS", "DAY", *["DAYS"] * 4]),
    ],
)
def test_plurals_have_the_forms_of_the_target_language(language, files, days):
    outcome = translate("po", TEMPLATE, target=language)
    entries = polib.pofile(outcome.text.replace("#no space", ""))
    forms = [list(entry.msgstr_plural.values()) for entry in entries if entry.msgid_plural]
    assert forms == [files, [f"%(count)d {each}" for each in days]]
    assert f"nplurals={len(files)};" in outcome.text
    if shutil.which("msgfmt"):
        command = ["msgfmt", "--check", "--use-fuzzy", "--output-file=-", "-"]
        checked = subprocess.run(command, input=outcome.data, capture_output=True)
        assert checked.returncode == 0, checked.stderr


def test_a_catalogue_names_its_language_and_keeps_its_translations():
    source = HEADER + '#, fuzzy\nmsgid "Yes"\nmsgstr ""\n"J"\n"a"\n\nmsgid "No"\nmsgstr ""'
    outcome = translate("po", source, target=None)
    assert outcome.passages == ["No"]
    assert outcome.text == source.replace(
        'msgid "No"\nmsgstr ""', '#, fuzzy\nmsgid "No"\nmsgstr "NO"'
    )
    with pytest.raises(InputError, match="has translations for the language 'de'"):
        translate("po", source, target="fr")
    with pytest.raises(InputError, match="target_language"):
        translate("po", TEMPLATE, target=None)


def test_a_locale_may_have_a_modifier():
    outcome = translate("po", TEMPLATE.replace("Language: ", "Language: sr@latin"), target=None)
    assert "Language: sr@latin" in outcome.text and "nplurals=3" in outcome.text


def test_a_catalogue_with_no_header_gets_one():
    outcome = translate("po", 'msgid "No"\nmsgstr ""\n')
    assert outcome.text == HEADER + '#, fuzzy\nmsgid "No"\nmsgstr "NO"\n'


def test_a_declared_charset_is_read_and_becomes_utf_8():
    source = HEADER + 'msgid "Size"\nmsgstr "Größe"\n'
    assert translate("po", source.replace("UTF-8", "ISO-8859-1").encode("latin-1")).text == source


@pytest.mark.parametrize(
    ("flags", "message", "passage", "wrong"),
    [
        ("c-format", "Copy %s to %d", "Copy %91s to %92s", "%92s nach %91s"),
        ("c-format", "Ten percent of %s", "Ten percent of %91s", "10 % von %91s"),
        ("c-format", "Open %s", "Open %91s", "Öffnen"),
        ("python-brace-format", "Copy {} to {!r}", "Copy %91s to %92s", "%92s nach %91s"),
        ("python-brace-format", "Hello {name}", "Hello {1}", "Hallo {1} }"),
        ("sh-format", "Hello $name", "Hello {1}", "Hallo {1} $x"),
    ],
)
def test_a_translation_that_would_break_the_program_is_left_out(flags, message, passage, wrong):
    text, outcome = filled(message, {passage: wrong}, flags)
    assert text == "" and "fuzzy" not in outcome.text
    assert [line for line, _ in outcome.problems] == [7]


@pytest.mark.parametrize(
    ("flags", "message", "expected"),
    [
        ("c-format", "%1$s before %2$s", "%2$s nach %1$s"),
        ("python-format", "%(a)s before %(b)5.2f", "%(b)5.2f nach %(a)s"),
        ("python-brace-format", "{1} before {0:>3}", "{0:>3} nach {1}"),
        ("qt-format", "%1 before %L2", "%L2 nach %1"),
    ],
)
def test_named_directives_may_change_places(flags, message, expected):
    first, second = ("{2}", "{3}") if "{1}" in message else ("{1}", "{2}")
    answers = {f"{first} before {second}": f"{second} nach {first}"}
    assert filled(message, answers, flags)[0] == expected


@pytest.mark.parametrize(
    ("message", "answers", "expected"),
    [
        ("Save _As…", {"Save As…": "Speichern als…"}, "Speichern _als…"),
        ("E&xit", {"Exit": "Beenden"}, "&Beenden"),
        ("<b>_Bold</b>", {"<b>Bold</b>": "<b>Fett</b>"}, "<b>_Fett</b>"),
        ("_Print…", {"Print…": "印刷…"}, "印刷(_P)…"),
        ("Run pg_dump", {}, "RUN pg_dump"),
        ("Open a fi_le", {}, "OPEN A FI_LE"),
        ("Cut & paste", {}, "CUT & PASTE"),
    ],
)
def test_an_accelerator_marks_a_letter_of_the_translation(message, answers, expected):
    menus = 'msgid "_File"\nmsgstr "_Datei"\n\nmsgid "&File"\nmsgstr "&Datei"\n'
    assert filled(message, answers, others=menus)[0] == expected


def test_help_keeps_its_options_and_columns():
    message = (
        "  -a, --all=WHEN   do not ignore the entries that are\n"
        "                     hidden, as --hide does\n"
        "  -b               be brief\n"
    )
    text, outcome = filled(message)
    assert outcome.passages == [
        "do not ignore the entries that are hidden, as {1} does",
        "be brief",
    ]
    assert text == (
        "  -a, --all=WHEN   DO NOT IGNORE THE ENTRIES THAT ARE\n"
        "                     HIDDEN, AS --hide DOES\n"
        "  -b               BE BRIEF\n"
    )


def test_escapes_and_long_lines_are_written_as_gettext_does():
    message = r"Say \"so\"\tand \033 or \\n " + "word " * 14
    outcome = translate("po", f'{HEADER}msgid "{message}"\nmsgstr ""\n')
    first = r"SAY \"SO\"\tAND \033 OR \\n " + "WORD " * 9
    assert outcome.text.endswith(f'msgstr ""\n"{first}"\n"{"WORD " * 5}"\n')


@pytest.mark.parametrize(
    ("entries", "line"),
    [
        ('msgid "a"\nmsgstr "unclosed\n', 7),
        ('msgid "a "quote""\nmsgstr ""\n', 6),
        ('msgid "a"\nmsgstr ""\n\nmsgid "cut off"\n', 9),
        ('msgid "a"\nmsgid "b"\nmsgstr ""\n', 6),
        ("<<<<<<< HEAD\n", 6),
    ],
)
def test_a_broken_catalogue_is_an_error_with_its_line(entries, line):
    with pytest.raises(InputError, match=f"file, line {line}: "):
        translate("po", HEADER + entries)


def test_an_obsolete_entrys_flags_are_not_the_next_ones():
    obsolete = '#, fuzzy\n#~ msgid "a"\n#~ msgstr "b"\n\n'
    outcome = translate("po", f'{HEADER}{obsolete}msgid "Hello"\nmsgstr ""\n')
    assert outcome.text == f'{HEADER}{obsolete}#, fuzzy\nmsgid "Hello"\nmsgstr "HELLO"\n'
