"""Translates plain text, and keeps its layout: indents, bullets, columns and the width of lines.

A catalogue's messages are plain text too.
"""

import dataclasses
import itertools
import re
import textwrap
from collections.abc import Callable, Iterator, Sequence

import regex

from t5x_lite.localisation import breaking
from t5x_lite.localisation.markers import Markers
from t5x_lite.localisation.passages import Passages
from t5x_lite.text.translation.placeholders import USUAL, is_positional
from t5x_lite.vocabulary.stand_ins import Edit

# A shorter line was broken on purpose, and a longer one was not wrapped at all.
_NARROWEST_WRAP, _WIDEST_WRAP = 30, 100
# A line that is this full, with the next word, was broken for want of room.
_FULL = 0.85

_MARGIN = re.compile(r"\s*(?:>[ >]*)?")
_LABEL = re.compile(
    r"(?:[-*+•–·]|#{1,6}|\(?(?:\d{1,3}|[a-z])\)|\d{1,3}(?:\.\d{1,3})*\.)\s+"  # A bullet.
    r"|(?:--?[\w?#<].{0,60}?|%\S+|\w)(?<![^.][.!?])(?: {2,}|\t)\s*"  # An option.
)
_CELL = re.compile(r"\S(?:[^ \t]| {1,2}(?=[^ \t]))*(?<=\S)")
_RULE = re.compile(r"[\W_]*")
_FENCE = re.compile(r"\s*+(?:```[^`]*|~~~ *+[^\s~]*+\s*)")
_CODE = regex.compile(
    rf"(?:{USUAL})(*SKIP)(*FAIL)"
    r"|`[^`'\n]{1,200}`"
    r"|(?<![\w\-/.~\\])(?:"
    r"--?[A-Za-z][\w-]*(?:\[?=[\w<>|-]+\]?)?"  # An option.
    r"|(?:~|\.\.?)?/[\w.-]*\w(?:/[\w.*-]*[\w*])*/?"  # A path.
    r"|[^\W_]++(?:_[^\W_]+)+(?:\(\))?|\w++\(\d?\)"  # A name in a program.
    r")"
    r"|(?:\x1b|\\033)\[[\d;]*m|\\\w*|[\x00-\x08\x0e-\x1f]"
)


@dataclasses.dataclass
class Paragraph:
    """Lines that are translated as one passage, or one cell of a line that has columns.

    Attributes:
        column: The column at which it starts.
        width: The length of its longest line, with the margin.
        margin: What starts each line after the first; None if it has one line.
    """

    start: int
    end: int
    line: int
    text: str
    column: int
    width: int
    margin: str | None = None

    def wrapped(self, translation: str) -> str:
        if self.margin is None:
            return translation
        lines = textwrap.wrap(
            translation,
            self.width,
            initial_indent=" " * self.column,
            subsequent_indent=" " * len(self.margin.expandtabs()),
            break_long_words=False,
            break_on_hyphens=False,
        )
        return f"\n{self.margin}".join(line.lstrip(" ") for line in lines)


@dataclasses.dataclass
class _Line:
    """`cells` is empty if it has no words."""

    margin: str
    has_label: bool
    cells: list[Paragraph]


def edits(text: str, passages: Passages) -> Iterator[Edit]:
    return _translated(paragraphs(text), passages)


def edits_by_line(text: str, passages: Passages) -> Iterator[Edit]:
    return _translated((cell for line in _lines(text) for cell in line.cells), passages)


def _translated(found: Iterator[Paragraph], passages: Passages) -> Iterator[Edit]:
    for paragraph in found:
        translation = translated(paragraph, Markers(paragraph.text), passages)
        if translation is not None:
            yield Edit(paragraph.start, paragraph.end, translation)


def translated(
    paragraph: Paragraph,
    markers: Markers,
    passages: Passages,
    hide: Callable[[str], str] = str,
) -> str | None:
    """Returns a paragraph's translation, wrapped as it was. `hide` may add markers of its own."""

    def marker(code: regex.Match[str]) -> str:
        original = markers.restored(code[0])
        return (markers.ordered_value if is_positional(original) else markers.value)(original)

    passage = _CODE.sub(marker, hide(paragraph.text))
    translation = passages.translate(passage, paragraph.line)
    return None if translation is None else paragraph.wrapped(markers.restored(translation))


def paragraphs(text: str) -> Iterator[Paragraph]:
    block: list[_Line] = []
    for line in _lines(text):
        if block and not _may_follow(block, line):
            yield from _paragraphs_in(block)
            block = []
        block += [line] if line.cells else []
    yield from _paragraphs_in(block)


def _lines(text: str) -> Iterator[_Line]:
    start, lines = 0, text.split("\n")
    fences = [number for number, line in enumerate(lines, 1) if _FENCE.fullmatch(line)]
    # A fence that is never closed hides its own line alone.
    fenced = {*fences}.union(*map(range, fences[::2], fences[1::2]))
    for number, line in enumerate(lines, 1):
        margin = _MARGIN.match(line)[0]  # type: ignore[index]
        label = _LABEL.match(line, len(margin))
        cells, width = [], len(line.rstrip().expandtabs())
        if not (number in fenced or _RULE.fullmatch(line)):
            for cell in _CELL.finditer(line, label.end() if label else len(margin)):
                span = start + cell.start(), start + cell.end()
                cells.append(Paragraph(*span, number, cell[0], width - len(cell[0]), width))
        yield _Line(margin, bool(label), cells)
        start += len(line) + 1


def _may_follow(block: Sequence[_Line], line: _Line) -> bool:
    """Whether a line stands where the last cell of the line above would go on."""
    if line.has_label or len(line.cells) != 1 or line.margin.strip() != block[0].margin.strip():
        return False
    above, column = block[-1].cells[-1].column, line.cells[0].column
    if len(block) > 1:
        return column == above
    return abs(column - above) <= 4 if len(block[0].cells) > 1 else column <= above + 4


def _paragraphs_in(block: Sequence[_Line]) -> Iterator[Paragraph]:
    """Joins the lines that were wrapped. Others, such as a sentence on each line, stay apart."""
    if not block:
        return
    yield from block[0].cells[:-1]
    lines = [line.cells[-1] for line in block]
    width = max(line.width for line in lines)
    pairs = list(itertools.pairwise(lines))
    is_full = [_is_full(above, below, width) for above, below in pairs]
    runs_on = [a.width >= _NARROWEST_WRAP and breaking.runs_on(a.text, b.text) for a, b in pairs]
    is_prose = any(breaking.ends_sentence(line.text) for line in lines)
    if block[0].has_label or len(block[0].cells) > 1 or block[-1].margin:
        is_wrapped = any(runs_on)
    else:
        is_wrapped = is_prose and any(runs_on)
    is_wrapped |= breaking.ends_sentence(lines[-1].text) and any(
        full and not breaking.ends_sentence(line.text)
        for full, line in zip(is_full, lines, strict=False)
    )
    joins = [is_wrapped and (full or on) for full, on in zip(is_full, runs_on, strict=True)]
    firsts = [0, *(index for index, is_joined in enumerate(joins, 1) if not is_joined), len(lines)]
    for first, stop in itertools.pairwise(firsts):
        if stop - first == 1:
            yield lines[first]
        else:
            text = breaking.unwrapped("\n".join(line.text for line in lines[first:stop]))
            end, margin = lines[stop - 1].end, block[first + 1].margin
            yield dataclasses.replace(lines[first], end=end, text=text, width=width, margin=margin)


def _is_full(line: Paragraph, below: Paragraph, width: int) -> bool:
    needed = line.width + 1 + len(below.text.partition(" ")[0])
    return _NARROWEST_WRAP <= width <= _WIDEST_WRAP and needed > _FULL * width
