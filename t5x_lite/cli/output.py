"""The output file: never replaced unasked, written whole or one whole record at a time."""

import contextlib
import os
import shutil
import stat
import sys
import tempfile
from pathlib import Path
from typing import BinaryIO, NoReturn

from t5x_lite.base.errors import FileError
from t5x_lite.cli.inputs import Input
from t5x_lite.cli.layouts import Answer, Layout
from t5x_lite.cli.manifest import Manifest
from t5x_lite.cli.resuming import EarlierOutput
from t5x_lite.readers import Row


def check_destination(path: Path | None, input_status: os.stat_result | None) -> int:
    """Refuses an output that is the input or cannot be written. Returns the size that it has."""
    if path is None and sys.stdout is None:
        raise FileError("Standard output is closed. Give an --output file.")
    status, size = None, 0
    with contextlib.suppress(OSError):
        status = path.stat() if path else os.fstat(sys.stdout.fileno())
    if status and stat.S_ISREG(status.st_mode):
        if input_status and os.path.samestat(status, input_status):
            raise FileError("The output is the input file. Choose another --output.")
        size = status.st_size
    if path is None:
        return size
    if path.is_dir():
        raise FileError(f"{path} is a folder. Give --output a file's name.")
    if not path.parent.is_dir():
        raise FileError(f"Cannot write {path}: there is no folder {path.parent}.")
    if not os.access(path if status else path.parent, os.W_OK):
        raise FileError(f"Cannot write {path}: permission denied.")
    return size


def write_whole(path: Path | None, data: bytes) -> None:
    """Writes a file that is of no use in part. If that fails, any old one stays as it was."""
    try:
        if path is None:
            sys.stdout.buffer.write(data)
            sys.stdout.buffer.flush()
        elif path.exists() and not path.is_file():  # A pipe or a device.
            path.write_bytes(data)
        else:
            with tempfile.TemporaryDirectory(prefix=".", dir=path.resolve().parent) as folder:
                (partial := Path(folder, path.name)).write_bytes(data)
                if path.exists():
                    shutil.copymode(path, partial)
                partial.replace(path.resolve())
    except OSError as error:
        _write_failed(path, error)


def _write_failed(path: Path | None, error: OSError) -> NoReturn:
    if path is None:
        # Otherwise Python meets the same error when it flushes at exit, and prints that.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    if isinstance(error, BrokenPipeError):
        raise error
    raise FileError(f"Cannot write {path or 'standard output'}: {error.strerror}.") from error


class Output(contextlib.AbstractContextManager["Output"]):
    """Writes records. It opens the file at the first one, so a failed start changes nothing."""

    def __init__(self, path: Path | None, layout: Layout, manifest: Manifest | None) -> None:
        self._path, self._layout, self._manifest = path, layout, manifest
        self._file: BinaryIO | None = None
        self._kept_digest_lines = b""
        self._size = 0
        self._size_when_checked = 0

    def check(self, source: Input, *, may_exist: bool) -> None:
        """Refuses, before any work, a file that could not or should not be written."""
        self._size_when_checked = check_destination(self._path, source.status)
        if self._path and self._size_when_checked and not may_exist:
            raise FileError(
                f"{self._path} exists. Pass --resume to finish it, or --overwrite to replace it."
            )

    def resume(self, source: Input) -> EarlierOutput | None:
        """Skips the rows that the file already answers. Returns None if it is to start afresh."""
        if self._path is None or self._manifest is None or not self._size_when_checked:
            return None
        if self._manifest.overwrite_is_pending():
            return None
        earlier = EarlierOutput(self._path, self._layout, self._manifest, source)
        self._size, self._layout = earlier.size, earlier.layout
        self._kept_digest_lines = bytes(earlier.digest_lines)
        return earlier

    def write(self, row: Row, answer: Answer) -> None:
        self._append(self._layout.record(row, answer), row)

    def finish(self) -> None:
        """Creates the file and its header, if no row has."""
        self._append("")

    def __exit__(self, *exception: object) -> None:
        if self._path and self._file:
            with contextlib.suppress(OSError):  # All is flushed, or has failed and been reported.
                self._file.close()

    def _append(self, text: str, row: Row | None = None) -> None:
        data = (text if self._size else self._layout.header + text).encode()
        try:
            if self._file is None:
                self._file = self._path.open("ab") if self._path else sys.stdout.buffer
                self._take_over(self._file, data)
            elif self._is_regular(self._file):
                self._check_size(self._file, self._size)
            if row and self._manifest and not self._layout.has_input_columns:
                self._manifest.note_row(row)
            self._file.write(data)
            self._file.flush()
        except FileError:
            raise
        except OSError as error:
            _write_failed(self._path, error)
        self._size += len(data)

    def _take_over(self, file: BinaryIO, data: bytes) -> None:
        """Cuts off a half-written record, or all of an old run's records.

        The manifest is written after the cut and before the data, so that it never claims old rows.
        """
        if self._manifest and self._is_regular(file):
            self._check_size(file, self._size_when_checked)
            if self._size != self._size_when_checked:
                file.truncate(self._size)
            self._manifest.note_run(self._kept_digest_lines, data)

    def _is_regular(self, file: BinaryIO) -> bool:
        return self._path is not None and stat.S_ISREG(os.fstat(file.fileno()).st_mode)

    def _check_size(self, file: BinaryIO, expected: int) -> None:
        if os.fstat(file.fileno()).st_size != expected:
            raise FileError(f"Another program is writing to {self._path}. Let it finish first.")
