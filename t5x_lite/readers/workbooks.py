"""An Excel workbook's first sheet, as the lines of a CSV file."""

import contextlib
import csv
import datetime
import io
import logging
import warnings
from typing import Any

from t5x_lite.base.errors import FileError, InputError
from t5x_lite.readers.lines import FilePath, Lines, name_of, path_of

logger = logging.getLogger(__name__)


def read_sheet(source: FilePath) -> Lines:
    """Each row is one line, whatever its cells hold. A formula gives its last computed value."""
    import openpyxl

    name = name_of(source)
    try:
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(path_of(source), read_only=True, data_only=True)
        with contextlib.closing(book):
            sheet, *others = (each for each in book.worksheets if each.sheet_state == "visible")
            if others:
                logger.warning("%s: only the first sheet, %r, is read.", name, sheet.title)
            sheet.reset_dimensions()  # Some programs write wrong ones, which would cut the sheet.
            width = 0
            for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
                line, width = io.StringIO(), max(width, len(cells))
                padded = [*map(_as_text, cells), *[""] * (width - len(cells))]
                csv.writer(line, quoting=csv.QUOTE_ALL).writerow(padded)
                yield number, line.getvalue()
    except OSError as error:
        raise FileError(f"Cannot read {name}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged file fails in the zip, the XML or anywhere after.
        raise InputError(
            f"{name} cannot be read as a workbook ({error}). Save it again as .xlsx, with no "
            "password, or as CSV."
        ) from error


def _as_text(value: Any) -> str:
    from openpyxl.utils.escape import unescape

    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else f"{value:.15g}" if isinstance(value, float) else str(value)
