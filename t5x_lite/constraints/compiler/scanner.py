"""Scans a grammar's text, and makes errors that give the line and column."""

import re

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.spelling import require_text

MAX_GRAMMAR_LENGTH = 100_000
MAX_NESTING = 100
QUANTIFIERS = {"*": (0, None), "+": (1, None), "?": (0, 1)}


class Scanner:
    """A position in a grammar's text, and the rules seen so far."""

    def __init__(self, text: str, subject: str) -> None:
        require_text(text, subject, MAX_GRAMMAR_LENGTH)
        self.text, self.subject, self.position = text, subject, 0
        self.rules: dict[str, ex.Rule] = {}
        self._defined: set[str] = set()
        self.first_use: dict[str, int] = {}

    @property
    def at_end(self) -> bool:
        return self.position == len(self.text)

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern).match(self.text, self.position)

    def take(self, pattern: str) -> re.Match[str] | None:
        match = self.peek(pattern)
        if match:
            self.position = match.end()
        return match

    def expect(self, pattern: str, description: str) -> re.Match[str]:
        match = self.take(pattern)
        if not match:
            found = "the end" if self.at_end else repr(self.text[self.position])
            raise self.error(f"expected {description}, found {found}")
        return match

    def place(self, position: int | None = None) -> str:
        before = self.text[: self.position if position is None else position]
        line, column = before.count("\n") + 1, len(before) - before.rfind("\n")
        return f"{self.subject}, line {line}, column {column}"

    def error(self, problem: str, position: int | None = None) -> ConstraintError:
        return ConstraintError(f"{self.place(position)}: {problem}.")

    def check_nesting(self, depth: int) -> None:
        if depth > MAX_NESTING:
            raise self.error(f"groups are nested more than {MAX_NESTING} deep, which is the limit")

    def rule(self, name: str, position: int) -> ex.Rule:
        self.first_use.setdefault(name, position)
        return self.rules.setdefault(name, ex.Rule(ex.NOTHING))

    def define(self, name: str, position: int, body: ex.Node) -> None:
        if name in self._defined:
            raise self.error(f"the rule {name} is defined twice", position)
        self._defined.add(name)
        self.rule(name, position).body = body

    def finish(self, root: str) -> ex.Rule:
        """Checks that every rule in use is defined, and returns the one named `root`."""
        for name, position in self.first_use.items():
            if name not in self._defined:
                raise self.error(f"the rule {name} is not defined", position)
        if root not in self._defined:
            raise ConstraintError(
                f"{self.subject} has no rule named {root}, where matching begins."
            )
        return self.rules[root]
