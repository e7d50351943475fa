"""`t5x-lite transcribe`, with the whisper-tiny that the other tests have loaded."""

import contextlib
import io
import json
import re
import sys
from pathlib import Path

import pysubs2
import pytest

from t5x_lite.base.errors import FileError
from t5x_lite.cli import model, transcripts
from tests.cli.conftest import ROOT
from tests.cli.conftest import cli as cli
from tests.speech.voices import encoded, silence, spoken

TEXTS = {
    "morning.wav": "Good morning, ladies and gentlemen.",
    "news.wav": "Welcome to the evening news.",
}


@pytest.fixture
def loads(cli, monkeypatch):
    """Writes the recordings, and lists each model that the command asks for."""
    for name, text in TEXTS.items():
        Path(name).write_bytes(encoded(spoken(text)))
    Path("bad.mp3").write_text("This is no sound.")
    asked = []
    monkeypatch.setattr(model, "load", lambda args: asked.append(args.model))
    return asked


@pytest.fixture
def transcribe(cli, loads, whisper, monkeypatch):
    monkeypatch.setattr(model, "load", lambda args: contextlib.nullcontext(whisper))
    return lambda line: cli(f"transcribe {line} --language en")


def test_bad_files_are_named_and_the_others_are_written_in_order(transcribe, whisper):
    Path("quiet.wav").write_bytes(encoded(silence(1)))
    outcome = transcribe("morning.wav bad.mp3 gone.wav . quiet.wav news.wav -o all.jsonl --align")
    rows = [json.loads(line) for line in Path("all.jsonl").read_text().splitlines()]
    assert [row["file"] for row in rows] == ["morning.wav", "quiet.wav", "news.wav"]
    for row in rows:
        alone = whisper.transcribe(row["file"], source_language="en", align=True)
        assert row["text"] == alone.text and "morning" in rows[0]["text"]
        assert [word["end"] for word in row["words"]] == [word.end for word in alone.words]
    assert outcome.status == 1 and "3 of 6 recording(s) failed" in outcome.err
    for message in (
        "bad.mp3 cannot be read as",
        "gone.wav",
        ". is a folder",
        "quiet.wav: no speech",
    ):
        assert message in outcome.err


def test_a_folder_gets_each_format_and_a_second_run_adds_only_what_is_missing(transcribe):
    line = "morning.wav news.wav --output-dir out --output-format text --output-format srt"
    outcome = transcribe(f"{line} --progress")
    assert outcome.status == 0 and "100%" in outcome.err and "2/2 files" in outcome.err
    (cue,) = pysubs2.load("out/morning.srt")
    assert cue.text + "\n" == Path("out/morning.txt").read_text()
    assert 1000 < cue.end <= len(spoken(TEXTS["morning.wav"])) / 16 + 1
    Path("out/news.srt").unlink()
    Path("out/news.txt").write_text("Corrected by hand.")
    assert "--skip-existing" in transcribe(line).error
    assert "already has 1 " in transcribe(f"{line} --skip-existing").err
    assert Path("out/news.txt").read_text() == "Corrected by hand."
    assert len(list(Path("out").iterdir())) == 4


def test_hints_and_constraints_reach_the_model(transcribe, whisper, monkeypatch):
    Path("names.txt").write_bytes("\ufeffSiobhán\r\n\r\nKubernetes\r\n".encode("utf-16-le"))
    seen, calls = [], type(whisper.calls)
    generate_iter = calls.generate_iter
    monkeypatch.setattr(calls, "generate_iter", lambda *a: seen.append(a[3]) or generate_iter(*a))
    with Path("news.wav").open() as piped:
        monkeypatch.setattr(sys, "stdin", piped)
        assert "news" in transcribe("- --hints-file names.txt --hints JAX --context Hello.").out
    assert seen[0]["hints"] == ["Siobhán", "Kubernetes", "JAX"] and seen[0]["context"] == "Hello."
    outcome = transcribe("morning.wav news.wav --choices 'Good morning' Welcome")
    assert outcome.out == "==> morning.wav <==\nGood morning\n\n==> news.wav <==\nWelcome\n"


def test_the_manuals_commands_run(transcribe):
    for name in ("talk.mp3", "calls/a.m4a", "commands/a.wav"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_bytes(Path("news.wav").read_bytes())
    for name in ("names.txt", "commands.txt"):
        Path(name).write_text("Welcome\n")
    manual = (ROOT / "docs" / "command-line.md").read_text()
    for line in re.findall(r"^t5x-lite transcribe (.*)", manual, re.MULTILINE):
        assert transcribe(line.replace("*", "a")).status == 0
    for name in ("talk.srt", "transcripts/a.txt", "commands.jsonl"):
        assert "Welcome" in Path(name).read_text()


def test_a_run_with_no_transcript_leaves_the_old_output(transcribe):
    Path("old.txt").write_text("kept")
    assert transcribe("bad.mp3 -o old.txt --overwrite").status == 1
    outcome = transcribe("news.wav morning.wav -o old.txt --overwrite --target-language de")
    assert outcome.status == 2 and "--target-language" in outcome.error
    assert Path("old.txt").read_text() == "kept"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("morning.wav news.wav -o all.srt", "--output-dir"),
        ("morning.wav -o news.wav --overwrite", "cannot be a .wav file"),
        ("news.wav -o news.wav --output-format text --overwrite", "both an input and an output"),
        ("morning.wav -o bad.mp3 --output-format text", "--overwrite"),
        ("news.wav other/News.mp3 --output-dir out", "would both be written"),
        ("news.wav -o gone/news.txt", "no folder"),
        ("news.wav --align", "jsonl"),
        ("news.wav --hints-file gone.txt", "gone.txt"),
        ("news.wav --num-beams 0", "--num-beams"),
        ("gone.wav", "gone.wav"),
    ],
)
def test_a_mistake_shows_before_the_model_loads(cli, loads, line, message):
    outcome = cli(f"transcribe {line}")
    assert outcome.status and message in outcome.err and not loads


def test_a_write_that_fails_takes_its_part_back(tmp_path, monkeypatch):
    class FullDisk(io.FileIO):
        def write(self, data):
            super().write(data[:3])
            raise OSError(28, "No space left on device")

    (path := tmp_path / "all.jsonl").write_text("whole\n")
    with monkeypatch.context() as patch, pytest.raises(FileError, match="No space"):
        patch.setattr(Path, "open", lambda self, mode: FullDisk(self, "a"))
        transcripts._append_whole(path, b"another\n")
    assert path.read_text() == "whole\n"
