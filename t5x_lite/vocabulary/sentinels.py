"""Finds T5's sentinels, `<extra_id_0>` and the like, among a vocabulary's ids."""

import functools
import re
from typing import NamedTuple

from t5x_lite.vocabulary.base import Vocabulary

_SENTINEL = re.compile(rb" ?<extra_id_\d+>")


class Sentinels(NamedTuple):
    ids: frozenset[int]
    limit: int
    """Every id from here up is a sentinel or has no text, so an upper limit can ban them."""

    @property
    def below_limit(self) -> tuple[int, ...]:
        """The sentinels that added tokens follow. Most vocabularies have none."""
        return tuple(sorted(token for token in self.ids if token < self.limit))


@functools.lru_cache(maxsize=16)
def sentinels_of(vocabulary: Vocabulary) -> Sentinels:
    texts, limit = vocabulary.token_bytes, vocabulary.vocab_size
    ids = frozenset(token for token, text in enumerate(texts) if _SENTINEL.fullmatch(text))
    while limit - 1 in ids:
        limit -= 1
    return Sentinels(ids, limit)
