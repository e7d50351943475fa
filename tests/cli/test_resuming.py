"""`--resume` and `--overwrite` leave one run's rows, and never harm another file."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from t5x_lite.base.options import flag
from t5x_lite.cli.option_flags import SEARCH_OPTIONS
from t5x_lite.cli.parser import parse
from t5x_lite.cli.settings import differences, settings_of
from tests.cli.conftest import ROOT
from tests.cli.fake import LIMIT

pytestmark = pytest.mark.usefixtures("fake")

# What an earlier release wrote with the fake predictor. Never regenerate them.
RELEASED = Path(__file__).with_name("released")
SUFFIXES = ["txt", "jsonl", "csv", "tsv"]


def forget_the_run(output):
    """Leaves an output as the first release did, with no manifest."""
    Path(f".{output}.t5x-lite.json").unlink()


@pytest.mark.parametrize(
    "suffix, mode", [("txt", "--overwrite"), ("csv", "--overwrite"), ("jsonl", "--resume")]
)
def test_a_kill_at_any_point_ends_as_one_clean_run(cli, monkeypatch, tmp_path, suffix, mode):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path / "run")
    Path("in.txt").write_text("a\n\nb\nc\nd\ne\n")
    output = Path(f"out.{suffix}")
    line = f"predict -q -i in.txt -o {output} --temperature 1 --seed 7"
    cli(line)
    clean = output.read_bytes()
    if mode == "--overwrite":
        cli(f"{line} --prefix old --overwrite")
    old = output.read_bytes()[: len(clean) // 2]
    output.write_bytes(old)

    command = [sys.executable, "-m", "tests.cli.killing", Path.cwd(), *shlex.split(line), mode]
    subprocess.run(command, cwd=ROOT, check=True)
    states, refused = set(), []
    for point in range(len(list(tmp_path.glob("run-*")))):
        monkeypatch.chdir(tmp_path / f"run-{point}")
        states.add(output.read_bytes())
        if (outcome := cli(f"{line} --resume")).status:
            # It died before it could note anything, so the file is still the old run's.
            assert "--prefix was 'old'" in outcome.error
            assert output.read_bytes() == old
            refused.append(point)
            cli(f"{line} {mode}")
        assert output.read_bytes() == clean
    assert len(states) >= 5
    assert refused == list(range(len(refused)))
    assert len(refused) <= (16 if mode == "--overwrite" else 0)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_an_overwrite_stopped_before_its_first_row_is_finished_or_given_up(cli, fake, suffix):
    output, generate_iter = Path(f"out.{suffix}"), fake.generate_iter
    for prefix, text in [("new", "NEWA"), ("old", "OLDA")]:
        cli(f"predict a -o {output} --prefix old --overwrite")
        fake.generate_iter = lambda items, **options: generate_iter([("ctrl-c", "")])
        assert cli(f"predict a b -o {output} --prefix new --overwrite").status == 130
        fake.generate_iter = generate_iter
        fake.inputs.clear()
        assert cli(f"predict a b -o {output} --prefix {prefix} --resume").status == 0
        assert text in output.read_text()
        assert fake.inputs == (["newa", "newb"] if prefix == "new" else ["oldb"])


@pytest.mark.parametrize(
    "before, after, cause",
    [
        ("", "-m other", "--model was 'google/flan-t5-small' and is 'other'"),
        ("--prefix x", "", "--prefix was 'x' and is at its default"),
        ("", "--prompt x", "--prompt"),
        ("-m bart", "-m bart --num-beams 1", "--num-beams was at its default and is 1"),
        ("", "--precision int8", "--precision"),
        ("", "--vocabulary bytes", "--vocabulary"),
        ("", "--output-format jsonl", "--output-format"),
        ("--temperature 1 --seed 0", "--temperature 1", "--seed was 0"),
        ("--choices a,b", "--choices a,c", "--choices"),
        ("--choices-file changed", "--choices-file changed", "--choices-file"),
        ("-m model", "-m model", "--model"),
        ("--truncate", "--truncate --max-input-tokens 9", "--max-input-tokens"),
    ],
)
def test_resuming_with_other_settings_is_refused_by_name(cli, before, after, cause):
    Path("model").mkdir()
    for flags, texts, content in [(before, "a", "one"), (after, "a b", "two")]:
        Path("changed").write_text(content)
        Path("model/model.safetensors").write_text(content)
        outcome = cli(f"predict {texts} -o out.txt --resume {flags}")
    assert cause in outcome.error
    assert len(Path("out.txt").read_text().splitlines()) == 1


def test_every_declared_search_option_is_recorded():
    usual = settings_of(parse(["predict"]), {})
    for name in SEARCH_OPTIONS.keys() - {"truncate", "draft"}:
        args = parse(["predict"])
        setattr(args, name, "other")
        assert differences(usual, settings_of(args, {})) == [
            f"{flag(name)} was at its default and is 'other'"
        ]


def test_what_changes_no_answer_may_differ(cli):
    Path("in.txt").write_text("a\nb\n")
    Path("model").mkdir()
    cli("predict a -o out.txt -m model --defaults t5x")
    flags = "--max-batch-size 2 --decode-buckets 8 --num-beams 1 --precision float32 --truncate -q"
    flags += " --defaults t5x"
    assert (
        cli(f"predict -i in.txt -o out.txt -m {Path('model').absolute()} --resume {flags}").status
        == 0
    )
    assert Path("out.txt").read_text() == "A\nB\n"


def test_plain_text_is_not_resumed_from_another_input(cli):
    cli("predict a -o out.txt")
    assert "Text 1 is not the row" in cli("predict x y -o out.txt --resume").error


LINES = [f"line {number}" for number in range(30)]
EDITS = {
    "inserted at the top": (["new", *LINES], 1),
    "inserted": ([*LINES[:2], "new", *LINES[2:]], 3),
    "inserted above the last answered": ([*LINES[:19], "new", *LINES[19:]], 20),
    "deleted": (LINES[:4] + LINES[5:], 5),
    "changed": ([*LINES[:4], "new", *LINES[5:]], 5),
    "swapped": ([LINES[0], LINES[2], LINES[1], *LINES[3:]], 2),
}


def stop_after_20_rows(cli, line):
    Path("in.txt").write_text("\n".join(LINES[:20]))
    assert cli(line).status == 0


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("edit", EDITS)
@pytest.mark.parametrize("command", ["predict", "score --target t", "rank --choices a,b"])
def test_any_edit_of_an_answered_row_is_refused_by_its_line(cli, suffix, edit, command):
    line, output = f"{command} -i in.txt -o out.{suffix} --resume", Path(f"out.{suffix}")
    stop_after_20_rows(cli, line)
    before, (edited, number) = output.read_bytes(), EDITS[edit]
    Path("in.txt").write_text("\n".join(edited))
    assert f"in.txt, line {number} is not the row" in cli(line).error
    assert output.read_bytes() == before
    Path("in.txt").write_text("\n".join([*LINES[:20], "new"]))
    assert cli(line).status == 0


@pytest.mark.parametrize("edit", [name for name in EDITS if name not in ("changed", "swapped")])
@pytest.mark.parametrize("has_manifest", [True, False])
def test_released_plain_text_resumes_unless_its_lines_have_moved(cli, edit, has_manifest):
    Path("out.txt").write_text("".join(f"{line.upper()}\n" for line in LINES[:20]))
    if has_manifest:
        shutil.copy(RELEASED / "out.txt.manifest", ".out.txt.t5x-lite.json")
    Path("in.txt").write_text("\n".join(EDITS[edit][0]))
    assert "is not the row" in cli("predict -i in.txt -o out.txt --resume").error
    Path("in.txt").write_text("\n".join(LINES))
    outcome = cli("predict -i in.txt -o out.txt --resume")
    assert ("no record of its settings" in outcome.err) != has_manifest
    assert Path("out.txt").read_text().splitlines() == [line.upper() for line in LINES]


@pytest.mark.parametrize("suffix", SUFFIXES[1:])
def test_a_released_table_or_json_lines_file_resumes(cli, fake, suffix):
    """Its cells are guarded less, and its records may have fewer fields."""
    output = Path(shutil.copy(RELEASED / f"out.{suffix}", "."))
    shutil.copy(RELEASED / f"out.{suffix}.manifest", f".{output}.t5x-lite.json")
    before = output.read_bytes()
    Path("in.csv").write_text((RELEASED / "in.csv").read_text() + "de,x,last\n")
    assert cli(f"predict -i in.csv -o {output} --resume").status == 0
    assert output.read_bytes().startswith(before)
    assert fake.inputs == ["last"]


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("command", ["predict --temperature 1 --seed 7", "score --target t"])
def test_an_output_with_no_manifest_resumes(cli, suffix, command):
    output = Path(f"out.{suffix}")
    line = f"{command} aa bb cc -o {output} --resume"
    cli(line)
    whole = output.read_bytes()
    for size in [1, whole.index(b"\n") + 1, len(whole) - 2, len(whole)]:
        forget_the_run(output)
        output.write_bytes(whole[:size])
        outcome = cli(line)
        assert (outcome.status, output.read_bytes()) == (0, whole)
        assert "no record of its settings" in outcome.err


@pytest.mark.parametrize("constraint", ["--span", "--regex '[A-Z]'"])
def test_constrained_answers_with_no_manifest_need_not_be_this_releases(cli, constraint):
    Path("out.txt").write_text("another spelling\n")
    assert cli(f"predict a b -o out.txt {constraint} --resume").status == 0
    assert Path("out.txt").read_text() == "another spelling\nB\n"


def test_samples_with_no_seed_and_no_manifest_resume_unless_text_would_be_lost(cli):
    Path("out.txt").write_text("one sample")
    assert cli("predict a b -o out.txt --temperature 1 --resume").status == 1
    Path("out.txt").write_text("one sample\n")
    assert cli("predict a b -o out.txt --temperature 1 --resume").status == 0
    assert Path("out.txt").read_text() == "one sample\nB\n"


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    "content", ["my notes", "my\nnotes", "my notes\n", '{"input": "a"}', '"\n']
)
@pytest.mark.parametrize("has_stale_manifest", [False, True])
def test_an_unrelated_file_is_never_changed(cli, suffix, content, has_stale_manifest):
    output = Path(f"out.{suffix}")
    if has_stale_manifest:
        cli(f"predict a b c -o {output}")
        cli(f"predict {'x' * (LIMIT + 1)} -o {output} --overwrite")
    output.write_text(content)
    assert "--overwrite" in cli(f"predict a b c -o {output} --resume").error
    assert output.read_text() == content


def test_only_a_regular_file_gets_a_manifest(cli, tmp_path):
    os.mkfifo("pipe")
    reader = os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)
    assert cli("predict a -o pipe --overwrite").status == 0
    assert os.read(reader, 9) == b"A\n"
    os.close(reader)
    assert [path.name for path in tmp_path.iterdir()] == ["pipe"]
