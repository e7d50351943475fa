"""A parser for GBNF, the grammar format of llama.cpp."""

from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.scanner import QUANTIFIERS, Scanner

_NAME = r"[A-Za-z0-9_-]+"
_BLANKS = r"(?:[ \t]+|#[^\r\n]*)*+"
_BLANKS_AND_LINES = r"(?:[ \t\r\n]+|#[^\r\n]*)*+"
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {c: c for c in '\\"[]-'}


def parse_gbnf(text: str) -> ex.Node:
    """Parses a grammar, and returns its `root` rule."""
    scanner = Scanner(text, "The GBNF grammar")
    scanner.take(_BLANKS_AND_LINES)
    while not scanner.at_end:
        name = scanner.expect(_NAME, "a rule's name")
        scanner.take(_BLANKS)
        scanner.expect("::=", "::=")
        scanner.take(_BLANKS_AND_LINES)
        scanner.define(name[0], name.start(), _alternatives(scanner, depth=0))
        scanner.expect(r"[\r\n]|\Z", "the end of the rule")
        scanner.take(_BLANKS_AND_LINES)
    return scanner.finish("root")


def _alternatives(scanner: Scanner, depth: int) -> ex.Node:
    scanner.check_nesting(depth)
    options = [_sequence(scanner, depth)]
    while scanner.take(_BLANKS_AND_LINES + r"\|" + _BLANKS_AND_LINES):
        options.append(_sequence(scanner, depth))
    return options[0] if len(options) == 1 else ex.Choice(*options)


def _sequence(scanner: Scanner, depth: int) -> ex.Node:
    # A line break ends a rule, except inside parentheses.
    blanks = _BLANKS_AND_LINES if depth else _BLANKS
    parts = []
    while (part := _atom(scanner, depth)) is not None:
        scanner.take(blanks)
        while counts := _quantifier(scanner, blanks):
            part = ex.Repeat(part, *counts)
            scanner.take(blanks)
        parts.append(part)
    return parts[0] if len(parts) == 1 else ex.Sequence(*parts)


def _atom(scanner: Scanner, depth: int) -> ex.Node | None:
    if name := scanner.take(_NAME):
        return scanner.rule(name[0], name.start())
    opening = scanner.take(r'["\[(.<]|!<')
    if opening is None:
        return None
    if opening[0] == '"':
        characters = []
        while not scanner.take('"'):
            characters.append(_character(scanner, opening.start()))
        return ex.Text("".join(characters))
    if opening[0] == "[":
        return _character_class(scanner, opening.start())
    if opening[0] == "(":
        scanner.take(_BLANKS_AND_LINES)
        group = _alternatives(scanner, depth + 1)
        scanner.expect(r"\)", "a closing parenthesis")
        return group
    if opening[0] == ".":
        return ex.ANY
    return _reference(scanner, opening.start(), negated=opening[0] == "!<")


def _reference(scanner: Scanner, opening: int, *, negated: bool) -> ex.Node:
    if scanner.take(r"\["):
        ids: list[tuple[int, int]] = []
        while not ids or scanner.take(","):
            span = scanner.expect(" *([0-9]{1,18})(?: *- *([0-9]{1,18}))? *", "a token's id")
            low, high = int(span[1]), int(span[2] or span[1])
            if high < low:
                raise scanner.error(f"the range from {low} to {high} runs backwards", span.start(1))
            ids.append((low, high))
        scanner.expect(r"\]>", "]>")
        return ex.Reference(tuple(ids), negated, opening)
    name = scanner.take(r"[^>\r\n]*+>")
    if name is None:
        raise scanner.error("this < is never closed", opening)
    return ex.Reference(f"<{name[0]}", negated, opening)


def _character_class(scanner: Scanner, opening: int) -> ex.Node:
    negated = scanner.take(r"\^")
    ranges = []
    while not scanner.take(r"\]"):
        position = scanner.position
        low = high = _character(scanner, opening)
        if scanner.take(r"-(?!\])"):
            high = _character(scanner, opening)
        if high < low:
            raise scanner.error(f"the range from {low!r} to {high!r} runs backwards", position)
        ranges.append((ord(low), ord(high)))
    listed = ex.merged(ranges)
    return ex.Characters(ex.complement(listed) if negated else listed)


def _character(scanner: Scanner, opening: int) -> str:
    if scanner.at_end:
        raise scanner.error(f"this {scanner.text[opening]} is never closed", opening)
    position = scanner.position
    scanner.position += 1
    if scanner.text[position] != "\\":
        return scanner.text[position]
    escape = scanner.expect(
        r'[nrt\\"\[\]-]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}',
        r"an escape such as \n, \x41 or \u00e9",
    )[0]
    if escape in _ESCAPES:
        return _ESCAPES[escape]
    code_point = int(escape[1:], 16)
    is_in_class = scanner.text[opening] == "[" and code_point <= ex.LAST_CODE_POINT
    if not (is_in_class or ex.contains(ex.ANY.ranges, code_point)):
        raise scanner.error(f"\\{escape} is not a Unicode character", position)
    return chr(code_point)


def _quantifier(scanner: Scanner, blanks: str) -> tuple[int, int | None] | None:
    symbol = scanner.take(r"[*+?{]")
    if symbol is None:
        return None
    if symbol[0] != "{":
        return QUANTIFIERS[symbol[0]]
    scanner.take(blanks)
    low = int(scanner.expect(rf"([0-9]{{1,18}}){blanks}", "a count")[1])
    high: int | None = low
    if upper := scanner.take(rf",{blanks}([0-9]{{0,18}}){blanks}"):
        high = int(upper[1]) if upper[1] else None
    scanner.expect(r"\}", "}")
    if high is not None and high < low:
        raise scanner.error(f"the count from {low} to {high} runs backwards", symbol.start())
    return low, high
