"""Compiles hints into a trie over token ids, with the bonus that each node has earned."""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from t5x_lite.constraints.hints import Hints
from t5x_lite.constraints.runtime.term_trie import token_bytes_of
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.words import BREAKS

ROOT = 0
# On speech, the errors in other words start to rise above a bonus of 3 with 100 phrases, and above
# 2 with 7,000. A longer list fits more sounds by chance.
_USUAL_BONUS, _USUAL_PHRASES, _LOSS_PER_DECADE = 2.5, 100, 0.3

Ids = tuple[int, ...]


class HintTrie(NamedTuple):
    """Arrays by node. The nodes are in breadth-first order, so siblings lie together.

    Attributes:
        token: The id that leads to it.
        first_child: Its children run from here to the next node's `first_child`.
        credit: The bonuses of the tokens up to it.
        kept_at_break: The part of that which whole phrases have earned, if its word ends here.
        kept: The same, if its word goes on in a way that no phrase does.
        opening_node: By id, the root's child, or the root.
        opening_credit: By id, that child's credit.
    """

    token: np.ndarray
    first_child: np.ndarray
    credit: np.ndarray
    kept_at_break: np.ndarray
    kept: np.ndarray
    opening_node: np.ndarray
    opening_credit: np.ndarray


@functools.lru_cache(maxsize=16)
def hint_trie(hints: Hints, vocabulary: Vocabulary, vocab_size: int) -> HintTrie:
    credits: dict[Ids, float] = {(): 0.0}
    earned: dict[Ids, float] = {}
    decades = math.log10(max(len(hints.bonuses) / _USUAL_PHRASES, 1))
    for phrase, given in hints.bonuses:
        bonus = _USUAL_BONUS - _LOSS_PER_DECADE * decades if given is None else given
        for ids in _spellings(phrase, vocabulary):
            for length in range(1, len(ids) + 1):
                credits[ids[:length]] = max(credits.get(ids[:length], 0.0), bonus * length)
            earned[ids] = max(earned.get(ids, 0.0), bonus * len(ids))
    paths = sorted(credits, key=lambda path: (len(path), path))
    numbers = {path: number for number, path in enumerate(paths)}
    parents = [numbers[path[:-1]] for path in paths[1:]]
    breaks = BREAKS[token_bytes_of(vocabulary, vocab_size).data[:, 0]]
    kept, kept_at_break = [0.0], [0.0]
    for path, parent in zip(paths[1:], parents, strict=True):
        kept.append((kept_at_break if breaks[path[-1]] else kept)[parent])
        kept_at_break.append(max(earned.get(path, 0.0), kept[-1]))
    token = np.array([0, *(path[-1] for path in paths[1:])], np.int32)
    first_child = 1 + np.searchsorted(parents, np.arange(len(paths) + 1))
    opening = np.full(vocab_size, ROOT, np.int32)
    opening[token[1 : first_child[1]]] = np.arange(1, first_child[1])
    credit_of = np.array([credits[path] for path in paths], np.float32)
    kept_arrays = np.array(kept_at_break, np.float32), np.array(kept, np.float32)
    return HintTrie(token, first_child, credit_of, *kept_arrays, opening, credit_of[opening])


def _spellings(phrase: str, vocabulary: Vocabulary) -> Iterator[Ids]:
    """Tokenises a phrase as written and capitalised, both after a space and without one."""
    texts = vocabulary.token_bytes
    for form in {phrase, phrase[0].upper() + phrase[1:]}:
        for text in {form, vocabulary.word_gap + form}:
            wanted = text.encode()
            for ids in vocabulary.encodings_inside(text):
                count, length = 0, 0
                while count < len(ids) and length < len(wanted):
                    count += 1
                    length += len(texts[ids[-count]])
                tail = tuple(ids[len(ids) - count :])
                if b"".join(texts[token] for token in tail) == wanted:
                    yield tail
                    break
