"""The `tokens_to_logits` protocol, and the model's own implementation of it."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Int

from t5x_lite.base.buckets import Buckets
from t5x_lite.base.types import Params, PyTree
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache, Placement
from t5x_lite.search.step import decode_to_readout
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

    Any search may call it. The built-in ones recognise it, even when they are wrapped, and then
    share one cache among the beams.
    """

    params: Params
    module: Network = struct.field(pytree_node=False)
    vocabulary: Vocabulary | None = struct.field(pytree_node=False)
    buckets: Buckets | None = struct.field(pytree_node=False)

    def __call__(self, state: DecodingState) -> tuple[Float[Array, "rows vocab"], Cache]:
        position = jnp.broadcast_to(state.cur_index, (len(state.cur_token),))
        placement = Placement.causal(position, 1, state.cache.capacity)
        readout, cache = decode_to_readout(
            self.module, self.params, state.cur_token, state.cache, placement
        )
        return self.module.backend.logits(readout)[:, 0], cache
