"""Carries values such as `%s` and `{name}` through a model, as short markers that it copies."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from t5x_lite.constraints.runtime.term_tables import Required
from t5x_lite.text.translation.placeholders import Mark, Role
from t5x_lite.vocabulary.stand_ins import Edit, edited
from t5x_lite.vocabulary.words import LETTER

_SPACED_MARK = re.compile(r" [.,](?!\S)")
_LETTERS = "XYZQJKWV"
_QUOTES = "'\"`‘’“”„«»"


class _Value(NamedTuple):
    mark: Mark
    joins_left: bool
    """It touches a word or another value, so its marker needs a space to stand alone."""
    joins_right: bool


@dataclasses.dataclass(frozen=True)
class Values:
    letter: str
    by_marker: dict[str, _Value]
    """The markers are the letter and a number. All have the same number of digits."""

    @classmethod
    def of(cls, text: str, marks: Sequence[Mark], others: str) -> "Values":
        """Gives each of `marks` a marker that looks like nothing in `text` or in `others`."""
        letters = (each * count for count in itertools.count(1) for each in _LETTERS)
        taken = f"{text} {others}"
        letter = next(x for x in letters if not re.search(rf"(?i){x}\d|\b{x}\b", taken))
        digits = len(str(len(marks)))
        values = enumerate(_with_joins(text, marks), 1)
        return cls(letter, {f"{letter}{number:0{digits}}": value for number, value in values})

    def hiding(self) -> list[Edit]:
        return [_marker_edit(marker, value) for marker, value in self.by_marker.items()]

    def hiding_in_prompt(self, prompt: str, marks: Sequence[Mark]) -> Iterator[Edit]:
        """A value that the prompt has already gets its marker there, and is not asked for again."""
        unused = {marker: v.mark.text.strip(_QUOTES) for marker, v in self.by_marker.items()}
        for value in _with_joins(prompt, marks):
            text = value.mark.text.strip(_QUOTES)
            if marker := next((marker for marker in unused if unused[marker] == text), None):
                del unused[marker]
                yield _marker_edit(marker, value)

    def are_intact(self, output: str) -> bool:
        """Whether it has each marker once, the positional ones in order, and no other."""
        found = self._marker_like.findall(output)
        if sorted(found) != list(self.by_marker):
            return False
        return [marker for marker in found if marker in self._ordered] == self._ordered

    def first_overtaken(self, output: str) -> str | None:
        """Returns the first marker that one which must follow it has come before."""
        found = [marker for marker in self._marker_like.findall(output) if marker in self._ordered]
        pairs = zip(found, sorted(found), strict=True)
        return next((wanted for marker, wanted in pairs if marker != wanted), None)

    def only_in(self, text: str) -> "Values":
        return dataclasses.replace(
            self, by_marker={m: v for m, v in self.by_marker.items() if m in text}
        )

    def required(self, prompt: str) -> list[Required]:
        """Returns the terms under which a search keeps the markers intact."""
        left = [marker for marker in self._ordered if marker not in prompt]
        before = dict(zip(left[1:], left, strict=False))
        return [Required((m,), is_marker=True, after=before.get(m)) for m in self.by_marker]

    def restoring(self, output: str) -> Iterator[Edit]:
        """Puts each value in its marker's place, and takes out what only looks like a marker."""
        unused, position = dict(self.by_marker), 0
        size = len(next(iter(unused), ""))
        for match in self._marker_like.finditer(output):
            start, end = match.span()
            value = unused.pop(match[0][:size], None)
            if value is not None:
                end = start + size
            if (value is None or value.joins_left) and output[position:start].endswith(" "):
                start -= 1
            is_before_mark = bool(_SPACED_MARK.match(output, end))
            if is_before_mark or (value.joins_right if value else start == 0):
                end += output.startswith(" ", end)
            yield Edit(start, end, _unquoted(value.mark.text, output, start, end) if value else "")
            position = end

    def restored(self, text: str) -> str:
        return edited(text, self.restoring(text))

    def without_markers(self, text: str) -> str:
        return self._marker_like.sub("", text)

    @functools.cached_property
    def _marker_like(self) -> re.Pattern[str]:
        letter = self.letter
        return re.compile(
            rf"{letter}\d+|\b{letter.lower()}\d+|\b{letter}\b" if self.by_marker else "(?!)"
        )

    @functools.cached_property
    def _ordered(self) -> list[str]:
        return [marker for marker, value in self.by_marker.items() if _is_ordered(value.mark)]


def _is_ordered(mark: Mark) -> bool:
    return mark.is_positional or mark.role != Role.VALUE  # One of a pair of tags.


def _with_joins(text: str, marks: Sequence[Mark]) -> Iterable[_Value]:
    edges = {mark.start for mark in marks} & {mark.end for mark in marks}
    for mark in marks:
        left, right = text[mark.start - 1 : mark.start], text[mark.end : mark.end + 1]
        joins_left = mark.start in edges or bool(LETTER.match(left))
        yield _Value(mark, joins_left, joins_right=bool(LETTER.match(right)))


def _marker_edit(marker: str, value: _Value) -> Edit:
    spaced = " " * value.joins_left + marker + " " * value.joins_right
    return Edit(value.mark.start, value.mark.end, spaced)


def _unquoted(text: str, output: str, start: int, end: int) -> str:
    """A quoted value loses its own quotes if the model has put it in some."""
    around = output[start - 1 : start] + output[end : end + 1]
    is_doubled = len(around) == 2 and not (around + text[0] + text[-1]).strip(_QUOTES)
    return text[1:-1] if is_doubled else text
