"""Prompt healing: the model writes the prompt's last word again, and may extend it."""

import functools

import numpy as np

from t5x_lite.constraints.base import FREE, Automaton
from t5x_lite.constraints.spelling import spelling_of
from t5x_lite.vocabulary import Vocabulary


def can_heal(vocabulary: Vocabulary, pending: str) -> bool:
    """Whether the vocabulary's ordinary tokens can spell `pending`."""
    return not spelling_of(vocabulary).missing(pending)


@functools.lru_cache(maxsize=256)
def healing_automaton(vocabulary: Vocabulary, pending: str) -> Automaton:
    """Allows every token sequence whose text starts with `pending`, and is then free.

    Node `n` has spelled the first `n` bytes.
    """
    spelling = spelling_of(vocabulary)
    spelling.require(pending, "Healing the prompt")
    text = pending.encode()
    edges: list[tuple[int, int]] = []
    first_edge = [0]
    for node in range(max(len(text), 1)):
        rest = text[node : node + spelling.longest + 1]
        targets = {token: node + length for token, length in spelling.prefixes_of(rest)}
        targets |= dict.fromkeys(spelling.starting_with(rest), FREE)
        if not text:
            targets[vocabulary.eos_id] = FREE
        edges += sorted(targets.items())
        first_edge.append(len(edges))
    edge_token, edge_target = np.array(edges, np.int32).T.copy()
    return Automaton(np.array(first_edge, np.int32), edge_token, edge_target)
