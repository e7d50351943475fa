import csv
import dataclasses
import json
import re
from pathlib import Path

import pytest

from t5x_lite.text.results import Result
from tests.cli.fake import LIMIT

pytestmark = pytest.mark.usefixtures("fake")

SUFFIXES = ["txt", "jsonl", "csv", "tsv"]


def objects(text):
    return [json.loads(line, parse_constant=pytest.fail) for line in text.splitlines()]


def table(name, delimiter=","):
    with Path(name).open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def write_objects(name, records):
    Path(name).write_text("".join(json.dumps(record) + "\n" for record in records))


def test_output_line_n_answers_input_line_n(cli, fake):
    Path("in.txt").write_text("\na\n \n\nb\nc\nd\ne\n\n")
    assert cli("predict -i in.txt").out == "\nA\n\n\nB\nC\nD\nE\n\n"
    assert fake.inputs == list("abcde")


def test_an_answer_is_one_line_whatever_it_holds(cli):
    write_objects("in.jsonl", [{"input": "a\nb\r\nc\u2028d\x85e"}, {"input": "f"}])
    assert cli("predict -i in.jsonl").out == "A B C D E\nF\n"
    first, _ = objects(cli("predict -i in.jsonl --output-format jsonl").out)
    assert first["text"] == "A\nB\r\nC\u2028D\x85E"


def test_a_rows_own_prompt_comes_before_the_flag(cli):
    Path("in.csv").write_text("Source;Start\na;own \nb;\n")
    line = "predict -i in.csv --input-column source --prompt-column start --prompt 'all '"
    assert cli(line).out == "own A\nall B\n"


def test_inputs_may_be_in_a_column_named_prompt(cli):
    write_objects("in.jsonl", [{"prompt": "a"}])
    assert cli("predict -i in.jsonl --input-column prompt").out == "A\n"


def test_json_lines_have_the_input_and_every_field_of_a_result(cli):
    Path("in.txt").write_text("dead end\n\n")
    outcome = cli("predict -i in.txt --output-format jsonl")
    dead_end, blank = objects(outcome.out)
    of_recordings = {"language", "segments", "duration"}
    fields = {field.name for field in dataclasses.fields(Result)} - of_recordings
    assert dead_end.keys() == blank.keys() == {"input", *fields}
    assert (dead_end["score"], dead_end["finish_reason"]) == (None, "dead_end")
    assert "in.txt, line 1: the answer is left unfinished" in outcome.err


def test_columns_named_like_result_fields_are_kept(cli):
    write_objects("in.jsonl", [{"text": "a", "Score": 5, "input_text": "x", "tags": ["t"]}])
    cli("predict -i in.jsonl --input-column text -o out.jsonl")
    cli("predict -i in.jsonl --input-column text -o out.csv")
    kept = {"input_input_text": "a", "input_text": "x", "text": "A"}
    (record,) = objects(Path("out.jsonl").read_text())
    assert record.items() >= (kept | {"input_Score": 5, "tags": ["t"], "score": -1.25}).items()
    (row,) = table("out.csv")
    assert row.items() >= (kept | {"input_Score": "5", "tags": '["t"]', "score": "-1.25"}).items()


def test_a_table_has_the_columns_of_every_row_and_the_other_hypotheses(cli):
    write_objects("in.jsonl", [{"input": "a"}, {"input": "b", "late": 1}])
    cli("predict -i in.jsonl -o out.csv --num-beams 3 --num-return-sequences 3")
    rows = [(row["late"], row["text"], row["text_3"]) for row in table("out.csv")]
    assert rows == [("", "A", "A!!"), ("1", "B", "B!!")]


@pytest.mark.parametrize("name, delimiter", [("out.csv", ","), ("out.tsv", "\t")])
def test_no_cell_is_a_spreadsheet_formula(cli, name, delimiter):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t1", "\r1"]
    harmless = ["-1.5", "A=B", 'X"\t,\rY', "COLD, -5 DEGREES; @BOB", "DO:\n- THIS", "1;-2"]
    write_objects("in.jsonl", [{"input": text, "=name": text} for text in formulas + harmless])
    cli(f"predict -i in.jsonl -o {name}")
    for column in ["input", "'=name", "text", "completion"]:
        cells = [row[column] for row in table(name, delimiter)]
        assert cells == [f"'{text}" for text in formulas] + harmless


@pytest.mark.parametrize("name, own", [("out.csv", ","), ("out.tsv", "\t")])
def test_no_separator_that_a_spreadsheet_splits_at_uncovers_a_formula(cli, name, own):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", '"=1', "- SUM(A1)"]
    texts = [f"ok{each}{formula}{each}" for each in ",;|\t\n\r" for formula in formulas]
    write_objects("in.jsonl", [{"id": 1, "input": text, "list": [text]} for text in texts])
    cli(f"predict -i in.jsonl -o {name}")
    for separator in ",;|\t":
        with Path(name).open(newline="") as file:
            cells = [cell for row in csv.reader(file, delimiter=separator) for cell in row]
        assert [c for c in cells if c.lstrip().startswith(("=", "+A", "-2", "@", "- "))] == []
    assert [row["input"].replace("'", "") for row in table(name, own)] == texts


def test_an_answer_that_is_cut_off_is_named_even_when_quiet(cli):
    Path("in.txt").write_text("a\n" + "endless\n" * 12)
    first, *_, last = cli("predict -q -i in.txt").err.splitlines()
    assert "in.txt, line 2: the answer is cut off at the token limit" in first
    assert "12 answers are cut off" in last
    assert "cut off" in cli("predict endless --max-new-tokens 4").err
    assert cli("predict -q endless --max-new-tokens 4").err == ""


def test_an_empty_cell_gets_an_empty_answer_without_the_model(cli, fake):
    Path("in.csv").write_text("id,input\n1,a\nTotal,\n2,b\n")
    assert cli("predict -i in.csv --prefix t:").out == "T:A\n\nT:B\n"


def test_a_files_name_is_not_taken_for_a_text(cli):
    Path("in.txt").write_text("a\n")
    assert "put --input before it" in cli("predict in.txt").error


def test_each_file_has_its_own_encoding(cli, fake):
    Path("in.txt").write_text("Größe\n", encoding="utf-8")
    Path("terms.csv").write_text("size;Größe\n", encoding="cp1252")
    line = "predict -i in.txt --glossary terms.csv"
    assert "terms.csv, line 1" in (error := cli(line).error)
    assert cli(f"{line} {re.search('--encoding [^ ]+', error)[0]}").out == "GRÖSSE\n"
    assert cli("predict a --glossary terms.csv --encoding cp1252").status == 0
    assert [each["glossary"] for each in fake.options] == [{"size": ("Größe",)}] * 2


def test_rank_makes_few_calls_for_many_rows(cli, fake):
    Path("in.txt").write_text("a\n" * 2000)
    assert cli("rank -i in.txt --choices a,b --prefix t:").out.count("\n") == 2000
    assert fake.options == [{"prefix": "t:"}] * 9


def test_an_output_is_replaced_only_on_request(cli):
    Path("out.txt").write_text("precious\nwork\n")
    assert "--overwrite" in cli("predict a -o out.txt").error
    assert cli(f"predict {'x' * (LIMIT + 1)} -o out.txt --overwrite").status == 1
    assert Path("out.txt").read_text() == "precious\nwork\n"
    assert cli("predict a -o out.txt --overwrite").status == 0
    assert Path("out.txt").read_text() == "A\n"


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
def test_the_input_is_never_written_to(cli, flag):
    Path("in.txt").write_text("a\n")
    Path("link.txt").symlink_to("in.txt")
    assert "is the input" in cli(f"predict -i in.txt -o link.txt {flag}").error
    assert Path("in.txt").read_text() == "a\n"


def test_no_rows_give_a_header_and_a_warning(cli):
    Path("in.csv").write_text("input\n")
    outcome = cli("predict -i in.csv -o out.csv")
    assert (outcome.status, outcome.err) == (0, "t5x-lite: in.csv has no rows.\n")
    assert Path("out.csv").read_text().startswith("input,text,")


@pytest.mark.parametrize("command", ["predict", "score --target t"])
def test_a_long_input_is_reported_by_line_and_the_run_can_go_on(cli, command):
    Path("in.txt").write_text("a\n\n" * 300 + "x" * (LIMIT + 1) + "\nb\n")
    assert cli(f"{command} -i in.txt -o out.txt").error == (
        "t5x-lite: error: in.txt, line 601: the input is too long. "
        "Raise --max-input-tokens, or pass --truncate."
    )
    assert cli(f"{command} -i in.txt -o out.txt --resume --truncate").status == 0
    assert Path("out.txt").read_text() == cli(f"{command} -i in.txt --truncate").out


def test_ctrl_c_keeps_what_was_answered(cli):
    outcome = cli("predict a ctrl-c b -o out.txt")
    assert (outcome.status, Path("out.txt").read_text()) == (130, "A\n")
    assert "--resume" in outcome.error


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("source", ["in.csv", "in.txt"])
def test_resuming_after_any_byte_gives_the_unbroken_runs_file(cli, fake, source, suffix):
    Path("in.csv").write_bytes('id,input\n1,"é ""a""\nb"\n2,=c\n3,"\n\nd\n"\n'.encode())
    Path("in.txt").write_bytes("é\n\n\nb\nc\n\n".encode())
    output = Path(f"out.{suffix}")
    line = f"predict -i {source} -o {output} --temperature 1 --seed 7 --resume"
    assert cli(line).status == 0
    whole = output.read_bytes()
    assert b"#9" in whole
    line_ends = [size for size in range(1, len(whole) + 1) if whole[size - 1 : size] == b"\n"]
    for size in [*range(0, len(whole), 1 + len(whole) // 40), *line_ends]:
        output.write_bytes(whole[:size])
        fake.inputs.clear()
        assert cli(line).status == 0
        assert output.read_bytes() == whole
    assert fake.inputs == []


@pytest.mark.parametrize(
    "suffix, changed, cause",
    [(suffix, "a\n", "more rows") for suffix in SUFFIXES]
    + [(suffix, "a\n\nb\n", "line 2") for suffix in SUFFIXES]
    + [(suffix, "a\nbb\nc\n", "line 2") for suffix in SUFFIXES[1:]],
)
def test_resuming_with_another_input_is_refused(cli, suffix, changed, cause):
    Path("in.txt").write_text("a\nb\n")
    cli(f"predict -i in.txt -o out.{suffix}")
    before = Path(f"out.{suffix}").read_bytes()
    Path("in.txt").write_text(changed)
    assert cause in cli(f"predict -i in.txt -o out.{suffix} --resume").error
    assert Path(f"out.{suffix}").read_bytes() == before


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_resuming_another_commands_output_is_refused(cli, suffix):
    cli(f"predict a -o out.{suffix}")
    assert "--overwrite" in cli(f"score a b --target t -o out.{suffix} --resume").error


def test_score_pairs_texts_with_targets(cli):
    assert cli("score a bb --target x").out == "-1.1\n-2.1\n"
    assert cli("score a bb --target x --target yy").out == "-1.1\n-2.2\n"
    assert cli("score a --target x --target yy").out == "-1.1\n-1.2\n"
    Path("in.csv").write_text("input,Label\na,xyz\n")
    outcome = cli("score -i in.csv --target-column label --output-format csv")
    assert outcome.out == "input,label,log_prob\na,xyz,-1.3\n"


def test_progress_goes_to_standard_error(cli):
    outcome = cli("predict a b --progress")
    assert outcome.out == "A\nB\n"
    assert "2/2" in outcome.err


def test_one_target_serves_inputs_in_a_column_named_target(cli):
    Path("in.csv").write_text("target\nabc\n")
    assert cli("score -i in.csv --input-column target --target x").out == "-3.1\n"


def test_a_files_name_may_start_with_a_tilde(cli):
    Path("~$in.txt").write_text("a\n")
    assert cli("predict -i ~$in.txt -o ~$out.txt").status == 0
    assert Path("~$out.txt").read_text() == "A\n"


def test_a_device_out_of_memory_is_one_line_and_a_bug_is_not_hidden(cli, fake, monkeypatch):
    reasons = ["RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.", "INTERNAL: a bug"]

    def fail(*arguments, **options):
        raise RuntimeError(reasons.pop(0))

    monkeypatch.setattr(fake, "generate_iter", fail)
    assert "--max-batch-size" in cli("predict a").error
    with pytest.raises(RuntimeError, match="a bug"):
        cli("predict a")


def test_the_formula_guard_can_be_turned_off(cli):
    Path("in.csv").write_text("phone,input\n+44-7,=a\n")
    cli("predict -i in.csv -o out.csv --no-formula-guard")
    assert [(row["phone"], row["text"]) for row in table("out.csv")] == [("+44-7", "=A")]
