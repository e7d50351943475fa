"""Patterns for the dates, times and durations that one of Pydantic's core schemas allows."""

import collections
import datetime as dt
import operator
import time
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from t5x_lite.constraints.compiler.schema import formats

_TESTS = {"gt": operator.gt, "ge": operator.ge, "lt": operator.lt, "le": operator.le}
_UNITS = {"P{}D": 86_400, "PT{}H": 3_600, "PT{}M": 60, "PT{}S": 1}
_MOST_SECONDS = 999_999_999
_LEAP_DAYS = [dt.date(year, 2, 29) for year in range(1904, 2100, 4)]


def has_bounds(schema: Mapping[str, Any]) -> bool:
    return any(schema.get(key) is not None for key in (*_TESTS, "now_op"))


def date_pattern(schema: Mapping[str, Any]) -> str:
    """Returns a pattern for a date or a datetime, on days that are wholly within the bounds."""
    if not has_bounds(schema):
        return formats.DATE
    first, last = 1, dt.date.max.toordinal()
    for key, bound in _bounds(schema).items():
        days = [bound.toordinal()]
        if getattr(bound, "tzinfo", None):  # A naive value is compared with the bound's own clock.
            days.append(bound.astimezone(dt.UTC).toordinal())
        is_open = key in ("gt", "lt")
        if isinstance(bound, dt.datetime):
            is_open = key != "ge" or bound.time() != dt.time() or bool(bound.utcoffset())
        first = max(first, max(days) + is_open) if key[0] == "g" else first
        last = min(last, min(days) - is_open) if key[0] == "l" else last
    # Two days cover every time zone.
    today = dt.date.fromtimestamp(time.time()).toordinal()
    first = max(first, today + 2) if schema.get("now_op") == "future" else first
    last = min(last, today - 2) if schema.get("now_op") == "past" else last
    if first > last:
        return _any_of([])
    low, high = dt.date.fromordinal(first), dt.date.fromordinal(last)
    edges = {*range(first, min(first + 366, last + 1)), *range(max(last - 366, first), last + 1)}
    listed = [day for day in map(dt.date.fromordinal, edges) if day.year in (low.year, high.year)]
    listed += [day for day in _LEAP_DAYS if low.year < day.year < high.year]
    ways = list(_grouped((day.isoformat()[:-2], day.day) for day in sorted(listed)))
    return _any_of([*ways, f"{_numerals(low.year + 1, high.year - 1, 4)}-{formats.DAY}"])


def datetime_pattern(schema: Mapping[str, Any]) -> str:
    return f"{date_pattern(schema)}T{formats.CLOCK}{formats.SECONDS}{_zone(schema)}"


def time_pattern(schema: Mapping[str, Any]) -> str:
    """Returns a pattern for a time: a minute that is wholly within the bounds, or a bound."""
    if not has_bounds(schema):
        return formats.CLOCK + formats.SECONDS + _zone(schema)
    bounds = _bounds(schema)
    if any(bound.utcoffset() for bound in bounds.values()):
        return _any_of([])

    def fits(value: dt.time) -> bool:
        return all(_TESTS[key](value, bound.replace(tzinfo=None)) for key, bound in bounds.items())

    minutes = [dt.time(hour, minute) for hour in range(24) for minute in range(60)]
    whole = [m for m in minutes if fits(m) and fits(m.replace(second=59, microsecond=999_999))]
    ways = [way + formats.SECONDS for way in _grouped((f"{m:%H}:", m.minute) for m in whole)]
    exact = [bound.replace(tzinfo=None, microsecond=0) for bound in bounds.values()]
    return _any_of([*ways, *(value.isoformat() for value in exact if fits(value))]) + _zone(schema)


def duration_pattern(schema: Mapping[str, Any]) -> str:
    """Returns a pattern for a duration. With bounds, it is a whole number of one unit."""
    if not has_bounds(schema):
        return formats.PATTERNS["duration"]
    low, high, second = -_MOST_SECONDS, _MOST_SECONDS, dt.timedelta(seconds=1)
    for key, bound in _bounds(schema).items():
        floor, ceiling = bound // second, -(-bound // second)
        low = max(low, {"gt": floor + 1, "ge": ceiling}.get(key, low))
        high = min(high, {"lt": ceiling - 1, "le": floor}.get(key, high))
    ways = []
    for form, size in _UNITS.items():
        for sign, least, most in (("", max(low, 0), high), ("-", max(-high, 1), -low)):
            least, most = -(-least // size), most // size
            widths = (
                (max(least, 10 ** (n - 1) * (n > 1)), min(most, 10**n - 1), n) for n in range(1, 10)
            )
            if numerals := [_numerals(*width) for width in widths if width[0] <= width[1]]:
                ways.append(sign + form.format(_any_of(numerals)))
    return _any_of(ways)


def _bounds(schema: Mapping[str, Any]) -> dict[str, Any]:
    """Parses the bounds, which Pydantic also takes as text, or as a date for a datetime."""
    import pydantic_core

    reader = pydantic_core.SchemaValidator({"type": schema["type"]})
    return {
        key: reader.validate_python(schema[key]) for key in _TESTS if schema.get(key) is not None
    }


def _zone(schema: Mapping[str, Any]) -> str:
    """Returns the pattern of the time zone. An offset could move a value across its bounds."""
    needed, offset = schema.get("tz_constraint"), "Z" if has_bounds(schema) else formats.OFFSET
    if isinstance(needed, int):
        hours, minutes = divmod(abs(needed) // 60, 60)
        is_possible = needed % 60 == 0 and not (needed and has_bounds(schema))
        return f"[{'-' if needed < 0 else '+'}]{hours:02}:{minutes:02}" if is_possible else "[]"
    return {"naive": "", "aware": offset, None: f"{offset}?"}[needed]


def _any_of(patterns: list[str]) -> str:
    return f"({'|'.join(patterns)})" if patterns else "([])"


def _grouped(pairs: Iterable[tuple[str, int]]) -> Iterator[str]:
    """For each prefix, the pattern of its numbers, which have two digits and no gaps."""
    groups = collections.defaultdict(list)
    for prefix, number in pairs:
        groups[prefix].append(number)
    return (prefix + _numerals(min(group), max(group), 2) for prefix, group in groups.items())


def _numerals(low: int, high: int, width: int) -> str:
    """The numbers from `low` to `high`, each padded with zeros to `width` digits."""
    if low > high or width == 0:
        return _any_of([]) if low > high else ""
    unit = 10 ** (width - 1)
    first, last = -(-low // unit), (high + 1) // unit - 1  # The digits that any others may follow.
    ways = [f"[{first}-{last}][0-9]{{{width - 1}}}"] if first <= last else []
    for digit in sorted({low // unit, high // unit} - set(range(first, last + 1))):
        rest = max(low - digit * unit, 0), min(high - digit * unit, unit - 1)
        ways.append(f"{digit}{_numerals(*rest, width - 1)}")
    return _any_of(ways)
