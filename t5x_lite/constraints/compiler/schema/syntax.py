"""JSON's punctuation. One space may follow `{`, `[`, `,` and `:`, or precede `}` and `]`."""

import json
from collections.abc import Sequence
from typing import Any

from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.schema.strings import string_literal

_SPACE = ex.optional(ex.Text(" "))
_COLON = ex.Sequence(ex.Text(":"), _SPACE)
COMMA = ex.Sequence(ex.Text(","), _SPACE)


def bracketed(brackets: str, content: ex.Node | None, *, may_be_empty: bool) -> ex.Node:
    """Puts `content` between brackets. With None, the brackets stay empty."""
    if content is None and not may_be_empty:
        return ex.NOTHING
    inside: ex.Node = ex.EMPTY if content is None else ex.Sequence(content, _SPACE)
    inside = ex.optional(inside) if may_be_empty else inside
    return ex.Sequence(ex.Text(brackets[0]), _SPACE, inside, ex.Text(brackets[1]))


def member(key: ex.Node, value: ex.Node) -> ex.Node:
    return ex.Sequence(ex.Lexeme(key), _COLON, value)


def listing(item: ex.Node, low: int, high: int | None) -> ex.Node:
    """Matches `low` to `high` items, and at least one, separated by commas."""
    high = high and max(min(high, ex.MAX_REPEAT), low) - 1
    return ex.Sequence(item, ex.Repeat(ex.Sequence(COMMA, item), max(low - 1, 0), high))


def literals(values: Sequence[Any]) -> ex.Node:
    """Any one of `values`."""
    scalars, containers = [], []
    for value in values:
        if isinstance(value, dict | list):
            if isinstance(value, dict):
                parts = [member(string_literal(key), literals([v])) for key, v in value.items()]
            else:
                parts = [literals([item]) for item in value]
            content = ex.Sequence(*[node for part in parts for node in (COMMA, part)][1:])
            brackets = "{}" if isinstance(value, dict) else "[]"
            containers.append(
                bracketed(brackets, content if parts else None, may_be_empty=not parts)
            )
        else:
            scalars.append(
                string_literal(value) if isinstance(value, str) else ex.Text(json.dumps(value))
            )
    if not values:
        return ex.NOTHING
    return ex.Choice(*[ex.Lexeme(ex.Choice(*scalars))] * bool(scalars), *containers)


class Selection:
    """Some of `items`, in their order, with commas between. The `required` ones always come."""

    def __init__(self, items: Sequence[ex.Node], required: Sequence[bool]) -> None:
        self._items, self._required = items, required
        self._nodes: dict[tuple[int, int, int, int], ex.Node] = {}

    def bracketed(self, brackets: str, low: int, high: int | None) -> ex.Node:
        count = len(self._items)
        content = self._some(0, count, low, count if high is None else high)
        may_be_empty = low == 0 and not any(self._required) and (high is None or high >= 0)
        return bracketed(brackets, content, may_be_empty=may_be_empty)

    def _some(self, start: int, end: int, low: int, high: int) -> ex.Node | None:
        """Matches at least one item of a range of items. Halving it keeps the grammar shallow."""
        fewest = max(sum(self._required[start:end]), 1)
        key = start, end, max(low, fewest), min(high, end - start)
        if key[2] > key[3]:
            return None
        if end - start == 1:
            return self._items[start]
        if key not in self._nodes:
            is_free = key[2:] == (fewest, end - start)
            self._nodes[key] = ex.Choice(*self._ways(*key, is_free=is_free))
        return self._nodes[key]

    def _ways(self, start: int, end: int, low: int, high: int, *, is_free: bool) -> list[ex.Node]:
        middle = (start + end) // 2
        ways = []
        if not any(self._required[start:middle]) and (only := self._some(middle, end, low, high)):
            ways.append(only)
        # Unless the count is bounded, the second half does not depend on the first one's size.
        for fewest, most in [(1, high)] if is_free else [(n, n) for n in range(1, high + 1)]:
            first = self._some(start, middle, fewest, most)
            second = self._some(middle, end, 1 if is_free else low - fewest, high - fewest)
            endings: list[ex.Node] = [ex.Sequence(COMMA, second)] if second else []
            if not any(self._required[middle:end]) and (is_free or fewest >= low):
                endings.append(ex.EMPTY)
            if first and endings:
                ways.append(ex.Sequence(first, ex.Choice(*endings)))
        return ways
