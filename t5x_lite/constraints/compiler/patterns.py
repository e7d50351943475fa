"""Python's regular expressions, as expressions.

Known risk: `re._parser` is private. No public module gives Python's own reading of a pattern, and
a second parser would drift from it. It has been run on Python 3.11, 3.12 and 3.13. An operator
that is not known here is refused, and `test_regexes_agree_with_python` shows any other change.
"""

import functools
import re
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.spelling import require_text

MAX_PATTERN_LENGTH = 10_000
MAX_NESTING = 100

_CLASS_LETTERS = {"DIGIT": "d", "WORD": "w", "SPACE": "s"}
_ANCHORS = {"AT_BEGINNING": 0, "AT_BEGINNING_STRING": 0, "AT_END": -1, "AT_END_STRING": -1}
_UNSUPPORTED = {
    "ASSERT": "a lookahead or lookbehind",
    "ASSERT_NOT": "a lookahead or lookbehind",
    "AT": r"a word boundary (\b), or a ^ or $ that is not at its edge",
    "ATOMIC_GROUP": "an atomic group",
    "FAILURE": "a lookahead or lookbehind",
    "GROUPREF": "a backreference",
    "GROUPREF_EXISTS": "a conditional group",
    "POSSESSIVE_REPEAT": "a possessive quantifier",
}


def parse_pattern(
    pattern: str, subject: str, *, search: bool = False, ascii_classes: str = ""
) -> ex.Node:
    r"""The texts that `re.fullmatch` accepts, or with `search` those that `re.search` does.

    Args:
        subject: Names the pattern in errors.
        ascii_classes: Those of `\d`, `\w` and `\s` that are narrowed to ASCII, as in "dw".
            Nothing is ever widened, so every match is also one for `re`.
    """
    require_text(pattern, subject, MAX_PATTERN_LENGTH)
    try:
        parsed = _parser.parse(pattern)
        translator = _Translator(subject, search, ascii_classes)
        return translator.sequence(parsed, parsed.state.flags, edges=(True, True), depth=0)
    except ConstraintError:
        raise
    except (re.error, OverflowError, ValueError) as error:
        raise ConstraintError(f"{subject} is malformed: {error}.") from None
    except RecursionError:
        raise _too_deep(subject) from None


class _Translator:
    def __init__(self, subject: str, search: bool, ascii_classes: str) -> None:
        self._subject = subject
        self._padding = ex.Repeat(ex.ANY) if search else None
        self._ascii_classes = ascii_classes

    def sequence(self, parsed: Any, flags: int, edges: tuple[bool, bool], depth: int) -> ex.Node:
        """`edges` says if the sequence is first, and last, in the pattern: anchors go there."""
        if depth > MAX_NESTING:
            raise _too_deep(self._subject)
        items = [(operator.name, argument) for operator, argument in parsed]
        open_edges = list(edges)
        for side in (0, -1):
            while edges[side] and items and _anchor_side(items[side]) == side:
                del items[side]
                open_edges[side] = False
        parts = []
        for index, (name, argument) in enumerate(items):
            inner = (open_edges[0] and index == 0, open_edges[1] and index == len(items) - 1)
            if name in ("BRANCH", "SUBPATTERN"):
                parts.append(self._group(name, argument, flags, inner, depth + 1))
            else:
                parts += self._padded([self._item(name, argument, flags, depth + 1)], inner)
        if not items:
            parts = self._padded([], (open_edges[0], open_edges[1]))
        return ex.Sequence(*_joined(parts))

    def _padded(self, parts: list[ex.Node], edges: tuple[bool, bool]) -> list[ex.Node]:
        padding = [self._padding] if self._padding else []
        return [*padding * edges[0], *parts, *padding * edges[1]]

    def _group(
        self, name: str, argument: Any, flags: int, edges: tuple[bool, bool], depth: int
    ) -> ex.Node:
        if name == "BRANCH":
            return ex.Choice(*(self.sequence(way, flags, edges, depth) for way in argument[1]))
        _, added, removed, body = argument
        if added & re.UNICODE:
            removed |= re.ASCII
        return self.sequence(body, (flags | added) & ~removed, edges, depth)

    def _item(self, name: str, argument: Any, flags: int, depth: int) -> ex.Node:
        if name in ("MAX_REPEAT", "MIN_REPEAT"):
            low, high, body = argument
            repeated = self.sequence(body, flags, (False, False), depth)
            return ex.Repeat(repeated, low, None if high == _parser.MAXREPEAT else high)
        if name == "ANY":
            return ex.ANY if flags & re.DOTALL else ex.Characters(ex.complement(((10, 10),)))
        if name == "LITERAL" and not flags & re.IGNORECASE and ex.contains(ex.ANY.ranges, argument):
            return ex.Text(chr(argument))
        if name in ("LITERAL", "NOT_LITERAL"):
            return self._set([("LITERAL", argument)], name == "NOT_LITERAL", flags)
        if name == "IN":
            members = [(operator.name, value) for operator, value in argument]
            return self._set(members, members[0][0] == "NEGATE", flags)
        raise ConstraintError(
            f"{self._subject} has {_UNSUPPORTED.get(name, name)}, which a constraint cannot "
            "follow. Write the pattern without it."
        )

    def _set(self, members: list[tuple[str, Any]], negated: bool, flags: int) -> ex.Node:
        listed = [(value, value) for name, value in members if name == "LITERAL"]
        ranges = ex.merged(listed + [value for name, value in members if name == "RANGE"])
        if flags & re.IGNORECASE and ranges:
            ranges = _with_other_cases(ranges, flags & re.ASCII)
        for category in (value.name for name, value in members if name == "CATEGORY"):
            letter = _CLASS_LETTERS[category.rpartition("_")[2]]
            opposite = "_NOT_" in category
            narrowed = letter in self._ascii_classes and negated == opposite
            found = _class_ranges(letter, narrowed or bool(flags & re.ASCII))
            ranges = ex.merged(ranges + (ex.complement(found) if opposite else found))
        return ex.Characters(ex.complement(ranges) if negated else ranges)


def _anchor_side(item: tuple[str, Any]) -> int | None:
    return _ANCHORS.get(item[1].name) if item[0] == "AT" else None


def _joined(parts: list[ex.Node]) -> list[ex.Node]:
    joined: list[ex.Node] = []
    for part in parts:
        if joined and isinstance(last := joined[-1], ex.Text) and isinstance(part, ex.Text):
            joined[-1] = ex.Text(last.text + part.text)
        else:
            joined.append(part)
    return joined


def _too_deep(subject: str) -> ConstraintError:
    return ConstraintError(f"{subject} nests groups more than {MAX_NESTING} deep. Simplify it.")


def _code_points(count: int) -> str:
    return np.arange(count, dtype="<u4").tobytes().decode("utf-32-le", errors="surrogatepass")


@functools.cache
def _class_ranges(letter: str, ascii_only: bool) -> ex.Ranges:
    characters = _code_points(128 if ascii_only else ex.LAST_CODE_POINT + 1)
    runs = re.finditer(rf"\{letter}+", characters, re.ASCII if ascii_only else 0)
    return ex.merged((run.start(), run.end() - 1) for run in runs)


@functools.cache
def _cased_characters() -> str:
    # No script past the first two planes has case.
    return "".join(c for c in _code_points(0x20000) if c.lower() != c.upper())


@functools.lru_cache(maxsize=1024)
def _with_other_cases(ranges: ex.Ranges, ascii_flag: int) -> ex.Ranges:
    members = "".join(rf"\U{low:08x}-\U{high:08x}" for low, high in ranges)
    found = re.findall(f"[{members}]", _cased_characters(), re.IGNORECASE | ascii_flag)
    return ex.merged(ranges + ex.ranges_of(found))
