"""A parser for the grammar format of Lark.

Priorities, aliases and the marks `?` and `!` shape Lark's tree and not its language, so they are
read and dropped.
"""

import re

from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.lark_terminals import LIBRARY, lexemes, regex_node
from t5x_lite.constraints.compiler.patterns import MAX_PATTERN_LENGTH
from t5x_lite.constraints.compiler.scanner import QUANTIFIERS, Scanner

MAX_TEMPLATE_USES = 1_000

_NAME = r"[A-Za-z_](?:[A-Za-z0-9_]|-(?!>))*+"
_BLANKS = r"(?:[ \t]+|\\ *\r?\n|(?://|#)[^\n]*)*+"
_BLANKS_AND_LINES = r"(?:\s+|(?://|#)[^\n]*)*+"
_STRING = r'"((?:[^"\\\n]|\\.)*+)"'
_COUNT = r"[0-9]{1,18}"
_ESCAPE = re.compile(
    r'\\(?:[nftr"\\]|x[\da-fA-F]{2}|u[\da-fA-F]{4}|U00(?:0[\da-fA-F]|10)[\da-fA-F]{4})'
)


def parse_lark(text: str) -> ex.Node:
    """Parses a grammar, and returns its `start` rule, with a `Lexeme` for each terminal."""
    return _Parser(text, "The Lark grammar").grammar()


class _Parser(Scanner):
    def __init__(self, text: str, subject: str) -> None:
        super().__init__(text, subject)
        self._ignored: list[ex.Node] = []
        self._terminals: dict[ex.Node, tuple[str, int]] = {}  # Each terminal's name and position.
        self._literals: dict[str, ex.Node] = {}
        self._imported: set[tuple[str, str]] = set()
        self._changes: list[tuple[str, re.Match[str], ex.Node]] = []
        # A template is its parameters and the place of its body, which is read for each use.
        self._templates: dict[str, tuple[list[str], int]] = {}
        self._uses: dict[tuple[str, tuple[ex.Node, ...]], ex.Rule] = {}
        self._unread_uses: list[tuple[re.Match[str], tuple[ex.Node, ...], ex.Rule]] = []
        self._arguments: dict[str, ex.Node] = {}

    def grammar(self) -> ex.Node:
        self.take("\ufeff?" + _BLANKS_AND_LINES)
        while not self.at_end:
            self._statement()
            self.expect(rf"{_BLANKS}(?:\r?\n|\Z)", "the end of the rule")
            self.take(_BLANKS_AND_LINES)
        for verb, name, body in self._changes:
            rule = self.rule(name[1], name.start())
            rule.body = ex.Choice(rule.body, body) if verb == "extend" else body
        while self._unread_uses:
            self._expand(*self._unread_uses.pop())
        start = self.finish("start")
        for title, rule in self.rules.items():
            if title.lstrip("_")[:1].isupper():
                self._terminals[rule] = title, self.first_use[title]
        root = lexemes(self, start, ex.Choice(*self._ignored), self._terminals)
        ex.refuse_needed_gap(root)
        return root

    def _statement(self) -> None:
        if self.take(r"%ignore\b"):
            self._ignored.append(self._alternatives(depth=0))
        elif self.take(r"%import\b"):
            self._import()
        elif self.take(r"%declare\b"):
            # Such a terminal comes from the user's Python code, and has no text.
            while name := self.take(rf"[ \t]*({_NAME})"):
                self.define(name[1], name.start(1), ex.NOTHING)
        else:
            self._definition()

    def _definition(self) -> None:
        change = self.take(r"%(override|extend)[ \t]+")
        self._refuse_extensions()
        name = self.expect(rf"[!?]{{0,2}}({_NAME})[ \t]*(?:\{{([\w, \t]+)\}})?", "a rule's name")
        self.take(r"[ \t]*\.[ \t]*[+-]?[0-9]+")
        self.expect(rf"{_BLANKS}:", "a colon (rule attributes are not supported)")
        if name[2]:
            if change or name[1] in self._templates:
                raise self.error(f"the template {name[1]} is defined twice", name.start())
            parameters = re.findall(_NAME, name[2])
            self._templates[name[1]] = parameters, self.position
            self._arguments = dict.fromkeys(parameters, ex.NOTHING)
        body, self._arguments = self._alternatives(depth=0), {}
        if change:
            self._changes.append((change[1], name, body))
        elif not name[2]:
            self.define(name[1], name.start(), body)

    def _refuse_extensions(self) -> None:
        if self.peek("<"):
            raise self.error("a token reference is not supported in Lark; use Gbnf")
        if found := self.peek(r"%\w*|@\w*|[&~]"):
            advice = "; use JsonSchema" if found[0] == "%json" else ""
            raise self.error(f"{found[0]} is not supported{advice}")

    def _import(self) -> None:
        one, many = rf"\.({_NAME})(?:[ \t]*->[ \t]*({_NAME}))?", r"[ \t]*\(([\w,\s]*)\)"
        found = self.expect(
            rf"[ \t]*(common|unicode)(?:{one}|{many})",
            "a terminal of common or unicode, such as common.INT (other files are never read)",
        )
        for name in re.findall(_NAME, found[4] or found[2] or ""):
            pattern, alias = LIBRARY.get(f"{found[1]}.{name}"), found[3] or name
            if pattern is None:
                raise self.error(f"{found[1]} has no terminal {name}", found.start(1))
            if (pattern, alias) not in self._imported:
                self._imported.add((pattern, alias))
                self.define(alias, found.start(1), regex_node(pattern, "", name))

    def _alternatives(self, depth: int) -> ex.Node:
        self.check_nesting(depth)
        options: list[ex.Node] = []
        while not options or self.take(_BLANKS_AND_LINES + r"\|"):
            parts = []
            while (part := self._atom(depth)) is not None:
                parts.append(self._repeated(part))
            self.take(rf"->[ \t]*{_NAME}")
            options.append(parts[0] if len(parts) == 1 else ex.Sequence(*parts))
        return options[0] if len(options) == 1 else ex.Choice(*options)

    def _atom(self, depth: int) -> ex.Node | None:
        self.take(_BLANKS)
        self._refuse_extensions()
        if name := self.take(_NAME):
            if self.take(r'[ \t]*\{(?=[ \t]*[A-Za-z_"/])'):
                return self._template_use(name, depth + 1)
            return self._arguments.get(name[0]) or self.rule(name[0], name.start())
        literal = self.take(rf"{_STRING}(?:[ \t]*\.\.[ \t]*{_STRING}|(i))?")
        if found := literal or self.take(r"(?s)/((?:[^/\\]|\\.)++)/([imslux]*)"):
            if found[0] not in self._literals:
                node = self._literal(found) if literal else self._regex(found)
                self._literals[found[0]], self._terminals[node] = node, ("", found.start())
            return self._literals[found[0]]
        if opening := self.take(r"[(\[]"):
            group = self._alternatives(depth + 1)
            closing = ")" if opening[0] == "(" else "]"
            self.expect(_BLANKS + re.escape(closing), closing)
            return group if closing == ")" else ex.optional(group)
        return None

    def _literal(self, found: re.Match[str]) -> ex.Node:
        text = _unescaped(found[1])
        if found[2] is not None:
            last = _unescaped(found[2])
            if len(text) != 1 or len(last) != 1 or last < text:
                raise self.error("a range must run from one character up to another", found.start())
            return ex.Characters(ex.merged([(ord(text), ord(last))]))
        if not all(ex.contains(ex.ANY.ranges, ord(character)) for character in text):
            raise self.error("this string has a lone surrogate", found.start())
        return regex_node(re.escape(text), "i", self.subject) if found[3] else ex.Text(text)

    def _regex(self, found: re.Match[str]) -> ex.Node:
        if len(found[1]) > MAX_PATTERN_LENGTH:
            problem = f"a regex has more than {MAX_PATTERN_LENGTH:,} characters, which is the limit"
            raise self.error(problem, found.start())
        try:
            return regex_node(found[1], found[2], f"{self.place(found.start())}: the regex")
        except ex.Unenforceable as refusal:
            return ex.Gap(str(refusal))

    def _repeated(self, part: ex.Node) -> ex.Node:
        self.take(_BLANKS)
        if symbol := self.take(r"[*+?]"):
            return ex.Repeat(part, *QUANTIFIERS[symbol[0]])
        if counts := self.take(rf"~ *({_COUNT})(?: *\.\. *({_COUNT}))?"):
            low, high = counts[1], counts[2] or counts[1]
        elif counts := self.take(rf"\{{ *({_COUNT})? *(, *({_COUNT})? *)?\}}"):
            low, high = counts[1] or "0", counts[3] if counts[2] else counts[1]
        else:
            return part
        if high and int(high) < int(low):
            raise self.error(f"the count from {low} to {high} runs backwards", counts.start())
        return ex.Repeat(part, int(low), int(high) if high else None)

    def _template_use(self, name: re.Match[str], depth: int) -> ex.Node:
        self.check_nesting(depth)
        arguments: tuple[ex.Node, ...] = ()
        while not arguments or self.take(r"[ \t]*,"):
            if (argument := self._atom(depth)) is None:
                raise self.error("expected a template's argument")
            arguments += (argument,)
        self.expect(r"[ \t]*\}", "}")
        if (name[0], arguments) not in self._uses:
            if len(self._uses) == MAX_TEMPLATE_USES:
                problem = f"templates expand to more than {MAX_TEMPLATE_USES:,} rules, the limit"
                raise self.error(problem, name.start())
            rule = self._uses[name[0], arguments] = ex.Rule(ex.NOTHING)
            self._unread_uses.append((name, arguments, rule))
        return self._uses[name[0], arguments]

    def _expand(self, name: re.Match[str], arguments: tuple[ex.Node, ...], rule: ex.Rule) -> None:
        parameters, self.position = self._templates.get(name[0], ([], 0))
        if len(parameters) != len(arguments):
            problem = f"no template {name[0]} takes {len(arguments)} arguments"
            raise self.error(problem, name.start())
        self._arguments = dict(zip(parameters, arguments, strict=True))
        rule.body = self._alternatives(depth=0)


def _unescaped(text: str) -> str:
    """Decodes a literal's escapes. As in Lark, an unknown escape keeps its backslash."""
    return _ESCAPE.sub(lambda escape: escape[0].encode().decode("unicode_escape"), text)
