"""Banned and boosted terms, followed on the device by reading the tokens' bytes."""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from t5x_lite.search.processors.base import Logits, Step
from t5x_lite.search.processors.forced_eos import tokens_left
from t5x_lite.search.processors.words import MatcherProcessor, Nodes
from t5x_lite.search.settings import Sizes, any_length, leaf
from t5x_lite.search.state import SearchState


class TermBiases(MatcherProcessor):
    """Its table is a `BiasTable`, and its memory is each lane's node."""

    tokens: Int[Array, "batch count"] = leaf("int32", any_length(64), default=-1)
    """The only tokens that can do more than end a word."""

    def node_arrays(self, sizes: Sizes) -> dict[str, tuple[str, Sizes]]:
        matches = dict.fromkeys(("on_arrival", "on_break"), ("float32", (1,)))
        return {"moves": ("int16", (256,)), "credit": ("float32", ()), **matches}

    def init(self, state: SearchState) -> Nodes:
        return state.for_each_lane(self.first_node)

    def __call__(self, step: Step, node: Nodes, logits: Logits) -> Logits:
        node, is_last = node[..., None], (tokens_left(step) == 0)[:, None, None]
        awaited, credit = self.at("on_break", node)[..., 0], self.at("credit", node)
        bias = jnp.where(self.words.breaks, awaited, 0.0) - credit
        # A token with no text changes nothing, unless the text ends with it.
        bias = jnp.where(self.words.is_silent, jnp.where(is_last, awaited - credit, 0.0), bias)
        tokens = self.tokens[:, None]
        after, matched = self.read(node, jnp.maximum(tokens, 0))
        owed = jnp.where(is_last, self.at("on_break", after)[..., 0], self.at("credit", after))
        rows, lanes, _ = jnp.indices(node.shape, sparse=True)
        ids = jnp.where(tokens < 0, bias.shape[-1], tokens)
        return logits + bias.at[rows, lanes, ids].set(matched[..., 0] + owed - credit, mode="drop")

    def update(self, step: Step, node: Nodes, tokens: Nodes) -> Nodes:
        return self.read(node, tokens)[0]

    def ends_banned_word(self, node: Nodes, tokens: Nodes) -> Bool[Array, "batch lanes count"]:
        """Whether each token completes a banned word, which then has to grow into a longer one."""
        awaited = self.at("on_break", self.read(node[..., None], tokens)[0])[..., 0]
        return self.enabled[:, None, None] & (awaited == -jnp.inf)
