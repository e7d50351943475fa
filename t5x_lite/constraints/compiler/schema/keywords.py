"""The keywords that we refuse, add, or check otherwise than the `jsonschema` package does."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jsonschema

from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.frames import matches
from t5x_lite.constraints.compiler.patterns import parse_pattern
from t5x_lite.constraints.compiler.regex_syntax import RegexDialect

# Our own keywords, for what Pydantic enforces and JSON Schema cannot say.
REFUSED = "x-t5x-lite-refused"
"""Names a type that cannot be enforced."""
DECIMALS = "x-t5x-lite-decimals"
"""The most digits after a number's point."""
TRIMMED = "x-t5x-lite-trimmed"
"""A string has no whitespace at its ends."""

UNSUPPORTED = ("$dynamicRef", "$recursiveRef", "unevaluatedItems", "unevaluatedProperties")


def unsupported(keyword: str, why: str) -> ex.Unenforceable:
    return ex.Unenforceable(
        f"The JSON Schema's keyword {keyword!r} cannot be enforced {why}. Remove it, and check "
        "that rule on the result."
    )


@functools.lru_cache(maxsize=256)
def pattern_node(pattern: str, *, portable: bool = False) -> ex.Node:
    r"""Compiles the regex of a `pattern` keyword.

    Validators disagree about `\d`, `\w` and `\s` beyond ASCII; `portable` keeps to what all accept.
    """
    subject = f"The JSON Schema's pattern {pattern[:80]!r}"
    node = parse_pattern(pattern, subject, RegexDialect.PORTABLE if portable else RegexDialect.ECMA)
    ex.check_limits(node, subject)
    return node


def has_match(pattern: str, text: str) -> bool:
    return matches(pattern_node(pattern), text)


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, str) and not has_match(pattern, value):
        yield jsonschema.ValidationError("does not match the pattern")


def _pattern_properties(validator: Any, patterns: Any, value: Any, schema: Any) -> Iterator[Any]:
    for name in value if isinstance(value, dict) else ():
        for pattern, inner in patterns.items():
            if has_match(pattern, name):
                yield from validator.descend(value[name], inner)


def _additional_properties(validator: Any, inner: Any, value: Any, schema: Any) -> Iterator[Any]:
    for name in value if isinstance(value, dict) else ():
        patterns = schema.get("patternProperties", ())
        if not (name in schema.get("properties", ()) or any(has_match(p, name) for p in patterns)):
            yield from validator.descend(value[name], inner)


def _additional_items(validator: Any, inner: Any, value: Any, schema: Any) -> Iterator[Any]:
    if isinstance(value, list) and isinstance(schema.get("items"), list):
        for item in value[len(schema["items"]) :]:
            yield from validator.descend(item, inner)


def _refuse(keyword: str, validator: Any, inner: Any, value: Any, schema: Any) -> None:
    if inner is not True:
        raise unsupported(keyword, "while decoding")


CHECKS: dict[str, Callable[..., Any]] = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "additionalItems": _additional_items,
    **{keyword: functools.partial(_refuse, keyword) for keyword in UNSUPPORTED},
}
"""The package's own use Python's regexes, and fail on `additionalItems` beside `"items": true`."""
