"""Carries placeholders through a model that may not even have their characters.

Each is replaced by a short marker that models copy. The search requires each marker exactly once,
and the output gets the placeholder back.
"""

import dataclasses
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import regex

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.vocabulary.detokeniser import PieceMaker
from t5x_lite.vocabulary.words import LETTER

MATCH_SECONDS = 1.0
_MARKER_LETTERS = "XYZQJKWV"


class _Original(NamedTuple):
    text: str
    joins_left: bool
    """It touched a word or another placeholder, so its marker was given a space."""
    joins_right: bool


@dataclasses.dataclass(frozen=True)
class Placeholders:
    pattern: str
    originals: dict[str, _Original]
    """By their markers, which have one letter and the same number of digits."""

    @classmethod
    def hide(cls, pattern: str, text: str, others: str = "") -> tuple["Placeholders", str]:
        """Also gives the text with its markers, which neither it nor `others` had."""
        found = list(_matches(pattern, text))
        free = (each for each in _MARKER_LETTERS if not re.search(rf"{each}\d", f"{text} {others}"))
        if (letter := next(free, None)) is None and found:
            raise InputError(f"has codes such as X1 for each of {_MARKER_LETTERS}. Split it.")
        digits = len(str(len(found)))
        markers = [f"{letter}{number:0{digits}}" for number in range(1, len(found) + 1)]
        originals = {m: original for m, (_, original) in zip(markers, found, strict=True)}
        return cls(pattern, originals), _replaced(text, found, lambda _: markers.pop(0))

    def hide_in_prompt(self, prompt: str) -> str:
        """Those that the prompt has already are not asked for again."""
        unused = dict(self.originals)

        def marker_for(text: str) -> str | None:
            marker = next((m for m, each in unused.items() if each.text == text), None)
            unused.pop(marker or "", None)
            return marker

        return _replaced(prompt, list(_matches(self.pattern, prompt)), marker_for)


class Restorer:
    """A `Detokeniser` that also holds back what may be the start of a marker."""

    def __init__(self, placeholders: Placeholders, plain: PieceMaker) -> None:
        self._plain = plain
        self._originals, self._text, self._sent = placeholders.originals, "", 0
        letter, *digits = list(next(iter(self._originals)))
        self._open_end = re.compile(rf" *({letter}\d{{0,{len(digits) - 1}}})?\Z")
        self._markers = re.compile(
            "|".join(
                " *" * each.joins_left + marker + " *" * each.joins_right
                for marker, each in self._originals.items()
            )
        )

    def add(self, tokens: Sequence[int], *, final: bool) -> list[str]:
        # With no last token, what was held back still has to come out.
        pieces, restored = self._plain.add(tokens, final=final) or [""] * final, []
        for number, piece in enumerate(pieces, 1):
            self._text += piece
            is_last = final and number == len(pieces)
            settled = self._text if is_last else self._open_end.sub("", self._text, count=1)
            whole = self._markers.sub(lambda m: self._originals[m[0].strip()].text, settled)
            restored.append(whole[self._sent :])
            self._sent = len(whole)
        return restored


def blanked(pattern: str, text: str) -> str:
    """The text with letters in place of each placeholder, so that no sentence ends in one."""
    for start, original in _matches(pattern, text):
        text = text[:start] + "X" * len(original.text) + text[start + len(original.text) :]
    return text


def _matches(pattern: str, text: str) -> Iterator[tuple[int, _Original]]:
    try:
        found = [
            m for m in regex.finditer(pattern, text, timeout=MATCH_SECONDS, concurrent=True) if m[0]
        ]
    except TimeoutError:
        raise InputError(
            f"takes {named('placeholders')} over {MATCH_SECONDS:g} s to match. Simplify it."
        ) from None
    except MemoryError:
        raise InputError(f"makes {named('placeholders')} recurse without end. Fix it.") from None
    ends = {match.end() for match in found}
    starts = {match.start() for match in found}
    for match in found:
        start, end = match.span()
        left = start in ends or bool(LETTER.match(text[start - 1 : start]))
        yield (
            start,
            _Original(match[0], left, end in starts or bool(LETTER.match(text[end : end + 1]))),
        )


def _replaced(
    text: str, found: Sequence[tuple[int, _Original]], marker_for: Callable[[str], str | None]
) -> str:
    result, position = "", 0
    for start, original in found:
        if (marker := marker_for(original.text)) is not None:
            result += text[position:start]
            result += " " * (original.joins_left and not result.endswith(" "))
            result += marker + " " * original.joins_right
            position = start + len(original.text)
    return result + text[position:]
