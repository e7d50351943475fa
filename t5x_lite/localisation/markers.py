"""Replaces a format's own syntax with short markers that `Predictor.translate` knows.

A marker has no space in it, so a translation can be wrapped before the syntax is put back.
"""

import itertools
import re
from collections.abc import Callable

MARKER = re.compile(r"\{\d+\}|%9\d+s|</?\d+>|<!--\d+-->")
SPACE_MARKER = re.compile(r" ?(<!--\d+-->) ?")

_TO_RESTORE = re.compile(f"{SPACE_MARKER.pattern}|{MARKER.pattern}")


class Markers:
    """The markers of one passage. None of them occurs in `source`."""

    def __init__(self, source: str) -> None:
        taken = {re.sub(r"^%9|\D", "", marker) for marker in MARKER.findall(source)}
        self._numbers = (n for n in map(str, itertools.count(1)) if n not in taken)
        self._originals: dict[str, str] = {}

    def value(self, original: str) -> str:
        """Stands for a word of the sentence, which is not to be translated."""
        return self._add(f"{{{next(self._numbers)}}}", original)

    def ordered_value(self, original: str) -> str:
        """Stands for a value that may not change places with another of its kind."""
        return self._add(f"%9{next(self._numbers)}s", original)

    def pair(self, opener: str, closer: str) -> tuple[str, str]:
        """Stands for two tags, which stay around their words."""
        number = next(self._numbers)
        return self._add(f"<{number}>", opener), self._add(f"</{number}>", closer)

    def invisible(self, original: str) -> str:
        """Stands for something that neither shows nor parts words, such as a comment."""
        return "".join(self.pair(original, ""))

    def space(self, original: str) -> str:
        """Stands for something that takes the place of a space, such as a line break."""
        return f" {self._add(f'<!--{next(self._numbers)}-->', original)} "

    def restored(self, text: str, escape: Callable[[str], str] = str) -> str:
        """Puts the originals back, and escapes the text between them."""
        pieces, position = [], 0
        for match in _TO_RESTORE.finditer(text):
            if (original := self._originals.get(match[0].strip())) is not None:
                pieces += [escape(text[position : match.start()]), original]
                position = match.end()
        return "".join([*pieces, escape(text[position:])])

    def _add(self, marker: str, original: str) -> str:
        self._originals[marker] = original
        return marker
