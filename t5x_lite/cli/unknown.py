"""Counts the rows that had characters which the model cannot read, to say so once."""

import logging
from collections.abc import Iterable
from typing import Any

_EXAMPLES = 10

logger = logging.getLogger(__name__)


class UnknownCharacters:
    def __init__(self) -> None:
        self._rows, self._examples = 0, ""

    def add(self, characters: str) -> None:
        self._rows += bool(characters)
        self._examples = "".join(dict.fromkeys(self._examples + characters))[:_EXAMPLES]

    def report(self) -> None:
        if self._rows:
            logger.warning(
                "%s input(s) had characters that the model cannot read, such as %s.",
                f"{self._rows:,}",
                ", ".join(map(repr, self._examples)),
            )


def unknown_in(vocabulary: Any, texts: Iterable[str]) -> str:
    return "".join(vocabulary.unknown_in(text, vocabulary.encode(text)) for text in texts)
