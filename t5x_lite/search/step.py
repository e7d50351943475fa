"""One decoder call for all the lanes of all rows, on a cache that the lanes share.

A row's first entries hold its prompt, once. Each step then appends one entry for each lane.
Nothing moves when beams swap: a lane sees the entries that its ancestors wrote.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int

from t5x_lite.backends.base import Backend, Readout
from t5x_lite.base.types import Params
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache, Placement
from t5x_lite.search.base import Processors, Search
from t5x_lite.search.beam import BeamSearch
from t5x_lite.search.kind import SearchKind
from t5x_lite.search.sampling import Sampler
from t5x_lite.search.state import SearchState


def search_for(kind: SearchKind, eos_id: int, backend: Backend) -> Search:
    return (BeamSearch if kind.beams else Sampler)(kind, eos_id, backend)


class Stepper(NamedTuple):
    """Takes one whole step: the decoder, the logits processors, and the pick."""

    network: Network
    params: Params
    search: Search
    processors: Processors

    def __call__(self, state: SearchState, cache: Cache) -> tuple[SearchState, Cache]:
        readout, cache = self.next_readout(state, cache)
        return self.search.step(state, readout, self.processors), cache

    def next_readout(self, state: SearchState, cache: Cache) -> tuple[Readout, Cache]:
        tokens, placement = self.inputs(state), _placement(state, cache.capacity)
        return decode_to_readout(self.network, self.params, tokens, cache, placement)

    def inputs(self, state: SearchState) -> Int[Array, "batch lanes"]:
        tokens = state.lanes.last_token
        for each in self.processors:
            tokens = each.decoder_input(state, tokens)
        return tokens


def _entries_written(state: SearchState) -> Int[Array, " batch"]:
    prompt_length = state.options.prompt_length
    return prompt_length + (state.position - prompt_length) * state.num_lanes


def capacity_needed(state: SearchState) -> Int[Array, ""]:
    """The cache entries that the next step needs; 0 if no row is running."""
    return jnp.where(state.running, _entries_written(state) + state.num_lanes, 0).max()


def _placement(state: SearchState, capacity: int) -> Placement:
    lanes = state.num_lanes
    prompt_length, position = state.options.prompt_length, state.position
    offset = _entries_written(state)
    entry = jnp.arange(capacity)
    generated = entry - prompt_length[:, None]
    entry_position = jnp.where(generated < 0, entry, prompt_length[:, None] + generated // lanes)
    distance = (entry_position - position[:, None])[:, None]
    if lanes == 1:
        return Placement(offset, position[:, None], distance, distance <= 0, active=state.active)
    ancestors = jnp.take_along_axis(state.lanes.writers, entry_position[:, None], 2, mode="clip")
    writer = jnp.where(distance == 0, jnp.arange(lanes)[:, None], ancestors)
    own = (generated[:, None] < 0) | (writer == generated[:, None] % lanes)
    return Placement(
        offset, position[:, None], distance, own & (distance <= 0), active=state.active
    )


def decode_to_readout(
    module: Network,
    params: Params,
    tokens: Int[Array, "batch tokens"],
    cache: Cache,
    placement: Placement,
) -> tuple[Readout, Cache]:
    network = module.bind({"params": params})
    hidden, cache = network.decode(tokens, cache, placement)
    return network.readout(hidden, placement.active), cache
