"""The constraints that llguidance follows: regexes, GBNF and Lark."""

import abc
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.base import Automaton, Constraint, Cursor, Start
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.gbnf import parse_gbnf
from t5x_lite.constraints.compiler.lark import parse_lark
from t5x_lite.constraints.compiler.lark_writer import write_lark
from t5x_lite.constraints.compiler.patterns import parse_pattern
from t5x_lite.constraints.compiler.scanner import Scanner
from t5x_lite.constraints.runtime.matcher import GrammarCursor, check_lark
from t5x_lite.constraints.runtime.natural import NaturalCursor
from t5x_lite.constraints.runtime.references import ANY_ID, ReferenceCursor, resolver, with_marks
from t5x_lite.constraints.runtime.regex_automaton import MAX_BEAMS, small_automaton
from t5x_lite.constraints.spelling import missing_character, require_text, spelling_of
from t5x_lite.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_Model = tuple[Vocabulary, int]
"""A vocabulary, and the number of logits."""


class Grammar(Constraint):
    """A constraint that is parsed from a text. Two of a kind are equal if their texts are."""

    _subject: str
    """What errors call it, such as "The regex"."""
    _has_labels = True
    """Whether a choice among literal words is a list of answers, as that of `Choices` is."""

    def __init__(self, text: str) -> None:
        require_text(text, self._subject)
        self._source = text
        self._root = _parsed(type(self), text)
        for reason in _gaps(self._root):
            logger.warning("An optional part of the constraint is left out. %s", reason)

    @classmethod
    @abc.abstractmethod
    def _parse(cls, text: str) -> ex.Node: ...

    @classmethod
    def _as_lark(cls, text: str, root: ex.Node, live: set[ex.Node], model: _Model | None) -> str:
        """Writes the grammar for llguidance. `model` is None when it is only being validated."""
        return write_lark(root, live)

    def start(self, start: Start) -> Cursor:
        return NaturalCursor(self._cursor(start), start)

    def _cursor(self, start: Start) -> Cursor:
        """Returns a cursor that allows every tokenisation of the grammar's texts."""
        return GrammarCursor(self._lark(start), start, self._subject)

    def _lark(self, start: Start) -> str:
        # The prompt may supply characters that the model could not write itself.
        prompt = start.prompt if start.constrain_prompt else ""
        supplied = frozenset(spelling_of(start.vocabulary).missing(prompt))
        return _writable_lark(self, (start.vocabulary, start.vocab_size), supplied)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and self._source == other._source

    def __hash__(self) -> int:
        return hash(self._source)

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return type(self), (self._source,)

    def __repr__(self) -> str:
        shown = self._source if len(self._source) <= 80 else self._source[:77] + "..."
        return f"{type(self).__name__}({shown!r})"


class Regex(Grammar):
    r"""The whole output matches `pattern`, in the syntax of Python's `re`.

    `\d` is an ASCII digit. Lookarounds, backreferences and `\b` are refused.
    """

    _subject = "The regex"

    def __init__(self, pattern: str) -> None:
        super().__init__(pattern)

    def guide(self, start: Start, *, num_beams: int) -> Automaton | Cursor:
        # An automaton for what has just been typed would serve only one request.
        if num_beams > MAX_BEAMS or start.pending or (start.constrain_prompt and start.prompt):
            return self.start(start)
        last = start.prompt[-1:]
        alike = dataclasses.replace(start, prompt="a" if last.strip() else last, max_new_tokens=1)
        return _automaton(self, alike) or self.start(start)

    @classmethod
    def _parse(cls, text: str) -> ex.Node:
        return ex.Lexeme(parse_pattern(text, cls._subject))


class Gbnf(Grammar):
    """The output matches the rule `root` of a grammar in llama.cpp's format.

    `<extra_id_0>` matches that one token, `<[7,10-12]>` one of those ids, and `!` before either
    any other token.
    """

    _subject = "The GBNF grammar"

    def _cursor(self, start: Start) -> GrammarCursor:
        kind = ReferenceCursor if _has_references(self._root) else GrammarCursor
        return kind(self._lark(start), start, self._subject)

    @classmethod
    def _parse(cls, text: str) -> ex.Node:
        return parse_gbnf(text)

    @classmethod
    def _as_lark(cls, text: str, root: ex.Node, live: set[ex.Node], model: _Model | None) -> str:
        if _has_references(root):
            ids_of = resolver(Scanner(text, cls._subject), *model) if model else lambda _: ANY_ID
            root = with_marks(root, live, ids_of)
            ex.check_limits(root, cls._subject)
            live = ex.satisfiable(root)
        return write_lark(root if ex.is_recursive(root) else ex.Lexeme(root), live)


class Lark(Grammar):
    """The output matches the rule `start` of a Lark grammar. Terminals are matched greedily."""

    _subject = "The Lark grammar"

    @classmethod
    def _parse(cls, text: str) -> ex.Node:
        return parse_lark(text)

    @classmethod
    def _as_lark(cls, text: str, root: ex.Node, live: set[ex.Node], model: _Model | None) -> str:
        # Which lexemes there are decides how a text is cut, so none is left out for the vocabulary.
        return write_lark(root, ex.satisfiable(root))


@functools.lru_cache(maxsize=128)
def _parsed(kind: type[Grammar], text: str) -> ex.Node:
    root = kind._parse(text)
    ex.check_limits(root, kind._subject)
    live = ex.satisfiable(root)
    if root not in live:
        raise ConstraintError(
            f"{kind._subject} matches no text at all. Look for a rule that always needs itself, "
            "or an empty set of characters."
        )
    check_lark(kind._as_lark(text, root, live, None), kind._subject)
    return root


@functools.lru_cache(maxsize=64)
def _automaton(regex: Regex, start: Start) -> Automaton | None:
    plain = GrammarCursor(regex._lark(start), start, regex._subject)
    return small_automaton(regex._root, NaturalCursor(plain, start), plain.lead_in)


@functools.lru_cache(maxsize=128)
def _gaps(root: ex.Node) -> tuple[str, ...]:
    return tuple(dict.fromkeys(n.reason for n in ex.bottom_up(root) if isinstance(n, ex.Gap)))


@functools.lru_cache(maxsize=128)
def _has_references(root: ex.Node) -> bool:
    return any(isinstance(node, ex.Reference) for node in ex.bottom_up(root))


def _labels(root: ex.Node) -> Iterator[str]:
    """Yields the words of each choice among literals, such as `yes|no`.

    Leaving one out would be a wrong answer with no error. A lone character inside a longer
    text, as in `caf(é|e)`, is only a way to spell it.
    """
    for node in ex.bottom_up(root):
        if isinstance(node, ex.Choice):
            texts = [text for text in map(_literal, node.members) if text is not None]
            shortest = 1 if node is _unwrapped(root) else 2
            if len(texts) == len(node.members):
                yield from (t for t in texts if len(t) >= shortest and any(map(str.isalpha, t)))


def _literal(node: ex.Node) -> str | None:
    """Returns the text of a node that is one literal, or None for any other node."""
    node, text = _unwrapped(node), ""
    for part in node.members if isinstance(node, ex.Sequence) else [node]:
        if isinstance(part, ex.Text):
            text += part.text
        elif isinstance(part, ex.Characters) and len({*itertools.chain(*part.ranges)}) == 1:
            text += chr(part.ranges[0][0])
        else:
            return None
    return text


def _unwrapped(node: ex.Node) -> ex.Node:
    """Skips the rules and groups that only pass on to one other node."""
    seen = set()
    while node not in seen and not isinstance(node, ex.Repeat | ex.Sized):
        seen.add(node)
        if len(node.children) == 1 or isinstance(node, ex.Ignoring):
            node = node.children[0]
    return node


@functools.lru_cache(maxsize=128)
def _writable_lark(grammar: Grammar, model: _Model, supplied: frozenset[str]) -> str:
    """Writes the grammar without the branches that need a character the model lacks."""
    spelling = spelling_of(model[0])
    alphabet = sorted(map(ord, spelling.characters | supplied))

    def unwritable(leaf: ex.Node) -> list[str]:
        if isinstance(leaf, ex.Text):
            return [c for c in spelling.missing(leaf.text) if c not in supplied]
        if not isinstance(leaf, ex.Characters) or (
            spelling.writes_any and leaf.ranges[-1][1] > 127
        ):
            return []
        writable = any(ex.contains(leaf.ranges, code_point) for code_point in alphabet)
        return [] if writable else [chr(leaf.ranges[0][0])]

    root = grammar._root
    possible = ex.satisfiable(root)
    live = ex.productive(ex.bottom_up(root), lambda leaf: leaf in possible and not unwritable(leaf))
    if root in live:
        for label in _labels(root) if grammar._has_labels else ():
            if missing := unwritable(ex.Text(label)):
                raise missing_character(f"{grammar._subject}'s alternative {label!r}", missing[0])
        return grammar._as_lark(grammar._source, root, live, model)
    blocked = ex.blockers(root, live | (set(ex.bottom_up(root)) - possible))
    raise missing_character(grammar._subject, next(c for n in blocked for c in unwritable(n)))
