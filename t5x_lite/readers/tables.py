"""CSV and TSV files, as spreadsheets and people write them."""

import csv
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence

from t5x_lite.base.errors import InputError
from t5x_lite.readers.headers import SHEET_DIALECT, Dialect, Header, find_header, trimmed
from t5x_lite.readers.lines import MAX_LINE_CHARACTERS, Lines
from t5x_lite.readers.rows import Row, Wanted, key_of

_QUOTE_ADVICE = (
    "Put the cell in quotes and double the quotes inside it, "
    "or pass --no-quotes if quotes are plain text in this file."
)

logger = logging.getLogger(__name__)


def read_table(
    lines: Lines, name: str, wanted: Wanted, dialects: Sequence[Dialect]
) -> Iterator[Row]:
    """Reads the rows below the header, in the first of `dialects` that fits the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header, lines = find_header(lines, name, wanted, dialects)
    dialect = header.dialect
    names = _distinct(wanted.respell(header.cells, f"{name}, line {header.line}"))
    if header.line_count == 1:
        next(lines)
    else:  # It is read as a row is, so that a stray quote cannot swallow the rows below it.
        next(records(lines, name, dialect, len(names)))
    for number, cells in records(lines, name, dialect, len(names)):
        if not "".join(cells).strip() or _repeats_header(cells, header, f"{name}, line {number}"):
            continue
        # Notes may be to the right of the header, which a spreadsheet then pads to their width.
        unnamed = {
            f"column_{position}": cell
            for position, cell in enumerate(cells[len(names) :], len(names) + 1)
            if cell.strip()
        }
        is_too_wide = unnamed and dialect is not SHEET_DIALECT and len(cells) != header.width
        if is_too_wide or any(absent not in wanted.optional for absent in names[len(cells) :]):
            raise InputError(
                f"{name}, line {number}: the row has {len(cells)} cell(s), and the header on line "
                f"{header.line} has {len(names)}. Give each row one cell for each column, and put "
                f"quotes around a cell that holds {dialect.delimiter!r} or a line break."
            )
        columns = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
        columns |= {key: cell for key, cell in unnamed.items() if key not in columns}
        # Optional columns hold prompts, where a final space means that a word has ended.
        values = {key: columns.get(key, "") for key in wanted.optional}
        values |= {key: columns[key].strip() for key in wanted.required}
        # A header of two rows has its single names merged downwards.
        is_below_header = number == header.line + header.line_count and len(names) > 1
        if dialect is SHEET_DIALECT and is_below_header and _names_itself(values, wanted):
            continue
        yield Row(number, values, columns)


def _names_itself(values: Mapping[str, str], wanted: Wanted) -> bool:
    return all(key_of(values[name]) == key_of(name) for name in wanted.required)


def _repeats_header(cells: Sequence[str], header: Header, place: str) -> bool:
    """Whether a row is the header again, as in joined files. One word alone may be data."""
    if not 1 < len(header.cells) <= len(cells) or key_of(cells[0]) not in header.keys:
        return False
    keys = [key_of(cell) for cell in trimmed(cells)]
    if keys == header.keys:
        logger.warning("%s: the header comes again, and is skipped.", place)
    elif sorted(keys) == sorted(header.keys):
        raise InputError(
            f"{place}: the header comes again, with its columns in another order. Give the "
            "joined files the same order, or run each by itself."
        )
    return keys == header.keys


def _distinct(header: Sequence[str]) -> list[str]:
    """Names the unnamed and the repeated columns by position, so that none is lost."""
    names: list[str] = []
    for position, name in enumerate(header, 1):
        if not name or name in names:
            name = f"{name or 'column'}_{position}"
            while name in header:
                name += "_"
        names.append(name)
    return names


def records(
    lines: Lines, name: str, dialect: Dialect, width: int
) -> Iterator[tuple[int, list[str]]]:
    """Yields the first line number and the cells of each record."""
    taken: list[tuple[int, str]] = []

    def take() -> Iterator[str]:
        for numbered in lines:
            taken.append(numbered)
            yield numbered[1]

    reader = dialect.reader(take())
    while True:
        taken.clear()
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            number, first = taken[0]
            cells = first.rstrip("\n").split("\t")
            # Many programs write TSV with no quoting: `"Stop," he said` is then a cell.
            if dialect.delimiter != "\t" or len(taken) > 1 or len(cells) != width:
                raise InputError(
                    f"{name}, line {number}: a quote is not closed at the end of its cell "
                    f"({error}). {_QUOTE_ADVICE}"
                ) from None
        if dialect.delimiter == "\t" and _are_whole_rows(taken, len(cells), width):
            raise InputError(
                f"{name}, line {taken[0][0]}: a quote runs on to line {taken[-1][0]}, but these "
                "lines look like rows of their own. If they are, pass --no-quotes. If they are one "
                "cell, save the file as CSV."
            )
        yield taken[0][0], cells


def _are_whole_rows(lines: Sequence[tuple[int, str]], cell_count: int, width: int) -> bool:
    """Whether each line of a record is as wide as the header, or as the whole record."""
    widths = [text.count("\t") + 1 for _, text in lines if text.strip()]
    return len(widths) > 1 and set(widths) in ({width}, {cell_count})
