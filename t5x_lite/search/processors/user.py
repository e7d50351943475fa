"""A caller's own `logits_processors`: pure JAX functions, which are compiled into the step."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from t5x_lite.base.errors import InputError
from t5x_lite.search.processors.base import Logits, LogitsProcessor, Memory, Order, Step
from t5x_lite.search.settings import Sizes, static


class UserFunctions(LogitsProcessor):
    """The functions are compiled in. The arrays that are bound to them are each row's data."""

    functions: Any = static(None)
    """The pytree structure of the list of functions."""
    shapes: tuple[jax.ShapeDtypeStruct, ...] = static(())
    bound: tuple[Any, ...] = ()

    order = Order.USER
    exclusive = True
    allows_pruning = False

    @classmethod
    def from_option(cls, value: Sequence[Callable[..., Any]], vocab_size: int) -> Self:
        """Raises at once for a function that cannot be compiled."""
        leaves, structure = jax.tree.flatten([_as_pytree(each) for each in value])
        shapes = tuple(jax.ShapeDtypeStruct(each.shape, each.dtype) for each in leaves)
        _trace(structure, shapes, vocab_size)
        return cls(structure, shapes, tuple(leaves))

    def stack(self, rows: Sequence[Self | None], sizes: Sizes) -> Self:
        zeros = [np.zeros(each.shape, each.dtype) for each in self.shapes]
        columns = zip(zeros, *(row.bound if row else zeros for row in rows), strict=True)
        bound = tuple(np.array(values, zero.dtype) for zero, *values in columns)
        return dataclasses.replace(super().stack(rows, sizes), bound=bound)

    def broadcast(self, batch: int) -> Self:
        bound = tuple(jnp.broadcast_to(each, (batch, *np.shape(each))) for each in self.bound)
        return dataclasses.replace(super().broadcast(batch), bound=bound)

    def __call__(self, step: Step, memory: Memory, logits: Logits) -> Logits:
        for_lanes = jax.vmap(functools.partial(_call, self.functions), (None, 0, None, 0))
        given = logits - step.logit_shift
        returned = jax.vmap(for_lanes)(
            self.bound, step.state.live.tokens, step.state.position, given
        )
        # An entry that the functions left alone is not rounded by the two shifts.
        return jnp.where(returned == given, logits, returned + step.logit_shift)


def _as_pytree(function: Any) -> Any:
    """Returns the function as a pytree, whose leaves are copies of its bound values."""
    if jax.tree_util.all_leaves([plain := _innermost(function)]):
        # A compiled program would not notice when an object's attributes change.
        if not inspect.isfunction(inspect.unwrap(plain)):
            advice = "Write a function, and bind its values with jax.tree_util.Partial"
            raise _error(function, "is an object or a method, whose state may change", advice)
        function = function if isinstance(function, Partial) else Partial(function)

    def as_array(value: Any) -> Any:
        try:
            if isinstance(value, str):
                raise TypeError
            return (
                value if isinstance(value, jax.Array) else np.array(value, jnp.result_type(value))
            )
        except (TypeError, ValueError, OverflowError):
            advice = "Bind only arrays, and numbers that fit in 32 bits"
            raise _error(function, f"is bound to {value!r:.40}", advice) from None

    return jax.tree.map(as_array, function)


@functools.lru_cache(maxsize=64)
def _trace(structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...], vocab_size: int) -> None:
    tokens, length = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((32,), ()))
    logits = jax.ShapeDtypeStruct((vocab_size,), np.float32)
    jax.eval_shape(functools.partial(_call, structure), shapes, tokens, length, logits)


def _call(structure: Any, bound: Any, tokens: Any, length: Any, logits: Any) -> Any:
    """Applies the functions to one hypothesis."""
    for function in jax.tree.unflatten(structure, bound):
        try:
            result = function(tokens, length, logits)
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}".rstrip(".")
            advice = "Write it as a pure JAX function of (tokens, length, logits)"
            raise _error(function, f"cannot be traced ({cause})", advice) from error
        if getattr(result, "shape", None) != logits.shape or result.dtype.kind not in "fV":
            found = f"{result.dtype}{list(result.shape)}" if hasattr(result, "shape") else result
            raise _error(function, f"returns {found!s:.40}", f"Return float{list(logits.shape)}")
        logits = jnp.asarray(result, logits.dtype)
    return logits


def _innermost(function: Any) -> Any:
    while isinstance(function, functools.partial):
        # JAX keeps a `functools.partial` inside an object of its own.
        function = getattr(function.func, "fun", function.func)
    return function


def _error(function: Any, problem: str, advice: str) -> InputError:
    name = getattr(plain := _innermost(function), "__qualname__", type(plain).__qualname__)
    return InputError(f"The logits processor {name} {problem}. {advice}.")
