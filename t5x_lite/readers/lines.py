"""Bytes to numbered lines of text."""

import io
import logging
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from t5x_lite.base.errors import FileError, InputError

Source = str | os.PathLike[str]
Lines = Iterator[tuple[int, str]]

STANDARD_INPUT = "-"
MAX_LINE_CHARACTERS = 1 << 24

_BLOCK_BYTES = 1 << 16
_MAX_SAMPLE_BYTES = 1 << 26
_UNDECODED = re.compile("[\ud800-\udfff]")
_ENCODING_ADVICE = (
    "Save the file as UTF-8 text or CSV, or name its encoding, "
    "such as --encoding cp1251 or --encoding utf-16-le."
)

logger = logging.getLogger(__name__)


def name_of(source: Source) -> str:
    return "standard input" if source == STANDARD_INPUT else os.fspath(source)


def path_of(source: Source) -> Path:
    """`Path.expanduser` would raise on a name such as `~draft.csv`."""
    return Path(os.path.expanduser(source))  # noqa: PTH111


def read_text(source: Source) -> str:
    """Reads a whole file, decoded as `read_rows` decodes it. No flag names its encoding."""
    lines = read_lines(source, advice="Save the file as UTF-8 text.")
    return "".join(line for _, line in refuse_fence(lines, name_of(source)))


def refuse_fence(lines: Lines, name: str) -> Lines:
    """Names what a file that was copied from a chat or a README may start with."""
    for number, line in lines:
        if number == 1 and line.startswith("```"):
            raise InputError(f"{name}, line 1: a Markdown code fence. Remove both lines of ```.")
        yield number, line


def read_lines(
    source: Source,
    *,
    encoding: str | None = None,
    any_line_end: bool = True,
    advice: str = _ENCODING_ADVICE,
) -> Lines:
    """Yields each line with its number, as soon as it has arrived.

    Without `any_line_end`, a stray carriage return in a file of line feeds ends no line, so the
    numbers are those of `wc` and `paste`. `advice` ends a message about the encoding.
    """
    name = name_of(source)
    try:
        with _open(source) as file:
            has_line_feeds = b"\n" in file.peek()
            with io.TextIOWrapper(
                file,
                encoding=encoding or _encoding_of(_sample(file), name, advice),
                errors="surrogateescape",  # Lets the error name the line of a bad byte.
                newline="\n" if has_line_feeds and not any_line_end else None,
            ) as text:
                yield from _checked_lines(text, name, advice)
    except LookupError:
        raise InputError(f"{encoding!r} is not an encoding. Try utf-8 or cp1252.") from None
    except OSError as error:
        raise FileError(f"Cannot read {name}: {error.strerror or error}.") from error


def _open(source: Source) -> io.BufferedReader:
    if source == STANDARD_INPUT:
        return open(sys.stdin.fileno(), "rb", _BLOCK_BYTES, closefd=False)  # type: ignore[return-value]
    return path_of(source).open("rb", _BLOCK_BYTES)  # type: ignore[return-value]


def _sample(file: io.BufferedReader) -> bytes:
    """All of a file. Of a pipe or a very large file, the whole lines of the first block."""
    if not file.seekable() or os.fstat(file.fileno()).st_size > _MAX_SAMPLE_BYTES:
        return file.peek().rpartition(b"\n")[0]
    start, sample = file.tell(), file.read(_MAX_SAMPLE_BYTES)
    file.seek(start)
    return sample


def _encoding_of(sample: bytes, name: str, advice: str) -> str:
    """That of the byte-order mark, or else the first of ours in which `sample` is valid.

    Detectors that go by statistics take some valid UTF-8, such as "✓ yes", for Windows-1252.
    """
    from bs4 import UnicodeDammit

    found = UnicodeDammit(sample, user_encodings=["utf-8", "windows-1252"]).original_encoding
    if found and not found.startswith("utf-"):
        logger.warning("%s is not UTF-8, and is read as %s. Not right? %s", name, found, advice)
    return found or "utf-8"


def _checked_lines(text: io.TextIOWrapper, name: str, advice: str) -> Lines:
    number = 1
    try:
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            if len(line) > MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{name}, line {number}: longer than the limit of "
                    f"{MAX_LINE_CHARACTERS:,} characters. Split it."
                )
            if "\0" in line:
                raise InputError(
                    f"{name}, line {number}: holds a NUL character. Remove it, unless the file "
                    f"is not text, or is UTF-16 with no byte-order mark. {advice}"
                )
            if bad := _UNDECODED.search(line):
                raise InputError(
                    f"{name}, line {number}: the byte 0x{ord(bad[0]) & 0xFF:02X} is not "
                    f"{text.encoding} text. {advice}"
                )
            # Files joined with `cat` have byte-order marks further down too.
            yield number, line.removeprefix("\ufeff")
            number += 1
    except UnicodeError:
        raise InputError(
            f"{name}, line {number} or soon after: not {text.encoding} text. {advice}"
        ) from None
