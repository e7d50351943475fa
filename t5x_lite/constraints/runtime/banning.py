"""Keeps a grammar out of dead ends that banned words would cause."""

from __future__ import annotations

import copy

import numpy as np

from t5x_lite.constraints.base import Cursor
from t5x_lite.constraints.runtime.matcher import pack_mask, unpack_mask
from t5x_lite.constraints.runtime.term_tables import BiasTable
from t5x_lite.constraints.runtime.term_trie import TokenBytes
from t5x_lite.vocabulary.words import BREAKS


class BanningCursor(Cursor):
    """Refuses a token that completes a banned word, unless the grammar can extend that word.

    The ban itself is applied on the device, which sees a word's end only one token later.
    """

    def __init__(self, grammar: Cursor, biases: BiasTable, tokens: TokenBytes, node: int) -> None:
        self.start, self.sees_tokens = grammar.start, grammar.sees_tokens
        self._grammar, self._biases, self._tokens, self._node = grammar, biases, tokens, node

    def allows(self, token: int) -> bool:
        return self._grammar.allows(token) and not self._is_trap(token)

    def mask(self) -> np.ndarray:
        mask, tokens = self._grammar.mask(), self._biases.tokens
        allowed = tokens[(mask[tokens // 32] >> tokens % 32) & 1 == 1].tolist()
        return mask & ~pack_mask(list(filter(self._is_trap, allowed)), len(mask))

    def advance(self, token: int) -> None:
        self._grammar.advance(token)
        self._node, self.forced_close = self._after(token), self._grammar.forced_close

    def copy(self) -> BanningCursor:
        twin = copy.copy(self)
        twin._grammar = self._grammar.copy()
        return twin

    def _after(self, token: int) -> int:
        return self._biases.matcher.read(self._node, self._tokens.texts[token])[0]

    def _is_trap(self, token: int) -> bool:
        if not (self._tokens.texts[token] and self._biases.awaits_ban(self._after(token))):
            return False
        (twin := self._grammar.copy()).advance(token)
        return bool(BREAKS[self._tokens.data[unpack_mask(twin.mask()), 0]].all())
