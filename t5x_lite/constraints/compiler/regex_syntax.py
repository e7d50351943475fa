"""Reads the structure of a regular expression: its groups, repeats, classes and assertions."""

import dataclasses
import enum
import unicodedata

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.compiler import character_sets as sets
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.scanner import MAX_NESTING, QUANTIFIERS, Scanner

_CONTROLS = {"a": "\a", "b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t", "v": "\v"}
_HEX = "[0-9a-fA-F]"
_HEX_ESCAPE = rf"x{_HEX}{{2}}|u{_HEX}{{4}}|U{_HEX}{{8}}|[xu]\{{{_HEX}{{1,8}}\}}"
_MEMBERS = r"(?:[^\[\]\\]|\\.)*"
# Rust's POSIX classes and set operations, which are Pydantic's too.
_NESTED_CLASS = rf"\[(?:{_MEMBERS}(?:\[:\^?[a-z]+:\]|(?:&&|--|~~)\[{_MEMBERS}\]))++{_MEMBERS}\]"
_REFUSED = {
    r"\\(?![0-7]{3})[1-9]|\\k<|\(\?P=": "a backreference",
    r"\\B": r"a word boundary (\B)",
    r"\(\?>": "an atomic group",
    r"\(\?\(": "a conditional group",
}
_ANY_REFUSED = "|".join(_REFUSED)


class RegexDialect(enum.Enum):
    """The regex engine whose semantics apply. All but PYTHON accept each other's syntax too."""

    PYTHON = enum.auto()
    r"""As in `re`, but `\d` writes only ASCII digits."""
    LARK = enum.auto()
    """As in `re`."""
    ECMA = enum.auto()
    """As in ECMA-262, with the flag `u`."""
    PORTABLE = enum.auto()
    """ECMA-262's, less the characters that Python's or Rust's engine would refuse."""


@dataclasses.dataclass(eq=False)
class Assertion(ex.Node):
    """A zero-width assertion. `sign` is `^`, `$`, `b`, or a lookaround's, such as `<!`."""

    sign: str
    body: ex.Node = ex.EMPTY


class Lazy(ex.Repeat):
    """A repeat that ends as soon as it can. That matters only where a match may end early."""


def cannot_follow(subject: str, what: str) -> ex.Unenforceable:
    return ex.Unenforceable(
        f"{subject} has {what}, which a constraint cannot follow. Write the pattern without it."
    )


class RegexReader(Scanner):
    """A recursive-descent parser for one pattern. `flags` are letters, as in `(?is)`."""

    def __init__(self, pattern: str, subject: str, dialect: RegexDialect, flags: str = "") -> None:
        super().__init__(pattern, subject)
        self._dialect, self._flags = dialect, set(flags)
        self._is_ecma = dialect in (RegexDialect.ECMA, RegexDialect.PORTABLE)

    def read(self) -> ex.Node:
        node = self._alternatives(depth=0)
        self.expect(r"\Z", "no closing parenthesis")
        return node

    def error(self, problem: str, position: int | None = None) -> ConstraintError:
        place = self.position if position is None else position
        return ConstraintError(f"{self.subject} is malformed: {problem} at position {place}.")

    def _alternatives(self, depth: int) -> ex.Node:
        if depth > MAX_NESTING:
            raise too_deep(self.subject)
        options: list[ex.Node] = []
        while not options or self.take(r"\|"):
            parts: list[ex.Node] = []
            while self._skip_comments() and not self.peek(r"[|)]"):
                part = self._repeated(self._atom(depth))
                is_thin = isinstance(part, ex.Sequence) and len(part.members) < 2
                parts += part.children if is_thin else [part]
            options.append(ex.Sequence(*_joined(parts)))
        return options[0] if len(options) == 1 else ex.Choice(*options)

    def _skip_comments(self) -> bool:
        """Skips comments and verbose mode's white space. Returns whether any text is left."""
        blanks = r"|[ \t-\r]|#(?:[^\n\\]|\\(?s:.))*" if "x" in self._flags else ""
        self.take(rf"(?:\(\?#(?:[^)\\]|\\(?s:.))*\){blanks})*+")
        return not self.at_end

    def _repeated(self, body: ex.Node) -> ex.Node:
        self._skip_comments()
        found = self.take(r"([*+?]|\{(?!\})([0-9]{0,18})(,([0-9]{0,18}))?\})([?+]?)")
        if not found:
            return body
        if found[5] == "+":
            raise cannot_follow(self.subject, "a possessive quantifier")
        most = found[4] if found[3] else found[2]
        low, high = QUANTIFIERS.get(found[1]) or (int(found[2] or 0), int(most) if most else None)
        if high is not None and high < low:
            raise self.error("a count runs backwards", found.start())
        return (Lazy if found[5] else ex.Repeat)(body, low, high)

    def _atom(self, depth: int) -> ex.Node:
        if self.peek(_ANY_REFUSED):
            raise cannot_follow(self.subject, next(_REFUSED[p] for p in _REFUSED if self.peek(p)))
        if self.peek(r"[*+?]|\{[0-9]+(,[0-9]*)?\}"):
            raise self.error("there is nothing to repeat")
        if found := self.take(r"[$^]|\\([AZzb])"):
            return Assertion({"A": "^", "Z": "$", "z": "$", "b": "b"}.get(found[1], found[0]))
        if self.take(r"\("):
            return self._group(depth + 1)
        if self.take(r"\."):
            ends = "" if "s" in self._flags else "\n\r\u2028\u2029" if self._is_ecma else "\n"
            return ex.Characters(ex.complement(ex.ranges_of(ends)))
        if self.peek(r"\["):
            return self._class()
        member = self._member(negated=False)
        if not isinstance(member, int):
            return ex.Characters(member)
        ranges = self._cased(ex.merged([(member, member)]))
        return ex.Text(chr(member)) if ranges == ((member, member),) else ex.Characters(ranges)

    def _group(self, depth: int) -> ex.Node:
        opening, outer = self.position - 1, self._flags
        lookaround = self.take(r"\?(<?[=!])")
        if flags := self.take(r"\?([aimsux]*)(?:-([imsx]+))?([:)])"):
            removed = set(flags[2] or "") | ({"a"} if "u" in flags[1] else set())
            self._flags = (outer | set(flags[1])) - removed
            if flags[3] == ")":
                return ex.EMPTY
        elif not lookaround:
            self.take(r"\?P?<[^>]+>")
        body = self._alternatives(depth)
        if not self.take(r"\)"):
            raise self.error("a group is never closed", opening)
        self._flags = outer
        return Assertion(lookaround[1], body) if lookaround else body

    def _class(self) -> ex.Node:
        opening = self.position
        if self._dialect is not RegexDialect.PYTHON and (nested := self.take(_NESTED_CLASS)):
            return ex.Characters(self._extended(nested[0]))
        negated = self.expect(r"\[\^?", "[")[0] == "[^"
        listed: list[tuple[int, int]] = []
        named: ex.Ranges = ()
        # ECMA-262 has `[]` and `[^]`. Elsewhere, or if a lone `]` follows, the first is a member.
        leading = self.peek(rf"\]{_MEMBERS}\]" if self._is_ecma else r"\]")
        while (leading and not listed) or not self.take(r"\]"):
            if self.at_end:
                raise self.error("a class is never closed", opening)
            low = high = self._member(negated)
            if self.take(r"-(?=[^\]])"):
                high = self._member(negated)
                if isinstance(low, int) and isinstance(high, int):
                    if high < low:
                        raise self.error("a range runs backwards")
                    listed.append((low, high))
                    continue
                listed.append((ord("-"), ord("-")))  # As in `[\w-.]`.
            for member in {low, high}:
                listed += [(member, member)] if isinstance(member, int) else []
                named += () if isinstance(member, int) else member
        ranges = ex.merged(self._cased(ex.merged(listed), negated) + named)
        return ex.Characters(ex.complement(ranges) if negated else ranges)

    def _member(self, negated: bool) -> int | ex.Ranges:
        """Reads one member of a character class. `negated` says that the class starts with `^`."""
        if not self.take(r"\\"):
            return ord(self.expect("(?s:.)", "a character")[0])
        if found := self.take(r"[dwsDWS]|[pP](\{[\w =^&-]+\}|[A-Z])"):
            opposite = found[0][0].isupper()
            ranges = self._named(found[0][0].lower(), found[1], narrow=negated == opposite)
            return ex.complement(ranges) if opposite else ranges
        if self._is_ecma and (pair := self.take(r"(?i)u(d[89ab][\da-f]{2})\\u(d[c-f][\da-f]{2})")):
            return ord(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if found := self.take(_HEX_ESCAPE):
            if (code_point := int(found[0][1:].strip("{}"), 16)) > ex.LAST_CODE_POINT:
                raise self.error("an escape is past the end of Unicode", found.start())
            return code_point
        if found := self.take("[0-7]{1,3}"):
            return int(found[0], 8)
        if found := self.take("c([A-Za-z])"):
            return ord(found[1]) % 32
        if found := self.take(r"N\{([^}]+)\}"):
            try:
                return ord(unicodedata.lookup(found[1]))
            except (KeyError, TypeError):
                raise self.error(f"no character is named {found[1]}") from None
        character = self.expect("[abfnrtv]|[^A-Za-z0-9]", "a known escape")[0]
        return ord(_CONTROLS.get(character, character))

    def _named(self, letter: str, name: str | None, *, narrow: bool) -> ex.Ranges:
        """Reads a named class. `narrow` says that it is being allowed, rather than excluded."""
        portable = self._dialect is RegexDialect.PORTABLE
        if name:
            ranges = self._extended(rf"\p{name}")
            if portable and narrow:
                return ex.intersection(ranges, sets.assigned())
            return ex.merged(ranges + ex.complement(sets.assigned())) if portable else ranges
        if "a" in self._flags or (portable and narrow):
            return sets.python_class(letter, ascii_only=True)
        if self._is_ecma:
            return sets.widest_class(letter) if portable else sets.ecma_class(letter)
        is_digit = self._dialect is RegexDialect.PYTHON and letter == "d"
        return sets.python_class(letter, ascii_only=is_digit and narrow)

    def _extended(self, text: str) -> ex.Ranges:
        try:
            return sets.extended_class(text)
        except ValueError as error:
            raise self.error(str(error)) from None

    def _cased(self, ranges: ex.Ranges, negated: bool = False) -> ex.Ranges:
        if "i" not in self._flags:
            return ranges
        cased = sets.with_other_cases(ranges, ascii_only="a" in self._flags)
        if (
            self._is_ecma and not negated
        ):  # Only `re` takes Turkish's dotted and dotless I for an i.
            return ex.merged(ranges + ex.intersection(cased, ex.complement(((0x130, 0x131),))))
        return cased


def too_deep(subject: str) -> ConstraintError:
    return ConstraintError(f"{subject} nests groups more than {MAX_NESTING} deep. Simplify it.")


def _joined(parts: list[ex.Node]) -> list[ex.Node]:
    joined: list[ex.Node] = []
    for part in parts:
        if joined and isinstance(last := joined[-1], ex.Text) and isinstance(part, ex.Text):
            joined[-1] = ex.Text(last.text + part.text)
        else:
            joined.append(part)
    return joined
