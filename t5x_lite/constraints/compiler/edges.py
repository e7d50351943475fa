"""Computes a grammar's nullable nodes, FIRST and LAST sets, and adjacent terminals."""

import collections
from collections.abc import Collection, Iterable

from t5x_lite.constraints.compiler import expressions as ex


def nullable(root: ex.Node) -> set[ex.Node]:
    """The nodes that match the empty text."""
    return ex.productive(ex.bottom_up(root), lambda n: isinstance(n, ex.Text) and not n.text)


def _leading(node: ex.Node, empty: set[ex.Node], backwards: bool = False) -> list[ex.Node]:
    """The children in which a match can begin, or with `backwards` end."""
    if isinstance(node, ex.Without):
        return [node.body]
    if not isinstance(node, ex.Sequence):
        return list(node.children)
    return _up_to_required(node.members[::-1] if backwards else node.members, empty)


def _up_to_required(parts: Iterable[ex.Node], empty: set[ex.Node]) -> list[ex.Node]:
    found = []
    for part in parts:
        found.append(part)
        if part not in empty:
            break
    return found


def _reached(
    roots: list[ex.Node], empty: set[ex.Node], backwards: bool, stop_at: Collection[ex.Node] = ()
) -> set[ex.Node]:
    reached, unvisited = set(roots), list(roots)
    while unvisited:
        if (node := unvisited.pop()) not in stop_at:
            unvisited += (new := set(_leading(node, empty, backwards)) - reached)
            reached |= new
    return reached


def first_characters(root: ex.Node, *, backwards: bool = False) -> ex.Ranges:
    """Returns a superset of the first characters of a match, or with `backwards` the last."""
    ranges: list[tuple[int, int]] = []
    for node in _reached([root], nullable(root), backwards):
        if isinstance(node, ex.Text):
            ranges += ex.ranges_of(node.text[-1:] if backwards else node.text[:1])
        elif isinstance(node, ex.Characters):
            ranges += node.ranges
    return ex.merged(ranges)


def neighbours(nodes: list[ex.Node], terminals: Collection[ex.Node]) -> dict[ex.Node, set[ex.Node]]:
    """Maps each terminal to those that can directly follow it. The root is last in `nodes`."""
    empty, following = nullable(nodes[-1]), collections.defaultdict[ex.Node, set](set)
    for node in (node for node in nodes if node not in terminals):
        joints = []
        if isinstance(node, ex.Sequence):
            parts = node.members
            joints = [(p, _up_to_required(parts[n + 1 :], empty)) for n, p in enumerate(parts)]
        elif isinstance(node, ex.Repeat) and node.high != 1:
            joints = [(node.body, [node.body])]
        for part, rest in joints:
            firsts = _reached(rest, empty, False, terminals).intersection(terminals)
            for last in _reached([part], empty, True, terminals).intersection(terminals):
                following[last] |= firsts
    return following


def trimmed(root: ex.Node, blanks: ex.Ranges) -> ex.Node:
    """The matches of a pattern that neither begin nor end with one of `blanks`."""
    inner = _not_starting(_not_starting(root, blanks, step=1), blanks, step=-1)
    return ex.optional(inner) if root in nullable(root) else inner


def _not_starting(root: ex.Node, blanks: ex.Ranges, step: int) -> ex.Node:
    """The matches whose first character, or with a `step` of -1 whose last, is not a blank."""
    empty, found = nullable(root), dict[ex.Node, ex.Node]()
    for node in ex.bottom_up(root):
        ways: list[list[ex.Node]] = []
        if isinstance(node, ex.Text):
            ways = [[node] for c in node.text[::step][:1] if not ex.contains(blanks, ord(c))]
        elif isinstance(node, ex.Characters):
            ways = [[ex.Characters(ex.intersection(node.ranges, ex.complement(blanks)))]]
        elif isinstance(node, ex.Sequence):
            parts = node.members[::step]
            ways = [
                [found[p], *parts[n + 1 :]] for n, p in enumerate(_up_to_required(parts, empty))
            ]
        elif not isinstance(node, ex.Repeat):
            ways = [[found[child]] for child in node.children]
        elif node.high != 0:
            rest = ex.Repeat(node.body, max(node.low - 1, 0), node.high and node.high - 1)
            ways = [[found[node.body], rest]]
        found[node] = ex.Choice(*(ex.Sequence(*way[::step]) for way in ways))
    return found[root]
