"""Checks of single arguments, with errors that name them."""

import math
import os
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any

from t5x_lite.base.errors import InputError


def check_int(name: str, value: Any, *, minimum: int, maximum: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or value < minimum:
        raise InputError(f"{name} is {value!r}; give a whole number from {minimum} up.")
    if int(value) > maximum:
        raise InputError(f"{name} is {value!r}; the limit is {maximum:,}.")
    return int(value)


def check_optional_int(name: str, value: Any, *, minimum: int) -> None:
    if value is not None:
        check_int(name, value, minimum=minimum)


def check_float(name: str, value: Any, *, minimum: float, maximum: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not math.isfinite(value):
        raise InputError(f"{name} is {value!r}; give a finite number.")
    if not minimum <= float(value) <= maximum:
        end = "up" if maximum == math.inf else f"to {maximum:g}"
        raise InputError(f"{name} is {value!r}; give a number from {minimum:g} {end}.")
    return float(value)


def check_flag(name: str, value: Any) -> bool:
    if value not in (True, False):
        raise InputError(f"{name} is {value!r}; give True or False.")
    return bool(value)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> Any:
    if value not in choices:
        raise InputError(f"{name} is {value!r}; choose from {', '.join(map(str, choices))}.")
    return value


def check_path(name: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise InputError(f"{name} is {value!r}; give one path, as a string.")
    return os.fspath(value)
