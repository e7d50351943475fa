"""The grammar graph that regexes, GBNF, Lark and JSON Schemas are all compiled to.

Nodes compare by identity, and may be shared. Only a `Rule` can close a cycle. Nothing here
recurses, because a grammar may be deeper than Python's stack.
"""

import bisect
import collections
import copy
import dataclasses
from collections.abc import Callable, Collection, Iterable

from t5x_lite.base.errors import ConstraintError

MAX_DEPTH = 1_000
MAX_NODES = 100_000
MAX_PARTS = 2_000
MAX_REPEAT = 100_000
LAST_CODE_POINT = 0x10FFFF

Ranges = tuple[tuple[int, int], ...]
"""Sorted, disjoint, inclusive ranges of code points."""


class Unenforceable(ConstraintError):
    """A well-formed part of a constraint that cannot be followed while decoding."""


class Node:
    @property
    def children(self) -> "tuple[Node, ...]":
        return ()


@dataclasses.dataclass(eq=False)
class Text(Node):
    text: str


@dataclasses.dataclass(eq=False)
class Characters(Node):
    """Any one character in `ranges`."""

    ranges: Ranges


@dataclasses.dataclass(eq=False)
class Reference(Node):
    """One whole token, by its name or by ranges of ids; if `negated`, any other one."""

    token: str | tuple[tuple[int, int], ...]
    negated: bool
    position: int
    """In the grammar's text. Only a vocabulary can show that a reference is wrong."""


_Leaf = Text | Characters | Reference


class _Group(Node):
    def __init__(self, *members: Node) -> None:
        self.members = members

    @property
    def children(self) -> tuple[Node, ...]:
        return self.members


class Sequence(_Group):
    """Matches its members in order. With none, it matches the empty text."""


class MadeUpKey(Sequence):
    """A JSON key that the schema does not name. `UniqueKeysCursor` stops it from repeating."""


class Choice(_Group):
    """Matches any one of its members. With none, it matches nothing."""


class Gap(Choice):
    """Stands for a part that cannot be enforced, and matches nothing. `reason` is a message."""

    def __init__(self, reason: str) -> None:
        super().__init__()
        self.reason = reason


@dataclasses.dataclass(eq=False, repr=False)
class _Wrapper(Node):
    body: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return (self.body,)


class Rule(_Wrapper):
    """A name for `body`, which is filled in later so that it can refer to the rule."""


class Lexeme(_Wrapper):
    """A `body` without cycles that is matched in one greedy piece, which is far quicker."""


@dataclasses.dataclass(eq=False, repr=False)
class Repeat(_Wrapper):
    low: int = 0
    high: int | None = None


@dataclasses.dataclass(eq=False, repr=False)
class Sized(_Wrapper):
    """The matches of `body` that have `low` to `high` characters. Only inside a `Lexeme`."""

    low: int = 0
    high: int | None = None


@dataclasses.dataclass(eq=False, repr=False)
class _Modified(_Wrapper):
    other: Node

    @property
    def children(self) -> tuple[Node, ...]:
        return self.body, self.other


class Without(_Modified):
    """The matches of `body` that do not match `other`. Only inside a `Lexeme`."""


class Ignoring(_Modified):
    """A whole grammar, between whose lexemes any matches of `other` may stand."""


_TIGHTNESS = {Rule: 0, Choice: 1, Sequence: 2, Repeat: 3}

EMPTY = Sequence()
NOTHING = Choice()


def optional(body: Node) -> Node:
    return Repeat(body, 0, 1)


def merged(ranges: Iterable[tuple[int, int]]) -> Ranges:
    """The union of `ranges`, less the surrogates, which UTF-8 cannot hold."""
    union: list[tuple[int, int]] = []
    for low, high in sorted(ranges):
        if union and low <= union[-1][1] + 1:
            union[-1] = (union[-1][0], max(union[-1][1], high))
        else:
            union.append((low, high))
    halves = (((low, min(high, 0xD7FF)), (max(low, 0xE000), high)) for low, high in union)
    return tuple((low, high) for pair in halves for low, high in pair if low <= high)


def ranges_of(characters: Iterable[str]) -> Ranges:
    return merged((ord(character), ord(character)) for character in characters)


def complement(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), LAST_CODE_POINT]
    return merged((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)


def intersection(first: Ranges, second: Ranges) -> Ranges:
    return complement(merged(complement(first) + complement(second)))


def contains(ranges: Ranges, code_point: int) -> bool:
    index = bisect.bisect_right(ranges, (code_point, LAST_CODE_POINT))
    return index > 0 and code_point <= ranges[index - 1][1]


ANY = Characters(complement(()))


def bottom_up(root: Node, stop_at: Collection[Node] = ()) -> list[Node]:
    """Every node once, after its children unless a cycle prevents that.

    The nodes in `stop_at` count as leaves.
    """
    order, seen, path = [], {root}, [(root, iter(root.children))]
    while path:
        node, children = path[-1]
        child = next((child for child in children if child not in seen), None)
        if child is None:
            order.append(node)
            path.pop()
        else:
            seen.add(child)
            path.append((child, iter(() if child in stop_at else child.children)))
    return order


def is_recursive(root: Node) -> bool:
    place = {node: index for index, node in enumerate(bottom_up(root))}
    return any(place[child] >= place[node] for node in place for child in node.children)


def with_leaves(
    root: Node, replaced: Callable[[Node], Node], stop_at: Collection[Node] = ()
) -> Node:
    """Copies the graph, and passes each leaf through `replaced`."""
    nodes = bottom_up(root, stop_at)
    twins = {
        n: replaced(n) if isinstance(n, _Leaf) or n in stop_at else copy.copy(n) for n in nodes
    }
    for node, twin in twins.items():
        if node in stop_at:
            continue
        if isinstance(node, _Group) and isinstance(twin, _Group):
            twin.members = tuple(twins[member] for member in node.members)
        elif isinstance(node, _Wrapper) and isinstance(twin, _Wrapper):
            twin.body = twins[node.body]
    return twins[root]


def productive(nodes: list[Node], is_writable: Callable[[Node], bool]) -> set[Node]:
    """The nodes that match some text whose leaves are all writable."""
    parents = collections.defaultdict(list)
    waiting: dict[Node, int] = {}
    for node in nodes:
        for child in [node.body] if isinstance(node, _Modified) else node.children:
            parents[child].append(node)
        if isinstance(node, _Leaf):
            waiting[node] = 0 if is_writable(node) else 1
        elif isinstance(node, Sequence):
            waiting[node] = len(node.members)
        elif isinstance(node, Choice | _Wrapper):
            waiting[node] = 0 if isinstance(node, Repeat) and node.low == 0 else 1
        else:
            waiting[node] = 0  # An assertion, which needs no text.
    found = [node for node in nodes if waiting[node] == 0]
    for node in found:
        for parent in parents[node]:
            waiting[parent] -= 1
            if waiting[parent] == 0:
                found.append(parent)
    return set(found)


def satisfiable(root: Node) -> set[Node]:
    """The nodes that match some text."""
    return productive(bottom_up(root), lambda n: not isinstance(n, Characters) or bool(n.ranges))


def blockers(root: Node, live: set[Node]) -> list[Node]:
    """The nodes that keep `root` from being `live`, nearest first."""
    found, seen = [root], {root}
    for node in found:
        found += [c for c in dict.fromkeys(node.children) if c not in live and c not in seen]
        seen.update(node.children)
    return found


def refuse_needed_gap(root: Node) -> None:
    """Raises a gap's reason, if leaving out the gaps leaves the grammar with no match."""
    live = satisfiable(root)
    for node in () if root in live else blockers(root, live):
        if isinstance(node, Gap):
            raise ConstraintError(node.reason)


def binds_tighter(child: Node, parent: Node) -> bool:
    """Whether `child` can be written inside `parent` without parentheses or a rule name."""
    return _TIGHTNESS.get(type(child), 0) > _TIGHTNESS.get(type(parent), 3)


def check_limits(root: Node, subject: str) -> None:
    """Refuses what would overflow llguidance's stack, or keep it busy for long."""
    nodes = bottom_up(root)
    depth: dict[Node, int] = {}
    for node in nodes:
        groups = (c for c in node.children if isinstance(c, _Group | Repeat) and c.children)
        grouped = {c for c in groups if not (binds_tighter(c, node) or isinstance(node, Lexeme))}
        below = (depth.get(child, 0) + (child in grouped) for child in node.children)
        depth[node] = isinstance(node, Rule) + max(below, default=0)
    longest = max((len(n.members) for n in nodes if isinstance(n, Sequence)), default=0)
    counts = (max(n.low, n.high or 0) for n in nodes if isinstance(n, Repeat | Sized))
    for what, found, limit in (
        ("expressions", len(nodes), MAX_NODES),
        ("levels of rules and groups", depth[root], MAX_DEPTH),
        ("parts in one sequence", longest, MAX_PARTS),
        ("repetitions of one part", max(counts, default=0), MAX_REPEAT),
    ):
        if found > limit:
            raise ConstraintError(
                f"{subject} has {found:,} {what}; the limit is {limit:,}. Simplify it."
            )
