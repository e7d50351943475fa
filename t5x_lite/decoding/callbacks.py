"""The `tokens_to_logits` protocol, and the model's own implementation of it."""

import abc
import dataclasses
from typing import Any

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from t5x_lite.base.buckets import Buckets
from t5x_lite.base.errors import InputError
from t5x_lite.base.types import Params, PyTree
from t5x_lite.constraints.terms import Terms
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache, Placement
from t5x_lite.search.base import Search
from t5x_lite.search.state import Hypotheses, Options
from t5x_lite.search.step import decode_to_logits
from t5x_lite.vocabulary import Vocabulary


@struct.dataclass
class DecodingState:
    """What `tokens_to_logits` is given. There is a row for each beam or sample of each example."""

    cur_index: Int[Array, " rows"]
    """The position of `cur_token`; the start token's is 0."""
    sequences: Int[Array, "rows width"]
    """The start token, the prompt and the tokens so far, then zeros."""
    cur_token: Int[Array, "rows 1"]
    cache: PyTree


@struct.dataclass
class ModelDecoder:
    """The `tokens_to_logits` that a model hands to its `decode_fn`.

    Anyone may call it. The built-in searches recognise it instead, and share the cache between
    beams. Since it is the argument that they recognise, no wrapper around them can hide it.
    """

    params: Params
    module: Network = struct.field(pytree_node=False)
    vocabulary: Vocabulary | None = struct.field(pytree_node=False)
    buckets: Buckets | None = struct.field(pytree_node=False)

    def __call__(self, state: DecodingState) -> tuple[Float[Array, "rows vocab"], Cache]:
        position = jnp.broadcast_to(state.cur_index, (len(state.cur_token),))
        placement = Placement.causal(position, 1, state.cache.capacity)
        logits, cache = decode_to_logits(
            self.module, self.params, state.cur_token, state.cache, placement
        )
        return logits[:, 0], cache


@dataclasses.dataclass(frozen=True)
class Delegate(abc.ABC):
    """Holds a model's parameters, and runs the built-in searches in its own way.

    Given to `predict_batch_with_aux` as its parameters, it reaches them as `tokens_to_logits`.
    """

    module: Network
    vocabulary: Vocabulary
    encoder_tokens: Any = None
    best_only: bool = False

    @abc.abstractmethod
    def search(
        self, search: Search, options: Options, inputs: Any, constraint: Any, terms: Terms | None
    ) -> Hypotheses:
        """`constraint` is a `BatchConstraint`, or None."""

    def __call__(self, state: DecodingState) -> tuple[Array, PyTree]:
        raise NeedsDecoderError


class NeedsEngineError(InputError):
    """A search has terms, so it has to be delegated."""


class NeedsDecoderError(Exception):
    """A search has callbacks, so it cannot be delegated."""
