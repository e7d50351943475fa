"""How a row and its answer are written in each output format.

A record starts with the row's own columns, which is how `--resume` recognises it.
"""

import abc
import csv
import io
import json
import math
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.readers import Row

Answer = Mapping[str, Any]

_FORMULA = re.compile(r"[\t\r]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]?[0-9]+([.,][0-9]+)?([eE][+-]?[0-9]+)?")


class Layout(abc.ABC):
    header = ""
    has_quoted_line_breaks = False

    @abc.abstractmethod
    def start(self, row: Row) -> str:
        """What the record of `row` starts with, whatever the answer is."""

    @abc.abstractmethod
    def record(self, row: Row, answer: Answer) -> str:
        """A whole record, with its line end. The answer to a blank line has no fields."""


class TextLayout(Layout):
    """The main field alone, on exactly one line."""

    def __init__(self, field: str) -> None:
        self._field = field

    def start(self, row: Row) -> str:
        return ""

    def record(self, row: Row, answer: Answer) -> str:
        return " ".join(str(answer.get(self._field, "")).splitlines()) + "\n"


class JsonLinesLayout(Layout):
    def __init__(self, empty_answer: Answer) -> None:
        self._empty_answer = empty_answer

    def start(self, row: Row) -> str:
        first_field = next(iter(self._empty_answer))
        return _json(self._columns(row) | {first_field: None}).removesuffix("null}")

    def record(self, row: Row, answer: Answer) -> str:
        return _json({**self._columns(row), **self._empty_answer, **answer}) + "\n"

    def _columns(self, row: Row) -> dict[str, Any]:
        names = _renamed(row.columns, self._empty_answer)
        return dict(zip(names, row.columns.values(), strict=True))


class TableLayout(Layout):
    has_quoted_line_breaks = True

    def __init__(
        self, columns: Sequence[str], fields: Sequence[str], delimiter: str, *, guarded: bool
    ) -> None:
        """If `guarded`, no cell is one that a spreadsheet would run as a formula."""
        self._columns, self._fields, self._delimiter = columns, fields, delimiter
        self._guarded = guarded
        self.header = self._join([*_renamed(columns, fields), *fields]) + "\n"

    def start(self, row: Row) -> str:
        if unknown := row.columns.keys() - self._columns:
            raise InputError(
                f"Line {row.line} has the column {min(unknown)!r}, which the first row and so the "
                "output's header lack. Write JSON Lines, or read from a file, not a pipe."
            )
        return self._join([*map(row.columns.get, self._columns), None])

    def record(self, row: Row, answer: Answer) -> str:
        return self.start(row) + self._join(map(answer.get, self._fields)) + "\n"

    def _join(self, values: Iterable[Any]) -> str:
        # The csv module quotes only the line breaks that are in its default terminator.
        line = io.StringIO()
        cells = (_cell(value, guarded=self._guarded) for value in values)
        csv.writer(line, delimiter=self._delimiter).writerow(cells)
        return line.getvalue().removesuffix("\r\n")


def _renamed(columns: Collection[str], fields: Iterable[str]) -> list[str]:
    """A column that has the name of an answer's field is kept, as input_NAME."""
    reserved = set(fields)
    taken = reserved | {column.casefold() for column in columns}
    names = []
    for name in columns:
        if name.casefold() in reserved:
            while name.casefold() in taken:
                name = f"input_{name}"
            taken.add(name.casefold())
        names.append(name)
    return names


def _cell(value: Any, *, guarded: bool) -> str:
    if _finite(value) is None:
        return ""
    if not isinstance(value, str):
        return _json(value)
    is_formula = _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if guarded and is_formula else value


def _json(value: Any) -> str:
    text = json.dumps(_finite(value), ensure_ascii=False)
    # Valid in JSON, but some readers end a line at them.
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _finite(value: Any) -> Any:
    """JSON has no infinity, which is the score of a dead end."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
