import re
from pathlib import Path

import pytest

import t5x_lite
from t5x_lite import constraints
from t5x_lite.cli.parser import build_parsers

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.usefixtures("fake")


def test_flags_reach_the_predictor_and_absent_ones_do_not(cli, fake):
    outcome = cli(
        "predict a --prompt 'P ' --num-beams 4 b --stop . --stop ! --heal-prompt --prefix 't: ' "
        "--precision int8 --decode-buckets 16,64 --no-compilation-cache"
    )
    assert (outcome.status, outcome.out, outcome.err) == (0, "P T: A\nP T: B\n", "")
    keywords = {"precision": "int8", "decode_buckets": [16, 64], "compilation_cache": False}
    assert fake.loads == [("google/flan-t5-small", keywords | {"vocabulary": None})]
    search = {"num_beams": 4, "stop": [".", "!"], "heal_prompt": True, "progress": False}
    assert fake.options == [search | {"prefix": "t: "}]


def test_the_compilation_cache_can_be_moved(cli, fake):
    cli("predict a --compilation-cache here")
    assert fake.loads[0][1]["compilation_cache"] == "here"


def test_return_sequences_may_rely_on_the_models_own_beams(cli, fake):
    assert cli("predict a -m bart --num-return-sequences 3").status == 0
    assert "num_beams" not in fake.options[0]
    assert "--num-beams is 1" in cli("predict a --num-return-sequences 3").error


def test_a_text_may_start_with_a_dash(cli):
    assert cli("predict --prompt=-p -- --a -b").out == "-p--A\n-p-B\n"


@pytest.mark.parametrize(
    "line, cause",
    [
        ("", "COMMAND"),
        ("paraphrase a", "invalid choice"),
        ("predict a --num-beam 4", "--num-beam"),
        ("predict a --num-beams 0", "--num-beams is 0; give a whole number from 1 up"),
        ("predict a --max-batch-size 0", "--max-batch-size is 0; give a whole number from 1 up"),
        ("predict a --decode-buckets 64,x", "--decode-buckets"),
        ("predict a --temperature nan", "--temperature is nan"),
        ("predict a --temperature 1 --top-p 1.5", "--top-p"),
        ("predict a --temperature 1 --num-beams 2", "--num-beams is 2 and --temperature"),
        ("predict a --top-p 0.5", "--top-p only applies to sampling"),
        ("predict a --constrain-prompt", "no constraint"),
        ("predict a --precision fp16", "bfloat16"),
        ("predict a --regex x --choices y z", "not allowed with"),
        ("predict a --input in.txt", "not both"),
        ("predict a --resume", "--output"),
        ("predict a --output a.xlsx", ".csv"),
        ("predict a --output a.json", ".jsonl"),
        ("predict a --output absent/a.txt", "no folder absent"),
        ("predict a --output .", "is a folder"),
        ("predict a --grammar absent.gbnf", "absent.gbnf"),
        ("predict a --json-schema ''", "Cannot read"),
        ("predict a --choices-file ''", "Cannot read"),
        ("predict --input absent.txt", "absent.txt"),
        ("predict --input .", "Is a directory"),
        ("predict --input in.txt --input-column text", "--input-format"),
        ("predict --input in.csv --prompt-column start", "'start'"),
        ("predict --input in.csv --input-column text", "'text'; found 'input'"),
        ("predict --input in.csv --input-column text", "choose one with --input-column."),
        ("predict --input bad.csv", "bad.csv, line 3"),
        ("predict a\udce9", "not UTF-8"),
        ("score a", "--target"),
        ("score a b c --target x --target y", "3 text(s) and 2 target(s)"),
        ("score --input in.csv", "choose one with --target-column."),
        ("export model", "FOLDER"),
    ],
)
def test_a_mistake_is_one_line_before_any_model_is_loaded(cli, fake, line, cause):
    Path("in.txt").write_text("a\n")
    Path("in.csv").write_text("input\na\n")
    Path("bad.csv").write_text("input\na\nb,c\n")
    outcome = cli(line)
    assert cause in outcome.error
    assert (outcome.out, fake.loads) == ("", [])


@pytest.mark.parametrize(
    "flags, content, kind, argument",
    [
        ("--choices yes 'no, thanks'", "", "Choices", ["yes", "no, thanks"]),
        ("--choices 'yes, no'", "", "Choices", ["yes", "no"]),
        ("--choices-file f.txt", "\ufeffa, b\r\n\r\nC++ \r\n", "Choices", ["a, b", "C++"]),
        ("--choices-file f.json", '["a", "b"]', "Choices", ["a", "b"]),
        ("--choices-file f.json", '["cafe\u0301"]', "Choices", ["caf\xe9"]),
        ("--regex '[0-9]+'", "", "Regex", "[0-9]+"),
        ("--json-schema f.json", '{"type": "null"}', "JsonSchema", '{"type": "null"}'),
        ("--grammar f", 'root ::= "a"', "Gbnf", 'root ::= "a"'),
        ("--grammar f", 'start: "a"', "Lark", 'start: "a"'),
        ("--grammar f.lark", 'start: "::="', "Lark", 'start: "::="'),
    ],
)
def test_each_constraint_flag_builds_its_constraint(cli, fake, flags, content, kind, argument):
    if content:
        Path(flags.split()[1]).write_bytes(content.encode())
    assert cli(f"predict a {flags}").status == 0
    assert fake.options[0]["constraint"] == getattr(constraints, kind)(argument)


@pytest.mark.parametrize(
    "flag, name, content",
    [
        ("--choices-file", "f.json", '{"a": 1}'),
        ("--choices-file", "f.txt", "\n"),
        ("--json-schema", "f.json", "{"),
        ("--grammar", "f.gbnf", "root ::= ("),
    ],
)
def test_a_malformed_constraint_names_its_file(cli, fake, flag, name, content):
    Path(name).write_text(content)
    assert f"error: {name}: " in cli(f"predict a {flag} {name}").error
    assert not fake.loads


def test_the_manual_names_every_flag():
    manual = "".join((ROOT / "docs" / f"{n}.md").read_text() for n in ("command-line", "serving"))
    words = {word.strip("[],") for each in build_parsers()[1].values() for word in help_of(each)}
    flags = {word for word in words if word.startswith("--")}
    assert len(flags) > 40
    assert {flag for flag in flags if f"`{flag}" not in manual} == set()


@pytest.mark.parametrize("page", ["README.md", "docs/command-line.md"])
def test_the_manuals_commands_run(cli, tiny_folder, page):
    Path("english.txt").write_text("Thank you.\n")
    Path("reviews.csv").write_text("review\nGreat.\n")
    Path("typed.tsv").write_text("input\tprompt\nThank you.\tDan\n")
    Path("person.json").write_text('{"type": "object"}')
    Path("my-model").symlink_to(tiny_folder)
    text = (ROOT / page).read_text().replace("\\\n", "").replace("scripts/run", "t5x-lite predict")
    # tests/speech/test_command.py runs those that need recordings.
    lines = re.findall(r"^t5x-lite (?!transcribe)(.*)", text, re.MULTILINE)
    assert lines
    for line in lines:
        outcome = cli(line)
        assert outcome.status == 0, outcome.err


def help_of(parser):
    lines = parser.format_help().splitlines()
    return [
        word for line in lines if line.startswith("  -") for word in line.split("  ")[1].split()
    ]


@pytest.mark.parametrize(
    "line, expected",
    [("--version", f"t5x-lite {t5x_lite.__version__}\n"), ("predict --help", "--num-beams")],
)
def test_help_and_version_do_not_wait_for_jax(start, line, expected):
    process = start(line, real=True, env={"PYTHONPROFILEIMPORTTIME": "1"})
    out, err = process.communicate(timeout=60)
    imported = {line.split("|")[-1].strip() for line in err.decode().splitlines()}
    assert process.returncode == 0
    assert expected in out.decode()
    assert "argparse" in imported
    assert not imported & {"jax", "numpy", "huggingface_hub"}
