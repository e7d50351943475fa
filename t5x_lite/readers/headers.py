"""Finds a table's header, and with it the table's delimiter."""

import csv
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.readers.lines import Lines
from t5x_lite.readers.rows import Wanted, key_of

MAX_HEADER_LINE = 50

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: bool

    def reader(self, lines: Iterator[str], *, strict: bool = True) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.delimiter != "\t",
            strict=strict,
        )


SHEET_DIALECT = Dialect(",", quotes=True)


class MissingHeaderError(InputError):
    """No line names the required columns. `filled` counts the likeliest header's names."""

    filled = 0


@dataclasses.dataclass(frozen=True)
class Header:
    """A record that may be the header. A quoted line break makes it several lines long."""

    line: int
    line_count: int
    dialect: Dialect
    cells: list[str]
    width: int
    """The number of cells, with the empty ones at the end that `cells` leaves out."""

    @functools.cached_property
    def keys(self) -> list[str]:
        return [key_of(cell) for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


def find_header(
    lines: Lines, name: str, wanted: Wanted, dialects: Sequence[Dialect]
) -> tuple[Header, Lines]:
    """Returns the first record that names every required column, and the lines from there on."""
    above: list[dict[Dialect, Header]] = []
    for number in range(1, MAX_HEADER_LINE + 1):
        readings = {}
        for dialect in dialects:
            lines, ahead = itertools.tee(lines)
            readings[dialect] = header = _first_record(ahead, number, dialect)
            if not wanted.missing_from(header.cells):
                _check_above(header, [each[dialect] for each in above], name, wanted)
                return header, lines
        if next(lines, None) is None:
            break
        above.append(readings)
    raise _no_header(above, name, wanted)


def trimmed(cells: Sequence[str]) -> list[str]:
    """Strips each cell, and drops the empty ones at the end."""
    kept = [cell.strip() for cell in cells]
    while kept and not kept[-1]:
        kept.pop()
    return kept


def _first_record(lines: Lines, number: int, dialect: Dialect) -> Header:
    texts = (text for _, text in itertools.islice(lines, MAX_HEADER_LINE))
    reader = dialect.reader(texts, strict=False)
    try:
        cells: list[str] = next(reader, [])
    except csv.Error:  # An open quote has made a cell that is over the limit.
        cells = []
    return Header(number, reader.line_num, dialect, trimmed(cells), width=len(cells))


def _check_above(header: Header, above: Sequence[Header], name: str, wanted: Wanted) -> None:
    if above and above[-1].line_count == 1 and above[-1].filled >= max(2, header.filled):
        raise InputError(
            f"{name}, line {header.line}: this names the column {wanted.required[0]!r}, but "
            "the line above is as wide, so it may be data. Delete the lines above the "
            "header, or choose a column of the real header."
        )
    if any(each.filled for each in above):
        logger.info("%s: the header is on line %d; skipping what is above.", name, header.line)


def _no_header(above: Sequence[dict[Dialect, Header]], name: str, wanted: Wanted) -> InputError:
    """Makes an error that shows the likeliest header: the first line with several cells."""
    widest = (max(each.values(), key=lambda header: len(header.cells)) for each in above)
    if not (candidates := [header for header in widest if header.cells]):
        return MissingHeaderError(f"{name} is empty. It needs the header {wanted.required[0]!r}.")
    likeliest = max(candidates, key=lambda header: header.filled > 1)
    error = MissingHeaderError(
        str(wanted.not_among(likeliest.cells, f"{name}, line {likeliest.line}"))
    )
    error.filled = likeliest.filled
    return error
