"""JSON strings, with their quotes and escapes."""

import functools
import json
import math
from collections.abc import Collection

from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.character_sets import widest_class
from t5x_lite.constraints.compiler.edges import trimmed
from t5x_lite.constraints.compiler.patterns import parse_pattern
from t5x_lite.constraints.compiler.schema import formats
from t5x_lite.constraints.compiler.schema.keywords import TRIMMED, pattern_node, unsupported
from t5x_lite.constraints.compiler.schema.logic import Case

_QUOTE = ex.Text('"')
_NEEDS_ESCAPE = '"\\' + "".join(map(chr, range(32)))
_PLAIN = ex.complement(ex.ranges_of(_NEEDS_ESCAPE))
# No surrogates, so that an escape is always one character.
_ESCAPE = parse_pattern(
    r'\\(["\\/bfnrt]|u([0-9a-cA-Ce-fE-F][0-9a-fA-F]|[dD][0-7])[0-9a-fA-F]{2})', ""
)
_CHARACTER = ex.Choice(ex.Characters(_PLAIN), _ESCAPE)


def string_node(case: Case, embedded: ex.Node | None = None) -> ex.Node:
    """Returns the grammar of a JSON string. `embedded` is the JSON that it must hold, if any."""
    low, high = case.counts("Length")
    if high is not None and high < low:
        return ex.NOTHING
    high = high and max(min(high, ex.MAX_REPEAT), low)
    content = _content(case, embedded)
    if case.all(TRIMMED):
        content = trimmed(content or ex.Repeat(ex.ANY), widest_class("s"))
    if excluded := [value for value in case.excluded if isinstance(value, str)]:
        is_free = content is None and (low, high) == (0, None)
        return string_other_than(excluded) if is_free else ex.NOTHING
    if content is None:
        return _quoted(ex.Repeat(_CHARACTER, low, high))
    shortest, longest = _lengths(content)
    if low <= shortest and (high is None or longest <= high):
        return _quoted(_encoded(content, escapes=True))
    if longest < low or (high is not None and high < shortest):
        return ex.NOTHING
    return _quoted(ex.Sized(_encoded(content, escapes=False), low, high))


def string_literal(text: str) -> ex.Node:
    """Matches one string, plain or escaped. With a backslash, a model can write any character."""
    escaped = ex.Text(json.dumps(text))
    if text.isascii() or not all(ex.contains(ex.ANY.ranges, ord(c)) for c in text):
        return escaped
    return ex.Choice(ex.Text(json.dumps(text, ensure_ascii=False)), escaped)


def string_other_than(names: Collection[str]) -> ex.Node:
    """Matches strings that differ from every name, with no escape before the difference."""
    rest = ex.Repeat(_CHARACTER)
    following: dict[str, set[str]] = {"": set()}
    for name in names:
        for length, character in enumerate(name):
            following[name[:length]].add(character)
            following.setdefault(name[: length + 1], set())
    nodes: dict[str, ex.Node] = {}
    for prefix, characters in reversed(following.items()):
        others = ex.complement(ex.ranges_of([*_NEEDS_ESCAPE, *characters]))
        plain = sorted(c for c in characters if ex.contains(_PLAIN, ord(c)))
        nodes[prefix] = ex.Choice(
            ex.Sequence(ex.Characters(others), rest),
            *(ex.Sequence(ex.Text(c), nodes[prefix + c]) for c in plain),
            *([] if prefix in names else [ex.EMPTY]),
        )
    return _quoted(nodes[""])


def _quoted(content: ex.Node) -> ex.Node:
    return ex.Sequence(_QUOTE, content, _QUOTE)


def _content(case: Case, embedded: ex.Node | None) -> ex.Node | None:
    """Returns a string's content. A `pattern` overrides a `format`; unknown ones are ignored."""
    patterns = set(case.all("pattern"))
    if len(patterns) > 1:
        raise unsupported("pattern", "twice on one string")
    if embedded and (patterns or formats.KNOWN.intersection(case.all("format"))):
        raise unsupported("contentSchema", "beside a pattern or a format")
    if patterns:
        return pattern_node(patterns.pop(), portable=True)
    name = next((name for name in case.all("format") if name in formats.KNOWN), None)
    if name == "uri" and 1 in case.all("minLength"):
        name = "http-url"  # This is all that shows of Pydantic's HttpUrl, and it suits AnyUrl too.
    return embedded or (formats.format_node(name) if name else None)


def _lengths(root: ex.Node) -> tuple[float, float]:
    """Bounds on the length of a match."""
    spans: dict[ex.Node, tuple[float, float]] = {}
    for node in ex.bottom_up(root):
        lows, highs = ([spans[child][side] for child in node.children] for side in (0, 1))
        if isinstance(node, ex.Repeat):
            times = math.inf if node.high is None else node.high
            spans[node] = (
                node.low and lows[0] * node.low,
                highs[0] * times if highs[0] and times else 0,
            )
        elif isinstance(node, ex.Choice):
            spans[node] = min(lows, default=math.inf), max(highs, default=0)
        elif isinstance(node, ex.Sequence | ex.Rule | ex.Lexeme):
            spans[node] = sum(lows), sum(highs)
        else:
            spans[node] = (len(node.text),) * 2 if isinstance(node, ex.Text) else (1, 1)
    return spans[root]


@functools.lru_cache(maxsize=256)
def _encoded(root: ex.Node, *, escapes: bool) -> ex.Node:
    """JSON-escapes `root`. Without `escapes`, the matches that need one are left out."""
    encoded: dict[ex.Node, ex.Node] = {}
    for node in ex.bottom_up(root):
        children = [encoded[child] for child in node.children]
        if isinstance(node, ex.Text):
            text = json.dumps(node.text, ensure_ascii=False)[1:-1]
            encoded[node] = ex.Text(text) if escapes or text == node.text else ex.NOTHING
        elif isinstance(node, ex.Characters):
            plain = ex.intersection(node.ranges, _PLAIN)
            special = (c for c in '"\\\n\r\t' if escapes and ex.contains(node.ranges, ord(c)))
            ways = [ex.Text(json.dumps(c)[1:-1]) for c in special]
            encoded[node] = ex.Choice(*[ex.Characters(plain)] * bool(plain), *ways)
        elif isinstance(node, ex.Repeat):
            encoded[node] = ex.Repeat(children[0], node.low, node.high)
        else:
            encoded[node] = (ex.Choice if isinstance(node, ex.Choice) else ex.Sequence)(*children)
    return encoded[root]
