"""Chooses the reader for a file."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from t5x_lite.base.errors import InputError
from t5x_lite.readers.headers import Dialect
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
from t5x_lite.readers.workbooks import read_sheet

FORMATS = ("text", "jsonl", "csv", "tsv")

_SUFFIXES = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "jsonl",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".xlsx": "xlsx",
}
_BINARY_SUFFIXES = (".xls", ".ods", ".parquet", ".gz", ".zip")
_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_SHEET = [Dialect(",", quotes=True)]

logger = logging.getLogger(__name__)


def format_of(path: FilePath) -> str:
    """The one of `FORMATS` that a file's extension stands for, or "xlsx"; "text" if unknown."""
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
        delimiter: Of a table. By default the comma, semicolon, tab or bar that its header uses.
        quotes: False if the quotes in a table are plain text.
    """
    name, wanted = name_of(path), Wanted(required, optional, chosen_by or {})
    kind = format or format_of(path)
    if delimiter is not None and (len(delimiter) != 1 or delimiter in '"\r\n'):
        raise InputError(f"The delimiter must be one character, such as ';', not {delimiter!r}.")
    if kind == "xlsx":
        return _warn_of_empty_cells(
            read_table(read_sheet(path), name, wanted, _SHEET), name, wanted
        )
    lines = read_lines(path, decoding, any_line_end=kind in _DELIMITERS)
    if kind != "text":
        lines = refuse_fence(lines, name)
    if kind == "jsonl":
        return _warn_of_empty_cells(read_json_lines(lines, name, wanted), name, wanted)
    if kind in _DELIMITERS:
        dialects = [Dialect(each, quotes) for each in delimiter or _DELIMITERS[kind]]
        return _warn_of_empty_cells(read_table(lines, name, wanted, dialects), name, wanted)
    if len(required) > 1:
        raise InputError(
            f"{name} is read as plain text, which has one column, but {' and '.join(required)} "
            "are needed. Use a .jsonl, .csv or .tsv file, or pass --input-format."
        )
    return _read_plain_text(lines, name, wanted, guessed=format is None)


def table_lines(path: FilePath, decoding: Decoding) -> tuple[Lines, list[Dialect]]:
    """For a file that must be a table: its lines, and the dialects that it may have."""
    if (kind := format_of(path)) == "xlsx":
        return read_sheet(path), _SHEET
    lines = refuse_fence(read_lines(path, decoding), name_of(path))
    return lines, [Dialect(each, quotes=True) for each in _DELIMITERS.get(kind, _DELIMITERS["tsv"])]


def _warn_of_empty_cells(rows: Iterator[Row], name: str, wanted: Wanted) -> Iterator[Row]:
    """Such a row is often one of totals or units, or a sign that the wrong column was chosen."""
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


def _read_plain_text(lines: Lines, name: str, wanted: Wanted, *, guessed: bool) -> Iterator[Row]:
    column = wanted.required[0]
    header_or_key = rf'(^|[,;\t{{])\s*"?{re.escape(column)}("\s*:|"?([,;\t]|$))'
    for number, line in lines:
        text = line.rstrip()
        if guessed and number == 1 and re.search(header_or_key, text, re.IGNORECASE):
            logger.warning("%s is read as plain text. If it has columns, see --input-format.", name)
        yield Row(number, dict.fromkeys(wanted.optional, "") | {column: text}, {column: text})
