"""The tables by which the device reads words: each token's bytes, and automata over bytes."""

import dataclasses
import functools
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Int, UInt8

from t5x_lite.constraints.runtime.term_trie import token_bytes_of
from t5x_lite.search.processors.base import LogitsProcessor
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.words import BREAKS

Nodes = Int[Array, "batch *others"]

_JOINERS = tuple(each.encode() for each in "-'’")
_OPENERS = _JOINERS + tuple(each.encode() for each in '([{/"„“‘«»¿¡')


class WordTable(NamedTuple):
    """How each token stands to words. EOS breaks a word, and is not silent."""

    data: UInt8[Array, "vocab longest"]
    length: Int[Array, " vocab"]
    breaks: Bool[Array, " vocab"]
    """It starts with something other than a letter."""
    joins: Bool[Array, " vocab"]
    """It starts with a hyphen or an apostrophe."""
    is_silent: Bool[Array, " vocab"]
    is_blank: Bool[Array, " vocab"]
    opens: Bool[Array, " vocab"]
    """It ends with an opening quote or bracket, a hyphen or an apostrophe: a word may follow."""


@functools.lru_cache(maxsize=4)
def _word_table(vocabulary: Vocabulary, vocab_size: int) -> WordTable:
    texts, data, length = token_bytes_of(vocabulary, vocab_size)
    is_eos = np.arange(vocab_size) == vocabulary.eos_id
    breaks, is_silent = np.where(length > 0, BREAKS[data[:, 0]], is_eos), (length == 0) & ~is_eos
    flags = [(t.startswith(_JOINERS), not t.strip(), t.endswith(_OPENERS)) for t in texts]
    joins, is_blank, opens = np.array(flags).T
    return jax.device_put(WordTable(data, length, breaks, joins, is_silent, is_blank, opens))  # type: ignore[arg-type]


class WordProcessor(LogitsProcessor):
    """A processor that reads the text of tokens."""

    words: WordTable = dataclasses.field(default=None, kw_only=True)  # type: ignore[assignment]

    def with_vocabulary(self, vocabulary: Vocabulary, vocab_size: int) -> Self:
        return dataclasses.replace(self, words=_word_table(vocabulary, vocab_size))

    def at(self, name: str, node: Nodes, *more: Array) -> Array:
        """For `read`: indexes the named array of each row's own `Matcher`."""
        raise NotImplementedError

    def read(self, node: Nodes, tokens: Nodes) -> tuple[Nodes, Array]:
        """Runs the matcher over each token. Returns the node after it, and its matches' sum."""
        length, at = self.words.length[tokens], self.at

        def read_byte(index: Array, carry: tuple[Array, Array]) -> tuple[Array, Array]:
            node, total = carry
            byte, inside = self.words.data[tokens, index], index < length
            breaks = inside & jnp.asarray(BREAKS)[byte]
            total += jnp.where(breaks[..., None], at("on_break", node), 0)
            node = jnp.where(inside, at("moves", node, byte), node)
            return node, total + jnp.where(inside[..., None], at("on_arrival", node), 0)

        node = jnp.broadcast_to(node, jnp.broadcast_shapes(node.shape, tokens.shape))
        nothing = jnp.zeros_like(at("on_break", node))
        return lax.fori_loop(0, length.max(), read_byte, (node, nothing))


def for_each(rows: Array, ndim: int) -> Array:
    """Lets an array with a row for each request broadcast against one that has `ndim` axes."""
    return jnp.expand_dims(rows, range(1, ndim - rows.ndim + 1))
