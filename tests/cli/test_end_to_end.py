"""The command with the real predictor, on a tiny model."""

import csv
import json
import signal
from pathlib import Path

import pytest

import t5x_lite
from tests.cli.waiting import wait_for_lines

TEXTS = ["The house is small.", "Good morning", "Where is the station?", "Yes", "No", "Thanks"]


@pytest.fixture(scope="module")
def predictor(tiny_folder):
    return t5x_lite.Predictor.from_pretrained(tiny_folder, max_batch_size=1)


def test_a_killed_run_resumes_to_the_librarys_samples(cli, start, tiny_folder, predictor):
    rows = [json.dumps({"input": text, "prompt": "Das"}) + "\n" for text in TEXTS]
    line = f"predict -m {tiny_folder} -o out.csv --temperature 1 --seed 5 --max-new-tokens 4"
    line += " --max-batch-size 1"  # One shape to compile, however the rows arrive.
    # It is given half of the rows through a pipe, so it cannot finish before the kill.
    process = start(f"{line} --input-format jsonl", real=True)
    process.stdin.write("".join(rows[:3]).encode())
    process.stdin.flush()
    wait_for_lines(Path("out.csv"), 3, process)
    process.kill()
    assert process.wait() == -signal.SIGKILL

    Path("in.jsonl").write_text("".join(rows))
    assert cli(f"{line} -i in.jsonl --resume").status == 0
    expected = predictor.generate(TEXTS, prompts="Das", temperature=1, seed=5, max_new_tokens=4)
    with Path("out.csv").open(newline="", encoding="utf-8") as file:
        written = [(row["input"], row["text"]) for row in csv.DictReader(file)]
    assert written == [(text, each.text) for text, each in zip(TEXTS, expected, strict=True)]


def test_an_exported_model_scores_as_its_source_does(cli, tiny_folder, predictor):
    assert cli(f"export {tiny_folder} exported").status == 0
    assert "exported" in cli(f"export {tiny_folder} exported").error
    scores = map(float, cli("score Yes No --target Ja -m exported").out.split())
    assert list(scores) == pytest.approx(predictor.score(["Yes", "No"], ["Ja", "Ja"]), abs=1e-4)


@pytest.mark.parametrize("command", ["predict", "score --target a"])
def test_an_input_over_the_limit_is_named_by_line_with_the_flags(cli, tiny_folder, command):
    Path("in.txt").write_text("\n" + "word " * 40)
    error = cli(f"{command} -m {tiny_folder} -i in.txt --max-input-tokens 16").error
    assert "in.txt, line 2: the input has 41 tokens" in error
    assert "--max-input-tokens" in error
    assert "--truncate" in error


def test_a_folder_with_no_model_is_one_line(cli):
    Path("empty").mkdir()
    assert "empty" in cli("predict a -m empty -o out.txt").error
    assert not Path("out.txt").exists()
