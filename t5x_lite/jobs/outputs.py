"""Writes a job's files, so that none is ever left half-written."""

import contextlib
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from t5x_lite.base.checks import check_path
from t5x_lite.base.errors import FileError, InputError


def checked_folder(macro: str, path: Any) -> Path:
    """Checks that a folder can be written or made, and returns it without making it."""
    if "://" in check_path(macro, path):
        raise InputError(f"{macro} is {path!r}; give a folder on a local or mounted disk.")
    folder = Path(path).expanduser().resolve()
    nearest = next(filter(os.path.exists, (folder, *folder.parents)))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise FileError(f"{macro} is {path}, but {nearest} is not a folder that can be written.")
    return folder


def made(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(f"The folder {folder} cannot be made ({error.strerror}).") from None
    return folder


def content_of(path: Path) -> bytes:
    """Returns the file's bytes, or none if it does not exist."""
    return path.read_bytes() if path.is_file() else b""


def write_keeping_earlier(path: Path, content: bytes) -> None:
    """Writes a file. If it exists with other content, that is kept as `NAME-earlier-<hash>`."""
    earlier = content_of(path)
    if earlier not in (b"", content):
        digest = hashlib.sha256(earlier).hexdigest()[:8]
        write(path.with_stem(f"{path.stem}-earlier-{digest}"), earlier)
    write(path, content)


def write(path: Path, content: bytes) -> None:
    with written_whole(path) as file:
        file.write(content)


@contextlib.contextmanager
def written_whole(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file, and renames it to `path` once it is complete."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise FileError(f"{path} cannot be written ({error.strerror}).") from None
    finally:
        partial.unlink(missing_ok=True)
