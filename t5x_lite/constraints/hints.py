"""`Hints`: the checked form of the `hints` option."""

import dataclasses
import functools
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from t5x_lite.base.checks import check_float
from t5x_lite.base.errors import InputError

MAX_HINTS, MAX_HINT_CHARACTERS, MAX_BONUS = 50_000, 200, 100


@dataclasses.dataclass(frozen=True)
class Hints:
    """Phrases that may come, each with its bonus for a token. None is the default bonus."""

    bonuses: tuple[tuple[str, float | None], ...]

    def __bool__(self) -> bool:
        return bool(self.bonuses)

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.bonuses)


def check_hints(name: str, value: Any) -> Hints:
    if isinstance(value, Hints):
        return value
    value = [value] if isinstance(value, str) else value
    if isinstance(value, bytes) or not isinstance(value, Iterable):
        raise InputError(f"{name} is {value!r:.40}; give a list of phrases, or a dict of bonuses.")
    bonuses: dict[str, float | None] = {}
    for given, bonus in value.items() if isinstance(value, Mapping) else ((v, None) for v in value):
        if not isinstance(given, str) or given != given.encode(errors="replace").decode():
            raise InputError(f"{name} has {given!a:.40}; each phrase must be valid text.")
        phrase = " ".join(unicodedata.normalize("NFC", given).split())
        if len(phrase) > MAX_HINT_CHARACTERS:
            raise InputError(
                f"{name} has a phrase of {len(phrase):,} characters; the limit is "
                f"{MAX_HINT_CHARACTERS}. Give each name or term by itself."
            )
        if bonus is not None:
            bonus = check_float(f"The bonus of {phrase!r}", bonus, minimum=0, maximum=MAX_BONUS)
        if phrase:
            bonuses[phrase] = bonus
        if len(bonuses) > MAX_HINTS:
            raise InputError(f"{name} has over {MAX_HINTS:,} phrases, which is the limit.")
    return Hints(tuple(bonuses.items()))
