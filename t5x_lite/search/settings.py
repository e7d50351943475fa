"""`Settings`: one request's values for a part of the step, and how a batch's are stacked."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct

from t5x_lite.base import buckets
from t5x_lite.base.stats import Stats
from t5x_lite.vocabulary import Vocabulary

Sizes = tuple[int, ...]


def leaf(dtype: str, *axes: buckets.Buckets, default: Any = 0) -> Any:
    """Declares an array. Each axis is padded with `default` to one of the sizes listed for it."""
    metadata = {"dtype": dtype, "axes": axes, "fill": default}
    return struct.field(default=None if axes else default, metadata=metadata)


def any_length(smallest: int, growth: int = 8) -> buckets.Buckets:
    """The sizes of an axis that has no limit. Each one is another compiled program."""
    return buckets.automatic(2**31, smallest=smallest, growth=growth)


def static(default: Any) -> Any:
    """Declares a hashable value that is compiled in."""
    return struct.field(pytree_node=False, default=default, metadata={"static": True})


def on_host() -> Any:
    """Declares a value that only the host reads. `stack` leaves it out."""
    return struct.field(pytree_node=False, default=None)


class Settings(struct.PyTreeNode):
    """A request holds one with NumPy leaves. `stack` gives each leaf a leading batch axis.

    A program is compiled for the type, the static fields and the padded sizes. All else is data,
    so a new value compiles nothing.
    """

    enabled: Any = struct.field(
        default=True, kw_only=True, metadata={"dtype": "bool", "axes": (), "fill": False}
    )
    """False for the rows whose requests do not have it."""

    exclusive: ClassVar[bool] = False
    """Requests that do not have it never run in a program that does."""
    varies_by_input: ClassVar[bool] = False
    """Its sizes depend on the input, so a warm-up compiles the largest too."""
    reads_vocabulary: ClassVar[bool] = False
    """It passes over the whole vocabulary at each step, which is worth several threads."""

    @functools.cached_property
    def compile_key(self) -> Self:
        """A copy with no request's values. It is hashable, and identifies the compiled code."""
        fixed = (each.name for each in dataclasses.fields(self) if "static" in each.metadata)
        return type(self)(enabled=False, **{name: getattr(self, name) for name in fixed})

    def sizes(self, rows: Sequence[Self]) -> Sizes:
        """The padded length of each axis of each leaf, in a batch that holds `rows`."""
        needed = map(max, zip(self._lengths, *(row._lengths for row in rows), strict=True))
        return tuple(map(buckets.fit, self._axes(), needed))

    def largest_sizes(self) -> Sizes:
        return tuple(axis[-1] for axis in self._axes())

    def stack(self, rows: Sequence[Self | None], sizes: Sizes) -> Self:
        """Stacks a batch's rows, where None marks an unused one. Call it on the `compile_key`."""
        stacked, left = {}, iter(sizes)
        for name, spec in self._leaves().items():
            if not spec["axes"]:
                values = [getattr(row, name, spec["fill"]) for row in rows]
                stacked[name] = np.array(values, spec["dtype"])
                continue
            shape = len(rows), *(next(left) for _ in spec["axes"])
            stacked[name] = np.full(shape, spec["fill"], spec["dtype"])
            for target, row in zip(stacked[name], rows, strict=True):
                if (value := getattr(row, name, None)) is not None:
                    target[*map(slice, np.shape(value))] = value
        return dataclasses.replace(self, **stacked)

    def broadcast(self, batch: int) -> Self:
        """Its values, which may be traced, for a whole batch. One may have a batch axis already."""
        arrays = {}
        for name, spec in self._leaves().items():
            value = jnp.asarray(getattr(self, name), spec["dtype"])
            row_shape = value.shape[value.ndim - len(spec["axes"]) :]
            arrays[name] = jnp.broadcast_to(value, (batch, *row_shape))
        return dataclasses.replace(self, **arrays)

    def row(self, index: int) -> Self:
        """One request's settings, out of a batch's."""
        return jax.tree.map(lambda array: array[index], self)

    def with_vocabulary(self, vocabulary: Vocabulary, vocab_size: int) -> Self:
        """Adds the tables of tokens that it reads, which all rows share."""
        return self

    def open(self, stats: Stats) -> Self:
        """Runs on the host when its request starts. What it returns is used until `close`."""
        return self

    def check(self) -> None:
        """Runs on the host after each dispatch. An error that it raises fails its request."""

    def close(self) -> None:
        pass

    @classmethod
    @functools.cache
    def _leaves(cls) -> dict[str, Any]:
        return {f.name: f.metadata for f in dataclasses.fields(cls) if "dtype" in f.metadata}

    def _axes(self) -> list[buckets.Buckets]:
        return [axis for spec in self._leaves().values() for axis in spec["axes"]]

    @functools.cached_property
    def _lengths(self) -> Sizes:
        leaves = ((getattr(self, name), len(spec["axes"])) for name, spec in self._leaves().items())
        shapes = (
            (0,) * rank if value is None else np.shape(value) for value, rank in leaves if rank
        )
        return tuple(length for shape in shapes for length in shape)
