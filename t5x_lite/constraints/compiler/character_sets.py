"""Computes the code points of regex classes and of case variants, with `re` and `regex`."""

import functools
import re
import unicodedata
from typing import Any

import numpy as np

from t5x_lite.constraints.compiler import expressions as ex


def _code_points(count: int = ex.LAST_CODE_POINT + 1) -> str:
    return np.arange(count, dtype="<u4").tobytes().decode("utf-32-le", errors="surrogatepass")


def _runs(compiled: Any, characters: str) -> ex.Ranges:
    return ex.merged((run.start(), run.end() - 1) for run in compiled.finditer(characters))


@functools.cache
def python_class(letter: str, *, ascii_only: bool = False) -> ex.Ranges:
    r"""Returns what `\d`, `\w` or `\s` matches in `re`."""
    if ascii_only:
        return _runs(re.compile(rf"\{letter}+", re.ASCII), _code_points(128))
    return _runs(re.compile(rf"\{letter}+"), _code_points())


def ecma_class(letter: str) -> ex.Ranges:
    r"""Returns what `\d`, `\w` or `\s` matches in ECMA-262."""
    if letter == "s":
        return extended_class(r"[\t-\r\p{Zs}\u2028\u2029\ufeff]")
    return python_class(letter, ascii_only=True)


@functools.cache
def widest_class(letter: str) -> ex.Ranges:
    r"""Returns what `\d`, `\w` or `\s` matches in any of Python, Rust and JavaScript."""
    return ex.merged(python_class(letter) + ecma_class(letter) + extended_class(rf"\{letter}"))


@functools.lru_cache(maxsize=256)
def extended_class(text: str) -> ex.Ranges:
    r"""A set that `re` lacks, such as `\p{Lu}`, `[[:alpha:]]` or `[a-z&&[^aeiou]]`.

    Raises:
        ValueError: There is no such set.
    """
    import regex

    try:
        compiled = regex.compile(f"{text}+", regex.V1 | (regex.ASCII if "[:" in text else 0))
    except regex.error:
        raise ValueError(f"{text} is not a known set of characters") from None
    return _runs(compiled, _code_points())


@functools.cache
def assigned() -> ex.Ranges:
    """The characters of Python's Unicode version. Validators disagree about newer ones."""
    kinds = map(unicodedata.category, _code_points(0x40000))
    return _runs(re.compile("y+"), "".join("n" if kind == "Cn" else "y" for kind in kinds))


@functools.cache
def _cased_characters() -> str:
    # No script past the first two planes has case.
    return "".join(c for c in _code_points(0x20000) if c.lower() != c.upper())


@functools.lru_cache(maxsize=1024)
def with_other_cases(ranges: ex.Ranges, *, ascii_only: bool) -> ex.Ranges:
    """Returns `ranges`, with what they also match under `re.IGNORECASE`."""
    if not ranges:
        return ranges
    members = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
    flags = re.IGNORECASE | (re.ASCII if ascii_only else re.UNICODE)
    return ex.merged(ranges + ex.ranges_of(re.findall(f"[{members}]", _cased_characters(), flags)))
