"""Parsers for the values of flags, so that a mistake is found before a model is loaded."""

import argparse
import math
import os
from collections.abc import Callable
from typing import TypeVar

Number = TypeVar("Number", int, float)


def text(value: str) -> str:
    try:
        # Python keeps the bytes that the locale cannot decode, as it must under LANG=C.
        return value.encode("utf-8", "surrogateescape").decode("utf-8")
    except UnicodeError:
        raise argparse.ArgumentTypeError(f"{os.fsencode(value)!r} is not UTF-8 text") from None


def delimiter(value: str) -> str:
    return "\t" if value in ("tab", r"\t") else value


def lengths(value: str) -> list[int]:
    return [positive_int(part) for part in value.split(",")]


def _number(
    kind: type[Number], description: str, allowed: Callable[[Number], bool]
) -> Callable[[str], Number]:
    def parse(value: str) -> Number:
        try:
            number = kind(value)
            if math.isfinite(number) and allowed(number):
                return number
        except (ValueError, OverflowError):
            pass
        raise argparse.ArgumentTypeError(f"must be {description}, not {value!r}")

    return parse


positive_int = _number(int, "a whole number of 1 or more", lambda number: number >= 1)
count = _number(int, "a whole number of 0 or more", lambda number: number >= 0)
finite_float = _number(float, "a finite number", lambda number: True)
positive_float = _number(float, "a number above 0", lambda number: number > 0)
non_negative_float = _number(float, "a number of 0 or more", lambda number: number >= 0)
probability = _number(float, "a number above 0 and at most 1", lambda number: 0 < number <= 1)
