"""Files with one JSON object on each line, or one array of objects."""

import json
import re
from collections.abc import Iterator
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.readers.lines import Lines
from t5x_lite.readers.rows import Row, Wanted

_ADVICE = "Give one whole object on each line, or one array of objects."
_DECODER = json.JSONDecoder(strict=False)
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")


def read_json_lines(lines: Lines, name: str, wanted: Wanted) -> Iterator[Row]:
    for number, record in _records(lines, name):
        place = f"{name}, line {number}"
        if not isinstance(record, dict):
            raise InputError(f"{place}: not a JSON object. {_ADVICE}")
        if wanted.missing_from(record):
            raise wanted.not_among(record, place)
        columns = dict(zip(wanted.respell(record, place), record.values(), strict=True))
        values = {
            key: _as_text(columns.get(key), f"{place}: {key!r}", required=key in wanted.required)
            for key in wanted.names
        }
        yield Row(number, values, columns)


def _records(lines: Lines, name: str) -> Iterator[tuple[int, Any]]:
    is_first = True
    for number, line in lines:
        if is_first and line.lstrip().startswith("["):
            yield from _items(line + "".join(text for _, text in lines), name, number)
        elif line.strip():
            is_first = False
            yield number, _parse(line.strip(), name, number)


def _items(array: str, name: str, number: int) -> Iterator[tuple[int, Any]]:
    """Yields each item of an array with its first line. The array starts on line `number`."""
    start = end = 0
    for item in _parse(array, name, number):
        previous, start = start, _BEFORE_ITEM.match(array, end).end()  # type: ignore[union-attr]
        number += array.count("\n", previous, start)
        _, end = _DECODER.raw_decode(array, start)
        yield number, item


def _parse(text: str, name: str, number: int) -> Any:
    place = f"{name}, line {number}"
    try:
        value = _DECODER.decode(text)
        if "\\u" in text:
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise InputError(
            f"{name}, line {number + error.lineno - 1}: not valid JSON ({error.msg}, column "
            f"{error.colno}). {_ADVICE}"
        ) from None
    except UnicodeEncodeError:
        raise InputError(
            f"{place}: a \\u escape is half of a surrogate pair. Complete it or remove it."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{place}: a value is nested too deeply, or is too long.") from None
    return value


def _as_text(value: Any, subject: str, *, required: bool) -> str:
    if isinstance(value, str):
        return value
    if value is None and not required:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise InputError(f"{subject} is {json.dumps(value)[:40]}, which is not text. Make it a string.")
