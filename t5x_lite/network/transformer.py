"""The encoder, the decoder and their layers, under T5X's parameter names."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from t5x_lite.network.attention import Attention, Bias, masked_bias
from t5x_lite.network.cache import Cache, KeysValues, Placement
from t5x_lite.network.config import T5Config
from t5x_lite.network.layers import Dense, Dropout, Embedder, Mlp, RelativePositionBias, RMSNorm

Tokens = Int[Array, "batch tokens"]
Hidden = Float[Array, "batch tokens embed"]


class EncoderLayer(nn.Module):
    config: T5Config

    def setup(self) -> None:
        self.pre_attention_layer_norm = RMSNorm(self.config)
        self.attention = Attention(self.config)
        self.pre_mlp_layer_norm = RMSNorm(self.config)
        self.mlp = Mlp(self.config)
        self.dropout = Dropout(self.config)

    def __call__(self, x: Hidden, bias: Bias, *, dropout: bool) -> Hidden:
        y, _ = self.attention.attend_to_self(self.pre_attention_layer_norm(x), bias, dropout)
        x += self.dropout(y, dropout)
        return x + self.dropout(self.mlp(self.pre_mlp_layer_norm(x), dropout), dropout)


class DecoderLayer(nn.Module):
    config: T5Config

    def setup(self) -> None:
        self.pre_self_attention_layer_norm = RMSNorm(self.config)
        self.self_attention = Attention(self.config)
        self.pre_cross_attention_layer_norm = RMSNorm(self.config)
        self.encoder_decoder_attention = Attention(self.config)
        self.pre_mlp_layer_norm = RMSNorm(self.config)
        self.mlp = Mlp(self.config)
        self.dropout = Dropout(self.config)

    def memorise(self, encoded: Hidden) -> KeysValues:
        return self.encoder_decoder_attention.memorise(encoded)

    def __call__(
        self,
        x: Hidden,
        outputs: KeysValues,
        offset: Int[Array, " batch"] | None,
        output_bias: Bias,
        inputs: KeysValues,
        input_bias: Bias,
        *,
        dropout: bool,
    ) -> tuple[Hidden, KeysValues]:
        y = self.pre_self_attention_layer_norm(x)
        y, outputs = self.self_attention.attend_to_self(y, output_bias, dropout, outputs, offset)
        x += self.dropout(y, dropout)
        y = self.pre_cross_attention_layer_norm(x)
        y = self.encoder_decoder_attention.attend_to(y, inputs, input_bias, dropout)
        x += self.dropout(y, dropout)
        return x + self.dropout(self.mlp(self.pre_mlp_layer_norm(x), dropout), dropout), outputs


@functools.partial(jax.jit, static_argnames=("kind", "config", "method", "dropout"))
def _apply_layer(
    variables: Any,
    rngs: dict[str, Array],
    args: tuple[Any, ...],
    *,
    kind: type[EncoderLayer | DecoderLayer],
    config: T5Config,
    method: str,
    **options: Any,
) -> Any:
    layer = kind(config, parent=None)
    apply: Callable[..., Any] = functools.partial(layer.apply, method=method, **options)
    if config.remat:
        apply = jax.checkpoint(apply)
    return apply(variables, *args, rngs=rngs)


def _call(
    layer: EncoderLayer | DecoderLayer, *args: Any, method: str = "__call__", **options: bool
) -> Any:
    """Calls a layer through one jitted function, so a stack is traced and lowered once."""
    if layer.is_initializing():
        return getattr(layer, method)(*args, **options)
    drops = options.get("dropout") and layer.config.dropout_rate > 0
    rngs = {"dropout": layer.make_rng("dropout")} if drops else {}
    return _apply_layer(
        layer.variables, rngs, args, kind=type(layer), config=layer.config, method=method, **options
    )


class Encoder(nn.Module):
    config: T5Config

    @nn.compact
    def __call__(
        self, x: Hidden, visible: Bool[Array, "batch #tokens tokens"], dropout: bool
    ) -> Hidden:
        config = self.config
        positions = jnp.arange(x.shape[1])
        relative = RelativePositionBias(config, bidirectional=True, name="relpos_bias")
        bias = masked_bias(visible, relative(positions - positions[None, :, None]))
        x = Dropout(config)(x, dropout)
        for index in range(config.num_encoder_layers):
            x = _call(EncoderLayer(config, name=f"layers_{index}"), x, bias, dropout=dropout)
        return Dropout(config, broadcast_dims=())(RMSNorm(config, name="encoder_norm")(x), dropout)


class Decoder(nn.Module):
    config: T5Config

    def setup(self) -> None:
        config = self.config
        self.relpos_bias = RelativePositionBias(config, bidirectional=False)
        self.layers = [DecoderLayer(config) for _ in range(config.num_decoder_layers)]
        self.decoder_norm = RMSNorm(config)
        self.logits_dense = Dense(config, config.vocab_size)
        self.dropout = Dropout(config)

    def memorise(self, encoded: Hidden) -> tuple[KeysValues, ...]:
        return tuple(_call(layer, encoded, method="memorise") for layer in self.layers)

    def __call__(
        self, x: Hidden, cache: Cache, placement: Placement, dropout: bool
    ) -> tuple[Hidden, Cache]:
        visible, visible_inputs = placement.visible, placement.visible_inputs
        if visible_inputs is None:
            visible_inputs = cache.input_mask[:, None]
        if placement.active is not None:
            # As with the encoder's padding, what starts at zero and sees nothing stays at zero.
            active = placement.active[..., None]
            x, visible, visible_inputs = x * active, visible & active, visible_inputs & active
        output_bias = masked_bias(visible, self.relpos_bias(placement.distance))
        input_bias = masked_bias(visible_inputs)
        x = self.dropout(x, dropout)
        written = []
        for layer, past, inputs in zip(self.layers, cache.outputs, cache.inputs, strict=True):
            x, outputs = _call(
                layer, x, past, placement.offset, output_bias, inputs, input_bias, dropout=dropout
            )
            written.append(outputs)
        x = self.dropout(self.decoder_norm(x), dropout)
        return x, Cache(cache.input_mask, cache.inputs, tuple(written))


def _same_segment(tokens: Tokens, entries: Tokens) -> Bool[Array, "batch tokens entries"]:
    return tokens[:, :, None] == entries[:, None, :]


class Transformer(nn.Module):
    """T5 1.0, T5 1.1 or Flan-T5, as `config` says."""

    config: T5Config

    def setup(self) -> None:
        self.token_embedder = Embedder(self.config)
        self.encoder = Encoder(self.config)
        self.decoder = Decoder(self.config)

    def encode(
        self,
        tokens: Tokens,
        mask: Bool[Array, "batch tokens"],
        segment_ids: Tokens | None = None,
        *,
        enable_dropout: bool = False,
    ) -> Cache:
        """Reads the input, and returns a cache that has no room for outputs yet."""
        # Padding starts at zero and sees nothing, so the CPU kernels can skip it in every layer.
        visible = mask[:, None, :] & mask[:, :, None]
        if segment_ids is not None:
            visible = visible & _same_segment(segment_ids, segment_ids)
        encoded = self.encoder(
            self.token_embedder(tokens) * mask[..., None], visible, enable_dropout
        )
        inputs = self.decoder.memorise(encoded)
        return Cache(mask, inputs, outputs=inputs).with_capacity(0)

    def decode(
        self, tokens: Tokens, cache: Cache, placement: Placement, *, enable_dropout: bool = False
    ) -> tuple[Hidden, Cache]:
        """Training, scoring, prefill and a search step are all this call."""
        return self.decoder(self.token_embedder(tokens), cache, placement, enable_dropout)

    def logits(self, hidden: Hidden) -> Float[Array, "batch tokens vocab"]:
        if self.config.logits_via_embedding:
            return self.token_embedder.attend(hidden)
        return self.decoder.logits_dense(hidden)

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
    ) -> Float[Array, "batch tokens vocab"]:
        """The logits of every target position, with T5X's arguments.

        Distances within a packed example do not depend on where it starts, and causality already
        hides trailing padding. So the positions and the targets are not needed.
        """
        del decoder_target_tokens, encoder_positions, decoder_positions
        mask = encoder_input_tokens > 0
        cache = self.encode(
            encoder_input_tokens, mask, encoder_segment_ids, enable_dropout=enable_dropout
        )
        length = decoder_input_tokens.shape[1]
        placement = Placement.causal(None, length, length)
        if encoder_segment_ids is not None and decoder_segment_ids is not None:
            placement = Placement(
                None,
                placement.distance,
                placement.visible & _same_segment(decoder_segment_ids, decoder_segment_ids),
                mask[:, None] & _same_segment(decoder_segment_ids, encoder_segment_ids),
            )
        hidden, _ = self.decode(
            decoder_input_tokens, cache, placement, enable_dropout=enable_dropout
        )
        return self.logits(hidden)
