r"""Rewrites Lark's terminals so that llguidance's greedy lexer matches what Lark's would.

That lexer has no lazy repeats and no assertions. Inside a terminal they become a set difference.
At its edge, as in `/from\b/`, they bar some neighbours, which a space then keeps apart.
"""

import collections
import dataclasses
import re

from t5x_lite.constraints.compiler import character_sets as sets
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.edges import first_characters, neighbours, nullable
from t5x_lite.constraints.compiler.frames import matches
from t5x_lite.constraints.compiler.patterns import described
from t5x_lite.constraints.compiler.regex_syntax import (
    Assertion,
    Lazy,
    RegexDialect,
    RegexReader,
    cannot_follow,
)
from t5x_lite.constraints.compiler.scanner import Scanner

_DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
_EXPONENT = "[eE][+-]?[0-9]+"
_NUMBERS = {
    "INT": "[0-9]+",
    "FLOAT": f"[0-9]+{_EXPONENT}|{_DECIMAL}({_EXPONENT})?",
    "NUMBER": f"([0-9]+|{_DECIMAL})({_EXPONENT})?",
}
_COMMON = {
    **_NUMBERS,
    **{f"SIGNED_{name}": f"[+-]?({pattern})" for name, pattern in _NUMBERS.items()},
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "DECIMAL": _DECIMAL, "_EXP": _EXPONENT},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]", "WORD": "[a-zA-Z]+"},
    **{"CNAME": "[a-zA-Z_][a-zA-Z0-9_]*", "ESCAPED_STRING": r'"([^"\\\n]|\\.)*"'},
    **{"WS_INLINE": r"[ \t]+", "WS": r"[ \t\n\f\r]+", "CR": r"\r", "LF": r"\n"},
    **{"NEWLINE": r"(\r?\n)+", "SH_COMMENT": "#.*", "CPP_COMMENT": "//.*", "SQL_COMMENT": "--.*"},
    "C_COMMENT": r"/\*([^*]|\*+[^*/])*\*+/",
}
LIBRARY = {f"common.{name}": pattern for name, pattern in _COMMON.items()} | {
    "unicode.WS_INLINE": r"[ \t\xa0]+",
    "unicode.WS": r"[ \t\n\f\r\xa0]+",
}
"""The pattern of each terminal that a grammar can import."""

# How Lark's grammars say "up to a quote that is not escaped".
_UP_TO_UNESCAPED = re.compile(r"\.\*\?\(\?<!\\\\\)\((?:\?:)?\\\\\\\\\)\*\??")
_ANY_TEXT = ex.Repeat(ex.ANY)
_MOST_STEPS = 2_000


def regex_node(pattern: str, flags: str, subject: str) -> ex.Node:
    plain = r"[^\\]" if "s" in flags else r"[^\\\n]"
    pattern = _UP_TO_UNESCAPED.sub(lambda _: rf"(?:{plain}|\\.)*?", pattern)
    return RegexReader(pattern, subject, RegexDialect.LARK, flags).read()


def lexemes(
    scanner: Scanner, start: ex.Node, ignored: ex.Node, places: dict[ex.Node, tuple[str, int]]
) -> ex.Node:
    """Turns a grammar's terminals into lexemes. `places` has their names and positions."""
    rules = set(scanner.rules.values()) - places.keys()

    def terminal(node: ex.Node) -> _Terminal:
        name, position = places.get(node, ("%ignore", scanner.text.find("%ignore")))
        if ex.is_recursive(node) or not rules.isdisjoint(ex.bottom_up(node)):
            raise scanner.error(f"{name} may hold only other terminals, and not itself", position)
        ex.check_limits(node, scanner.subject)
        return _Terminal(node, f"{scanner.place(position)}: {name or 'the regex'}")

    nodes = ex.bottom_up(start, stop_at=places.keys())
    terminals = {node: terminal(node) for node in nodes if node in places}
    skipped = terminal(ignored)
    if any(each.not_before or each.not_after for each in (skipped, *terminals.values())):
        _keep_apart(nodes, terminals, skipped)
    replaced = {node: ex.Lexeme(each.node) for node, each in terminals.items()}
    root = ex.with_leaves(start, lambda leaf: replaced[leaf], stop_at=replaced.keys())
    return ex.Ignoring(root, skipped.node) if ignored.children else root


@dataclasses.dataclass(eq=False)
class _Terminal:
    """A terminal whose `node` has no assertion or lazy repeat left.

    Attributes:
        source: The terminal as it was written.
        not_after: The characters that may not come just before it.
        not_before: Those that may not come just after it.
    """

    node: ex.Node
    subject: str
    not_after: ex.Ranges = ()
    not_before: ex.Ranges = ()

    def __post_init__(self) -> None:
        self._steps, self.source = 0, self.node
        try:
            self.node = self._plain([self.node], at_start=True, at_end=True)
        except RecursionError:
            self.leave_out(cannot_follow(self.subject, "too many lazy repeats or assertions"))
        except ex.Unenforceable as refusal:
            self.leave_out(refusal)

    def leave_out(self, refusal: ex.Unenforceable) -> None:
        self.node, self.not_after, self.not_before = ex.Gap(str(refusal)), (), ()

    def _plain(self, parts: list[ex.Node], *, at_start: bool, at_end: bool) -> ex.Node:
        self._steps += 1
        if self._steps > _MOST_STEPS:
            raise RecursionError
        index = next((n for n, part in enumerate(parts) if _needs_rewriting(part)), None)
        if index is None:
            return parts[0] if len(parts) == 1 else ex.Sequence(*parts)
        head, part, tail = parts[:index], parts[index], _flattened(parts[index + 1 :])
        at_start = at_start and not head
        if isinstance(part, Assertion):
            rest = self._plain(tail, at_start=at_start, at_end=at_end)
            rest = self._asserted(part, rest, at_start, at_end, is_last=not tail)
        elif isinstance(part, Lazy):
            rest = self._shortest(part, tail, at_end)
        elif isinstance(part, ex.Repeat) and (part.low, part.high) != (0, 1):
            body = self._plain([part.body], at_start=False, at_end=False)
            repeat = ex.Repeat(body, part.low, part.high)
            rest = self._plain([repeat, *tail], at_start=False, at_end=at_end)
        else:
            ways = [list(part.children)]
            if isinstance(part, ex.Choice | ex.Repeat):
                ways = [[way] for way in part.children] + [[]] * isinstance(part, ex.Repeat)
            rest = ex.Choice(
                *(self._plain(w + tail, at_start=at_start, at_end=at_end) for w in ways)
            )
        return ex.Sequence(*head, rest)

    def _shortest(self, lazy: Lazy, tail: list[ex.Node], at_end: bool) -> ex.Node:
        """Rewrites a lazy repeat to end at the first place where the rest can match."""
        optional: list[ex.Node] = []
        while tail and (isinstance(tail[-1], Assertion) or tail[-1] in nullable(tail[-1])):
            optional.insert(0, tail.pop())
        if tail and type(last := tail[-1]) is ex.Repeat:
            tail[-1] = ex.Repeat(last.body, last.low, last.low)
            optional.insert(0, ex.Repeat(last.body, 0, last.high and last.high - last.low))
        greedy = ex.Repeat(lazy.body, lazy.low, lazy.high)
        whole = self._plain([greedy, *tail], at_start=False, at_end=False)
        shortest = ex.Without(whole, ex.Sequence(whole, ex.ANY, _ANY_TEXT))
        return ex.Sequence(shortest, self._plain(optional, at_start=False, at_end=at_end))

    def _asserted(
        self, assertion: Assertion, rest: ex.Node, at_start: bool, at_end: bool, is_last: bool
    ) -> ex.Node:
        """Narrows `rest`, the part after `assertion`, to the texts where the assertion holds."""
        sign, word = assertion.sign, sets.python_class("w")
        if (sign == "^" and at_start) or (sign == "$" and at_end and is_last):
            return rest
        if sign == "b" and (at_start or (at_end and is_last)):
            edge = first_characters(self.source, backwards=not at_start)
            if ex.intersection(edge, word) == edge:
                self.not_after = ex.merged(self.not_after + word * at_start)
                self.not_before = ex.merged(self.not_before + word * (not at_start))
                return rest
        barred = _flattened([assertion.body])
        ends_word = bool(barred) and isinstance(barred[-1], Assertion) and barred[-1].sign == "b"
        body = ex.Sequence(*barred[: len(barred) - ends_word])
        is_plain = not _needs_rewriting(body) and body not in nullable(body)
        if is_plain and sign == "<!" and at_start:
            self.not_after = ex.merged(self.not_after + first_characters(body, backwards=True))
            return rest
        if is_plain and sign == "!" and at_end:
            # What is barred may also begin in this terminal and end in the next.
            if is_last or rest in nullable(rest):
                self.not_before = ex.merged(self.not_before + first_characters(body))
            if not is_last and not isinstance(
                barred[0] if len(barred) == 1 else body, ex.Characters
            ):
                self.not_before = ex.merged(self.not_before + _all_characters(body))
            after = ex.optional(ex.Sequence(ex.Characters(ex.complement(word)), _ANY_TEXT))
            return ex.Without(rest, ex.Sequence(body, after if ends_word else _ANY_TEXT))
        raise cannot_follow(self.subject, described(assertion))


def _needs_rewriting(root: ex.Node) -> bool:
    return any(isinstance(node, Assertion | Lazy) for node in ex.bottom_up(root))


def _flattened(parts: list[ex.Node]) -> list[ex.Node]:
    nested = (ex.Sequence, ex.Rule)
    return [n for p in parts for n in (_flattened([*p.children]) if isinstance(p, nested) else [p])]


def _all_characters(root: ex.Node) -> ex.Ranges:
    nodes = ex.bottom_up(root)
    texts = ex.ranges_of(c for node in nodes if isinstance(node, ex.Text) for c in node.text)
    return sum((node.ranges for node in nodes if isinstance(node, ex.Characters)), texts)


def _swallowed(node: ex.Node) -> ex.Ranges:
    """Returns the characters that cannot follow a lexeme, because it would consume them."""
    while isinstance(node, ex.Sequence | ex.Rule) and node.children:
        node = next((n for n in node.children[::-1] if not isinstance(n, Assertion)), ex.EMPTY)
    if type(node) is ex.Repeat and node.high is None and isinstance(node.body, ex.Characters):
        return node.body.ranges
    return ()


def _keep_apart(
    nodes: list[ex.Node], terminals: dict[ex.Node, _Terminal], skipped: _Terminal
) -> None:
    """Ends a terminal with a space, if the one after it could break an assertion."""
    following = collections.defaultdict(list, {skipped: list(terminals.values())})
    for node, others in neighbours(nodes, terminals.keys()).items():
        following[terminals[node]] = [terminals[other] for other in others]
    first = {each: first_characters(each.node) for each in (skipped, *terminals.values())}
    plain = [way for way in skipped.source.children if not _needs_rewriting(way)]
    spaced = matches(ex.Choice(*plain), " ")
    for each in first:
        last = first_characters(each.node, backwards=True)
        free = ex.complement(_swallowed(each.source))
        for other in [*following[each], skipped]:
            barred = first[other] if ex.intersection(last, other.not_after) else each.not_before
            if not barred or not ex.intersection(ex.intersection(barred, free), first[other]):
                continue
            bars_space = ex.contains(ex.merged(each.not_before + other.not_after), ord(" "))
            if not spaced or bars_space or skipped in (each, other):
                culprit = each if barred is each.not_before else other
                raise cannot_follow(culprit.subject, "an assertion about the terminal next to it")
            each.node = ex.Sequence(each.node, ex.Text(" "))
            break
