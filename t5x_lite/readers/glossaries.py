"""Reads a table of terms and their translations."""

import collections
import logging
from collections.abc import Sequence

from t5x_lite.base.errors import InputError
from t5x_lite.readers.formats import DELIMITERS, format_of
from t5x_lite.readers.glossary_headers import named_columns
from t5x_lite.readers.headers import MAX_HEADER_LINE, SHEET_DIALECT, Dialect, trimmed
from t5x_lite.readers.lines import UTF_8, Decoding, FilePath, name_of, read_lines, refuse_fence
from t5x_lite.readers.rows import composed
from t5x_lite.readers.tables import records
from t5x_lite.readers.workbooks import Sheet, open_workbook, titles_of

Glossary = dict[str, tuple[str, ...]]
Table = list[tuple[int, list[str]]]
"""The line number and the cells of each row that is not blank."""

logger = logging.getLogger(__name__)


def read_glossary(
    path: FilePath,
    decoding: Decoding = UTF_8,
    *,
    source_language: str | None = None,
    target_language: str | None = None,
) -> Glossary:
    """Reads each term's translations. A term that comes in several rows has several.

    They are in the first two columns, unless a header names others. The languages choose among the
    columns of a header such as `en,de,fr`.
    """
    name, kind, languages = name_of(path), format_of(path), (source_language, target_language)
    if kind == "jsonl":
        raise InputError(f"{name}: a glossary is a table. Save it as .csv, .tsv or .xlsx.")
    if kind != "xlsx":
        lines = list(refuse_fence(read_lines(path, decoding), name))
        dialect = _dialect_of(lines, DELIMITERS.get(kind, DELIMITERS["tsv"]))
        return _entries(_table(lines, name, dialect), name, languages, sheet=None)
    with open_workbook(path) as sheets:
        tables = {
            sheet: _table(list(sheet.lines()), name, SHEET_DIALECT)
            for sheet in sheets
            if sheet.is_visible
        }
        wide = [sheet for sheet, rows in tables.items() if any(_is_wide(c) for _, c in rows)]
        headed = [sheet for sheet in wide if _header(tables[sheet], name, languages)]
        if len(found := headed or wide or list(tables)[:1]) != 1:
            raise InputError(
                f"{name}: the glossary could be on any of the sheets {titles_of(found)}. Hide the "
                "others, or save it as a file of its own."
            )
        if len(wide) > 1:
            logger.info("%s: reading the sheet %r.", name, found[0].title)
        return _entries(tables[found[0]], name, languages, sheet=found[0])


def _dialect_of(lines: Sequence[tuple[int, str]], delimiters: str) -> Dialect:
    """Chooses the delimiter that divides the most lines. In a tie, a comma is likelier text."""

    def merit(dialect: Dialect) -> tuple[int, bool]:
        top = (dialect.reader(iter([text]), strict=False) for _, text in lines[:MAX_HEADER_LINE])
        return sum(len(trimmed(next(each, []))) > 1 for each in top), dialect.delimiter in "\t;"

    return max((Dialect(each, quotes=True) for each in delimiters), key=merit)


def _table(lines: Sequence[tuple[int, str]], name: str, dialect: Dialect) -> Table:
    """Parses the lines, and drops the blank rows."""
    found = records(iter(lines), name, dialect, 2)
    rows = [
        (number, [composed(cell.strip()) for cell in cells])
        for number, cells in found
        if trimmed(cells)
    ]
    if rows and trimmed(rows[0][1]) == ["sep="]:  # Excel's line that names the delimiter.
        del rows[0]
    return rows


def _is_wide(cells: Sequence[str]) -> bool:
    return sum(map(bool, cells)) > 1


def _header(
    rows: Table, name: str, languages: tuple[str | None, str | None]
) -> tuple[int, tuple[int, int]] | None:
    """Returns the header's index in `rows`, and the two columns that it names."""
    is_first = True
    for index, (number, cells) in enumerate(rows[:MAX_HEADER_LINE]):
        if not _is_wide(cells):
            continue
        # Only a title, or details that a blank line sets off, can be above a header.
        may_be_header = is_first or (number > rows[index - 1][0] + 1 and _are_details(rows[:index]))
        if may_be_header and (columns := named_columns(cells, languages, f"{name}, line {number}")):
            return index, columns
        is_first = False
    return None


def _are_details(rows: Table) -> bool:
    """Whether rows hold a title, a date or a label with a colon, as an export's details do."""
    return any(not _is_wide(c) or c[0].endswith(":") or c[1][:1].isdigit() for _, c in rows)


def _entries(
    rows: Table,
    name: str,
    languages: tuple[str | None, str | None],
    *,
    sheet: Sheet | None,
) -> Glossary:
    header = None
    if found := _header(rows, name, languages):
        index, columns = found
        (number, header), rows = rows[index], rows[index + 1 :]
        shown = [header[column] for column in columns]
        logger.info("%s, line %d is the header: from %r to %r.", name, number, *shown)
    else:
        if len(rows) > 1 and not _is_wide(rows[0][1]) and rows[1][0] > rows[0][0] + 1:
            rows = rows[1:]  # A blank line sets off a title.
        columns = _first_two_columns(rows, name)
    widths = collections.Counter(sorted(len(cells) for _, cells in rows))
    width = len(header) if header else max(widths, key=widths.__getitem__, default=0)
    entries: dict[str, dict[str, None]] = {}
    for number, cells in rows:
        if sheet:
            sheet.check_cell(number, columns[0] + 1)
            sheet.check_cell(number, columns[1] + 1)
        term, translation = ("".join(cells[at : at + 1]) for at in columns)
        if not (term and translation):
            raise InputError(
                f"{name}, line {number}: a term or its translation is missing. Give both, with a "
                "comma or a tab between them, or delete the row."
            )
        if not sheet and any(cells[width:]):
            raise InputError(
                f"{name}, line {number}: the row has more cells than the others. Put quotes "
                "around a cell that holds the delimiter."
            )
        if trimmed(cells) != trimmed(header or []):  # Files that were joined have a header each.
            entries.setdefault(term, {})[translation] = None
    if not entries:
        raise InputError(f"{name} has no entries. Give a term and its translation on each line.")
    return {term: tuple(forms) for term, forms in entries.items()}


def _first_two_columns(rows: Table, name: str) -> tuple[int, int]:
    """Returns the columns of a table with no header."""
    filled = sorted({at for _, cells in rows for at, cell in enumerate(cells) if cell}) or [0]
    if len(filled) > 2:
        if all("".join(cells[: filled[0] + 1]).isdigit() for _, cells in rows[1:] or rows):
            raise InputError(
                f"{name}, line {rows[0][0]}: the first column has numbers, and no header says "
                "which of the others to use. Head two columns source and target."
            )
        logger.info("%s has no header, so its first two columns are read.", name)
    return filled[0], filled[1] if len(filled) > 1 else filled[0] + 1
