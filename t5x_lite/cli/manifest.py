"""The manifest: a hidden file beside an output, which says what run wrote it.

Its first line is a JSON object:

- "run" has that run's settings, and the output's first bytes. Those tell the output from another
  file that has since taken its name.
- "overwrite" has the settings of a run that was asked to replace the output, and has not yet
  touched it.

Plain text output does not hold its inputs, so its manifest goes on with a line for each row: the
digest of that row's input. Where those lines are missing, "run" may have "first_row", a digest of
the first row alone.
"""

import dataclasses
import json
import logging
import os
import unicodedata
from pathlib import Path
from typing import Any, Literal

from t5x_lite.base.errors import InputError
from t5x_lite.cli.settings import Settings, differences, digest
from t5x_lite.readers import Row

RESUME_ADVICE = "Resume with the same input and flags, or start again with --overwrite."

_START_BYTES = 1024
# "first_row" is of the text as its file spelled it, and a row's values are composed.
_FORMS: tuple[Literal["NFC", "NFD"], ...] = ("NFC", "NFD")

logger = logging.getLogger(__name__)


def digest_line(row: Row) -> bytes:
    """Returns a row's line in the manifest. All are of one length."""
    values = sorted((name.casefold(), text) for name, text in row.values.items() if text)
    return f"{digest(values)}\n".encode()


@dataclasses.dataclass(frozen=True)
class RecordedRows:
    """What a manifest knows of the rows that its output answers."""

    digest_lines: bytes = b""
    first_row: str | None = None

    def has(self, index: int, row: Row) -> bool | None:
        """Whether `row` is the one that was answered at `index`. None if that is not recorded."""
        line = digest_line(row)
        recorded = self.digest_lines[index * len(line) : (index + 1) * len(line)]
        if len(recorded) == len(line):
            return recorded == line
        if index == 0 and self.first_row is not None:
            texts = list(filter(None, row.values.values()))
            forms = ([unicodedata.normalize(form, text) for text in texts] for form in _FORMS)
            return any(self.first_row == digest(sorted(each)) for each in forms)
        return None


class Manifest:
    def __init__(self, output: Path, settings: Settings) -> None:
        self._output, self._settings = output, settings
        real = Path(os.path.realpath(output))
        self._path = real.parent / f".{real.name}.t5x-lite.json"
        self._is_of_this_run = False

    def note_overwrite(self) -> None:
        """Records that `--resume` with these settings is to replace the output's content."""
        if (stamp := self._stamp()) is not None:
            head, digest_lines = self._read()
            pending = {"settings": self._settings, "of": stamp}
            self._write(head | {"overwrite": pending}, digest_lines)

    def overwrite_is_pending(self) -> bool:
        noted = self._read()[0].get("overwrite")
        if noted is None or noted["of"] != self._stamp():
            return False
        return not differences(noted["settings"], self._settings)

    def note_run(self, digest_lines: bytes, data: bytes) -> None:
        """Records that this run owns the output, to which `data` is about to be appended."""
        run = {"settings": self._settings, "start": (self._start() + data)[:_START_BYTES].hex()}
        self._is_of_this_run = self._write({"run": run}, digest_lines)

    def note_row(self, row: Row) -> None:
        """Records the input of the line that is about to be appended to plain text output."""
        if self._is_of_this_run:
            with self._path.open("ab") as file:
                file.write(digest_line(row))

    def check_run(self) -> RecordedRows | None:
        """Refuses the output of a run with other settings. None if no run is recorded."""
        (head, digest_lines), start = self._read(), self._start().hex()
        if not (run := head.get("run")) or not run["start"]:
            return None
        if not (start.startswith(run["start"]) or run["start"].startswith(start)):
            return None
        if changes := differences(run["settings"], self._settings):
            raise InputError(
                f"{self._output} was written by another run: {'; '.join(changes)}. {RESUME_ADVICE}"
            )
        return RecordedRows(digest_lines, run.get("first_row"))

    def _stamp(self) -> list[int] | None:
        if not os.path.isfile(self._output):  # noqa: PTH113 (Path raises on a long name)
            return None
        status = self._output.stat()
        return [status.st_size, status.st_mtime_ns]

    def _start(self) -> bytes:
        with self._output.open("rb") as file:
            return file.read(_START_BYTES)

    def _read(self) -> tuple[dict[str, Any], bytes]:
        try:
            first_line, _, digest_lines = self._path.read_bytes().partition(b"\n")
            head = json.loads(first_line)
        except (OSError, ValueError):
            return {}, b""
        return (head, digest_lines) if isinstance(head, dict) else ({}, b"")

    def _write(self, head: dict[str, Any], digest_lines: bytes) -> bool:
        partial = self._path.with_suffix(".tmp")
        try:
            partial.write_bytes(f"{json.dumps(head)}\n".encode() + digest_lines)
            partial.replace(self._path)
        except OSError as error:
            logger.warning(
                "Cannot write %s (%s), so --resume will not know this run's settings.",
                self._path,
                error.strerror,
            )
            return False
        return True
