"""Users' text, JSON Lines, CSV, TSV and Excel files, read one row at a time."""

from t5x_lite.readers.choices import read_choices
from t5x_lite.readers.formats import FORMATS, format_of, read_rows
from t5x_lite.readers.glossaries import read_glossary
from t5x_lite.readers.lines import STANDARD_INPUT, Decoding, name_of, path_of, read_lines, read_text
from t5x_lite.readers.rows import Row

__all__ = [
    "FORMATS",
    "STANDARD_INPUT",
    "Decoding",
    "Row",
    "format_of",
    "name_of",
    "path_of",
    "read_choices",
    "read_glossary",
    "read_lines",
    "read_rows",
    "read_text",
]
