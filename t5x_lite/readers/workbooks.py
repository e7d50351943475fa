"""Reads the sheets of an Excel workbook as the lines of CSV files."""

import contextlib
import csv
import dataclasses
import datetime
import functools
import io
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any
from xml.etree import ElementTree

from t5x_lite.base.errors import Error, FileError, InputError
from t5x_lite.readers.lines import FilePath, Lines, name_of, path_of
from t5x_lite.readers.rows import key_of

Position = tuple[int, int]
"""A cell's row and column, each from 1."""

_ZERO_PADDED = re.compile("00+")
_LITERAL_IN_FORMAT = re.compile(r'"[^"]*"|\\.')
_ASKS_FOR_CALCULATION = re.compile(rb'fullCalcOnLoad="(1|true)"')


@dataclasses.dataclass
class _Notes:
    """What openpyxl leaves out when it streams a sheet.

    Attributes:
        uncomputed: Each formula that has no stored value. Programs write those; Excel does not.
        merged_down: The last row of each range that is merged downwards, by its first cell.
    """

    uncomputed: dict[Position, str] = dataclasses.field(default_factory=dict)
    merged_down: dict[Position, int] = dataclasses.field(default_factory=dict)


class Sheet:
    """One worksheet of an open workbook. Hidden rows and columns are read, as in its CSV."""

    def __init__(self, file_name: str, worksheet: Any, read_notes: Callable[[], _Notes]) -> None:
        self.title: str = worksheet.title
        self.is_visible: bool = worksheet.sheet_state == "visible"
        self._file_name, self._worksheet = file_name, worksheet
        self._notes = functools.cache(read_notes)
        self._errors: dict[Position, str] = {}
        worksheet.reset_dimensions()  # Some programs write wrong ones, which would cut the sheet.

    def lines(self) -> Lines:
        """Yields each row as one line of CSV, whatever its cells hold."""
        with _explained(self._file_name):
            width, carried = 0, dict[int, tuple[int, str]]()
            for row, cells in enumerate(self._worksheet.iter_rows(), 1):
                width = max(width, len(cells))
                texts = [self._text((row, column), cell) for column, cell in enumerate(cells, 1)]
                texts += [""] * (width - len(cells))
                # A merged range shows its first cell's text beside each of its rows.
                for column, text in enumerate(texts, 1):
                    if last_row := self._notes().merged_down.get((row, column)):
                        carried[column] = last_row, text
                if any(texts):
                    for column, (last_row, text) in carried.items():
                        texts[column - 1] = text if row <= last_row else texts[column - 1]
                line = io.StringIO()
                csv.writer(line, quoting=csv.QUOTE_ALL).writerow(texts)
                yield row, line.getvalue()

    def check_cell(self, row: int, column: int) -> None:
        """Refuses a cell that the caller needs, but that holds no value. Its row has been read."""
        if formula := self._notes().uncomputed.get((row, column)):
            problem = (
                f"the formula {formula[:40]!r} has never been computed. Open the workbook in a "
                "spreadsheet and save it, or store the cell as text."
            )
        elif error := self._errors.get((row, column)):
            problem = f"a formula has failed with {error}. Correct it, or delete the row."
        else:
            return

        from openpyxl.utils import get_column_letter

        place = f"{self._file_name}, line {row}, cell {get_column_letter(column)}{row}"
        raise InputError(f"{place}: {problem}")

    def _text(self, position: Position, cell: Any) -> str:
        if formula := self._notes().uncomputed.get(position):
            return formula
        if cell.value is None:
            return ""
        if cell.data_type == "e":
            self._errors[position] = cell.value
        return _as_text(cell)


@contextlib.contextmanager
def open_workbook(path: FilePath) -> Iterator[list[Sheet]]:
    from openpyxl.reader.excel import ExcelReader

    name = name_of(path)
    with _explained(name):
        reader = ExcelReader(path_of(path), read_only=True, data_only=True)
    with contextlib.closing(reader.archive):
        with _explained(name), warnings.catch_warnings(action="ignore"):  # They are about styles.
            reader.read()
            parts = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
            settings = reader.archive.read(reader.parser.workbook_part_name)

        def read_notes(title: str) -> _Notes:
            with reader.archive.open(parts[title]) as xml:
                return _notes_of(xml, zero_is_stand_in=bool(_ASKS_FOR_CALCULATION.search(settings)))

        yield [
            Sheet(name, each, functools.partial(read_notes, each.title))
            for each in reader.wb.worksheets
        ]


def sheet_named(title: str, sheets: Sequence[Sheet], name: str) -> Sheet:
    for sheet in sheets:
        if key_of(sheet.title) == key_of(title):
            return sheet
    raise InputError(f"{name} has no sheet named {title!r}; it has {titles_of(sheets)}.")


def titles_of(sheets: Sequence[Sheet]) -> str:
    return ", ".join(repr(sheet.title) for sheet in sheets)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except OSError as error:
        raise FileError(f"Cannot read {name}: {error.strerror or error}.") from error
    except Exception as error:  # A damaged file fails in the zip, the XML or anywhere after.
        raise FileError(
            f"{name} cannot be read as a workbook ({error}). Save it again as .xlsx, with no "
            "password, or as CSV."
        ) from error


def _notes_of(xml: IO[bytes], *, zero_is_stand_in: bool) -> _Notes:
    """Scans a sheet's XML. XlsxWriter, which pandas uses, stores 0 as each formula's value."""
    from openpyxl.utils.cell import coordinate_to_tuple, range_boundaries

    notes, row = _Notes(), 0
    no_values = ("", "0") if zero_is_stand_in else ("",)
    for _, element in ElementTree.iterparse(xml):
        namespace, brace, tag = element.tag.rpartition("}")
        if tag == "row":
            row = int(float(element.get("r", row + 1)))
            for column, cell in enumerate(element, 1):
                formula = cell.findtext(f"{namespace}{brace}f")
                if formula is None or cell.get("t", "n") != "n":
                    continue
                if cell.findtext(f"{namespace}{brace}v", "") in no_values:
                    position = (
                        coordinate_to_tuple(cell.get("r")) if cell.get("r") else (row, column)
                    )
                    notes.uncomputed[position] = f"={formula}"
            element.clear()
        elif tag == "mergeCell":
            left, top, _, bottom = range_boundaries(element.get("ref"))
            if top and bottom > top:
                notes.merged_down[top, left] = bottom
    return notes


def _as_text(cell: Any) -> str:
    """Spells a value as the sheet shows it, but with dates in ISO form and numbers not rounded."""
    from openpyxl.utils.escape import unescape

    value = cell.value
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return str(value.date())
    if isinstance(value, datetime.timedelta):
        minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
        return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if not isinstance(value, int | float):
        return str(value)
    number_format = _LITERAL_IN_FORMAT.sub("", cell.number_format)
    if "%" in number_format:
        return f"{value * 100:.15g}%"
    if _ZERO_PADDED.fullmatch(number_format) and value == int(value):  # Such as a postcode.
        return f"{int(value):0{len(number_format)}}"
    return f"{value:.15g}" if isinstance(value, float) else str(value)
