"""What only a real process has: pipes, a terminal, signals and a locale."""

import os
import pty
import select
import signal
import subprocess
import sys

import pytest

from tests.cli.conftest import ROOT
from tests.cli.waiting import wait_for_lines


def ask(process, line):
    process.stdin.write(line)
    process.stdin.flush()


def answer(process):
    assert select.select([process.stdout], [], [], 60)[0], "no answer came"
    return process.stdout.readline()


def test_a_pipe_is_answered_line_by_line_with_the_seeds_of_a_file(start):
    process = start("predict --temperature 1 --seed 3")
    for line, expected in [(b"a\n", b"A #3\n"), (b"\n", b"\n"), (b"b\r\n", b"B #4\n")]:
        ask(process, line)
        assert answer(process) == expected
    assert process.communicate(b"c\n" * 3000, timeout=60)[0].endswith(b"C #3004\n")
    assert process.returncode == 0


def test_a_terminal_is_answered_as_one_types(start):
    keyboard, terminal = pty.openpty()
    process = start("predict", stdin=terminal)
    for line in [b"a\n", b"b\n"]:
        os.write(keyboard, line)
        assert answer(process) == line.upper()
    os.write(keyboard, b"\x04")
    assert process.wait(timeout=60) == 0
    os.close(keyboard)
    os.close(terminal)


def test_ctrl_c_while_waiting_for_input_is_one_line(start):
    process = start("predict")
    ask(process, b"a\n")
    answer(process)
    process.send_signal(signal.SIGINT)
    assert process.wait(timeout=60) == 130
    assert process.stderr.read() == b"t5x-lite: interrupted.\n"


def test_a_closed_pipe_is_one_line(start):
    process = start("predict")
    process.stdout.close()
    ask(process, b"a\n")
    assert process.wait(timeout=60) == 141
    assert len(process.stderr.readlines()) == 1


def test_a_bad_row_in_a_pipe_is_reported_by_line(start):
    process = start("predict --input-format jsonl")
    ask(process, b'{"input": "a"}\n')
    assert answer(process) == b"A\n"
    _, err = process.communicate(b"{\n", timeout=60)
    assert process.returncode == 1
    assert err.startswith(b"t5x-lite: error: standard input, line 2: not valid JSON")


def test_a_second_writer_is_noticed_before_a_row_is_doubled(start, tmp_path):
    first = start("predict -o out.txt")
    ask(first, b"a\n")
    wait_for_lines(tmp_path / "out.txt", 1, first)
    assert start("predict a b -o out.txt --resume").wait(timeout=60) == 0
    assert b"Another program" in first.communicate(b"b\n", timeout=60)[1]
    assert (tmp_path / "out.txt").read_text() == "A\nB\n"


def test_redirections_cannot_write_to_the_input(start, tmp_path):
    path = tmp_path / "in.txt"
    path.write_text("a\n")
    with path.open() as reading, path.open("a") as appending:
        assert start("predict -o in.txt --overwrite", stdin=reading).wait(timeout=60) == 1
        assert start("predict -i in.txt", stdout=appending).wait(timeout=60) == 1
    assert path.read_text() == "a\n"


def test_text_is_utf_8_in_an_ascii_locale(start):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    out, _ = start("predict café", env=ascii_locale).communicate(timeout=60)
    assert out.decode() == "CAFÉ\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_pipe_is_answered_at_once_though_it_pauses_inside_a_character(start, encoding):
    process = start("predict")
    ask(process, "schön\nsü".encode(encoding)[:-1])
    assert answer(process).decode() == "SCHÖN\n"


@pytest.mark.parametrize(
    "redirection, message",
    [
        ("a >&-", "Standard output is closed"),
        ("a 1</dev/null", "Cannot write standard output"),
        ("<&-", "Standard input is closed"),
        ("a -o out.txt <&- >&- 2>&-", None),
    ],
)
def test_a_closed_stream_is_one_line_if_it_is_needed(tmp_path, redirection, message):
    done = subprocess.run(
        ["sh", "-c", f'"$0" -m tests.cli.fake predict {redirection}', sys.executable],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    if message is None:
        assert (done.returncode, (tmp_path / "out.txt").read_text()) == (0, "A\n")
    else:
        (line,) = done.stderr.splitlines()
        assert (done.returncode, message in line) == (1, True)
