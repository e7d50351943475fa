"""The shortest way to finish a text, from any position in its grammar.

Of equally short endings the first in a fixed order is taken. So after some of an ending is
written, the rest of it is the new ending, and a text that follows it always gets nearer its end.
"""

import functools
import math
import string
from collections.abc import Iterable

from t5x_lite.constraints.compiler import expressions as ex
from t5x_lite.constraints.compiler.frames import Frame, Frames
from t5x_lite.constraints.spelling import Spelling

LONGEST_ENDING = 8_192
_MOST_SEARCHED = 200_000

# Filler is made of digits and letters where it can be.
_ASCII_ORDER = "".join(
    dict.fromkeys(
        string.digits + string.ascii_lowercase + string.printable + bytes(range(128)).decode()
    )
)
_RANKS = {ord(character): rank for rank, character in enumerate(_ASCII_ORDER)}


def first_of(texts: Iterable[str | None]) -> str | None:
    """Returns the shortest of the texts. None stands for a text that cannot be written."""
    found = [text for text in texts if text is not None]
    if len(found) < 2:
        return found[0] if found else None
    length = min(map(len, found))
    return min((t for t in found if len(t) == length), key=lambda text: text.translate(_RANKS))


def joined(parts: Iterable[str | None]) -> str | None:
    whole = ""
    for part in parts:
        if part is None or len(whole) + len(part) > LONGEST_ENDING:
            return None
        whole += part
    return whole


@functools.lru_cache(maxsize=4096)
def first_character(spelling: Spelling, ranges: ex.Ranges) -> str | None:
    """The first of `ranges` that the vocabulary can write."""
    for character in _ASCII_ORDER:
        if character in spelling.alphabet and ex.contains(ranges, ord(character)):
            return character
    if spelling.writes_any and ranges and ranges[-1][1] >= 128:
        return next(chr(max(low, 128)) for low, high in ranges if high >= 128)
    found = [c for c in spelling.characters if ex.contains(ranges, ord(c))]
    return min(found, key=lambda c: (c not in spelling.alphabet, c), default=None)


class Endings:
    """The endings of one grammar in one vocabulary.

    Attributes:
        most_bytes: No ending is longer. Infinite if values can nest without bound.
    """

    def __init__(self, root: ex.Node, spelling: Spelling) -> None:
        self.frames, self._spelling = Frames(), spelling
        self._of_frame: dict[Frame | None, str | None] = {None: ""}
        self._of_sized: dict[tuple[ex.Node, tuple], str | None] = {}
        nodes = ex.bottom_up(root)
        self._of_node: dict[ex.Node, str | None] = dict.fromkeys(nodes)
        changed, recursive = True, ex.is_recursive(root)
        while changed:
            changed = False
            for node in nodes:
                shortest = self._rest_of(self.frames.enter(node))
                changed |= recursive and shortest != self._of_node[node]
                self._of_node[node] = shortest
        self.most_bytes = math.inf if recursive else self._most_bytes(nodes)

    def of(self, frame: Frame | None) -> str | None:
        unknown = []
        while frame is not None and frame not in self._of_frame:
            unknown.append(frame)
            frame = frame.parent
        ending = self._of_frame[frame]
        for frame in reversed(unknown):
            ending = self._of_frame[frame] = joined([self._rest_of(frame), ending])
        return ending

    def _rest_of(self, frame: Frame) -> str | None:
        """Returns the shortest ending of the frame's own node."""
        node, done = frame.node, frame.progress
        if isinstance(node, ex.Text):
            return None if self._spelling.missing(node.text[done:]) else node.text[done:]
        if isinstance(node, ex.Characters):
            return first_character(self._spelling, node.ranges)
        if isinstance(node, ex.Sequence):
            return joined(self._of_node[member] for member in node.members[done:])
        if isinstance(node, ex.Repeat):
            return joined([self._of_node[node.body]] * (node.low - done))
        if isinstance(node, ex.Sized):
            if (node, done) not in self._of_sized:
                self._of_sized[node, done] = self._search(node, *done)
            return self._of_sized[node, done]
        return first_of(self._of_node[child] for child in node.children)

    def _search(self, node: ex.Sized, start: Frame | None, count: int) -> str | None:
        """Searches breadth first, as the pattern's shortest ending may be too short."""
        level: dict[Frame | None, str | None] = {start: ""}
        seen: set[Frame | None] = set()
        searched = 0
        while level and searched < _MOST_SEARCHED and (node.high is None or count <= node.high):
            if count >= node.low:
                ending = first_of(t for frame, t in level.items() if self.frames.moves(frame)[1])
                if ending is not None:
                    return ending
                seen.update(level)
            following: dict[Frame | None, str | None] = {}
            for frame, text in level.items():
                for ranges, target in self.frames.moves(frame)[0]:
                    searched += 1
                    longer = joined([text, first_character(self._spelling, ranges)])
                    if longer and target not in seen:
                        following[target] = first_of([longer, following.get(target)])
            level, count = following, count + 1
        return None

    def _most_bytes(self, nodes: list[ex.Node]) -> float:
        most: dict[ex.Node, float] = {}
        for node in nodes:
            shortest = self._of_node[node]
            within = [most[child] for child in node.children]
            if isinstance(node, ex.Sized) or (shortest is None and node is not ex.NOTHING):
                return math.inf
            if isinstance(node, ex.Sequence):
                after = len(shortest or "")
                for index, member in enumerate(node.members):
                    after -= len(self._of_node[member] or "")
                    within[index] += after
            elif isinstance(node, ex.Repeat) and node.low:
                within[0] += len(shortest or "") - len(self._of_node[node.body] or "")
            most[node] = max([len(shortest or ""), *within])
        leaves = (self._of_node[node] or "" for node in nodes if not node.children)
        # The 3 is for the rest of a character of which one byte is written.
        return most[nodes[-1]] * (1 if all(map(str.isascii, leaves)) else 4) + 3
