"""Prompt healing: the model writes the prompt's last word again, and may extend it."""

import functools

import numpy as np

from t5x_lite.constraints.base import FREE, Automaton
from t5x_lite.constraints.spelling import LeadIn, spelling_of
from t5x_lite.vocabulary import Vocabulary


def can_heal(vocabulary: Vocabulary, pending: str) -> bool:
    """Whether the vocabulary's ordinary tokens can spell `pending`."""
    return spelling_of(vocabulary).can_spell(pending)


@functools.lru_cache(maxsize=256)
def healing_automaton(vocabulary: Vocabulary, pending: str) -> Automaton:
    """Allows every token sequence whose text starts with `pending`, and is then free.

    Node `n` has spelled the first `n` bytes. A trailing space is in the text already, so EOS may
    come in its place.
    """
    spelling = spelling_of(vocabulary)
    spelling.require(pending, "Healing the prompt")
    text = pending.encode()
    nodes: list[dict[int, int]] = [{} for _ in range(max(len(text), 1))]
    for node in reversed(range(len(nodes))):
        rest = text[node : node + spelling.longest + 1]
        steps = ((token, node + length) for token, length in spelling.prefixes_of(rest))
        nodes[node] = {token: end for token, end in steps if end < len(text) and nodes[end]}
        nodes[node] |= dict.fromkeys(spelling.starting_with(rest), FREE)
    if LeadIn(text).may_end:
        nodes[0][vocabulary.eos_id] = FREE
    edges = [edge for targets in nodes for edge in sorted(targets.items())]
    edge_token, edge_target = np.array(edges, np.int32).T.copy()
    return Automaton(np.cumsum([0, *map(len, nodes)], dtype=np.int32), edge_token, edge_target)
