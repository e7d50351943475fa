"""Files with one JSON object on each line."""

import json
from collections.abc import Iterator
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.readers.lines import Lines
from t5x_lite.readers.rows import Row, Wanted

_ADVICE = "JSON Lines has one whole object on each line; `jq -c '.[]'` converts an array."


def read_json_lines(lines: Lines, name: str, wanted: Wanted) -> Iterator[Row]:
    for number, line in lines:
        if not line.strip():
            continue
        place = f"{name}, line {number}"
        record = _parse(line.strip(), place)
        if wanted.missing_from(record):
            raise wanted.not_among(record, place)
        columns = dict(zip(wanted.respell(record, place), record.values(), strict=True))
        values = {
            key: _as_text(columns.get(key), f"{place}: {key!r}", required=key in wanted.required)
            for key in wanted.names
        }
        yield Row(number, values, columns)


def _parse(line: str, place: str) -> dict[str, Any]:
    try:
        record = json.loads(line, strict=False)
        if "\\u" in line:
            json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: not valid JSON ({error.msg}, column {error.colno}). {_ADVICE}"
        ) from None
    except UnicodeEncodeError:
        raise InputError(
            f"{place}: a \\u escape is half of a surrogate pair. Complete it or remove it."
        ) from None
    except (RecursionError, ValueError):
        raise InputError(f"{place}: a value is nested too deeply, or is too long.") from None
    if not isinstance(record, dict):
        raise InputError(f"{place}: not a JSON object. {_ADVICE}")
    return record


def _as_text(value: Any, subject: str, *, required: bool) -> str:
    if isinstance(value, str):
        return value
    if value is None and not required:
        return ""
    if isinstance(value, int | float):
        return json.dumps(value)
    raise InputError(f"{subject} is {json.dumps(value)[:40]}, which is not text. Make it a string.")
