"""Turns the arguments of `beam_search` and `temperature_sample` into a search and its options.

Both the array functions and the jobs' requests start from here.
"""

import types
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from t5x_lite.base.checks import check_functions, check_int, check_optional_int
from t5x_lite.base.errors import InputError
from t5x_lite.constraints.base import Constraint
from t5x_lite.constraints.terms import Terms
from t5x_lite.search.kind import SearchKind
from t5x_lite.search.processors.base import LogitsProcessor
from t5x_lite.search.processors.temperature import GREEDY_TEMPERATURE, Temperature
from t5x_lite.search.processors.truncation import TopK, TopP
from t5x_lite.search.state import SearchOptions


class Arguments(types.SimpleNamespace):
    """One call's arguments, as attributes, with the checks that both searches share."""

    def __init__(self, given: dict[str, Any]) -> None:
        super().__init__(**given)
        check_int("num_decodes", self.num_decodes, minimum=1)
        self.inputs = jnp.asarray(given["inputs"], jnp.int32)
        if self.inputs.ndim != 2 or 0 in self.inputs.shape:
            raise InputError(
                f"inputs has shape {self.inputs.shape}; give [batch, width], neither 0."
            )
        if not isinstance(self.constraint, Constraint | None):
            raise InputError(
                f"constraint is {self.constraint!r}; give one from t5x_lite.constraints."
            )
        if not isinstance(self.terms, Terms | None):
            raise InputError(f"terms is {self.terms!r:.40}; give a t5x_lite.Terms.")
        self.logits_processors = check_functions(
            "logits_processors", given["logits_processors"] or ()
        )
        self.batch, self.width = self.inputs.shape
        self.prompt_length = prompt_lengths(self.inputs)
        if (index := self.initial_index) is not None:
            _check(
                "initial_index",
                index,
                lambda n: (n >= 0) & (n < self.width),
                f"0 to {self.width - 1}",
            )
            self.prompt_length = jnp.broadcast_to(jnp.asarray(index, jnp.int32), (self.batch,))

    def options(self, **values: Any) -> SearchOptions:
        values |= {"finished_first": self.constraint is not None}
        return SearchOptions(prompt_length=self.prompt_length, **values).broadcast(self.batch)


class SearchSetup(NamedTuple):
    """The options and the processors have a row for each of the batch's."""

    kind: SearchKind
    options: SearchOptions
    processors: list[LogitsProcessor]
    width: int
    """Of the result."""


def beam_setup(given: Arguments) -> SearchSetup:
    _check("alpha", given.alpha, np.isfinite, "a finite number")
    _check("max_decode_step", given.max_decode_step, np.isfinite, "a whole number")
    _check("min_log_prob", given.min_log_prob, lambda p: ~np.isnan(p), "a number")
    check_optional_int("max_decode_len", given.max_decode_len, minimum=1)
    width, steps = given.max_decode_len or given.width, given.max_decode_step
    if width > given.width:
        raise InputError(
            f"max_decode_len is {width}, but the decoder's inputs are {given.width} wide. "
            "Give a value from 1 to that width, or widen the inputs."
        )
    _check(
        "The longest prompt", given.prompt_length.max(), lambda n: n <= width, f"at most {width}"
    )
    options = given.options(
        max_length=jnp.minimum(jnp.where(steps > 0, given.prompt_length + steps, width), width),
        horizon=width + 1,
        alpha=given.alpha,
        min_log_prob=given.min_log_prob,
        num_results=given.num_decodes,
    )
    return SearchSetup(
        SearchKind(True, int(given.num_decodes), rank_live=False), options, [], width
    )


def sampling_setup(given: Arguments) -> SearchSetup:
    temperature, topk, topp = given.temperature, given.topk, given.topp
    _check("topp", topp, lambda p: (p >= 0) & (p <= 1), "from 0 to 1")
    if topk is None:
        topk = jnp.where(topp > 0, 0, 1) if isinstance(topp, jax.Array) else 1 - np.greater(topp, 0)
    _check("temperature", temperature, lambda t: np.isfinite(t) & (t >= 0), "a number from 0 up")
    _check("topk", topk, lambda k: k >= 0, "0 or more")
    max_length = jnp.full(given.batch, given.width)
    for limit in (given.max_decode_steps, given.max_decode_steps_hard_limit):
        if limit is not None:
            _check("The limit on decode steps", limit, lambda n: n >= 0, "0 or more")
            max_length = jnp.minimum(max_length, given.prompt_length + jnp.asarray(limit))
    processors: list[LogitsProcessor] = []
    if _may(temperature, lambda t: t > GREEDY_TEMPERATURE) and _may(topk, lambda k: k != 1):
        counts, masses = jnp.asarray(topk), jnp.asarray(topp)
        temperature = jnp.where(counts == 1, 0.0, jnp.asarray(temperature))
        processors.append(Temperature(temperature, _row_keys(given.decode_rng, given.batch)))
        if _may(topk, lambda k: k > 1):
            processors.append(TopK(counts, enabled=counts > 1))
        if _may(topp, lambda p: (p > 0) & (p < 1)):
            processors.append(TopP(masses, enabled=(masses > 0) & (masses < 1)))
    kind = SearchKind(False, int(given.num_decodes), rescale_log_probs=given.rescale_log_probs)
    processors = [each.broadcast(given.batch) for each in processors]
    return SearchSetup(kind, given.options(max_length=max_length), processors, given.width)


def prompt_lengths(inputs: Int[Array, "batch width"], padding: int = 0) -> Int[Array, " batch"]:
    """Counts up to each row's last id that is not padding, so a prompt may have that id too."""
    return jnp.where(inputs != padding, jnp.arange(inputs.shape[1], dtype=jnp.int32), 0).max(axis=1)


def _row_keys(rng: Array | None, batch: int) -> Array:
    data = jax.random.key_data(jax.random.key(0) if rng is None else rng)
    if data.ndim > 1:
        return data[:, -2:]
    key = jax.random.wrap_key_data(data[-2:], impl="threefry2x32")
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(batch)))


def _may(value: Any, holds: Callable[[np.ndarray], Any]) -> bool:
    """Whether `holds` is true of any row, or cannot be known until the program runs."""
    return isinstance(value, jax.core.Tracer) or bool(np.any(holds(np.asarray(value))))


def _check(name: str, value: Any, valid: Callable[[np.ndarray], Any], wanted: str) -> None:
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    if array.dtype.kind in "OSU" or not np.all(valid(array)):
        raise InputError(f"{name} is {value}; it must be {wanted}.")
