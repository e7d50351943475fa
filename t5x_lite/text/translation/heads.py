"""Chooses the cross-attention heads that align words, for any model and with no gold data.

The model is made to read a few sentences, and to write each again with its first phrase moved to
the end. Every word's link is then known, and a head cannot find it from positions alone. Heads
that find these links also link a word to its translation. The choice depends only on the model.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from t5x_lite.text.translation.alignment import Side, attention_by_word

_COUNT = 8
_PHRASES = (
    ("In 1987", "Maria met Peter in Toronto"),
    ("On Tuesday", "the train from Lisbon carried 312 passengers to Madrid"),
    ("According to Nokia", "the factory near Oslo will close in 2031"),
    ("Last week", "Anna sold her old Toyota to a neighbour called Bruno"),
    ("For six years", "Omar worked for Siemens in Chile"),
    ("Of the 870 letters that Laura wrote", "only 45 have survived"),
    ("If it rains in Dublin", "Victor will take a bus to his hotel"),
    ("Before Nina arrived", "Hugo left Amsterdam with two friends"),
)
PROBES = tuple((f"{first} {rest}.", f"{rest} {first}.") for first, rest in _PHRASES)
"""Each input, and the output that the model is made to write."""


class Head(NamedTuple):
    layer: int
    head: int
    reads: bool
    """It aligns a token at the step that reads it, not at the one that writes it.

    Early layers do the first, and late ones the second (Chen and others, 2020, "Shift-Att").
    """


Weights = Float[np.ndarray, "heads steps input_tokens"]


def positions(heads: Iterable[Head]) -> tuple[tuple[int, int], ...]:
    return tuple((each.layer, each.head) for each in heads)


def best_heads(
    candidates: Sequence[tuple[int, int]], probes: Iterable[tuple[Weights, Side, Side]]
) -> tuple[Head, ...]:
    """Returns the heads that give most attention to the right words of the probes."""
    totals = np.zeros((2, len(candidates)))
    for weights, source, output in probes:
        inputs = source.texts()
        links = [(row, inputs.index(w)) for row, w in enumerate(output.texts()) if w in inputs]
        rows, columns = np.array(links[:-1], int).reshape(-1, 2).T
        for reads in (False, True):
            attention = attention_by_word(_at_step(weights, reads=reads), source, output)
            totals[int(reads)] += attention[:, rows, columns].sum(axis=-1)
    # A small model has few good heads, and the others would only add noise.
    count = min(_COUNT, max(len(candidates) // 4, 1))
    order = np.argsort(-totals, axis=None, kind="stable")[:count]
    chosen = zip(*np.unravel_index(order, totals.shape), strict=True)
    return tuple(sorted(Head(*candidates[int(at)], bool(reads)) for reads, at in chosen))


def mean_weights(
    heads: Sequence[Head], weights: Weights
) -> Float[np.ndarray, "output_tokens input_tokens"]:
    pairs = zip(heads, weights, strict=True)
    return np.mean([_at_step(each, reads=head.reads) for head, each in pairs], axis=0)


def _at_step(weights: np.ndarray, *, reads: bool) -> np.ndarray:
    """Gives each output token but the final EOS one row."""
    return weights[..., 1:, :] if reads else weights[..., :-1, :]
