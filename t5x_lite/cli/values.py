"""Parsers for the values of flags."""

import argparse
import contextlib
import os


def text(value: str) -> str:
    try:
        # Python keeps the bytes that the locale cannot decode, as it must under LANG=C.
        return value.encode("utf-8", "surrogateescape").decode("utf-8")
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{os.fsencode(value)!r} is not UTF-8 text") from None


def delimiter(value: str) -> str:
    return "\t" if value in ("tab", r"\t") else value


def lengths(value: str) -> list[int]:
    return [size(part) for part in value.split(",")]


def size(value: str, minimum: int = 1) -> int:
    """For the model's flags. The library would check them only once the input has been read."""
    with contextlib.suppress(ValueError):
        if int(value) >= minimum:
            return int(value)
    raise argparse.ArgumentTypeError(f"must be a whole number of {minimum} or more, not {value!r}")


def size_or_zero(value: str) -> int:
    return size(value, minimum=0)
