"""Users' text, JSON Lines, CSV, TSV and Excel files, read one row at a time."""

from t5x_lite.readers.choices import read_choices
from t5x_lite.readers.formats import FORMATS, format_of, read_rows
from t5x_lite.readers.glossaries import read_glossary
from t5x_lite.readers.lines import (
    STANDARD_INPUT,
    UTF_8,
    Decoding,
    decode,
    name_of,
    path_of,
    read_bytes,
    read_lines,
    read_text,
)
from t5x_lite.readers.rows import Row

__all__ = [
    "FORMATS",
    "STANDARD_INPUT",
    "UTF_8",
    "Decoding",
    "Row",
    "decode",
    "format_of",
    "name_of",
    "path_of",
    "read_bytes",
    "read_choices",
    "read_glossary",
    "read_lines",
    "read_rows",
    "read_text",
]
