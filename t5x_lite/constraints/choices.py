"""A fixed list of strings, as a trie of tokens."""

import bisect
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.base.options import named
from t5x_lite.constraints.base import Automaton, Constraint, Start
from t5x_lite.constraints.spelling import require_text, spelling_of
from t5x_lite.vocabulary import Vocabulary


class Choices(Constraint):
    """The output is one of `strings`, taken literally.

    Each string has one tokenisation, so a beam search returns distinct choices. The trie is
    searched on the device, and its size hardly affects the speed.
    """

    def __init__(self, strings: Iterable[str]) -> None:
        if isinstance(strings, str | bytes) or not isinstance(strings, Iterable):
            raise ConstraintError(
                f"Choices takes a list of strings, not one {type(strings).__name__}. "
                'Write Choices(["yes", "no"]).'
            )
        given = list(strings)
        if not given:
            raise ConstraintError("Choices needs at least one string.")
        for index, string in enumerate(given):
            require_text(string, f"Choice {index}")
        self._strings = tuple(sorted(set(given)))
        self._hash = hash(self._strings)

    def start(self, start: Start) -> Automaton:
        typed = start.prompt if start.constrain_prompt else ""
        if start.drops_space:
            gaps: tuple[str, ...] = (" ",)
        elif start.constrain_prompt or not start.prompt[-1:].strip():
            gaps = ("",)
        elif start.pending:
            gaps = ("", " ")  # A choice may finish the healed word, or be the next word.
        else:
            gaps = (start.vocabulary.word_gap,)
        return _automaton(self, start.vocabulary, typed, start.pending, gaps)

    def without(self, is_banned: Callable[[str], bool]) -> "Choices":
        if not (kept := [each for each in self._strings if not is_banned(each)]):
            raise ConstraintError("Every choice has a banned word. Ban fewer.")
        return Choices(kept)

    def _starting_with(self, typed: str) -> Sequence[str]:
        def head(string: str) -> str:
            return string[: len(typed)]

        first = bisect.bisect_left(self._strings, typed, key=head)
        return self._strings[first : bisect.bisect_right(self._strings, typed, key=head)]

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Choices) and self._strings == other._strings)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type, tuple[tuple[str, ...]]]:
        return Choices, (self._strings,)  # A string's hash differs between processes.

    def __repr__(self) -> str:
        more = f" and {len(self._strings) - 5:,} more" if len(self._strings) > 5 else ""
        return f"Choices({list(self._strings[:5])!r}{more})"


@functools.lru_cache(maxsize=64)
def _automaton(
    choices: Choices, vocabulary: Vocabulary, typed: str, pending: str, gaps: tuple[str, ...]
) -> Automaton:
    """Builds the trie of each choice: `pending`, one of `gaps`, and the rest after `typed`."""
    spelling = spelling_of(vocabulary)
    strings = choices._starting_with(typed)
    if not strings:
        raise ConstraintError(
            f"No choice starts with the prompt {typed!r}. Correct it, or turn off "
            f"{named('constrain_prompt')}."
        )
    spelling.require(pending, "Healing the prompt")
    # A prompt's trailing space is in the text already, so it needs no token before EOS.
    ending = "" if pending == " " else pending
    sequences = []
    for string in strings:
        rest = string[len(typed) :]
        texts = [pending + gap + rest for gap in gaps] if rest else [ending]
        spelled = [tokens for tokens in map(spelling.spell, texts) if tokens is not None]
        if not spelled:
            spelling.require(texts[0], f"The choice {string!r}")
        sequences += [[*tokens, vocabulary.eos_id] for tokens in spelled]
    return _trie(sequences, vocabulary.vocab_size)


def _trie(sequences: list[list[int]], vocab_size: int) -> Automaton:
    """Builds a trie level by level, so edges are sorted and edge `n` leads to node `n + 1`."""
    tokens = np.fromiter(itertools.chain.from_iterable(sequences), np.int64)
    ends = np.cumsum([len(sequence) for sequence in sequences])
    at = np.concatenate([[0], ends[:-1]])
    nodes = np.zeros(len(sequences), np.int64)
    levels, num_nodes = [], 1
    while len(at):
        edges, which = np.unique(nodes * vocab_size + tokens[at], return_inverse=True)
        levels.append(edges)
        going_on = at + 1 < ends
        nodes, at, ends = num_nodes + which[going_on], at[going_on] + 1, ends[going_on]
        num_nodes += len(edges)
    sources, edge_token = np.divmod(np.concatenate(levels), vocab_size)
    return Automaton(
        first_edge=np.searchsorted(sources, np.arange(num_nodes + 1)).astype(np.int32),
        edge_token=edge_token.astype(np.int32),
        edge_target=np.arange(1, num_nodes, dtype=np.int32),
    )
