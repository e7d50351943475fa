"""Turns a file's bytes into numbered lines.

A file is UTF-8, unless its byte-order mark or the user says otherwise. No encoding is guessed: a
short file is valid in many 8-bit encodings, and a wrong guess garbles it with no error.
"""

import codecs
import dataclasses
import io
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import webencodings

from t5x_lite.base.errors import FileError, InputError

FilePath = str | os.PathLike[str]
Lines = Iterator[tuple[int, str]]

STANDARD_INPUT = "-"
MAX_LINE_CHARACTERS = 1 << 24

_BLOCK_BYTES = 1 << 16
# A byte that cannot be decoded becomes a lone surrogate, so that the error can name its line.
_MARK_BAD_BYTE = "t5x_lite.mark_bad_byte"
_BAD_BYTE = re.compile("[\ud800-\udfff]")


def _mark_bad_byte(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    return chr(0xDC00 + error.object[error.start]), error.end


codecs.register_error(_MARK_BAD_BYTE, _mark_bad_byte)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """What the user said about a file's encoding, and how they can say it.

    Attributes:
        encoding: One of Python's codecs. None is UTF-8. A byte-order mark overrides it.
        option: What the user types before an encoding's name, such as "--encoding ". None if no
            option applies to this file.
    """

    encoding: str | None = None
    option: str | None = None


UTF_8 = Decoding()


def name_of(path: FilePath) -> str:
    """Returns what messages call a file."""
    return "standard input" if path == STANDARD_INPUT else os.fspath(path)


def path_of(path: FilePath) -> Path:
    """Expands `~`. `Path.expanduser` would raise on a name such as `~draft.csv`."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def read_text(path: FilePath, decoding: Decoding = UTF_8) -> str:
    """Reads a whole file. Every line end becomes a line feed."""
    return "".join(line for _, line in refuse_fence(read_lines(path, decoding), name_of(path)))


def read_bytes(path: FilePath) -> bytes:
    try:
        with _open(path) as file:
            return file.read()
    except OSError as error:
        raise FileError(f"Cannot read {name_of(path)}: {error.strerror or error}.") from error


def decode(data: bytes, name: str, decoding: Decoding = UTF_8) -> tuple[str, str]:
    """Returns a file's text with its own line ends and byte-order mark, and its encoding."""
    try:
        text, encoding = webencodings.decode(data, _codec(decoding.encoding), _MARK_BAD_BYTE)
    except UnicodeError as error:
        raise InputError(f"{name}, line 1: {error}. Save it as UTF-8.") from None
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if problem := _problem_in(line, encoding.name, decoding.option):
            raise InputError(f"{name}, line {number}: {problem}")
    has_mark = data.startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    return "\ufeff" * has_mark + text, encoding.codec_info.name


def refuse_fence(lines: Lines, name: str) -> Lines:
    """Refuses a file that was copied from a chat or a README with its code fence."""
    for number, line in lines:
        if number == 1 and line.startswith("```"):
            raise InputError(f"{name}, line 1: a Markdown code fence. Remove both lines of ```.")
        yield number, line


def read_lines(path: FilePath, decoding: Decoding = UTF_8, *, any_line_end: bool = True) -> Lines:
    """Yields each line with its number, as soon as it has arrived.

    Without `any_line_end`, a stray carriage return in a file of line feeds ends no line, so the
    numbers are those of `wc` and `paste`.
    """
    name, number = name_of(path), 0
    decoder = webencodings.IncrementalDecoder(_codec(decoding.encoding), _MARK_BAD_BYTE)
    try:
        with _open(path) as file:
            lines = _split(_decoded(file, decoder), any_line_end=any_line_end)
            for number, line in enumerate(lines, 1):
                if problem := _problem_in(line, decoder.encoding.name, decoding.option):
                    raise InputError(f"{name}, line {number}: {problem}")
                # Files joined with `cat` have byte-order marks further down too.
                yield number, line.removeprefix("\ufeff")
    except UnicodeError as error:  # Python's "utf-16" raises this if there is no byte-order mark.
        raise InputError(f"{name}, line {number + 1}: {error}. Save it as UTF-8.") from None
    except OSError as error:
        raise FileError(f"Cannot read {name}: {error.strerror or error}.") from error


def _codec(name: str | None) -> webencodings.Encoding:
    name = name or "utf-8"
    try:
        "a".encode(name)  # This refuses codecs that are not for text, such as "hex".
    except (LookupError, ValueError):
        raise InputError(f"{name!r} is not an encoding. Try utf-8 or cp1252.") from None
    return webencodings.Encoding(name, codecs.lookup(name))


def _open(path: FilePath) -> io.BufferedReader:
    if path == STANDARD_INPUT:
        return open(sys.stdin.fileno(), "rb", closefd=False)
    return path_of(path).open("rb")


def _decoded(file: io.BufferedReader, decoder: webencodings.IncrementalDecoder) -> Iterator[str]:
    while block := file.read1(_BLOCK_BYTES):
        # The decoder waits for three bytes, in case of a mark, but a typed line may be shorter.
        is_short_line = decoder.encoding is None and len(block) < 3 and block.endswith(b"\n")
        if text := decoder.decode(block, final=is_short_line):
            yield text
    yield decoder.decode(b"", final=True)


def _split(blocks: Iterator[str], *, any_line_end: bool) -> Iterator[str]:
    """Yields lines with their line feeds. Stops early in a line that is over the limit."""
    first = next(blocks)
    blocks = itertools.chain([first], blocks)
    if any_line_end or "\n" not in first:
        blocks = _with_line_feeds(blocks)
    pieces: list[str] = []
    length = 0
    for block in blocks:
        *ended, rest = block.split("\n")
        for piece in ended:
            yield "".join([*pieces, piece, "\n"])
            pieces, length = [], 0
        pieces.append(rest)
        if (length := length + len(rest)) > MAX_LINE_CHARACTERS:
            break
    if length:
        yield "".join(pieces)


def _with_line_feeds(blocks: Iterator[str]) -> Iterator[str]:
    translator = io.IncrementalNewlineDecoder(None, translate=True)
    yield from map(translator.decode, blocks)
    yield translator.decode("", final=True)


def _problem_in(line: str, encoding: str, option: str | None) -> str | None:
    if len(line) > MAX_LINE_CHARACTERS:
        return f"longer than the limit of {MAX_LINE_CHARACTERS:,} characters. Split it."
    if "\0" in line:
        other = f", or if it is UTF-16 with no byte-order mark, pass {option}utf-16-le"
        return f"holds a NUL character. Save the file as UTF-8 text{other if option else ''}."
    if bad := _BAD_BYTE.search(line):
        other = (
            f" Or name its encoding: Excel most likely needs {option}cp1252 (cp1250 for Central "
            "European languages, cp1251 for Cyrillic, cp932 for Japanese, gbk for Chinese)."
        )
        return (
            f"the byte 0x{ord(bad[0]) & 0xFF:02X} is not {encoding} text. Correct it if it is "
            f"damaged, or save the file as UTF-8.{other if option else ''}"
        )
    return None
