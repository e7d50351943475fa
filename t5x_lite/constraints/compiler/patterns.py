"""Compiles a regular expression to the grammar graph."""

import re

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.regex_syntax import (
    Assertion,
    RegexDialect,
    RegexReader,
    cannot_follow,
    too_deep,
)
from t5x_lite.constraints.spelling import require_text

MAX_PATTERN_LENGTH = 10_000

_ANY_TEXT = ex.Repeat(ex.ANY)


def parse_pattern(
    pattern: str, subject: str, dialect: RegexDialect = RegexDialect.PYTHON
) -> ex.Node:
    """Compiles a pattern that must match in full or, in JSON Schema's dialects, anywhere.

    `subject` names the pattern in errors.
    """
    require_text(pattern, subject, MAX_PATTERN_LENGTH)
    if dialect is RegexDialect.PYTHON:
        try:
            re.compile(pattern)
        except (re.error, OverflowError, ValueError) as error:
            raise ConstraintError(f"{subject} is malformed: {error}.") from None
        except RecursionError:
            raise too_deep(subject) from None
    root = RegexReader(pattern, subject, dialect).read()
    padding = [_ANY_TEXT] if dialect in (RegexDialect.ECMA, RegexDialect.PORTABLE) else []
    root = _anchored(root, padding, padding)
    for node in ex.bottom_up(root):
        if isinstance(node, Assertion):
            raise cannot_follow(subject, described(node))
    return root


def described(assertion: Assertion) -> str:
    if assertion.sign in ("^", "$"):
        return f"a {assertion.sign} that is not at its edge"
    return r"a word boundary (\b)" if assertion.sign == "b" else "a lookahead or lookbehind"


def _anchored(node: ex.Node, before: list | None, after: list | None) -> ex.Node:
    """Removes the anchors at the pattern's edges, and pads each edge that has none.

    `before` and `after` are the padding, or None on a side that is not the pattern's edge.
    """
    if before is None and after is None:
        return node
    if isinstance(node, ex.Choice):
        return ex.Choice(*(_anchored(way, before, after) for way in node.members))
    parts = list(node.children)
    while before is not None and parts and _is_anchor(parts[0], "^"):
        before, parts = [], parts[1:]
    while after is not None and parts and _is_anchor(parts[-1], "$"):
        after, parts = [], parts[:-1]
    groups = (ex.Choice, ex.Sequence)
    if len(parts) == 1 and isinstance(parts[0], groups):
        return _anchored(parts[0], before, after)
    if parts and isinstance(parts[0], groups):
        parts[0], before = _anchored(parts[0], before, None), None
    if parts and isinstance(parts[-1], groups):
        parts[-1], after = _anchored(parts[-1], None, after), None
    return ex.Sequence(*before or (), *parts, *after or ())


def _is_anchor(node: ex.Node, sign: str) -> bool:
    return isinstance(node, Assertion) and node.sign == sign
