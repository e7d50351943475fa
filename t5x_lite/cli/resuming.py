"""Finds how far an output file has got, and refuses one that does not answer this input."""

import collections
import difflib
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

from t5x_lite.base.errors import InputError
from t5x_lite.cli.inputs import Input
from t5x_lite.cli.layouts import Layout
from t5x_lite.cli.manifest import RESUME_ADVICE, Manifest, digest_line
from t5x_lite.readers import Row

_ROWS_ANSWERED_AGAIN = 8
_MIN_SIMILARITY = 0.7

logger = logging.getLogger(__name__)


class EarlierOutput:
    """The output of a run that was stopped.

    Attributes:
        layout: The layout in which it goes on.
        size: The bytes of its header and whole records. A half-written record may follow.
        rows: The number of whole records.
        answered: How many of those the model answered; the others are of blank rows.
        digest_lines: The manifest's lines for those records.
    """

    def __init__(self, path: Path, layout: Layout, manifest: Manifest, source: Input) -> None:
        """Checks each record against its row, and takes those rows from `source`."""
        self._path, self.layout, self._source = path, layout, source
        self.size = self.rows = self.answered = 0
        self.digest_lines = bytearray()
        self._recorded = manifest.check_run()
        # The last lines of plain text whose inputs the manifest does not have.
        self._unchecked: collections.deque[tuple[Row, str]] = collections.deque(
            maxlen=_ROWS_ANSWERED_AGAIN
        )
        with path.open("rb") as file:
            records = _records(file, quoted=layout.has_quoted_line_breaks)
            if layout.header:
                self._pass_header(*next(records))
            for record, is_whole in records:
                if is_whole:
                    self._pass_record(record)
                else:
                    self._check_half_record(record)

    def check_answers(
        self,
        records_for: Callable[[Sequence[Row], int], Iterator[str]],
        *,
        is_random: bool,
        is_repeatable: bool,
    ) -> None:
        """Checks plain text that has no digests, by answering its last rows again.

        `records_for` takes rows and the number answered before them. `Work` explains the rest.
        """
        if self._unchecked:
            rows, written = map(list, zip(*self._unchecked, strict=True))
            is_torn = not written[-1].endswith("\n")
            start = self.answered - len(rows) + is_torn
            # If a line was inserted just above it, the next row's answer is already written.
            if not is_torn and (following := self._source.peek()):
                rows.append(following)
            fresh = list(records_for(rows, start))
            if not is_random and (index := _first_moved(written, fresh)) is not None:
                raise self._other_row(rows[index])
            if (is_repeatable or is_torn) and not any(map(_are_similar, written, fresh)):
                raise InputError(
                    f"{self._source.place(rows[0])}: {self._path} has another answer at that "
                    f"place. {RESUME_ADVICE}"
                )
            logger.warning(
                "%s has no record of its inputs, so only its last lines were checked.", self._path
            )
        if self._recorded is None:
            logger.warning(
                "%s has no record of its settings. They are taken to be these.", self._path
            )

    def _pass_header(self, header: bytes, is_whole: bool) -> None:
        if not is_whole and self.layout.header.encode().startswith(header):
            return
        if not is_whole or (layout := self.layout.with_header(_text(header))) is None:
            raise InputError(f"{self._path} has other columns. {RESUME_ADVICE}")
        if layout.header != self.layout.header:
            logger.warning("%s keeps the columns that it began with.", self._path)
        self.layout, self.size = layout, len(header)

    def _pass_record(self, record: bytes) -> None:
        row = self._required(next(self._source.rows, None))
        is_blank = self._source.is_blank(row)
        if self.layout.has_input_columns:
            fits = self.layout.is_record_of(row, _text(record))
        else:
            self.digest_lines += digest_line(row)
            known = self._recorded.has(self.rows, row) if self._recorded else None
            if known is None and not is_blank:
                self._unchecked.append((row, _text(record)))
            is_blank_line = is_blank and self._source.is_plain_text
            fits = (not is_blank_line or not record.strip()) if known is None else known
        if not fits:
            raise self._other_row(row)
        self.size += len(record)
        self.rows += 1
        self.answered += not is_blank

    def _check_half_record(self, record: bytes) -> None:
        """Makes sure that the text which will be dropped is ours."""
        row = self._required(self._source.peek())
        if self._recorded:  # Its row may have been corrected since.
            return
        if self.layout.has_input_columns:
            start = self.layout.start(row).encode()
            if not (record.startswith(start) or start.startswith(record)):
                raise self._other_row(row)
        elif self._source.is_blank(row):
            raise self._other_row(row)
        else:
            self._unchecked.append((row, _text(record)))

    def _required(self, row: Row | None) -> Row:
        if row is None:
            raise InputError(f"{self._path} has more rows than the input. {RESUME_ADVICE}")
        return row

    def _other_row(self, row: Row) -> InputError:
        return InputError(
            f"{self._source.place(row)} is not the row that {self._path} answers at that place. "
            f"{RESUME_ADVICE}"
        )


def _records(file: BinaryIO, *, quoted: bool) -> Iterator[tuple[bytes, bool]]:
    """Yields each record, and whether it is whole. A kill can cut one at a cell's line break."""
    lines, quotes = [], 0
    for line in file:
        lines.append(line)
        quotes += line.count(b'"') if quoted else 0
        if line.endswith(b"\n") and not quotes % 2:
            yield b"".join(lines), True
            lines.clear()
    if lines:
        yield b"".join(lines), False


def _text(record: bytes) -> str:
    """Decodes a record, less any character that a kill has cut in two."""
    return record.decode(errors="ignore")


def _first_moved(written: Sequence[str], fresh: Sequence[str]) -> int | None:
    """Finds the first line that differs because answers now stand beside other rows."""
    for index, (old, new) in enumerate(zip(written, fresh, strict=False)):
        has_moved = any(_are_same(old, each) for each in fresh) or new in written
        if old.endswith("\n") and has_moved and not _are_same(old, new):
            return index
    return None


def _are_same(written: str, fresh: str) -> bool:
    try:  # A score's last digits depend on its batch.
        return math.isclose(float(written), float(fresh), rel_tol=0.02)
    except ValueError:
        return written == fresh


def _are_similar(written: str, fresh: str) -> bool:
    """Allows for another release, whose search may have chosen a few other words."""
    if fresh.startswith(written) or _are_same(written, fresh):
        return True
    words = difflib.SequenceMatcher(None, written.split(), fresh.split(), autojunk=False)
    return words.ratio() >= _MIN_SIMILARITY
