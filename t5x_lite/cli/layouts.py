"""How a row and its answer are written in each output format.

A *record* is the text of one row in the output. In JSON Lines and tables it starts with the row's
own columns, which is how `--resume` knows what it answers.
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
from t5x_lite.cli import formulas
from t5x_lite.readers import Row

Answer = Mapping[str, Any]

_RENAMED = re.compile("^(input_)+")


class Layout(abc.ABC):
    header = ""
    has_quoted_line_breaks = False
    has_input_columns = True

    @abc.abstractmethod
    def start(self, row: Row) -> str:
        """Returns what the record of `row` starts with, whatever the answer is."""

    @abc.abstractmethod
    def record(self, row: Row, answer: Answer) -> str:
        """Returns a whole record, with its line end. The answer to a blank row has no fields."""

    def is_record_of(self, row: Row, record: str) -> bool:
        """Whether a whole record holds the columns of `row`."""
        return record.startswith(self.start(row))

    def with_header(self, header: str) -> "Layout | None":
        """Returns the layout that continues a file with this header; None if there is none."""
        return None


class TextLayout(Layout):
    """Writes the main field alone, on exactly one line."""

    has_input_columns = False

    def __init__(self, field: str) -> None:
        self._field = field

    def start(self, row: Row) -> str:
        return ""

    def record(self, row: Row, answer: Answer) -> str:
        return " ".join(str(answer.get(self._field, "")).splitlines()) + "\n"


class JsonLinesLayout(Layout):
    def __init__(self, empty_answer: Answer) -> None:
        self._empty_answer = empty_answer
        self._first_field = next(iter(empty_answer))

    def start(self, row: Row) -> str:
        return as_json(self._columns(row) | {self._first_field: None}).removesuffix("null}")

    def record(self, row: Row, answer: Answer) -> str:
        return as_json({**self._columns(row), **self._empty_answer, **answer}) + "\n"

    def is_record_of(self, row: Row, record: str) -> bool:
        # Which columns are renamed depends on an answer's fields, and releases add to those.
        try:
            written = json.loads(record)
        except (ValueError, RecursionError):
            return False
        count = len(row.columns)
        if not isinstance(written, dict) or list(written)[count : count + 1] != [self._first_field]:
            return False
        return all(
            _RENAMED.sub("", name) == _RENAMED.sub("", key)
            and as_json(value) == as_json(written[key])
            for (name, value), key in zip(row.columns.items(), written, strict=False)
        )

    def _columns(self, row: Row) -> dict[str, Any]:
        names = _renamed(row.columns, self._empty_answer)
        return dict(zip(names, row.columns.values(), strict=True))


class TableLayout(Layout):
    """Writes CSV or TSV: the input's `columns`, then the answer's `fields`."""

    has_quoted_line_breaks = True

    def __init__(
        self, columns: Sequence[str], fields: Sequence[str], delimiter: str, *, guarded: bool
    ) -> None:
        """If `guarded`, no cell has text that a spreadsheet would run as a formula."""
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

    def is_record_of(self, row: Row, record: str) -> bool:
        if super().is_record_of(row, record):
            return True
        count = len(self._columns)
        return self._cells(record)[:count] == self._cells(self.start(row))[:count]

    def with_header(self, header: str) -> Layout | None:
        """A table keeps the fields that it began with. Releases only add fields after those."""
        cells = self._cells(header)
        fields = self._fields[: max(1, len(cells) - len(self._columns))]
        layout = TableLayout(self._columns, fields, self._delimiter, guarded=self._guarded)
        return layout if self._cells(layout.header) == cells else None

    def _join(self, values: Iterable[Any]) -> str:
        return self._delimiter.join(map(self._cell, values))

    def _cell(self, value: Any) -> str:
        if _finite(value) is None:
            return ""
        text = value if isinstance(value, str) else as_json(value)
        if self._guarded:
            text = formulas.guarded(text, self._delimiter)
        # A program that splits TSV at tabs expects no quotes around a mere comma.
        special = '"\t\r\n' if self._delimiter == "\t" else '",;\t\r\n'
        if any(character in text for character in special):
            return '"' + text.replace('"', '""') + '"'
        return text

    def _cells(self, record: str) -> list[str]:
        try:
            cells = next(csv.reader(io.StringIO(record, newline=""), delimiter=self._delimiter), [])
        except csv.Error:
            return []
        return [formulas.unguarded(cell) for cell in cells]


def _renamed(columns: Collection[str], fields: Iterable[str]) -> list[str]:
    """Renames each column that has the name of an answer's field to input_NAME."""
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


def as_json(value: Any) -> str:
    text = json.dumps(_finite(value), ensure_ascii=False)
    # These are valid in JSON, but some readers end a line at them.
    return re.sub("[\x85\u2028\u2029]", lambda match: f"\\u{ord(match[0]):04x}", text)


def _finite(value: Any) -> Any:
    """Replaces infinities with None. JSON has none, and a dead end's score is one."""
    if isinstance(value, Mapping):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
