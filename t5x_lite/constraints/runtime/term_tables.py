"""Turns terms into the tables that the search reads on the device."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.runtime.term_trie import (
    AT_BREAK,
    IN_WORD,
    Matcher,
    TokenBytes,
    Trie,
    token_bytes_of,
)
from t5x_lite.constraints.spelling import Spelling, spelling_of
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.words import BREAKS, UNSPACED

WIDTHS = (8, 32, 128)
"""How many forms of required terms a compiled step can hold."""
# A plan is packed as (tokens left, rank of its spelling, next token), so the least is the best.
_TOKEN_IDS, _NO_PLAN = 2**32, 2**62


@dataclasses.dataclass(frozen=True, eq=False)
class BiasTable:
    """Banned and boosted terms. A ban is a boost of minus infinity.

    Attributes:
        credit: For each node, the share of a boost that a term which has only begun gets in
            advance, so that a search is led into it. It is taken back if the term is dropped.
        tokens: Those that can do more than end a word. Only they are followed byte by byte.
    """

    matcher: Matcher
    credit: np.ndarray
    tokens: np.ndarray

    def node_after(self, prompt: bytes) -> int:
        """What the user has typed is not banned."""
        node, _ = self.matcher.read(AT_BREAK, prompt)
        return IN_WORD if self.awaits_ban(node) else node

    def awaits_ban(self, node: int) -> bool:
        """Whether the text ends with a banned word, and so has to go on with a letter."""
        return bool(self.matcher.on_break[node, 0] == -np.inf)

    def bans(self, data: bytes) -> bool:
        return bool(np.isneginf(self.matcher.read(AT_BREAK, data + b" ")[1][0]))


@functools.lru_cache(maxsize=16)
def bias_table(
    banned: tuple[str, ...],
    boosted: tuple[tuple[str, float], ...],
    vocabulary: Vocabulary,
    vocab_size: int,
) -> BiasTable:
    trie, values = Trie(), dict(boosted) | dict.fromkeys(banned, -np.inf)
    forms = [(value, *each) for t, value in values.items() for each in trie.add_term(t, [0], value)]
    matcher, credit = trie.link(1, np.float32), np.zeros((len(trie), 2), np.float32)
    for value, data, path in forms:
        if np.isfinite(value):
            shares = abs(value) * np.arange(len(path)) / len(data)
            shares[-1] *= matcher.on_break[path[-1], 0] != 0  # Otherwise it is paid on arrival.
            credit[path, int(value < 0)] = np.maximum(credit[path, int(value < 0)], shares)
    credit = trie.inherit(credit, np.maximum) @ np.array([1, -1], np.float32)
    tokens = token_bytes_of(vocabulary, vocab_size)
    index = _sorted_tokens(vocabulary, vocab_size)
    found = set(_matching_from_a_root(matcher, credit, tokens))
    rests = {(data[at:], np.isfinite(v)) for v, data, _ in forms for at in range(1, len(data))}
    for rest, is_boosted in rests:
        found.update(_going_on_with(rest, index, partly=is_boosted))
    return BiasTable(matcher, credit, np.array(sorted(found), np.int32))


def _matching_from_a_root(matcher: Matcher, credit: np.ndarray, tokens: TokenBytes) -> list[int]:
    arrives, awaits = matcher.on_arrival[:, 0] != 0, matcher.on_break[:, 0] != 0
    nodes = np.array([[IN_WORD], [AT_BREAK]]).repeat(len(tokens.texts), axis=1)
    matters = np.zeros(nodes.shape, bool)
    for at in range(tokens.length.max()):
        ids = np.flatnonzero(tokens.length > at)
        byte, before = tokens.data[ids, at], nodes[:, ids]
        nodes[:, ids] = after = matcher.moves[before, byte]
        matters[:, ids] |= (awaits[before] & BREAKS[byte]) | arrives[after]
    return np.flatnonzero((matters | awaits[nodes] | (credit[nodes] != 0)).any(axis=0)).tolist()


@functools.lru_cache(maxsize=4)
def _sorted_tokens(vocabulary: Vocabulary, vocab_size: int) -> list[tuple[bytes, int]]:
    return sorted(zip(token_bytes_of(vocabulary, vocab_size).texts, itertools.count()))


def _going_on_with(rest: bytes, index: list[tuple[bytes, int]], *, partly: bool) -> Iterator[int]:
    """The tokens that finish a term whose `rest` is left, and if `partly` those that get nearer."""
    for size in range(1 if partly else len(rest), len(rest) + 1):
        for at in range(bisect.bisect_left(index, (rest[:size], 0)), len(index)):
            text, token = index[at]
            if not (text.startswith(rest) if size == len(rest) else text == rest[:size]):
                break
            ends_in_letter = rest[-1:].isalnum()
            if len(text) == size or not ends_in_letter or BREAKS[text[size]]:
                yield token


class Required(NamedTuple):
    forms: tuple[str, ...]
    is_marker: bool = False
    """It counts inside a word too, and may come only once."""
    after: str | None = None
    """A form of another term, which must come first."""


@dataclasses.dataclass(frozen=True, eq=False)
class RequiredTable:
    """One request's required terms. There is a column for each form of each term.

    Attributes:
        next_token: For each node, the token that gets nearer to each form.
        saving: For each node, how many fewer tokens than its term's cost each form still takes.
        cost: The fewest tokens of a term's forms, in the column of its first form.
        done: Whether the prompt has the term.
        once: Whether the term may come only once.
        after: The column of the form that must come first, or -1.
        full_stop: A token that ends a word.
        first_node: Where the prompt ends.
    """

    matcher: Matcher
    next_token: np.ndarray
    saving: np.ndarray
    cost: np.ndarray
    done: np.ndarray
    once: np.ndarray
    after: np.ndarray
    full_stop: int
    first_node: int

    @property
    def width(self) -> int:
        return len(self.cost)

    @property
    def tokens_needed(self) -> int:
        """As `search.terms.Requirements.need`, at the start."""
        awaited = (self.matcher.on_break[self.first_node] > 0) & ~self.done
        left = ~self.done & ~awaited
        saved = 0 if awaited.any() else self.saving[self.first_node][left].max(initial=0)
        return int(self.cost[left].sum() - saved)


@functools.lru_cache(maxsize=4)
def required_table(
    terms: tuple[Required, ...], prompt: bytes, vocabulary: Vocabulary, vocab_size: int
) -> RequiredTable:
    """`prompt` is the bytes of the prompt's tokens."""
    forms = [(number, form) for number, term in enumerate(terms) for form in term.forms]
    if len(forms) > WIDTHS[-1]:
        raise ConstraintError(
            f"It has {len(forms):,} required terms, forms and placeholders; the limit is "
            f"{WIDTHS[-1]}. Split the input."
        )
    width = next(each for each in WIDTHS if each >= len(forms))
    term_of = np.array([number for number, _ in forms] + [-1] * (width - len(forms)))
    spelling, texts = spelling_of(vocabulary), token_bytes_of(vocabulary, vocab_size).texts
    trie, steps = Trie(), []
    for column, (number, form) in enumerate(forms):
        anywhere, ways = terms[number].is_marker, _spellings(form, spelling)
        spelled = [b"".join(texts[token] for token in tokens) for tokens in ways]
        own, bare = np.flatnonzero(term_of == number).tolist(), [s.lstrip(b" ") for s in spelled]
        trie.add_term(form, own, 1, anywhere=anywhere, spellings=bare)
        for rank, (tokens, data) in enumerate(zip(ways, spelled, strict=True)):
            path, at = trie.add(data), 0
            for used, token in enumerate(tokens):
                plan = ((len(tokens) - used) * 2 + rank) * _TOKEN_IDS + token
                steps.append((path[at], column, plan))
                at += len(texts[token])
    matcher, plans = trie.link(width, np.int8), np.full((len(trie), width), _NO_PLAN)
    for node, column, plan in steps:
        plans[node, column] = min(plans[node, column], plan)
    left, next_token = np.divmod(trie.inherit(plans, np.minimum), _TOKEN_IDS)
    left //= 2
    cost = np.array([left[IN_WORD, term_of == number].min() for number in term_of]) * (term_of >= 0)
    # Where the first word has no space, it is spelled as if it came after one.
    node, counts = matcher.read(AT_BREAK, prompt or b" " * (not vocabulary.adds_leading_space))
    columns: dict[str | None, int] = {form: column for column, (_, form) in enumerate(forms)}
    return RequiredTable(
        matcher,
        next_token.astype(np.int32),
        np.maximum(cost - left, 0).astype(np.int32),
        (cost * (np.diff(term_of, prepend=-1) != 0)).astype(np.int32),
        done=(counts != 0) | (term_of < 0),
        once=np.array([number >= 0 and terms[number].is_marker for number in term_of]),
        after=np.array([columns.get(terms[n].after, -1) if n >= 0 else -1 for n in term_of]),
        full_stop=spelling.id_of.get(b".", vocabulary.eos_id),
        first_node=node,
    )


def _spellings(form: str, spelling: Spelling) -> list[list[int]]:
    """Its tokens after a space, and with none. The first can follow any text."""
    texts = [form] if UNSPACED.match(form) else [f" {form}", form]
    spelling.require(texts[0], f"The required term {form!r}")
    return [tokens for tokens in map(spelling.spell, texts) if tokens]
