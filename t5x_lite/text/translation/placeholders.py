"""Finds the placeholders of a text, and says what part each plays in it."""

import bisect
import enum
import html
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import regex

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.text.translation.offsets import TracedText
from t5x_lite.vocabulary.stand_ins import Edit
from t5x_lite.vocabulary.words import LETTER

MATCH_SECONDS = 1.0

_PRINTF_END = r"[-+#0']*+(?:\d++|\*(?:\d+\$)?)?(?:\.(?:\d+|\*(?:\d+\$)?))?(?:hh|ll|[hljztLq])?"
_PRINTF_END += r"(?:[A-Za-z@]|<PRI\w+>)"
_EMOJI = (
    r"\p{Emoji_Presentation}|\p{Extended_Pictographic}\uFE0F|[\d#*]\uFE0F?\u20E3|[\u2600-\u27BF]"
)
USUAL = "|".join(
    [
        r"\b(?:[a-z][a-z0-9+.-]{1,20}://|www\.)[^\s<>\"]*[^\s<>\".,;:!?')\]’”»]",
        r"(?<![\w.+%-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+",
        r"<!--(?s:.){0,2000}?-->",
        r"""</?[A-Za-z][\w:.-]*(?:\s(?:[^<>"']|"[^<"]*"|'[^<']*')*+)?/?>|</?\d+/?>""",
        r"&(?:[A-Za-z][A-Za-z0-9]{1,31}|#\d+|#[xX][0-9A-Fa-f]+);",
        rf"%%|%(?:\d+\$|\([\w.-]+\))?{_PRINTF_END}|%\d+",
        r"[$%#]?\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}|\$[A-Z][A-Z0-9_]+",
        rf"(?={_EMOJI})\X",
        # A long line that goes on in lower case was only wrapped, so its sentence is not over.
        r"(?=\r?\n *\p{Ll})(?<=[^\n]{40})(?<=[\p{L},] ?)\r?\n",
    ]
)
"""What `placeholders=True` stands for: URLs, addresses, tags, entities, printf's, braces, emoji."""

_TAG = re.compile(r"(?s)[<\[](?P<closes>/?)(?P<name>[\w:.-]+)(?:[\s=].*?)?(?P<is_empty>/?)[>\]]")
_FILLER = regex.compile(rf"(?s)(?:\s|\\[nrt]|(?={_EMOJI}|\p{{So}})\X)+|<!--.*-->|\{{\\.*\}}")
_BREAK = re.compile(r"\s|\\[nrt]|<(?i:br)\b.*")
_POSITIONAL = re.compile(rf"%{_PRINTF_END}|(?<![{{$])\{{(?:[!:][^{{}}]*)?\}}")
_BLOCK_NAMES = """article blockquote caption dd div dl dt h1 h2 h3 h4 h5 h6 hr li ol option p
section table tbody td th thead title tr ul"""
_BLOCK_TAGS = frozenset(_BLOCK_NAMES.split())
_TEXTLESS_TAGS = _BLOCK_TAGS | {"b", "br", "em", "font", "i", "span", "strong", "u", "wbr"}
_QUOTES = {"'": "'", '"': '"', "`": "'`", "‘": "’", "“": "”", "„": "“", "«": "»", "»": "«"}


class Role(enum.Enum):
    VALUE = enum.auto()
    """It is a word of the sentence, such as `%s`. The model reads a marker in its place."""
    OPENS = enum.auto()
    CLOSES = enum.auto()
    FILLER = enum.auto()
    """It stands between words, as a line break or an emoji does. The model does not see it."""
    LETTER = enum.auto()
    """It is an entity that spells part of a word, as in `caf&eacute;`."""


class Mark(NamedTuple):
    """One placeholder."""

    start: int
    end: int
    text: str
    role: Role

    @property
    def is_positional(self) -> bool:
        return is_positional(self.text)

    @property
    def is_block(self) -> bool:
        """Whether it is a tag that no sentence runs across."""
        return _tag_name(self.text) in _BLOCK_TAGS and self.text.startswith("<")

    @property
    def breaks_words(self) -> bool:
        return self.is_block or bool(_BREAK.match(html.unescape(self.text)))

    @property
    def is_tag(self) -> bool:
        return self.text.startswith("<") and bool(_tag_name(self.text))


def is_positional(placeholder: str) -> bool:
    """Whether it takes its value by its position among the others."""
    return "://" not in placeholder and bool(_POSITIONAL.search(placeholder.replace("%%", "")))


def find_marks(pattern: str, text: str, *, is_whole: bool = True) -> list[Mark]:
    """Returns the matches in order. Those that open and close are paired, and have text between.

    A prompt is not whole, so its tags may get their partners later.
    """
    marks = [Mark(m.start(), m.end(), m[0], _role(m, pattern)) for m in _find(pattern, text)]
    return list(_joined_values(text, _paired(text, marks) if is_whole else marks))


def marks_between(marks: Sequence[Mark], start: int, end: int) -> list[Mark]:
    """Returns the marks of one stretch of their text, with offsets into that stretch."""
    first, last = (bisect.bisect_left(marks, (at,)) for at in (start, end))
    return [m._replace(start=m.start - start, end=m.end - start) for m in marks[first:last]]


def for_splitting(text: str, marks: Sequence[Mark]) -> TracedText:
    """Returns the text as a sentence splitter should see it."""

    def stand_in(mark: Mark) -> str:
        if mark.role in (Role.VALUE, Role.LETTER):
            return "Xx" if mark.role == Role.VALUE else html.unescape(mark.text)
        return "\n" if mark.is_block else " " * (mark.breaks_words or not mark.is_tag)

    return TracedText.of(text).edited([Edit(m.start, m.end, stand_in(m)) for m in marks])


def _find(pattern: str, text: str) -> list[regex.Match[str]]:
    # The usual pattern takes linear time, so a long text needs no limit.
    seconds = None if pattern == USUAL else MATCH_SECONDS
    try:
        return [m for m in regex.finditer(pattern, text, timeout=seconds, concurrent=True) if m[0]]
    except TimeoutError:
        raise InputError(
            f"takes {named('placeholders')} over {MATCH_SECONDS:g} s to match. Simplify it."
        ) from None


def _tag_name(text: str) -> str:
    return tag["name"].lower() if (tag := _TAG.fullmatch(text)) else ""


def _role(match: regex.Match[str], pattern: str) -> Role:
    """A tag's role holds only if it turns out to be one of a pair."""
    text, (start, end) = match.string, match.span()
    if _FILLER.fullmatch(match[0]) or (character := html.unescape(match[0])).isspace():
        return Role.FILLER
    if tag := _TAG.fullmatch(match[0]):
        if not tag["is_empty"]:
            return Role.CLOSES if tag["closes"] else Role.OPENS
        return Role.FILLER if tag["name"].lower() in _TEXTLESS_TAGS else Role.VALUE
    if USUAL in pattern and len(character) == 1:
        touched = sum(
            bool(LETTER.match(each)) for each in (text[start - 1 : start], text[end : end + 1])
        )
        if (touched and character.isalpha()) or (touched == 2 and character in "'’"):
            return Role.LETTER
    return Role.VALUE


def _paired(text: str, marks: list[Mark]) -> list[Mark]:
    """A tag with no partner may be a value, as in `cp <file>`. An empty pair is a filler."""
    roles = [_alone(mark) for mark in marks]
    waiting: dict[str, list[int]] = {}
    still_open: list[int] = []
    last_text = -1  # The last mark that has text before it, or is text itself.
    for index, mark in enumerate(marks):
        if text[marks[index - 1].end if index else 0 : mark.start].strip():
            last_text = index
        if mark.role in (Role.VALUE, Role.LETTER):
            last_text = index
        elif mark.role == Role.OPENS:
            waiting.setdefault(_tag_name(mark.text), []).append(index)
            still_open.append(index)
        elif mark.role == Role.CLOSES and (own := waiting.get(_tag_name(mark.text))):
            opener = own.pop()
            while (inner := still_open.pop()) != opener:
                waiting[_tag_name(marks[inner].text)].pop()
                last_text = max(last_text, inner if roles[inner] == Role.VALUE else -1)
            has_text = last_text > opener
            roles[opener], roles[index] = (
                (Role.OPENS, Role.CLOSES) if has_text else [Role.FILLER] * 2
            )
    return [mark._replace(role=role) for mark, role in zip(marks, roles, strict=True)]


def _alone(mark: Mark) -> Role:
    if mark.role == Role.OPENS:
        is_textless = mark.is_tag and _tag_name(mark.text) in _TEXTLESS_TAGS | {"a"}
        return Role.FILLER if is_textless else Role.VALUE
    return Role.FILLER if mark.role == Role.CLOSES else mark.role


def _joined_values(text: str, marks: list[Mark]) -> Iterator[Mark]:
    """Makes one value of `%d/%d`, and of `'%s'`, whose punctuation a model would disturb."""
    joined: list[Mark] = []
    for mark in marks:
        if joined and joined[-1].role == mark.role == Role.VALUE:
            between = text[joined[-1].end : mark.start]
            if len(between) < 2 and between in "/:.,-_=@x":
                start = joined.pop().start
                mark = mark._replace(start=start, text=text[start : mark.end])
        joined.append(mark)
    taken = 0
    for mark, after in zip(joined, [*joined[1:], None], strict=False):
        start, end = mark.start - 1, mark.end + 1
        is_free = taken <= start and end <= (after.start if after else len(text))
        if mark.role == Role.VALUE and is_free and text[end - 1] in _QUOTES.get(text[start], ""):
            yield Mark(start, end, text[start:end], Role.VALUE)
            taken = end
        else:
            yield mark
            taken = mark.end
