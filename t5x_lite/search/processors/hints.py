"""Hints: a bonus for each token that goes on with a listed phrase, taken back if it is left."""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.backends.xla import resize
from t5x_lite.constraints.runtime.hint_trie import ROOT, HintTrie
from t5x_lite.search.processors.base import Logits, Order, Step
from t5x_lite.search.processors.words import WordProcessor
from t5x_lite.search.settings import any_length, leaf
from t5x_lite.search.state import SearchState

_NODES, _BRANCHES, _IDS = any_length(4096), any_length(32), any_length(256, growth=2)


class Place(NamedTuple):
    node: Int[Array, "batch lanes"]
    is_between_words: Bool[Array, "batch lanes"]
    """A word may start here with no space before it."""


class HintBonus(WordProcessor):
    """Follows each hypothesis through a `HintTrie`, whose arrays these are.

    A step costs the same for any number of phrases: it reads one node's branches, and the
    table of first tokens.
    """

    token: Int[Array, "batch nodes"] = leaf("int32", _NODES)
    first_child: Int[Array, "batch nodes"] = leaf("int32", _NODES)
    credit: Float[Array, "batch nodes"] = leaf("float32", _NODES)
    kept_at_break: Float[Array, "batch nodes"] = leaf("float32", _NODES)
    kept: Float[Array, "batch nodes"] = leaf("float32", _NODES)
    opening_node: Int[Array, "batch ids"] = leaf("int32", _IDS)
    opening_credit: Float[Array, "batch ids"] = leaf("float32", _IDS)
    branches: Int[Array, "batch branches"] = leaf("int32", _BRANCHES)
    """Only its length counts: the most children that a node other than the root has."""

    order = Order.BIAS
    allows_pruning = False
    reads_vocabulary = False

    @classmethod
    def of(cls, trie: HintTrie) -> Self:
        most = np.diff(trie.first_child[ROOT + 1 :]).max(initial=0)
        return cls(**trie._asdict(), branches=np.zeros(most))  # type: ignore[arg-type]

    def init(self, state: SearchState) -> Place:
        last = state.lanes.last_token
        return Place(jnp.full_like(last, ROOT), self._is_between_words(last))

    def __call__(self, step: Step, place: Place, logits: Logits) -> Logits:
        vocab_size, breaks, node = logits.shape[-1], self.words.breaks, place.node[..., None]
        credit, ends_word = _at(self.credit, node), breaks | self.words.is_silent
        kept = jnp.where(ends_word, _at(self.kept_at_break, node), _at(self.kept, node))
        may_open = breaks | place.is_between_words[..., None]
        opening = jnp.where(may_open, resize(self.opening_credit, vocab_size, 1)[:, None], 0)
        children, tokens = self._children(place.node)
        staying = jnp.take_along_axis(logits, tokens, -1) + _at(self.credit, children) - credit
        rows, lanes, _ = jnp.indices(tokens.shape, sparse=True)
        ids = jnp.where(tokens < 0, vocab_size, tokens)
        return (logits + (kept - credit) + opening).at[rows, lanes, ids].set(staying, mode="drop")

    def update(self, step: Step, place: Place, tokens: Int[Array, "batch picks"]) -> Place:
        children, known = self._children(place.node)
        child = jnp.where(known == tokens[..., None], children, ROOT).max(axis=-1)
        may_open = self.words.breaks[tokens] | place.is_between_words
        opened = jnp.where(may_open, _at(self.opening_node, tokens), ROOT)
        return Place(jnp.where(child == ROOT, opened, child), self._is_between_words(tokens))

    def _children(self, node: Int[Array, "batch lanes"]) -> tuple[Array, Array]:
        """Lists each node's children and their tokens, padded with -1. The root's are left out."""
        first, end = (_at(self.first_child, node + step)[..., None] for step in (0, 1))
        children = first + jnp.arange(self.branches.shape[-1], dtype=first.dtype)
        is_child = (children < end) & (node != ROOT)[..., None]
        return children, jnp.where(is_child, _at(self.token, children), -1)

    def _is_between_words(self, last: Array) -> Array:
        return self.words.is_blank[last] | self.words.opens[last]


def _at(table: Array, index: Int[Array, "batch ..."]) -> Array:
    """Looks each row's indices up in that row's table."""
    flat = jnp.take_along_axis(table, index.reshape(len(table), -1), axis=1, mode="clip")
    return flat.reshape(index.shape)
