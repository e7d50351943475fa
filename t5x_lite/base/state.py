"""Changing a frozen tree of arrays."""

from typing import TypeVar

Tree = TypeVar("Tree")


def replace(tree: Tree, **changes: object) -> Tree:
    """`flax.struct`'s `replace`, in a form that type checkers can see."""
    return tree.replace(**changes)  # type: ignore[attr-defined]
