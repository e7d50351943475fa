"""A row, and how the columns that a caller asks for are found among a file's own."""

import dataclasses
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from t5x_lite.base.errors import InputError


@dataclasses.dataclass(frozen=True)
class Row:
    """One record of a file. `row["input"]` is short for `row.values["input"]`.

    Attributes:
        line: The line on which it starts, from 1.
        values: The text of each column that was asked for, in NFC; "" for an absent optional one.
        columns: Every column that the file gives it, in the file's order. Those asked for have
            the caller's spelling; the others keep the file's, and their JSON types.
    """

    line: int
    values: Mapping[str, str]
    columns: Mapping[str, Any]

    def __post_init__(self) -> None:
        values = {name: composed(text) for name, text in self.values.items()}
        object.__setattr__(self, "values", values)

    def __getitem__(self, name: str) -> str:
        return self.values[name]


@dataclasses.dataclass(frozen=True)
class Wanted:
    """The columns that a caller asks for. Case and the amount of white space do not count."""

    required: Sequence[str]
    optional: Sequence[str]
    chosen_by: Mapping[str, str]

    @property
    def names(self) -> list[str]:
        return [*self.required, *self.optional]

    def missing_from(self, found: Iterable[str]) -> list[str]:
        keys = {key_of(name) for name in found}
        return [name for name in self.required if key_of(name) not in keys]

    def respell(self, found: Iterable[str], place: str) -> list[str]:
        """Gives the wanted columns among `found` the caller's spelling."""
        spellings = {key_of(name): name for name in self.names}
        names = [spellings.get(key_of(name), name) for name in found]
        for name in self.names:
            if names.count(name) > 1:
                raise InputError(f"{place}: two columns are named {name!r}. Rename one.")
        return names

    def not_among(self, found: Collection[str], place: str) -> InputError:
        """Makes the error for a header or a record that lacks a required column."""
        missing = self.missing_from(found)[0]
        shown = ", ".join(repr(name.strip()[:40]) for name in list(found)[:12]) or "nothing"
        how = f"with {self.chosen_by[missing]}" if missing in self.chosen_by else "of these"
        return InputError(
            f"{place}: no column is named {missing!r}; found {shown}. "
            f"Rename a column, or choose one {how}."
        )


def key_of(name: str) -> str:
    """Normalises the case and the white space of a column's name."""
    return composed(" ".join(name.split())).casefold()


def composed(text: str) -> str:
    """Joins accents to their letters (NFC), as vocabularies have them. macOS may split them."""
    return unicodedata.normalize("NFC", text)
