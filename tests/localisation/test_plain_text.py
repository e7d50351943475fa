import codecs

import pytest

from tests.localisation.fake import translate

TEXT = """\
A title
=======

  This paragraph was wrapped by hand, at about fifty
columns, so that its sentences run over its lines.
It ends here.

- An item of a list that is long enough to go on
  in a second line
- Another item

> The licence was written and published by the Free
> Software Foundation.

Name      Its value
"""


def test_wrapped_lines_are_one_passage_and_the_layout_stays():
    outcome = translate("text", TEXT)
    assert outcome.text == TEXT.upper()
    assert outcome.passages == [
        "A title",
        "This paragraph was wrapped by hand, at about fifty columns, so that its sentences run "
        "over its lines. It ends here.",
        "An item of a list that is long enough to go on in a second line",
        "Another item",
        "The licence was written and published by the Free Software Foundation.",
        "Name",
        "Its value",
    ]


def test_a_longer_translation_is_wrapped_to_the_same_width():
    source = " * Some words that fill the line and\n   go on.\n"
    outcome = translate(
        "text", source, {"Some words that fill the line and go on.": "Wort Satz Text " * 5}
    )
    line = "Wort Satz Text Wort Satz Text"
    assert outcome.text == f" * {line}\n   {line}\n   Wort Satz Text\n"


@pytest.mark.parametrize(
    "lines",
    [
        ["The first sentence has a line of its own.", "So does the second, which is as long."],
        ["how do i find the card that you sent me", "where is the money that i paid in"],
        ["Ten\xa0days\u3000only"],
        ["apples", "pears and plums."],
    ],
)
def test_lines_that_were_not_wrapped_stay_apart(lines):
    assert translate("text", "\n".join(lines)).passages == lines


def test_an_option_in_a_sentence_does_not_end_its_paragraph():
    source = "If it fails, you can run it again with the flag\n--force.  That is not safe."
    assert len(translate("text", source).passages) == 1


def test_the_format_lines_joins_none():
    assert "in a second line" in translate("lines", TEXT).passages


def test_code_is_left_alone():
    source = "Run `make all` with --dry-run in /usr/src, or see my_file.\n```\nsome code\n```\n"
    assert translate("text", source).text == (
        "RUN `make all` WITH --dry-run IN /usr/src, OR SEE my_file.\n```\nsome code\n```\n"
    )


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"),
    [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_BE, "utf-16-be")],
)
def test_line_ends_and_a_byte_order_mark_stay(line_end, mark, encoding):
    source = TEXT.replace("\n", line_end) + "\nCafé\nno line end"
    outcome = translate("text", mark + source.encode(encoding))
    assert outcome.data == mark + source.upper().encode(encoding)


@pytest.mark.parametrize("failure", [" ", "Zwei" + " und so" * 9])
def test_a_failed_translation_leaves_its_source_and_is_reported(failure):
    outcome = translate("text", "One.\n\nTwo.\n", {"Two.": failure})
    assert outcome.text == "ONE.\n\nTwo.\n"
    assert [line for line, _ in outcome.problems] == [3]


@pytest.mark.parametrize("ornament", ["~~~ Chapter 1 ~~~", "~~~", "```"])
def test_an_ornament_or_an_open_fence_hides_no_prose(ornament):
    assert "Two." in translate("text", f"One.\n\n{ornament}\n\nTwo.\n").passages


def test_code_that_holds_a_positional_value_keeps_its_order():
    (passage,) = translate("text", "Copy `%s` to `%s` with `cp`.").passages
    assert passage == "Copy %91s to %92s with {3}."
