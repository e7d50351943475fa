"""Where `t5x-lite transcribe` writes, and what each format holds."""

import argparse
import dataclasses
import os
import unicodedata
from collections.abc import Sequence
from pathlib import Path

import t5x_lite
from t5x_lite.base.errors import FileError
from t5x_lite.cli import output
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.layouts import as_json
from t5x_lite.readers import STANDARD_INPUT, path_of
from t5x_lite.text.results import Result

EXTENSIONS = {"text": ".txt", "jsonl": ".jsonl", "srt": ".srt", "vtt": ".vtt"}
SUBTITLES = ("srt", "vtt")
_FORMATS = {suffix: name for name, suffix in EXTENSIONS.items()} | {
    ".json": "jsonl",
    ".ndjson": "jsonl",
    ".text": "text",
    "": "text",
}


def formatted(name: str, result: Result, format: str) -> bytes:
    if format == "jsonl":
        # The best hypothesis is the result itself, and an hour's would double the line.
        others = result.hypotheses if len(result.hypotheses) > 1 else []
        fields = dataclasses.asdict(dataclasses.replace(result, hypotheses=others))
        text = as_json({"file": name, **fields}) + "\n"
    elif format == "text":
        text = "".join(" ".join(each.text.split()) + "\n" for each in result.segments or ())
    else:
        text = t5x_lite.subtitles(result, format)  # type: ignore[arg-type]
    # A file's name need not be UTF-8. In JSON, this escape reads back as the same name.
    return text.encode(errors="backslashreplace")


class OneOutput:
    """One file, or standard output, that gets the transcripts whole and in order."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._path = None if args.output in (None, "-") else path_of(args.output)
        self.formats = args.output_format or [_format_of(self._path)]
        self._has_headings = len(args.files) > 1 and self.formats == ["text"]
        if len(self.formats) > 1 or (len(args.files) > 1 and self.formats[0] in SUBTITLES):
            raise UsageError("That needs several output files. Name their folder: --output-dir.")
        if args.skip_existing:
            raise UsageError("--skip-existing goes with --output-dir.")
        _refuse_recordings([self._path], args.files)
        if output.check_destination(self._path, None) and self._path and not args.overwrite:
            raise FileError(f"{self._path} exists. Pass --overwrite to replace it.")
        self._waiting: dict[int, bytes | None] = {}
        self._next, self._has_begun = 0, False

    def wants(self, name: str) -> bool:
        return True

    def add(self, number: int, name: str, result: Result | None) -> None:
        """Takes the recordings in any order. One that failed has no result."""
        self._waiting[number] = None
        if result is not None:
            heading = f"==> {name} <==\n" if self._has_headings else ""
            data = formatted(name, result, self.formats[0])
            self._waiting[number] = heading.encode(errors="backslashreplace") + data
        while self._next in self._waiting:
            self._write(self._waiting.pop(self._next))
            self._next += 1

    def _write(self, data: bytes | None) -> None:
        if data is None:
            return
        if self._has_begun and self._has_headings:
            data = b"\n" + data
        if self._has_begun and self._path and self._path.is_file():
            _append_whole(self._path, data)
        else:
            output.write_whole(self._path, data)
        self._has_begun = True


class OutputFolder:
    """A folder that gets a file for each recording and format, as soon as that is done."""

    def __init__(self, args: argparse.Namespace) -> None:
        self._folder, self._skips = path_of(args.output_dir), args.skip_existing
        self.formats = list(dict.fromkeys(args.output_format or ["text"]))
        if STANDARD_INPUT in args.files:
            raise UsageError("Standard input has no name for --output-dir. Pass --output.")
        self._check_clashes(args.files)
        paths = [path for name in args.files for path in self._paths(name).values()]
        _refuse_recordings(paths, args.files)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise FileError(f"Cannot make the folder {self._folder}: {error.strerror}.") from None
        for path in paths:
            if output.check_destination(path, None) and not (args.overwrite or self._skips):
                raise FileError(
                    f"{path} exists. Pass --skip-existing to keep such files, or --overwrite."
                )

    def wants(self, name: str) -> bool:
        return not (self._skips and all(path.exists() for path in self._paths(name).values()))

    def add(self, number: int, name: str, result: Result | None) -> None:
        for format, path in self._paths(name).items():
            if result is not None and not (self._skips and path.exists()):
                output.write_whole(path, formatted(name, result, format))

    def _paths(self, name: str) -> dict[str, Path]:
        return {each: self._folder / (Path(name).stem + EXTENSIONS[each]) for each in self.formats}

    def _check_clashes(self, names: Sequence[str]) -> None:
        owners: dict[str, str] = {}
        for name in names:
            path = self._paths(name)[self.formats[0]]
            # Many file systems ignore case, and how an accent is encoded.
            other = owners.setdefault(unicodedata.normalize("NFC", str(path)).casefold(), name)
            if other != name:
                raise UsageError(
                    f"{other} and {name} would both be written to {path}. Rename one, or give it "
                    "another --output-dir."
                )


def _format_of(path: Path | None) -> str:
    suffix = path.suffix.lower() if path else ""
    if suffix not in _FORMATS:
        raise UsageError(
            f"A transcript cannot be a {suffix} file. End the name with one of "
            f"{', '.join(EXTENSIONS.values())}, or pass --output-format."
        )
    return _FORMATS[suffix]


def _refuse_recordings(paths: Sequence[Path | None], names: Sequence[str]) -> None:
    def identity(path: Path | None) -> tuple[int, int] | None:
        if path is None or not os.path.isfile(path):  # noqa: PTH113 (Path raises on a long name)
            return None
        return (status := path.stat()).st_dev, status.st_ino

    inputs = {identity(path_of(name)) for name in names} - {None}
    for path in paths:
        if identity(path) in inputs:
            raise FileError(f"{path} is both an input and an output. Leave it out of one.")


def _append_whole(path: Path, data: bytes) -> None:
    """Takes back a part that was written, if the disk fills or the run is interrupted."""
    size = path.stat().st_size
    try:
        with path.open("ab") as file:
            file.write(data)
    except BaseException as error:
        os.truncate(path, size)
        if isinstance(error, OSError):
            raise FileError(f"Cannot write {path}: {error.strerror}.") from error
        raise
