"""Reads a user's Lark grammar, to check it before llguidance sees it."""

import json
import re

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.patterns import MAX_PATTERN_LENGTH, parse_pattern
from t5x_lite.constraints.compiler.scanner import QUANTIFIERS, Scanner

MAX_NESTING = 25

_NAME = r"[A-Za-z_][A-Za-z0-9_-]*"
_BLANKS = r"(?:[ \t]+|(?://|#)[^\n]*)*+"
_BLANKS_AND_LINES = r"(?:\s+|(?://|#)[^\n]*)*+"
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_COUNT = r"[0-9]{1,18}"


def outline_lark(text: str) -> ex.Node:
    """The rule `start`, close enough to check its size and the characters that it needs.

    llguidance matches the text itself, so ignored and imported terminals are only sketched.
    """
    scanner = Scanner(text, "The Lark grammar")
    ignored = []
    scanner.take(_BLANKS_AND_LINES)
    while not scanner.at_end:
        if scanner.take(r"%ignore\b"):
            ignored.append(ex.Repeat(_alternatives(scanner, depth=0)))
        elif scanner.take(r"%import\b"):
            _import(scanner)
        else:
            _refuse_extensions(scanner)
            name = scanner.expect(rf"!?\??({_NAME})(?:\.-?[0-9]+)?{_BLANKS}", "a rule's name")
            scanner.expect(":", "a colon (templates and rule attributes are not supported)")
            scanner.define(name[1], name.start(), _alternatives(scanner, depth=0))
        scanner.expect(rf"{_BLANKS}(?:\r?\n|\Z)", "the end of the rule")
        scanner.take(_BLANKS_AND_LINES)
    start = scanner.finish("start")
    # llguidance compiles some rules that `start` never reaches.
    ex.check_limits(ex.Choice(start, *ignored, *scanner.rules.values()), scanner.subject)
    return start


def _refuse_extensions(scanner: Scanner) -> None:
    if scanner.peek("<"):
        raise scanner.error("a token reference is not supported in Lark; use Gbnf")
    if found := scanner.peek(r"%\w*|@\w*|[&~]"):
        advice = "; use JsonSchema" if found[0] == "%json" else ""
        raise scanner.error(f"{found[0]} is not supported{advice}")


def _import(scanner: Scanner) -> None:
    found = scanner.expect(
        rf"[ \t]*common(?:\.({_NAME})(?:[ \t]*->[ \t]*({_NAME}))?|[ \t]*\(([\w, \t]*)\))",
        "a terminal of the common library, such as common.INT",
    )
    for name in re.findall(_NAME, found[3] or found[2] or found[1] or ""):
        scanner.define(name, found.start(), ex.ANY)


def _alternatives(scanner: Scanner, depth: int) -> ex.Node:
    scanner.check_nesting(depth, MAX_NESTING)
    options: list[ex.Node] = []
    while not options or scanner.take(_BLANKS_AND_LINES + r"\|"):
        parts = []
        while (part := _atom(scanner, depth)) is not None:
            parts.append(_repeated(scanner, part))
        scanner.take(rf"->[ \t]*{_NAME}")
        options.append(parts[0] if len(parts) == 1 else ex.Sequence(*parts))
    return options[0] if len(options) == 1 else ex.Choice(*options)


def _atom(scanner: Scanner, depth: int) -> ex.Node | None:
    scanner.take(_BLANKS)
    _refuse_extensions(scanner)
    if name := scanner.take(_NAME):
        return scanner.rule(name[0], name.start())
    if literal := scanner.take(rf"({_STRING})(?:[ \t]*\.\.[ \t]*({_STRING})|(i))?"):
        return _literal(*literal.groups())
    if regex := scanner.take(r"/((?:[^/\\]|\\.)++)/([imslux]*)"):
        if len(regex[1]) > MAX_PATTERN_LENGTH:
            problem = f"a regex has more than {MAX_PATTERN_LENGTH:,} characters, which is the limit"
            raise scanner.error(problem, regex.start())
        return _sketch(f"(?{regex[2]}:{regex[1]})")
    if opening := scanner.take(r"[(\[]"):
        group = _alternatives(scanner, depth + 1)
        closing = ")" if opening[0] == "(" else "]"
        scanner.expect(_BLANKS + re.escape(closing), closing)
        return group if closing == ")" else ex.optional(group)
    return None


def _literal(first: str, last: str | None, ignore_case: str | None) -> ex.Node:
    try:
        text = json.loads(first, strict=False)
        if last:
            return ex.Characters(ex.merged([(ord(text), ord(json.loads(last, strict=False)))]))
    except (ValueError, TypeError):
        return ex.ANY  # llguidance reads it, or says what is wrong with it.
    return _sketch(f"(?i:{re.escape(text)})") if ignore_case else ex.Text(text)


def _sketch(pattern: str) -> ex.Node:
    """llguidance's regexes are Rust's. One that Python reads otherwise is left to llguidance."""
    if re.search(r"\[\[|\[:|&&|--|~~|\|\|", pattern):
        return ex.ANY
    try:
        return parse_pattern(pattern, "A regex")
    except ConstraintError:
        return ex.ANY


def _repeated(scanner: Scanner, part: ex.Node) -> ex.Node:
    scanner.take(_BLANKS)
    if symbol := scanner.take(r"[*+?]"):
        return ex.Repeat(part, *QUANTIFIERS[symbol[0]])
    if counts := scanner.take(rf"~ *({_COUNT})(?: *\.\. *({_COUNT}))?"):
        return ex.Repeat(part, int(counts[1]), int(counts[2] or counts[1]))
    if counts := scanner.take(rf"\{{ *({_COUNT})? *(, *({_COUNT})? *)?\}}"):
        high = counts[3] if counts[2] else counts[1]
        return ex.Repeat(part, int(counts[1] or 0), int(high) if high else None)
    return part
