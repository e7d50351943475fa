"""Finds how far an output file has got, and refuses one that is not this run's."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from t5x_lite.base.errors import InputError
from t5x_lite.cli.inputs import Input
from t5x_lite.cli.layouts import Layout, TextLayout
from t5x_lite.cli.manifest import Manifest
from t5x_lite.readers import Row

_ADVICE = "Resume with the same input and flags, or start again with --overwrite."
_ROWS_ANSWERED_AGAIN = 8

logger = logging.getLogger(__name__)


class EarlierOutput:
    """An output file that has content.

    Attributes:
        size: The bytes of its header and whole records. A half-written record may follow.
        rows: The number of those records.
        answered: How many of them are not blank lines.
        first_row: The input's.
    """

    def __init__(self, path: Path, layout: Layout, manifest: Manifest, source: Input) -> None:
        """Checks each record against its row, and takes those rows from `source`."""
        self._path, self._layout, self._source = path, layout, source
        self.size = self.rows = self.answered = 0
        self.first_row = source.peek()
        self._is_recorded = manifest.check_run(self.first_row)
        self._first_answers: list[tuple[Row, bytes]] = []
        self._is_torn = False
        with path.open("rb") as file:
            self._pass_header(file)
            for record, is_whole in _records(file, quoted=layout.has_quoted_line_breaks):
                self._pass_record(record, is_whole=is_whole)

    def check_answers(
        self, answer: Callable[[Sequence[Row]], Iterator[str]], *, is_repeatable: bool
    ) -> None:
        """Without a manifest, only its answers tell plain text output from any other file."""
        if self._is_recorded:
            return
        if isinstance(self._layout, TextLayout) and self._first_answers:
            rows, records = zip(*self._first_answers, strict=True)
            is_ours = any(map(_are_alike, records, list(answer(rows))))
            if not is_ours and (is_repeatable or self._is_torn):
                raise InputError(
                    f"{self._path} does not start with this command's answers. {_ADVICE}"
                )
        logger.warning("%s has no record of its settings. They are taken to be these.", self._path)

    def _pass_header(self, file: BinaryIO) -> None:
        header = self._layout.header.encode()
        if not header.startswith(file.read(len(header))):
            raise InputError(f"{self._path} has other columns. {_ADVICE}")
        self.size = len(header) if file.tell() == len(header) else 0

    def _pass_record(self, record: bytes, *, is_whole: bool) -> None:
        row = next(self._source.rows, None) if is_whole else self._source.peek()
        if row is None:
            raise InputError(f"{self._path} has more rows than the input. {_ADVICE}")
        is_blank = self._source.is_blank(row)
        start = (self._layout.record(row, {}) if is_blank else self._layout.start(row)).encode()
        # The row of our own half-written record may have been corrected since.
        fits = record.startswith(start) or (
            not is_whole and (self._is_recorded or start.startswith(record))
        )
        if not fits:
            raise InputError(
                f"{self._source.place(row)} is not the row that {self._path} answers at that "
                f"place. {_ADVICE}"
            )
        if not is_blank and len(self._first_answers) < _ROWS_ANSWERED_AGAIN:
            self._first_answers.append((row, record))
        self._is_torn = not is_whole
        if is_whole:
            self.size += len(record)
            self.rows += 1
            self.answered += not is_blank


def _records(file: BinaryIO, *, quoted: bool) -> Iterator[tuple[bytes, bool]]:
    """Each record, and whether it is whole. One may be cut at a line break inside a cell."""
    record = b""
    for line in file:
        record += line
        if line.endswith(b"\n") and not (quoted and record.count(b'"') % 2):
            yield record, True
            record = b""
    if record:
        yield record, False


def _are_alike(written: bytes, expected: str) -> bool:
    if expected.encode().startswith(written):
        return True
    try:  # A score's last digits depend on its batch.
        return math.isclose(float(written), float(expected), rel_tol=0.02)
    except ValueError:
        return False
