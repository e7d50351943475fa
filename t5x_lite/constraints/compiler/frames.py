"""Positions in a grammar that has no left recursion, followed a character at a time.

llguidance says what may come next, but not how far away the end is. Closing JSON needs that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

from t5x_lite.constraints.compiler import expressions as ex


@dataclasses.dataclass(eq=False, slots=True)
class Frame:
    """A parse stack: the rest of `node` from `progress` on, and then `parent`."""

    node: ex.Node
    progress: Any
    parent: Frame | None


Move = tuple[ex.Ranges, Frame | None]
"""Some characters, and where each of them leads. None is the end of the grammar."""


class Frames:
    """Interns frames, so each position is one object, and caches their transitions."""

    def __init__(self) -> None:
        self._frames: dict[tuple[ex.Node, Any, Frame | None], Frame] = {}
        self._moves: dict[Frame | None, tuple[list[Move], bool]] = {}

    def enter(self, node: ex.Node, parent: Frame | None = None) -> Frame:
        return self._frame(
            node, (self.enter(node.body), 0) if isinstance(node, ex.Sized) else 0, parent
        )

    def moves(self, start: Frame | None) -> tuple[list[Move], bool]:
        """Returns the transitions from a position, and whether the text may end there."""
        if start not in self._moves:
            moves: list[Move] = []
            reached, seen = [start], {start}
            for frame in reached:
                for other in self._open(frame, moves, seen) if frame else ():
                    if other not in seen:
                        seen.add(other)
                        reached.append(other)
            self._moves[start] = moves, None in seen
        return self._moves[start]

    def step(self, frames: Iterable[Frame | None], character: str) -> frozenset[Frame | None]:
        code_point = ord(character)
        moves = (move for frame in frames for move in self.moves(frame)[0])
        return frozenset(target for ranges, target in moves if ex.contains(ranges, code_point))

    def _frame(self, node: ex.Node, progress: Any, parent: Frame | None) -> Frame:
        key = (node, progress, parent)
        return self._frames.get(key) or self._frames.setdefault(key, Frame(*key))

    def _open(self, frame: Frame, moves: list[Move], seen: set[Frame | None]) -> list[Frame | None]:
        """Adds the frame's own moves, and returns the frames it reaches without a character."""
        node, done, parent = frame.node, frame.progress, frame.parent
        if isinstance(node, ex.Characters):
            moves.append((node.ranges, parent))
            return []
        if isinstance(node, ex.Text | ex.Sequence):
            length = len(node.text if isinstance(node, ex.Text) else node.members)
            if length == 0:
                return [parent]
            after = self._frame(node, done + 1, parent) if done + 1 < length else parent
            if isinstance(node, ex.Sequence):
                return [self.enter(node.members[done], after)]
            moves.append((((ord(node.text[done]), ord(node.text[done])),), after))
            return []
        if isinstance(node, ex.Repeat):
            if done and self._frames.get((node, done - 1, parent), False) in seen:
                return [parent]  # The body matched nothing, as every further round could.
            reached = [parent] if done >= node.low else []
            if done != node.high:
                reached.append(self.enter(node.body, self._frame(node, _next(node, done), parent)))
            return reached
        if isinstance(node, ex.Sized):
            inner, count = done
            inner_moves, may_end = self.moves(inner)
            for ranges, target in inner_moves if count != node.high else ():
                moves.append((ranges, self._frame(node, (target, _next(node, count)), parent)))
            return [parent] if may_end and count >= node.low else []
        return [self.enter(child, parent) for child in node.children]


def _next(node: ex.Repeat | ex.Sized, count: int) -> int:
    """Advances a repeat count. With no upper bound, counts past the minimum are one state."""
    return min(count + 1, node.low) if node.high is None else count + 1


def matches(node: ex.Node, text: str) -> bool:
    """Whether `text` matches in full. Unlike `re`, this never takes exponential time."""
    frames = Frames()
    current: frozenset[Frame | None] = frozenset([frames.enter(node)])
    for character in text:
        current = frames.step(current, character)
    return any(frames.moves(frame)[1] for frame in current)


def may_overlap(first: ex.Node, second: ex.Node, most_pairs: int = 2_000) -> bool:
    """Whether some text may match both. False is certain, and True is not."""
    frames = Frames()
    pairs: list[tuple[Frame | None, Frame | None]] = [(frames.enter(first), frames.enter(second))]
    seen = set(pairs)
    for left, right in pairs:
        (left_moves, left_ends), (right_moves, right_ends) = frames.moves(left), frames.moves(right)
        if (left_ends and right_ends) or len(pairs) > most_pairs:
            return True
        for left_ranges, left_target in left_moves:
            for right_ranges, right_target in right_moves:
                pair = (left_target, right_target)
                if pair not in seen and ex.intersection(left_ranges, right_ranges):
                    seen.add(pair)
                    pairs.append(pair)
    return False
