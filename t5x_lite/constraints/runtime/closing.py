"""Ends a text within the token limit, by allowing only tokens after which its ending still fits."""

from __future__ import annotations

import bisect
import copy
import dataclasses
import functools
import logging
import math

import numpy as np

from t5x_lite.base.options import named
from t5x_lite.constraints.base import Cursor, Start, Stretch
from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.frames import Frame
from t5x_lite.constraints.runtime.endings import Endings, first_character, first_of, joined
from t5x_lite.constraints.runtime.matcher import GrammarCursor, pack_mask, unpack_mask
from t5x_lite.constraints.spelling import LeadIn, Spelling, spelling_of
from t5x_lite.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_MOST_PLACES = 5_000
_NEVER = 2**30


@dataclasses.dataclass(eq=False, slots=True)
class _Place:
    """A state of the byte automaton, with its cached transitions and costs."""

    lead_in: LeadIn
    frames: frozenset[Frame | None]
    partial: bytes  # The start of a character that is not yet whole.
    after: dict[int, _Place] = dataclasses.field(default_factory=dict)
    cost: int | None = None
    dearest_step: int | None = None
    masks_by_cost: tuple[list[int], list[np.ndarray]] | None = None


class _Places:
    """A deterministic automaton over bytes, built as far as it is used, and shared by requests."""

    def __init__(self, root: ex.Node, spelling: Spelling) -> None:
        self.endings, self._root, self._spelling = Endings(root, spelling), root, spelling
        self._places: dict[tuple[LeadIn, frozenset[Frame | None], bytes], _Place] = {}
        self._num_tokens = {b"": 0}
        self._nowhere = self._place(LeadIn(), frozenset(), b"")

    def __len__(self) -> int:
        return len(self._places)

    def begin(self, typed: bytes, lead_in: LeadIn) -> _Place:
        first = self._place(LeadIn(), frozenset([self.endings.frames.enter(self._root)]), b"")
        return self._place(lead_in, self.walk(first, typed).frames, b"")

    def walk(self, place: _Place, text: bytes) -> _Place:
        for byte in text:
            place = place.after.get(byte) or self._step(place, byte)
        return place

    def cost(self, place: _Place) -> int:
        """The number of tokens that finish the text from `place`, EOS included."""
        if place.cost is None:
            ending = self._ending(place)
            place.cost = _NEVER if ending is None else self._fewest_tokens(ending) + 1
        return place.cost

    def dearest_step(self, place: _Place) -> int:
        """Returns the highest finite cost that one more character can lead to."""
        if place.dearest_step is None:
            moves = (move for frame in place.frames for move in self.endings.frames.moves(frame)[0])
            characters = {first_character(self._spelling, ranges) for ranges, _ in moves}
            costs = (self.cost(self.walk(place, c.encode())) for c in characters if c)
            place.dearest_step = max((cost for cost in costs if cost < _NEVER), default=0)
        return place.dearest_step

    def affordable(self, place: _Place, allowed: np.ndarray, budget: int) -> np.ndarray:
        """Narrows the `allowed` mask to tokens after which at most `budget` tokens finish."""
        if place.masks_by_cost is None:
            tokens = unpack_mask(allowed)
            costs = self._costs_after(place, tokens)
            costs[tokens == self._spelling.vocabulary.eos_id] = 0
            levels = np.unique(costs).tolist()
            masks = [pack_mask(tokens[costs <= level], len(allowed)) for level in levels]
            place.masks_by_cost = levels, [np.zeros_like(allowed), *masks]
        levels, masks = place.masks_by_cost
        return allowed & masks[bisect.bisect_right(levels, budget)]

    def _costs_after(self, place: _Place, tokens: np.ndarray) -> np.ndarray:
        """Returns the cost after each token. Tokens with a common prefix share its steps."""
        if len(tokens) < 200:
            texts = (self._spelling.texts[token] for token in tokens.tolist())
            return np.array([self.cost(self.walk(place, text)) for text in texts], int)
        data, offsets, lengths = self._spelling.packed
        numbers, at = {place: 0}, np.zeros(len(tokens), int)
        offsets, lengths = offsets[tokens], lengths[tokens]
        going_on = np.flatnonzero(lengths)
        for depth in range(lengths.max()):
            places = list(numbers)
            steps = at[going_on] * 256 + data[offsets[going_on] + depth]
            table = np.bincount(steps)
            for step in np.flatnonzero(table).tolist():
                source, byte = places[step >> 8], step & 255
                target = source.after.get(byte) or self._step(source, byte)
                table[step] = numbers.setdefault(target, len(numbers))
            at[going_on] = table[steps]
            going_on = going_on[lengths[going_on] > depth + 1]
        return np.array([self.cost(reached) for reached in numbers])[at]

    def _place(self, lead_in: LeadIn, frames: frozenset[Frame | None], partial: bytes) -> _Place:
        key = (lead_in, frames, partial)
        return self._places.get(key) or self._places.setdefault(key, _Place(*key))

    def _step(self, place: _Place, byte: int) -> _Place:
        lead_in, frames, text = place.lead_in, place.frames, place.partial + bytes([byte])
        if lead_in:
            lead_in, text = lead_in.read(text) or (LeadIn(), b"\xff")
        if text and len(text) == _character_size(text[0]):
            character, text = text.decode(errors="ignore"), b""
            frames = self.endings.frames.step(frames, character) if character else frozenset()
        place.after[byte] = self._place(lead_in, frames, text) if frames else self._nowhere
        return place.after[byte]

    def _ending(self, place: _Place) -> bytes | None:
        if not place.partial:
            ending = first_of(self.endings.of(frame) for frame in place.frames)
        else:
            begun = _characters_starting(place.partial)
            ending = first_of(
                joined([first_character(self._spelling, shared), self.endings.of(target)])
                for frame in place.frames
                for ranges, target in self.endings.frames.moves(frame)[0]
                if (shared := ex.intersection(ranges, begun))
            )
        if ending is None:
            return None
        if not ending and place.lead_in.may_end:
            return b""
        skipped = b" " if place.lead_in.may_skip_space and ending.startswith(" ") else b""
        return place.lead_in.pending + skipped + ending.encode()[len(place.partial) :]

    def _fewest_tokens(self, text: bytes) -> int:
        """Counts the tokens of `text`. Endings share suffixes, so each one's count is cached."""
        known = self._num_tokens
        unknown = next(at for at in range(len(text) + 1) if text[at:] in known)
        for at in reversed(range(unknown)):
            tail = text[at:]
            rests = (known[tail[size:]] for _, size in self._spelling.prefixes_of(tail))
            known[tail] = min(min(rests, default=_NEVER) + 1, _NEVER)
        return known[text]


def _character_size(first_byte: int) -> int:
    """Returns a UTF-8 character's length from its first byte, or 1 for an invalid byte."""
    return (
        1 + (first_byte >= 0xC2) + (first_byte >= 0xE0) + (first_byte >= 0xF0)
        if first_byte < 0xF5
        else 1
    )


def _characters_starting(partial: bytes) -> ex.Ranges:
    size = _character_size(partial[0])
    value = partial[0] & 0x7F >> size
    for byte in partial[1:]:
        value = value << 6 | byte & 0x3F
    unknown_bits = 6 * (size - len(partial))
    low = max(value << unknown_bits, {2: 0x80, 3: 0x800, 4: 0x10000}[size])
    return ex.merged([(low, min((value + 1 << unknown_bits) - 1, ex.LAST_CODE_POINT))])


@functools.lru_cache(maxsize=32)
def _shared(root: ex.Node, spelling: Spelling, vocab_size: int) -> list[_Places]:
    """Caches a schema's automaton in a list, so that one that grows large can be replaced."""
    return [_Places(root, spelling)]


def shortest_length(root: ex.Node, vocabulary: Vocabulary, vocab_size: int) -> int:
    """Returns the fewest tokens of any match, EOS included, or 0 if no ending can be planned."""
    (places,) = _shared(root, spelling_of(vocabulary), vocab_size)
    needed = places.cost(places.begin(b"", LeadIn()))
    return needed if needed < _NEVER else 0


class ClosingCursor(Cursor):
    """Narrows a grammar's cursor, as late as is safe, so that EOS comes within the limit.

    `forced_close` is set once the limit has ruled out something that the grammar allows.
    """

    def __init__(self, grammar: GrammarCursor, root: ex.Node, start: Start) -> None:
        spelling = spelling_of(start.vocabulary)
        cell = _shared(root, spelling, start.vocab_size)
        if len(cell[0]) > _MOST_PLACES:
            cell[0] = _Places(root, spelling)
        self.start, self._grammar, self._places = start, grammar, cell[0]
        self._place, self._unread = self._places.begin(grammar.typed, grammar.lead_in), b""
        self._ample = self._places.endings.most_bytes + len(grammar.lead_in.pending) + 2
        self._left = start.max_new_tokens
        needed = self._places.cost(self._place)
        if needed > self._left:
            logger.warning(
                "The shortest JSON for this schema takes %s tokens, but the limit is %d, so the "
                "output will be cut off. Raise %s.",
                needed if needed < _NEVER else "thousands of",
                self._left,
                named("max_new_tokens"),
            )
            self._ample = -math.inf

    def allows(self, token: int) -> bool:
        if not self._grammar.allows(token):
            return False
        if self._left > self._ample or token == self._grammar.eos_id:
            return True
        after = self._places.walk(self._here(), self._grammar.texts[token])
        return self._places.cost(after) < self._left

    def mask(self) -> np.ndarray:
        allowed = self._grammar.mask()
        if self._left > self._ample or not allowed.any():
            return allowed
        return self._places.affordable(self._here(), allowed, max(self._left - 1, 0))

    def advance(self, token: int) -> None:
        text = self._grammar.texts[token]
        if self._left <= self._ample and not self.forced_close:
            passed = (self._places.walk(self._here(), text[:n]) for n in range(len(text) or 1))
            self.forced_close = max(map(self._places.dearest_step, passed)) >= self._left
        self._grammar.advance(token)
        self._unread += text
        self._left -= 1

    def copy(self) -> ClosingCursor:
        twin = copy.copy(self)
        twin._grammar = self._grammar.copy()
        return twin

    def stretches(self) -> list[Stretch] | None:
        return self._grammar.stretches()

    def _here(self) -> _Place:
        """Returns the current state. It is updated lazily, so text far from the limit is free."""
        self._place, self._unread = self._places.walk(self._place, self._unread), b""
        return self._place
