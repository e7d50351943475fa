"""The interface of every family's network: `encode`, `decode` and `logits`."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t5x_lite import backends
from t5x_lite.backends.base import Backend, Readout, Weights
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.base.state import replace
from t5x_lite.network.cache import Cache, KeysValues, Placement
from t5x_lite.network.config import ModelConfig
from t5x_lite.network.layers import EncoderPart, Hidden, Pass

Tokens = Int[Array, "batch tokens"]
Logits = Float[Array, "batch tokens vocab"]


class Network(nn.Module):
    """A family fills in `run_encoder`, `cache_inputs`, `run_decoder` and `output_layer`."""

    config: ModelConfig
    backend: Backend = dataclasses.field(default_factory=backends.plain)
    special_tokens: SpecialTokens = dataclasses.field(default_factory=SpecialTokens)

    @property
    def banned_ids(self) -> tuple[int, ...]:
        """The ids that no search may pick."""
        return ()

    def input_mask(self, tokens: Tokens) -> Bool[Array, "batch positions"]:
        """Says which of the encoder's positions are not padding."""
        return tokens != self.special_tokens.padding

    def run_encoder(
        self, tokens: Tokens, placement: Placement, run: Pass, part: EncoderPart | None
    ) -> Hidden:
        """The last layer's output."""
        raise NotImplementedError

    def cache_inputs(self, hidden: Hidden, run: Pass) -> tuple[KeysValues, ...]:
        """What each of the decoder's layers attends to."""
        raise NotImplementedError

    def run_decoder(
        self, tokens: Tokens, cache: Cache, placement: Placement, run: Pass
    ) -> tuple[Hidden, tuple[KeysValues, ...]]:
        """The last layer's output, and each layer's entries after these tokens."""
        raise NotImplementedError

    def output_layer(self, hidden: Hidden) -> tuple[Hidden, Weights]:
        """The two factors of the logits."""
        raise NotImplementedError

    def readout(self, hidden: Hidden, active: Bool[Array, "batch tokens"] | None = None) -> Readout:
        return Readout(*self.output_layer(hidden), active)

    def logits(self, hidden: Hidden) -> Logits:
        return self.backend.logits(self.readout(hidden))

    def encode(
        self,
        tokens: Tokens,
        mask: Bool[Array, "batch tokens"],
        segment_ids: Tokens | None = None,
        *,
        enable_dropout: bool = False,
    ) -> Cache:
        """Reads the input, and returns a cache that has no room for outputs yet."""
        hidden = self.read(tokens, mask, segment_ids, enable_dropout=enable_dropout)
        inputs = self.cache_inputs(hidden, Pass(mask, enable_dropout))
        return Cache(mask, inputs, self_attention=inputs).with_capacity(0)

    def read(
        self,
        tokens: Tokens,
        mask: Bool[Array, "batch tokens"],
        segment_ids: Tokens | None = None,
        *,
        enable_dropout: bool = False,
        part: EncoderPart | None = None,
    ) -> Hidden:
        """Runs the encoder's layers, or a part of them."""
        length = mask.shape[1]
        visible = mask[:, None, :] & mask[:, :, None]
        placement = replace(Placement.causal(None, length, length), visible=visible)
        if segment_ids is not None:
            placement = _packed(placement, segment_ids)
        return self.run_encoder(tokens, placement, Pass(mask, enable_dropout), part)

    def decode(
        self, tokens: Tokens, cache: Cache, placement: Placement, *, enable_dropout: bool = False
    ) -> tuple[Hidden, Cache]:
        """Training, scoring, prefill and a search step are all this call."""
        visible, visible_inputs = placement.visible, placement.visible_inputs
        if visible_inputs is None:
            visible_inputs = cache.input_mask[:, None]
        if placement.active is not None:  # A token that sees nothing costs nothing.
            active = placement.active[..., None]
            visible, visible_inputs = visible & active, visible_inputs & active
        placement = replace(placement, visible=visible, visible_inputs=visible_inputs)
        run = Pass(placement.active, enable_dropout)
        hidden, outputs = self.run_decoder(tokens, cache, placement, run)
        return hidden, replace(cache, self_attention=outputs)

    def __call__(
        self,
        encoder_input_tokens: Tokens,
        decoder_input_tokens: Tokens,
        decoder_target_tokens: Tokens | None = None,
        encoder_segment_ids: Tokens | None = None,
        decoder_segment_ids: Tokens | None = None,
        encoder_positions: Tokens | None = None,
        decoder_positions: Tokens | None = None,
        *,
        enable_dropout: bool = False,
    ) -> Logits:
        """The logits of every target position, with T5X's arguments.

        The segments imply the positions, and causality already hides trailing padding. So the
        positions and the targets are not needed.
        """
        del decoder_target_tokens, encoder_positions, decoder_positions
        mask = self.input_mask(encoder_input_tokens)
        cache = self.encode(
            encoder_input_tokens, mask, encoder_segment_ids, enable_dropout=enable_dropout
        )
        length = decoder_input_tokens.shape[1]
        placement = Placement.causal(None, length, length)
        if encoder_segment_ids is not None and decoder_segment_ids is not None:
            own_inputs = mask[:, None] & _same_segment(decoder_segment_ids, encoder_segment_ids)
            placement = replace(_packed(placement, decoder_segment_ids), visible_inputs=own_inputs)
        hidden, _ = self.decode(
            decoder_input_tokens, cache, placement, enable_dropout=enable_dropout
        )
        return self.logits(hidden)


def _same_segment(tokens: Tokens, entries: Tokens) -> Bool[Array, "batch tokens entries"]:
    return tokens[:, :, None] == entries[:, None, :]


def _packed(placement: Placement, segment_ids: Tokens) -> Placement:
    """Keeps the examples of a row apart, and counts each one's positions from its own start."""
    same = _same_segment(segment_ids, segment_ids)
    positions = placement.positions - jnp.argmax(same, axis=-1)
    return replace(placement, visible=placement.visible & same, positions=positions)
