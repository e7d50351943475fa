"""Many targets for one input, as trees in which a shared beginning is computed once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

Ids = tuple[int, ...]

TREE_NODES = 512
"""A tree is one decoder call, whose attention costs the square of this."""


class Tree(NamedTuple):
    """A node is a token that the decoder reads, and comes right before its descendants.

    An edge is a token whose log-probability after a node is wanted.
    """

    tokens: list[int]
    depths: list[int]
    last_descendants: list[int]
    edge_nodes: list[int]
    edge_tokens: list[int]


def as_trees(start_token: int, targets: Sequence[Ids]) -> tuple[tuple[Tree, ...], list[list[int]]]:
    """The trees, and each target's edges, counted through all of them."""
    trees, edges, first_edge = [], dict[Ids, list[int]](), 0
    for group in _groups(sorted(set(targets))):
        tree, paths = _tree(start_token, group)
        edges |= {
            t: [first_edge + edge for edge in path] for t, path in zip(group, paths, strict=True)
        }
        first_edge += len(tree.edge_nodes)
        trees.append(tree)
    return tuple(trees), [edges[target] for target in targets]


def shared_length(first: Ids, second: Ids) -> int:
    differences = (i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))


def _groups(ordered: Sequence[Ids]) -> Iterator[list[Ids]]:
    """Only a single long target has more than `TREE_NODES` nodes, or twice as many edges."""
    group: list[Ids] = []
    nodes = edges = 0
    for target in ordered:
        shared = shared_length(group[-1], target) if group else 0
        more = len(target) - min(shared + 1, len(group[-1])) if group else len(target)
        nodes, edges = nodes + more, edges + len(target) - shared
        if group and (nodes > TREE_NODES or edges > 2 * TREE_NODES):
            yield group
            group, nodes, edges = [], len(target), len(target)
        group.append(target)
    yield group


def _tree(start_token: int, ordered: Sequence[Ids]) -> tuple[Tree, list[list[int]]]:
    tree, paths = Tree([start_token], [0], [0], [], []), []
    nodes, path = [0], list[int]()  # Those of the target before, as far as this one has them too.
    for before, target in zip([(), *ordered], ordered, strict=False):
        shared = shared_length(before, target)
        del nodes[shared + 1 :], path[shared:]
        for depth in range(shared, len(target)):
            if depth == len(nodes):
                nodes.append(len(tree.tokens))
                tree.tokens.append(target[depth - 1])
                tree.depths.append(depth)
                tree.last_descendants.append(0)
            path.append(len(tree.edge_nodes))
            tree.edge_nodes.append(nodes[depth])
            tree.edge_tokens.append(target[depth])
        for node in nodes:
            tree.last_descendants[node] = nodes[-1]
        paths.append(list(path))
    return tree, paths
