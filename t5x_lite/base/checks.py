"""Checks of single arguments, with errors that name them."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.base.limits import MAX_BIAS_IDS, MAX_BIASES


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


def check_functions(name: str, value: Any) -> tuple[Callable[..., Any], ...]:
    if not isinstance(value, list | tuple) or not all(map(callable, value)):
        raise InputError(f"{name} is {value!r:.60}; give a list of functions.")
    return tuple(value)


def check_biases(name: str, value: Any) -> tuple[tuple[tuple[int, ...], float], ...]:
    """Takes both of transformers' forms: `{(5, 7): -1.0}` and `[[[5, 7], -1.0]]`."""
    pairs = list(value.items()) if isinstance(value, Mapping) else value
    for pair in pairs if isinstance(pairs, list | tuple) else [None]:
        ids, bias = pair if isinstance(pair, list | tuple) and len(pair) == 2 else (None, None)
        if not (
            isinstance(ids, list | tuple) and ids and isinstance(bias, Real) and bias < math.inf
        ):
            raise InputError(
                f"{name} is {value!r:.60}; give pairs of ids and a number, as in {{(5, 7): -1.0}}."
            )
        if len(pairs) > MAX_BIASES or len(ids) > MAX_BIAS_IDS:
            raise InputError(
                f"{name} is too large; the limit is {MAX_BIASES:,} pairs of {MAX_BIAS_IDS} ids."
            )
        for token in ids:
            check_int(f"An id in {name}", token, minimum=0)
    return tuple((tuple(map(int, ids)), float(bias)) for ids, bias in pairs)
