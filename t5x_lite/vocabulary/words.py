"""Where words start and end, in text and in the bytes of tokens.

A word is a run of letters, digits and marks. Anything else breaks one, and so does each character
of a script that is written without spaces.
"""

import functools

import numpy as np
import regex

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー]"
_LETTER = rf"[\w--{_UNSPACED}]"

UNSPACED = regex.compile(_UNSPACED)
LETTER = regex.compile(_LETTER, regex.V1)
WORD = regex.compile(rf"{_LETTER}+|\S\p{{M}}*", regex.V1)
"""A word, or one character of any other kind but white space."""

CONTINUATION_BYTES = slice(0x80, 0xC0)
_OTHER_LETTER, _OTHER_BREAK = 0xFE, 0xFF  # UTF-8 has neither byte.

BREAKS = np.array([byte < 0x80 and not LETTER.match(chr(byte)) for byte in range(256)])
"""Whether a character that starts with each byte breaks a word, as most of those do."""
BREAKS[[0xC2, *range(0xE2, 0xEA), 0xEF, 0xF0, _OTHER_BREAK]] = True


def classified(data: bytes) -> bytes:
    """`data` with another first byte in each whole character that `BREAKS` would be wrong about."""
    if data.isascii():
        return data
    return b"".join(map(_classified_character, data.decode(errors="surrogateescape")))


@functools.lru_cache(maxsize=2**16)
def _classified_character(character: str) -> bytes:
    data, breaks = character.encode(errors="surrogateescape"), not LETTER.match(character)
    if len(data) == 1 or BREAKS[data[0]] == breaks:
        return data
    return bytes([_OTHER_BREAK if breaks else _OTHER_LETTER]) + data[1:]
