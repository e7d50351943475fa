"""Workbooks, as spreadsheets and programs write them."""

import datetime
import zipfile

import openpyxl
import pytest

import t5x_lite
from t5x_lite.readers import read_glossary, read_rows


@pytest.fixture
def save(tmp_path):
    """Saves sheets of rows. `edit` changes the workbook first, and `xml` its first sheet's text."""

    def save(*sheets, edit=lambda book: None, xml=()):
        book, path = openpyxl.Workbook(), tmp_path / "a.xlsx"
        book.remove(book.active)
        for number, rows in enumerate(sheets, 1):
            sheet = book.create_sheet(f"S{number}")
            for row in rows:
                sheet.append(row)
        edit(book)
        book.save(path)
        with zipfile.ZipFile(path) as archive:
            parts = {name: archive.read(name).decode() for name in archive.namelist()}
        with zipfile.ZipFile(path, "w") as archive:
            for name, text in parts.items():
                text = text.replace("<v />", "<v></v>").replace("<v/>", "<v></v>")
                archive.writestr(name, text.replace(*xml) if xml else text)
        return path

    return save


def inputs(path, **options):
    return [row["input"] for row in read_rows(path, required=["input"], **options)]


def test_a_workbook_is_read_as_its_csv_would_be(save):
    day = datetime.datetime(2020, 1, 2)
    path = save([["Report"], [], ["id", "Input", "note"], [1, ' a, "b"\nc ', day], [], [2.5, 7.0]])
    rows = [
        (row.line, row["input"], row.columns["id"], row.columns["note"])
        for row in read_rows(path, required=["input"])
    ]
    assert rows == [(4, 'a, "b"\nc', "1", "2020-01-02"), (6, "7", "2.5", "")]


def test_values_are_spelled_as_the_sheet_shows_them(save):
    cases = [
        (0.07, "0%", "7%"),
        (7, '0" %"', "7"),
        (1067, "00000", "01067"),
        (0.1 + 0.2, "General", "0.3"),
        (4006381333931, "General", "4006381333931"),
        (True, "General", "TRUE"),
        (datetime.time(9, 30), "h:mm", "09:30:00"),
        (datetime.timedelta(hours=26), "[h]:mm:ss", "26:00:00"),
    ]

    def edit(book):
        for row, (_, number_format, _) in enumerate(cases, 2):
            book["S1"].cell(row, 1).number_format = number_format

    path = save([["input"], *([value] for value, *_ in cases)], edit=edit)
    assert inputs(path) == [text for *_, text in cases]


@pytest.mark.parametrize("stored", ["<v></v>", "<v>0</v>"], ids=["openpyxl", "XlsxWriter"])
def test_a_formula_that_was_never_computed_is_refused_only_where_it_is_needed(save, stored):
    rows = [["input", "length"], ["a", "=LEN(A2)"]]
    (row,) = read_rows(save(rows, xml=("<v></v>", stored)), required=["input"])
    assert row.columns == {"input": "a", "length": "=LEN(A2)"}
    path = save([*rows, ["=UPPER(A2)"]], xml=("<v></v>", stored))
    with pytest.raises(t5x_lite.Error, match=r"line 3, cell A3: .*UPPER.* never been computed"):
        inputs(path)
    with pytest.raises(t5x_lite.Error, match="cell B1"):
        read_glossary(save([["a", "=A1"]], xml=("<v></v>", stored)))


def test_a_computed_formula_gives_its_value_unless_that_is_an_error(save):
    assert inputs(save([["input"], ["=1+1"]], xml=("<v></v>", "<v>2</v>"))) == ["2"]
    with pytest.raises(t5x_lite.Error, match=r"cell A2: .*#N/A"):
        inputs(save([["input"], ["#N/A"]]))


def test_the_sheet_is_the_one_with_the_columns_or_must_be_named(save):
    notes, first, second = [["Read me"], ["by", "us"]], [["input"], ["a"]], [["Input"], ["b"]]
    assert inputs(save(notes, first, [])) == ["a"]
    path = save(notes, first, second)
    with pytest.raises(t5x_lite.Error, match=r"'S2', 'S3'.*--sheet"):
        inputs(path)
    assert inputs(path, sheet="s3") == ["b"]
    with pytest.raises(t5x_lite.Error, match="no sheet named 'x'; it has 'S1', 'S2', 'S3'"):
        inputs(path, sheet="x")
    with pytest.raises(t5x_lite.Error, match=r"sheet 'S2', line 2: .*found 'by', 'us'"):
        inputs(save([], notes))
    hidden = save(second, first, edit=lambda book: setattr(book["S1"], "sheet_state", "hidden"))
    assert inputs(hidden) == ["a"]


def test_merged_cells_hold_for_each_of_their_rows_and_hidden_rows_are_kept(save):
    def edit(book):
        for cells in ("A1:C1", "A2:A3", "B2:C2", "A4:A5"):
            book["S1"].merge_cells(cells)
        book["S1"].row_dimensions[6].hidden = True

    rows = [["Title"], ["input", "scores"], [None, "x", "y"], ["a", 1], [None, 2], ["b", 3]]
    assert inputs(save(rows, edit=edit)) == ["a", "a", "b"]


def test_a_glossary_is_found_among_the_sheets(save):
    terms = [[None, "en", "de"], [None, "small", "klein"], [None, None, "winzig"]]
    path = save([["Owner", "us"]], terms, edit=lambda book: book["S2"].merge_cells("B2:B3"))
    assert read_glossary(path) == {"small": ("klein", "winzig")}
    with pytest.raises(t5x_lite.Error, match="any of the sheets 'S1', 'S2'"):
        read_glossary(save([["a", "b"]], [["c", "d"]]))
