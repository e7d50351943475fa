"""The output file: never replaced unasked, written one whole record at a time, resumable."""

import contextlib
import os
import stat
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from t5x_lite.base.errors import FileError, InputError
from t5x_lite.cli.inputs import Input
from t5x_lite.cli.layouts import Answer, Layout
from t5x_lite.readers import Row

_RESUME_ADVICE = "Resume with the same input and flags, or start again with --overwrite."


class Output(contextlib.AbstractContextManager["Output"]):
    """Touches the file only when there is something to write, so a failed start costs nothing."""

    def __init__(self, path: Path | None, layout: Layout) -> None:
        self._path, self._layout = path, layout
        self._file: BinaryIO | None = None
        self._size = 0
        self._size_when_checked = 0

    def check(self, source: Input, *, may_exist: bool) -> None:
        """Refuses, before any work, a file that could not or should not be written."""
        status = self._status()
        if status and stat.S_ISREG(status.st_mode):
            if source.status and os.path.samestat(status, source.status):
                raise FileError("The output is the input file. Choose another --output.")
            self._size_when_checked = status.st_size
        if self._path is None:
            return
        if self._path.is_dir():
            raise FileError(f"{self._path} is a folder. Give --output a file's name.")
        if not self._path.parent.is_dir():
            raise FileError(f"Cannot write {self._path}: there is no folder {self._path.parent}.")
        if not os.access(self._path if status else self._path.parent, os.W_OK):
            raise FileError(f"Cannot write {self._path}: permission denied.")
        if self._size_when_checked and not may_exist:
            raise FileError(
                f"{self._path} exists. Pass --resume to finish it, or --overwrite to replace it."
            )

    def resume(self, source: Input) -> Iterator[Row]:
        """Consumes and yields the rows that the file already answers, checking each."""
        if self._path is None or not self._size_when_checked:
            return
        with self._path.open("rb") as file:
            records = _whole_records(file, quoted=self._layout.has_quoted_line_breaks)
            if header := self._layout.header.encode():
                if not header.startswith(file.read(len(header))):
                    raise InputError(f"{self._path} has other columns. {_RESUME_ADVICE}")
                self._size = len(header) if file.tell() == len(header) else 0
            for record in records:
                row = next(source.rows, None)
                if row is None:
                    raise InputError(f"{self._path} has more rows than the input. {_RESUME_ADVICE}")
                if not self._answers(record, row, is_blank=source.is_blank(row)):
                    raise InputError(
                        f"{source.place(row)} is not the row that {self._path} answers at that "
                        f"place. {_RESUME_ADVICE}"
                    )
                self._size += len(record)
                yield row

    def write(self, row: Row, answer: Answer) -> None:
        self._append(self._layout.record(row, answer))

    def finish(self) -> None:
        """Makes sure of the file and its header, even if there were no rows."""
        self._append("")

    def __exit__(self, *exception: object) -> None:
        if self._path and self._file:
            with contextlib.suppress(OSError):  # All is flushed, or has failed and been reported.
                self._file.close()

    def _status(self) -> os.stat_result | None:
        with contextlib.suppress(OSError):
            return self._path.stat() if self._path else os.fstat(sys.stdout.fileno())
        return None

    def _answers(self, record: bytes, row: Row, *, is_blank: bool) -> bool:
        if is_blank:
            return record == self._layout.record(row, {}).encode()
        return record.startswith(self._layout.start(row).encode())

    def _append(self, text: str) -> None:
        data = (text if self._size else self._layout.header + text).encode()
        try:
            if self._file is None:
                self._file = self._path.open("ab") if self._path else sys.stdout.buffer
                self._keep_only_own_records(self._file, self._size_when_checked)
            else:
                self._keep_only_own_records(self._file, self._size)
            self._file.write(data)
            self._file.flush()
        except (BrokenPipeError, FileError):
            raise
        except OSError as error:
            name = self._path or "standard output"
            raise FileError(f"Cannot write {name}: {error.strerror}.") from error
        self._size += len(data)

    def _keep_only_own_records(self, file: BinaryIO, expected_size: int) -> None:
        """Cuts off a torn record or an old run's, unless another run is writing here too."""
        if self._path is None or not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
            return
        if status.st_size != expected_size:
            raise FileError(f"Another program is writing to {self._path}. Let it finish first.")
        if status.st_size != self._size:
            file.truncate(self._size)


def _whole_records(file: BinaryIO, *, quoted: bool) -> Iterator[bytes]:
    """Leaves out a last record that was cut short, even at a line break inside a cell."""
    record = b""
    for line in file:
        record += line
        if line.endswith(b"\n") and not (quoted and record.count(b'"') % 2):
            yield record
            record = b""
