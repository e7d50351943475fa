"""`EncoderDecoderModel`: T5X's interface for predicting, scoring and training on arrays."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from t5x_lite import decoding
from t5x_lite.base import buckets
from t5x_lite.base.checks import check_float, check_int
from t5x_lite.base.errors import InputError
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.base.types import Batch, Params
from t5x_lite.decoding.arguments import prompt_lengths
from t5x_lite.decoding.callbacks import ModelDecoder
from t5x_lite.models import losses
from t5x_lite.models.prefill import prefill
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache
from t5x_lite.network.families import of_its_family
from t5x_lite.vocabulary import Vocabulary

_PREDICTION_FEATURES = ("encoder_input_tokens", "decoder_input_tokens")
_SCORING_FEATURES = (*_PREDICTION_FEATURES, "decoder_target_tokens")


@dataclasses.dataclass(frozen=True)
class DecoderParams:
    """The defaults of `predict_batch_with_aux`."""

    return_all_decodes: bool = False
    num_decodes: int = 1


class EncoderDecoderModel:
    """A network, its vocabularies and its search. The parameters are passed to each method.

    `decode_fn` is called with the keywords `inputs`, `cache` (prefilled; every leaf leads with the
    batch axis), `tokens_to_logits`, `eos_id`, `num_decodes`, `cache_offset` and `initial_index`,
    with `decode_rng` if there is a key, and with `decoder_params`. It returns tokens of shape
    `[batch, num_decodes, width]` and their scores, the best last.
    """

    def __init__(
        self,
        module: Network,
        input_vocabulary: Vocabulary,
        output_vocabulary: Vocabulary,
        optimizer_def: Any = None,
        decode_fn: Callable[..., tuple[Array, Array]] = decoding.beam_search,
        *,
        feature_converter_cls: Any = None,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        loss_normalizing_factor: float | None = None,
        default_decoder_params: DecoderParams | None = None,
        prefill_chunk_size: int | None = None,
        prefill_buckets: Iterable[int] | None = None,
        decode_buckets: Iterable[int] | None = None,
    ) -> None:
        check_float("label_smoothing", label_smoothing, minimum=0, maximum=1)
        if prefill_chunk_size is not None:
            check_int("prefill_chunk_size", prefill_chunk_size, minimum=1)
        self.module = of_its_family(module)
        self.input_vocabulary = input_vocabulary
        self.output_vocabulary = output_vocabulary
        self.optimizer_def = optimizer_def
        self.decode_fn = decode_fn
        self.feature_converter_cls = feature_converter_cls
        self.label_smoothing = label_smoothing
        self.z_loss = z_loss
        self.loss_normalizing_factor = loss_normalizing_factor
        self.default_decoder_params = default_decoder_params or DecoderParams()
        self.prefill_chunk_size = prefill_chunk_size
        self.prefill_buckets = buckets.checked("prefill_buckets", prefill_buckets)
        self.decode_buckets = buckets.checked("decode_buckets", decode_buckets)

    @property
    def network(self) -> Network:
        """The module, with the vocabulary's special tokens. seqio's vocabularies have T5's."""
        vocabulary = self.output_vocabulary
        ours = isinstance(vocabulary, Vocabulary)
        tokens = vocabulary.special_tokens if ours else SpecialTokens(end=vocabulary.eos_id)
        return self.module.clone(special_tokens=tokens)

    def init_params(self, rng: Array) -> Params:
        """Random parameters, drawn as T5X draws them."""
        self._check_trainable()
        source = self.module.config.input_shape(1)
        inputs, tokens = jnp.ones((1, *source.shape), source.dtype), jnp.ones((1, 1), jnp.int32)
        return self.module.init(rng, inputs, tokens)["params"]

    def predict_batch_with_aux(
        self,
        params: Params,
        batch: Batch,
        rng: Array | None = None,
        decoder_params: Mapping[str, Any] | None = None,
        return_all_decodes: bool | None = None,
        num_decodes: int | None = None,
        prompt_with_targets: bool = False,
    ) -> tuple[Int[Array, "batch *decodes width"], dict[str, Float[Array, "batch *decodes"]]]:
        """Each row's prompt, new tokens and EOS, then padding; and `{"scores": scores}`.

        With `prompt_with_targets`, the tokens after column 0 of `decoder_input_tokens` are the
        prompts. Otherwise only its shape counts. With `return_all_decodes`, the best comes last.
        """
        batch = self._checked(batch, _PREDICTION_FEATURES)
        special, keywords = decode_keywords(
            self,
            batch["decoder_input_tokens"],
            rng,
            decoder_params,
            num_decodes,
            prompt_with_targets,
        )
        network, inputs, lengths = self.network, keywords["inputs"], keywords["initial_index"]
        cache = _encode(network, params, batch["encoder_input_tokens"])
        if prompt_with_targets or special.forced_first:
            size = self.prefill_chunk_size or network.backend.tuning.prefill_chunk_size
            cache = prefill(network, params, cache, inputs, lengths, size, self.prefill_buckets)
        else:
            cache = cache.with_capacity(inputs.shape[1])
        ours = self.output_vocabulary if isinstance(self.output_vocabulary, Vocabulary) else None
        decoder = ModelDecoder(params, network, ours, self.decode_buckets)
        tokens, scores = self.decode_fn(cache=cache, tokens_to_logits=decoder, **keywords)
        if return_all_decodes is None:
            return_all_decodes = self.default_decoder_params.return_all_decodes
        if return_all_decodes:
            return tokens, {"scores": scores}
        return tokens[:, -1], {"scores": scores[:, -1]}

    def predict_batch(
        self, params: Params, batch: Batch, rng: Array | None = None
    ) -> Int[Array, "batch *decodes width"]:
        return self.predict_batch_with_aux(params, batch, rng)[0]

    def score_batch(
        self, params: Params, batch: Batch, return_intermediates: bool = False
    ) -> Float[Array, " batch"] | tuple[Float[Array, " batch"], dict[str, Any]]:
        """The weighted sum of each row's target log-probabilities.

        The intermediates have them token by token, at `["decoder"]["token_scores"][0]`.
        """
        batch = self._checked(batch, _SCORING_FEATURES)
        logits = self._logits(params, batch, None)
        targets = jnp.asarray(batch["decoder_target_tokens"])
        token_scores = losses.token_log_probs(logits, targets) * self._weights(batch)
        scores = token_scores.sum(axis=-1)
        if return_intermediates:
            return scores, {"decoder": {"token_scores": (token_scores,)}}
        return scores

    def loss_fn(
        self, params: Params, batch: Batch, dropout_rng: Array | None
    ) -> tuple[Float[Array, ""], dict[str, Float[Array, ""]]]:
        """The loss summed over tokens, and metrics that can be summed over batches."""
        self._check_trainable()
        batch = self._checked(batch, _SCORING_FEATURES)
        logits = self._logits(params, batch, dropout_rng)
        targets, weights = jnp.asarray(batch["decoder_target_tokens"]), self._weights(batch)
        cross_entropy, z_loss = (
            (part * weights).sum() / (self.loss_normalizing_factor or 1.0)
            for part in losses.token_losses(
                logits, targets, label_smoothing=self.label_smoothing, z_loss=self.z_loss
            )
        )
        loss = cross_entropy + z_loss
        target_logits = losses.target_logits(logits, targets)
        return loss, {
            "loss": loss,
            "cross_entropy": cross_entropy,
            "z_loss": z_loss,
            "weight_sum": weights.sum(),
            "correct": ((target_logits >= logits.max(axis=-1)) * weights).sum(),
        }

    def _check_trainable(self) -> None:
        if self.module.backend.precision is not None:
            raise InputError("This model is packed for prediction. Load it without `precision`.")

    def _logits(
        self, params: Params, batch: Batch, dropout_rng: Array | None
    ) -> Float[Array, "batch tokens vocab"]:
        shapes = {
            k: v.shape for k, v in batch.items() if k.startswith("decoder_") and v is not None
        }
        if len(set(shapes.values())) > 1:
            raise InputError(f"The decoder's features must have one shape, but have {shapes}.")
        segments = [batch.get(f"{stack}_segment_ids") for stack in ("encoder", "decoder")]
        if (segments[0] is None) != (segments[1] is None):
            raise InputError("A packed batch needs encoder_segment_ids and decoder_segment_ids.")
        features = [batch[name] for name in _SCORING_FEATURES]
        return _forward(self.network, params, (*features, *segments), dropout_rng)

    def _checked(self, batch: Batch, names: tuple[str, ...]) -> Batch:
        """Checks shapes always, and ids when they are known: JAX would clamp a bad one silently."""
        arrays = {k: np.asarray(v) if isinstance(v, list) else v for k, v in batch.items()}
        for name in names:
            if name not in arrays:
                raise InputError(f"The batch has no {name!r}; it needs {', '.join(names)}.")
            tokens = arrays[name]
            if name == "encoder_input_tokens" and self.module.config.reads_audio:
                self._check_spectrograms(tokens)
                continue
            shape, rows = np.shape(tokens), np.shape(arrays[names[0]])[:1]
            if len(shape) != 2 or shape[:1] != rows or 0 in shape or tokens.dtype.kind not in "iu":
                raise InputError(
                    f"{name} has shape {shape}; each feature must be integers of shape "
                    "[batch, length], with the same batch and neither 0."
                )
            width = np.size(tokens, 1)
            stack = name.partition("_")[0]
            positions = getattr(self.module.config, f"max_{stack}_positions")
            if positions and width > positions:
                raise InputError(
                    f"{name} is {width:,} tokens wide, but this model's positions end at "
                    f"{positions:,}. Make it narrower; in a job, with TASK_FEATURE_LENGTHS."
                )
            if not isinstance(tokens, jax.core.Tracer):
                self._check_ids(name, int(tokens.min()), int(tokens.max()))
        return arrays

    def _check_spectrograms(self, features: Array | np.ndarray) -> None:
        config = self.module.config
        mels, frames = config.input_shape(config.max_encoder_positions or 1).shape
        if features.shape[1:] != (mels, frames) or not jnp.issubdtype(features.dtype, jnp.floating):
            raise InputError(
                f"encoder_input_tokens is {features.dtype} of shape {features.shape}, but this "
                f"model reads audio: give floats of shape [batch, {mels}, {frames}], each row from "
                f"t5x_lite.Audio(...).features({mels})."
            )
        if not isinstance(features, jax.core.Tracer) and not np.isfinite(features).all():
            raise InputError("encoder_input_tokens has NaN or infinite values. Check the audio.")

    def _check_ids(self, name: str, low: int, high: int) -> None:
        config = self.module.config
        vocab_size = config.input_vocab_size if name.startswith("encoder") else config.vocab_size
        if low < 0 or high >= vocab_size:
            raise InputError(
                f"{name} has the id {low if low < 0 else high}; this model's ids run from 0 to "
                f"{vocab_size - 1}. Check the vocabulary."
            )

    def _weights(self, batch: Batch) -> Float[Array, "batch tokens"]:
        weights = batch.get("decoder_loss_weights")
        if weights is None:
            weights = batch["decoder_target_tokens"] != self.network.special_tokens.padding
        return jnp.asarray(weights, "float32")


def check_batch(model: EncoderDecoderModel, batch: Batch, *, scoring: bool = False) -> None:
    """Refuses what the model's own methods would, for a caller that does not go through them."""
    model._checked(batch, _SCORING_FEATURES if scoring else _PREDICTION_FEATURES)


def decode_keywords(
    model: EncoderDecoderModel,
    decoder_inputs: Any,
    rng: Array | None,
    decoder_params: Mapping[str, Any] | None,
    num_decodes: int | None,
    prompted: bool,
) -> tuple[SpecialTokens, dict[str, Any]]:
    """The special tokens, and all that `decode_fn` is given but the cache and the decoder."""
    keywords = dict(decoder_params or {})
    if rng is not None:
        if keywords.get("decode_rng") is not None:
            raise InputError("Got both rng and decoder_params['decode_rng']; give only one.")
        keywords["decode_rng"] = rng
    keywords.setdefault("eos_id", model.output_vocabulary.eos_id)
    keywords.setdefault("cache_offset", 0)
    default = model.default_decoder_params.num_decodes
    keywords.setdefault("num_decodes", default if num_decodes is None else num_decodes)
    check_int("num_decodes", keywords["num_decodes"], minimum=1)
    special = dataclasses.replace(model.network.special_tokens, end=int(keywords["eos_id"]))
    inputs = _prompts(decoder_inputs, special, prompted)
    lengths = prompt_lengths(inputs, special.padding)
    return special, keywords | {"inputs": inputs, "initial_index": lengths}


@functools.partial(jax.jit, static_argnums=(1, 2))
def _prompts(
    given: Int[Array, "batch width"], special: SpecialTokens, prompted: bool
) -> Int[Array, "batch width"]:
    """The rows without EOS. One that has no prompt gets the forced first tokens."""
    width = given.shape[1]
    bare = jnp.array([special.start, *special.forced_first, *[special.padding] * width][:width])
    if not prompted:
        return jnp.broadcast_to(bare, given.shape).astype(jnp.int32)
    removed = (given == special.end) & (jnp.arange(width) > 0)
    rows = jnp.take_along_axis(jnp.where(removed, special.padding, given), jnp.argsort(removed), 1)
    empty = prompt_lengths(rows, special.padding)[:, None] == 0
    return jnp.where(empty & (jnp.arange(width) > 0), bare, rows).astype(jnp.int32)


@functools.partial(jax.jit, static_argnames="module")
def _encode(module: Network, params: Params, tokens: Int[Array, "batch tokens"]) -> Cache:
    return module.bind({"params": params}).encode(tokens, module.input_mask(tokens))


@functools.partial(jax.jit, static_argnames="module")
def _forward(
    module: Network, params: Params, features: tuple[Any, ...], dropout_rng: Array | None
) -> Float[Array, "batch tokens vocab"]:
    rngs = {} if dropout_rng is None else {"dropout": dropout_rng}
    return module.bind({"params": params}, rngs=rngs)(*features, enable_dropout=bool(rngs))
