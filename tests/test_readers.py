import csv
import io
import json
import random
import re
import tracemalloc

import pytest

import t5x_lite
from t5x_lite.readers import Decoding, read_rows, read_text

TABLE = 'id,input,prompt\n1,"Das Café ist klein, aber schön.",The café \n2,"He said ""hi""",\n'
PAIRS = [("Das Café ist klein, aber schön.", "The café "), ('He said "hi"', "")]
JSON_LINES = "".join(
    json.dumps({"Input": text, "prompt": prompt}, ensure_ascii=False) + "\n"
    for text, prompt in PAIRS
)


@pytest.fixture
def read(tmp_path):
    def read(name, content, encoding=None, **options):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        options["decoding"] = Decoding(encoding, option="--encoding ")
        return list(read_rows(path, required=["input"], optional=["prompt"], **options))

    return read


def pairs(rows):
    return [(row["input"], row["prompt"]) for row in rows]


def table(delimiter, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, **options).writerows(csv.reader(TABLE.splitlines()))
    return text.getvalue()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends_give_the_clean_files_rows(read, encoding, line_end):
    def saved(text):
        return text.replace("\n", line_end).encode(encoding)

    assert pairs(read("a.csv", saved(TABLE))) == PAIRS
    assert pairs(read("a.jsonl", saved(JSON_LINES))) == PAIRS
    assert [row["input"] for row in read("a.txt", saved(f"{PAIRS[0][0]}\n\nb"))] == [
        PAIRS[0][0],
        "",
        "b",
    ]


TABLE_FORMS = {
    "semicolons": table(";"),
    "tabs": table("\t"),
    "all quoted": table(",", quoting=csv.QUOTE_ALL),
    "header in another case": TABLE.replace("input,prompt", " INPUT , Prompt"),
    "title": "Reviews, May\n\n" + TABLE,
    "title padded by a spreadsheet": "Reviews,,\n" + TABLE,
    "export details": "Exported,today,by me\n,,\n" + TABLE,
    "title with an open quote": '"Reviews\n' + TABLE,
    "line break in the first header cell": TABLE.replace("id,", '"row\nid",'),
    "line break in a later header cell": table(";").replace("input", '"input\n"'),
    "header again": TABLE.replace("\n2,", "\n\ufeffID,input,prompt\n2,"),
    "separator line": "sep=;\n" + table(";"),
    "blank rows": TABLE.replace("\n", "\n  \n,,\n\n"),
    "trailing separator": TABLE.replace("\n", ",\n"),
    "spaces after separators": TABLE.replace(',"', ', "'),
    "absent last prompt": TABLE.removesuffix(",\n"),
}


@pytest.mark.parametrize("form", TABLE_FORMS)
@pytest.mark.parametrize("name", ["a.CSV", "a.tsv"])
def test_table_forms_give_the_clean_files_rows(read, name, form):
    assert pairs(read(name, TABLE_FORMS[form])) == PAIRS


@pytest.mark.parametrize("name, delimiter", [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t")])
def test_whatever_the_csv_module_writes_is_read_back(read, name, delimiter):
    rng = random.Random(0)
    cells = [
        ["x" + "".join(rng.choices('ab ,;"\n\u2028é', k=rng.randrange(8))) + "y" for _ in "12"]
        for _ in range(300)
    ]
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([["input", "prompt"], *cells])
    assert pairs(read(name, text.getvalue())) == [tuple(row) for row in cells]


def test_a_row_has_its_first_line_and_every_column(read):
    rows = read("a.csv", 'Title\n\n,Input,Note,Note\n0,"a\nb",x,y\n\n1,c,,z\n')
    assert [row.line for row in rows] == [4, 7]
    assert rows[0].columns == {"column_1": "0", "input": "a\nb", "Note": "x", "Note_4": "y"}


def test_the_model_gets_composed_accents_and_the_output_keeps_the_files(read):
    (row,) = read("a.txt", "Cafe\u0301")
    assert (row["input"], row.columns["input"]) == ("Caf\xe9", "Cafe\u0301")


def test_notes_to_the_right_of_the_header_are_kept(read):
    (row,) = read("a.csv", "input,,\na,,check this\n")
    assert row.columns == {"input": "a", "column_3": "check this"}


def test_json_keeps_the_types_of_other_columns(read):
    (row,) = read("a.jsonl", '\n{"tags": [1], "input": 12, "prompt": null}\n')
    assert (row.line, row.values) == (2, {"input": "12", "prompt": ""})
    assert row.columns["tags"] == [1]


@pytest.mark.parametrize("indent, numbers", [(None, [2, 2]), (2, [3, 7])])
def test_a_json_array_gives_a_row_for_each_object(read, indent, numbers):
    records = [json.loads(line) for line in JSON_LINES.splitlines()]
    rows = read("a.json", f"\n{json.dumps(records, indent=indent)}\n")
    assert (pairs(rows), [row.line for row in rows]) == (PAIRS, numbers)
    assert read("a.json", "[ ]") == []


def test_only_line_ends_divide_plain_text(read):
    texts = ["a\u2028b\x0cc", "d\re", '"f", g\th']
    assert [row["input"] for row in read("a.txt", "\n".join(texts))] == texts


def test_a_text_that_is_its_columns_name_is_an_input(read):
    assert [row["input"] for row in read("a.csv", "input\na\nInput\n")] == ["a", "Input"]
    assert len(read("a.txt", "Input, output and errors\ninput,b\n")) == 2
    assert len(read("a.txt", TABLE, format="text")) == 3


def test_unescaped_quotes_in_tsv_are_text(read):
    rows = read("a.tsv", 'input\tprompt\n"Stop," he said\t"Halt\na 5" nail\t\n')
    assert pairs(rows) == [('"Stop," he said', '"Halt'), ('a 5" nail', "")]


def test_options_settle_ambiguous_files(read):
    assert read("a.txt", "Привет".encode("cp1251"), encoding="cp1251")[0]["input"] == "Привет"
    assert read("a.csv", "input\na, b\n", delimiter=";")[0]["input"] == "a, b"
    assert len(read("a.tsv", 'id\tinput\n1\t"a\n2\tb"\n', quotes=False)) == 2
    assert pairs(read("a.txt", TABLE, format="csv")) == PAIRS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("named", [None, "cp1252"])
def test_a_byte_order_mark_decides_wherever_the_blocks_end(read, encoding, named):
    for shift in range(4):
        texts = ["x" * shift, *["€🎉" * 3] * 4000]
        rows = read("a.txt", ("\ufeff" + "\r\n".join(texts)).encode(encoding), encoding=named)
        assert [row["input"] for row in rows] == texts


@pytest.mark.parametrize("name", ["a.txt", "a.csv"])
@pytest.mark.parametrize(
    "text, encoding",
    [("Zażółć", "cp1250"), ("Größe", "cp1252"), ("Привет", "cp1251"), ("日本語", "cp932")],
)
def test_another_encoding_is_refused_by_line_until_it_is_named(read, name, text, encoding):
    content = f"input\nplain\n{text}\n".encode(encoding)
    with pytest.raises(t5x_lite.Error, match=rf"line 3: the byte.*--encoding .*{encoding}"):
        read(name, content)
    assert read(name, content, encoding=encoding)[-1]["input"] == text


@pytest.mark.parametrize(
    "encoding, damage",
    [("utf-8", b"\xe9 \n"), ("utf-8", b"\xe2\x82"), ("utf-16", b"\x00\xd8a\x00"), ("utf-16", b"a")],
)
def test_damage_far_down_a_file_is_refused_by_line(read, encoding, damage):
    with pytest.raises(t5x_lite.Error, match="line 20001: the byte"):
        read("a.txt", ("Größe\n" * 20_000).encode(encoding) + damage)


def test_a_wrapped_column_name_is_matched_as_one_line(tmp_path):
    (tmp_path / "a.csv").write_text('id,"Customer\nreview"\n1,Good\n')
    (row,) = read_rows(tmp_path / "a.csv", required=["customer review"])
    assert (row.line, row["customer review"]) == (3, "Good")


@pytest.mark.parametrize(
    "name, content, warning",
    [
        ("a.csv", "id,input\n1,a\nTotal,\n", "line 3: 'input' is empty"),
        ("a.csv", "id,input\n1,a\nid,input\n2,b\n", "line 3: the header comes again"),
    ],
)
def test_a_likely_mistake_gets_a_warning(read, caplog, name, content, warning):
    read(name, content)
    assert re.search(warning, caplog.text)


@pytest.mark.parametrize(
    "name, content, message",
    [
        ("a.csv", "Title\ntext;label\na;b\n", "line 2: no column .*'input'.*'text', 'label'"),
        ("a.csv", "text,label\nkeys,input\nscreen,output\n", "line 2: .*may be data"),
        ("a.csv", "input,Input\na,b\n", "line 1: two columns"),
        ("a.csv", "id,input\n1,a\n2,b, c\n", "line 3: the row has 3 cell"),
        ("a.csv", "input,label\na,x\nb\n", "line 3: the row has 1 cell"),
        ("a.csv", 'id,input\n1,"a\n2,b\n', "line 2: a quote is not closed"),
        ("a.tsv", 'id\tinput\n1\t"a\n2\tb"\n', "line 2: a quote runs on to line 3.*--no-quotes"),
        (
            "a.tsv",
            'input\n"I came.\nIt was late.\nI slept."\n',
            "line 2: a quote runs on to line 4",
        ),
        ("a.tsv", 'input\tprompt\n"a\n\nb"\n', "line 2: a quote runs on to line 4"),
        ("a.tsv", 'input\t"size\na\t5"\nb\t6\n', "line 1: a quote runs on to line 2"),
        ("a.csv", 'input,"size\na,5\nb,6\n', "line 1: a quote is not closed"),
        ("a.csv", "id,input\n1,a\ninput,id\nb,2\n", "line 3: the header comes again.*order"),
        ("a.csv", "\n", "is empty"),
        ("a.txt", TABLE, "line 1: .*CSV.*--input-format"),
        ("a.txt", table("\t").encode("utf-16"), "line 1: .*TSV.*--input-format"),
        ("a.txt", JSON_LINES, "line 1: .*JSONL.*--input-format"),
        ("a.jsonl", '{"input": "a"}\n{"input": "b\n', "line 2: not valid JSON"),
        ("a.json", '[{"input": "a"},\n"b"]', "line 2: not a JSON object"),
        ("a.json", '\n[{"input": "a"}\n{"input": "b"}]', "line 3: not valid JSON"),
        ("a.csv", "```csv\ninput\na\n```\n", "line 1: a Markdown code fence"),
        ("a.jsonl", '{"text": "a"}', "line 1: no column .*'input'.*'text'"),
        ("a.jsonl", '{"input": null}', "line 1: 'input' is null"),
        ("a.jsonl", '{"input": "\\ud83d"}', "line 1: .*surrogate"),
        pytest.param("a.jsonl", "[" * 100_000, "line 1: .*nested", id="deep"),
        ("a.txt", "hello\n".encode("utf-16-le"), "line 1: .*NUL.*utf-16-le"),
        ("a.xlsx", b"PK\x03\x04\x14\x00\x06\x00", r"cannot be read as a workbook.*CSV"),
        ("a.jsonl.gz", b"\x1f\x8b\x08\x00", "uncompressed"),
    ],
)
def test_a_bad_file_is_refused_with_its_line_and_cause(read, name, content, message):
    with pytest.raises(t5x_lite.Error, match=message):
        read(name, content)


def test_no_flag_is_advised_for_a_file_that_it_does_not_apply_to(tmp_path):
    (tmp_path / "labels.txt").write_text("yes\nno\n", encoding="utf-16-le")
    with pytest.raises(t5x_lite.Error, match=r"Save the file as UTF-8 text\.$"):
        read_text(tmp_path / "labels.txt")


def test_bad_arguments_are_named(read, tmp_path):
    with pytest.raises(t5x_lite.Error, match=r"absent\.txt"):
        read_text(tmp_path / "absent.txt")
    for name in ("utf-9", "hex"):
        with pytest.raises(t5x_lite.Error, match=f"'{name}' is not an encoding"):
            read("a.txt", "a", encoding=name)
    with pytest.raises(t5x_lite.Error, match="one character"):
        read("a.csv", TABLE, delimiter=";;")
    with pytest.raises(t5x_lite.Error, match="input and target"):
        read_rows(tmp_path / "a.txt", required=["input", "target"])


def test_a_cell_may_hold_a_long_document(read):
    assert len(read("a.csv", "input\n" + "x" * 300_000)[0]["input"]) == 300_000


@pytest.mark.parametrize("kind", ["text", "csv", "jsonl"])
def test_memory_does_not_follow_the_size_of_the_file(read, tmp_path, kind):
    name = f"a.{kind}"
    read("imports.txt", "a")
    line = json.dumps({"input": "x" * 2000}) + "\n"
    (tmp_path / name).write_text("input\n" * (name == "a.csv") + line * 2000)
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_rows(tmp_path / name, required=["input"], format=kind))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert count == 2000
    assert peak < 1_000_000
