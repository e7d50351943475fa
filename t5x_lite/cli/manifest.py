"""The hidden file beside an output, which says what run wrote it.

Its "run" has that run's settings, and the output's first bytes, so that it is not believed of
another file of the same name. Its "overwrite" has the settings of a run that was asked to replace
the output, and has not yet touched it.
"""

import json
import logging
import os
from pathlib import Path
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.cli.settings import Settings, differences, digest
from t5x_lite.readers import Row

_START_BYTES = 1024

logger = logging.getLogger(__name__)


class Manifest:
    def __init__(self, output: Path, settings: Settings) -> None:
        self._output, self._settings = output, settings
        real = Path(os.path.realpath(output))
        self._path = real.parent / f".{real.name}.t5x-lite.json"

    def note_overwrite(self) -> None:
        """From here on, `--resume` with these settings replaces the present content."""
        if (stamp := self._stamp()) is not None:
            self._write(self._read() | {"overwrite": {"settings": self._settings, "of": stamp}})

    def overwrite_is_pending(self) -> bool:
        noted = self._read().get("overwrite")
        if noted is None or noted["of"] != self._stamp():
            return False
        return not differences(noted["settings"], self._settings)

    def note_run(self, first_row: Row | None, data: bytes) -> None:
        """Records that this run owns the output, to which `data` is about to be appended."""
        start = (self._start() + data)[:_START_BYTES].hex()
        run = {"settings": self._settings, "first_row": _digest_of(first_row), "start": start}
        self._write({"run": run})

    def check_run(self, first_row: Row | None) -> bool:
        """Refuses the output of another run. False if there is no record of what wrote it."""
        run, start = self._read().get("run"), self._start().hex()
        if not run or not run["start"]:
            return False
        if not (start.startswith(run["start"]) or run["start"].startswith(start)):
            return False
        changes = differences(run["settings"], self._settings)
        if not changes and run["first_row"] not in (None, _digest_of(first_row)):
            changes = ["the input began with another row"]
        if changes:
            raise InputError(
                f"{self._output} was written by another run: {'; '.join(changes)}. Resume with "
                "the same input and flags, or start again with --overwrite."
            )
        return True

    def _stamp(self) -> list[int] | None:
        if not os.path.isfile(self._output):  # noqa: PTH113 (Path raises on a long name)
            return None
        status = self._output.stat()
        return [status.st_size, status.st_mtime_ns]

    def _start(self) -> bytes:
        with self._output.open("rb") as file:
            return file.read(_START_BYTES)

    def _read(self) -> dict[str, Any]:
        try:
            content = json.loads(self._path.read_bytes())
        except (OSError, ValueError):
            return {}
        return content if isinstance(content, dict) else {}

    def _write(self, content: dict[str, Any]) -> None:
        partial = self._path.with_suffix(".tmp")
        try:
            partial.write_text(json.dumps(content) + "\n", encoding="ascii")
            partial.replace(self._path)
        except OSError as error:
            logger.warning(
                "Cannot write %s (%s), so --resume will not know this run's settings.",
                self._path,
                error.strerror,
            )


def _digest_of(row: Row | None) -> str | None:
    return None if row is None else digest(sorted(filter(None, row.values.values())))
