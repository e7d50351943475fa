"""CSV and TSV files, as spreadsheets and people write them."""

import csv
import dataclasses
import itertools
import logging
from collections.abc import Iterator, Sequence

from t5x_lite.base.errors import InputError
from t5x_lite.readers.lines import MAX_LINE_CHARACTERS, Lines
from t5x_lite.readers.rows import Row, Wanted

MAX_HEADER_LINE = 50

_QUOTE_ADVICE = (
    "Put the cell in quotes and double the quotes inside it, "
    "or pass --no-quotes if quotes are plain text in this file."
)

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: bool

    def reader(self, lines: Iterator[str], *, strict: bool = True) -> Iterator[list[str]]:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.quotes else csv.QUOTE_NONE,
            skipinitialspace=self.delimiter != "\t",
            strict=strict,
        )

    def split(self, line: str) -> list[str]:
        """The trimmed cells of a line that may be a header, less the empty ones at its end."""
        cells = [cell.strip() for cell in next(self.reader(iter([line]), strict=False), [])]
        while cells and not cells[-1]:
            cells.pop()
        return cells


def read_table(
    lines: Lines, name: str, wanted: Wanted, dialects: Sequence[Dialect]
) -> Iterator[Row]:
    """Reads the rows below the header, in the first of `dialects` that fits the header."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    header_line, dialect, header = _find_header(lines, name, wanted, dialects)
    names = _distinct(wanted.respell(header, f"{name}, line {header_line}"))
    for number, cells in _records(lines, name, dialect, len(names)):
        if not "".join(cells).strip():
            continue
        if any(cell.strip() for cell in cells[len(names) :]) or any(
            absent not in wanted.optional for absent in names[len(cells) :]
        ):
            raise InputError(
                f"{name}, line {number}: the row has {len(cells)} cell(s), and the header on line "
                f"{header_line} has {len(names)}. Give each row one cell for each column, and put "
                f"quotes around a cell that holds {dialect.delimiter!r} or a line break."
            )
        columns = dict(itertools.zip_longest(names, cells[: len(names)], fillvalue=""))
        # Optional columns hold prompts, where a final space means that a word has ended.
        values = {key: columns.get(key, "") for key in wanted.optional}
        values |= {key: columns[key].strip() for key in wanted.required}
        yield Row(number, values, columns)


def _find_header(
    lines: Lines, name: str, wanted: Wanted, dialects: Sequence[Dialect]
) -> tuple[int, Dialect, list[str]]:
    """Consumes the lines up to the first that names every required column."""
    above: list[str] = []
    for number, line in itertools.islice(lines, MAX_HEADER_LINE):
        for dialect in dialects:
            cells = dialect.split(line)
            if wanted.missing_from(cells):
                continue
            if above and _filled(dialect.split(above[-1])) >= max(2, _filled(cells)):
                raise InputError(
                    f"{name}, line {number}: this names the column {wanted.required[0]!r}, but "
                    "the line above is as wide, so it may be data. Delete the lines above the "
                    "header, or choose a column of the real header."
                )
            if "".join(above).strip():
                logger.info("%s: the header is on line %d; skipping what is above.", name, number)
            return number, dialect, cells
        above.append(line)
    raise _no_header(above, name, wanted, dialects)


def _no_header(
    lines: Sequence[str], name: str, wanted: Wanted, dialects: Sequence[Dialect]
) -> InputError:
    """Shows the likeliest header: the first line that has more than one cell."""
    splits = [max((dialect.split(line) for dialect in dialects), key=len) for line in lines]
    candidates = [(number, cells) for number, cells in enumerate(splits, 1) if cells]
    if not candidates:
        return InputError(f"{name} is empty. It needs a header that has {wanted.required[0]!r}.")
    number, cells = max(candidates, key=lambda candidate: _filled(candidate[1]) > 1)
    return wanted.not_among(cells, f"{name}, line {number}")


def _filled(cells: Sequence[str]) -> int:
    return sum(map(bool, cells))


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


def _records(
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
        if dialect.delimiter == "\t" and _are_whole_rows(taken, width):
            raise InputError(
                f"{name}, line {taken[0][0]}: a quote runs on to line {taken[-1][0]}, but these "
                f"lines look like rows of their own. {_QUOTE_ADVICE}"
            )
        yield taken[0][0], cells


def _are_whole_rows(lines: Sequence[tuple[int, str]], width: int) -> bool:
    return len(lines) > 1 and width > 1 and all(text.count("\t") == width - 1 for _, text in lines)
