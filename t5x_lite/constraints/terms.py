"""`Terms`: words that an output must have, must not have, or should lean towards."""

import dataclasses
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from t5x_lite.base.checks import check_float
from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.spelling import require_text

MAX_TERM_CHARACTERS = 200
MAX_BOOST = 100


@dataclasses.dataclass(frozen=True, init=False)
class Terms:
    """Text that is matched as whole words, in its own letter case, however it is tokenised.

    Args:
        required: Each must be in the prompt or the completion, in any order. Of a tuple, any one.
        banned: None is in the completion, though a longer word may contain one.
        boosted: Each number is added to its term's log-probability, for ranking only.
    """

    required: tuple[tuple[str, ...], ...]
    banned: tuple[str, ...]
    boosted: tuple[tuple[str, float], ...]

    def __init__(
        self,
        required: Iterable[str | Iterable[str]] = (),
        banned: Iterable[str] = (),
        boosted: Mapping[str, float] | None = None,
    ) -> None:
        if not isinstance(boosted := boosted or {}, Mapping):
            raise ConstraintError(f"boosted is {boosted!r:.40}; write it as {{'word': 2.0}}.")
        for term, boost in boosted.items():
            check_float(f"The boost of {term!r}", boost, minimum=-MAX_BOOST, maximum=MAX_BOOST)
        groups = (any_of(each, "A required term") for each in _listed(required, "required"))
        bans = (cleaned(each, "A banned term") for each in _listed(banned, "banned"))
        boosts = {cleaned(term, "A boosted term"): float(boost) for term, boost in boosted.items()}
        object.__setattr__(self, "required", tuple(dict.fromkeys(groups)))
        object.__setattr__(self, "banned", tuple(dict.fromkeys(bans)))
        object.__setattr__(self, "boosted", tuple(boosts.items()))


def cleaned(term: Any, subject: str) -> str:
    """As tokenisers leave it: with single spaces, and accents joined to their letters."""
    require_text(term, subject)
    if not 0 < len(text := " ".join(term.split())) <= MAX_TERM_CHARACTERS:
        raise ConstraintError(
            f"{subject} is {term!r:.40}; give from 1 to {MAX_TERM_CHARACTERS} characters."
        )
    return unicodedata.normalize("NFC", text)


def any_of(value: Any, subject: str) -> tuple[str, ...]:
    """A term's forms, from one string or several."""
    if isinstance(value, str):
        return (cleaned(value, subject),)
    if not (forms := _listed(value, subject)):
        raise ConstraintError(f"{subject} is empty; give a string, or a tuple of its forms.")
    return tuple(dict.fromkeys(cleaned(each, subject) for each in forms))


def _listed(values: Any, name: str) -> list[Any]:
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ConstraintError(f"{name} is {values!r:.40}; give a list, such as ['word'].")
    return list(values)
