"""Chooses the reader for a file."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from t5x_lite.base.errors import InputError
from t5x_lite.readers.headers import SHEET_DIALECT, Dialect, MissingHeaderError, find_header
from t5x_lite.readers.json_lines import read_json_lines
from t5x_lite.readers.lines import (
    UTF_8,
    Decoding,
    FilePath,
    Lines,
    name_of,
    read_lines,
    refuse_fence,
)
from t5x_lite.readers.rows import Row, Wanted
from t5x_lite.readers.tables import read_table
from t5x_lite.readers.workbooks import Sheet, open_workbook, sheet_named, titles_of

FORMATS = ("text", "jsonl", "csv", "tsv")
# The delimiters that are tried for each format, in order.
DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}

_SUFFIXES = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".xlsx": "xlsx",
    ".xlsm": "xlsx",
}
_BINARY_SUFFIXES = (
    *(".xls", ".xlsb", ".ods", ".numbers", ".parquet", ".gz", ".zip"),
    *(".doc", ".docx", ".odt", ".pdf", ".rtf"),
)

logger = logging.getLogger(__name__)


def format_of(path: FilePath) -> str:
    """Returns the format that a file's extension stands for: one of `FORMATS`, or "xlsx"."""
    suffix = Path(path).suffix.lower()
    if suffix in _BINARY_SUFFIXES:
        raise InputError(
            f"{name_of(path)}: {suffix} files are not read or written. "
            "Use .csv, .tsv, .jsonl or .txt, uncompressed."
        )
    return _SUFFIXES.get(suffix, "text")


def read_rows(
    path: FilePath,
    *,
    required: Sequence[str],
    optional: Sequence[str] = (),
    chosen_by: Mapping[str, str] | None = None,
    format: str | None = None,
    decoding: Decoding = UTF_8,
    delimiter: str | None = None,
    quotes: bool = True,
    sheet: str | None = None,
) -> Iterator[Row]:
    """Yields the rows of a file, holding one at a time.

    Plain text has one column, the required one, and a row for every line, blank or not. The other
    formats skip blank lines. An error names its line, and comes after the rows above that line.

    Args:
        path: A file, or "-" for standard input.
        required: One or more columns that every row must have, in any case.
        optional: Columns that are "" where they are absent.
        chosen_by: The flag or macro that chooses each required column, for an error to name.
        format: One of `FORMATS`. By default, the extension's.
        decoding: The file's encoding, if it is not UTF-8.
        delimiter: A table's delimiter. By default the comma, semicolon, tab or bar of its header.
        quotes: False if the quotes in a table are plain text.
        sheet: A workbook's sheet. By default, the only visible one with the required columns.
    """
    name, wanted = name_of(path), Wanted(required, optional, chosen_by or {})
    kind = format or format_of(path)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"The delimiter must be one character, such as ';', not {delimiter!r}.")
    if kind == "xlsx":
        return _warn_of_empty_cells(_read_workbook(path, wanted, sheet), name, wanted)
    lines = read_lines(path, decoding, any_line_end=kind in DELIMITERS)
    if kind != "text":
        lines = refuse_fence(lines, name)
    if kind == "jsonl":
        return _warn_of_empty_cells(read_json_lines(lines, name, wanted), name, wanted)
    if kind in DELIMITERS:
        dialects = [Dialect(each, quotes) for each in delimiter or DELIMITERS[kind]]
        return _warn_of_empty_cells(read_table(lines, name, wanted, dialects), name, wanted)
    if len(required) > 1:
        raise InputError(
            f"{name} is read as plain text, which has one column, but {' and '.join(required)} "
            "are needed. Use a .jsonl, .csv or .tsv file, or pass --input-format."
        )
    return _read_plain_text(lines, name, wanted, is_assumed=format is None)


def _read_workbook(path: FilePath, wanted: Wanted, title: str | None) -> Iterator[Row]:
    name = name_of(path)
    with open_workbook(path) as sheets:
        if title is None:
            sheet = _sheet_with_header(sheets, name, wanted)
        else:
            sheet = sheet_named(title, sheets, name)
        for row in read_table(sheet.lines(), name, wanted, [SHEET_DIALECT]):
            for number, column in enumerate(row.columns, 1):
                if column in row.values:
                    sheet.check_cell(row.line, number)
            yield row


def _sheet_with_header(sheets: Sequence[Sheet], name: str, wanted: Wanted) -> Sheet:
    """Finds the sheet that has the required columns. Others often hold notes or totals."""
    visible = [sheet for sheet in sheets if sheet.is_visible] or sheets
    if len(visible) == 1:
        return visible[0]
    found, errors = [], []
    for sheet in visible:
        try:
            find_header(sheet.lines(), f"{name}, sheet {sheet.title!r}", wanted, [SHEET_DIALECT])
            found.append(sheet)
        except MissingHeaderError as error:
            errors.append(error)
    if len(found) > 1:
        raise InputError(
            f"{name}: the sheets {titles_of(found)} all have the column {wanted.required[0]!r}. "
            f"Choose one with --sheet NAME."
        )
    if not found:
        raise max(errors, key=lambda error: error.filled, default=InputError(f"{name} is empty."))
    logger.info("%s: reading the sheet %r.", name, found[0].title)
    return found[0]


def _warn_of_empty_cells(rows: Iterator[Row], name: str, wanted: Wanted) -> Iterator[Row]:
    """Warns once for each required column with an empty cell, which may be the wrong column."""
    unreported = list(wanted.required)
    for row in rows:
        for column in [column for column in unreported if not row[column]]:
            unreported.remove(column)
            logger.warning(
                "%s, line %d: %r is empty. This row and any others like it are kept.",
                name,
                row.line,
                column,
            )
        yield row


def _read_plain_text(lines: Lines, name: str, wanted: Wanted, *, is_assumed: bool) -> Iterator[Row]:
    column = wanted.required[0]
    for number, line in lines:
        text = line.rstrip()
        if is_assumed and number == 1 and (kind := _format_that_names(column, text)):
            raise InputError(
                f"{name}, line 1: this looks like {kind.upper()} with the column {column!r}. "
                f"Name the file .{kind}, or pass --input-format (text, if each line is an input)."
            )
        yield Row(number, dict.fromkeys(wanted.optional, "") | {column: text}, {column: text})


def _format_that_names(column: str, line: str) -> str | None:
    """Recognises a header or an object, as in a pipe or in Excel's tab-separated .txt files."""
    if re.match(rf'\s*(\[\s*)?\{{.*"{re.escape(column)}"\s*:', line, re.IGNORECASE):
        return "jsonl"
    for kind, delimiter in (("tsv", "\t"), ("csv", ","), ("csv", ";")):
        cells = [cell.strip('"').casefold() for cell in line.split(delimiter)]
        is_prose = f"{delimiter} " in line and delimiter != "\t"
        if len(cells) > 1 and column.casefold() in cells and not is_prose:
            return kind
    return None
