"""`beam_search` and `temperature_sample`, with T5X's arguments and results."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from t5x_lite import backends
from t5x_lite.base.errors import InputError
from t5x_lite.base.types import PyTree
from t5x_lite.constraints.base import Constraint
from t5x_lite.constraints.terms import Terms
from t5x_lite.decoding.arguments import Arguments, SearchSetup, beam_setup, sampling_setup
from t5x_lite.decoding.callbacks import ModelDecoder
from t5x_lite.decoding.constrained import BatchConstraint, close_grammars
from t5x_lite.decoding.loops import (
    CallbackLoop,
    LogitCallback,
    StateCallback,
    TokensToLogits,
    run_on_shared_cache,
)
from t5x_lite.network.cache import Cache
from t5x_lite.search.processors.base import LogitsProcessor
from t5x_lite.search.processors.suppress import SuppressTokens
from t5x_lite.search.processors.user import UserFunctions
from t5x_lite.search.state import best_first, take_lanes
from t5x_lite.search.step import search_for
from t5x_lite.vocabulary import Vocabulary

EMPTY_SCORE = -1e7
"""The score of a place that holds no hypothesis."""

Decodes = tuple[Int[Array, "batch num_decodes width"], Float[Array, "batch num_decodes"]]


def beam_search(
    inputs: Int[Array, "batch width"],
    cache: PyTree,
    tokens_to_logits: TokensToLogits,
    eos_id: int,
    num_decodes: int = 4,
    alpha: float = 0.6,
    max_decode_len: int | None = None,
    max_decode_step: int = -1,
    min_log_prob: float = EMPTY_SCORE,
    decode_rng: Array | None = None,
    cache_offset: int = 0,
    initial_index: Int[Array, " batch"] | None = None,
    *,
    constraint: Constraint | None = None,
    vocabulary: Vocabulary | None = None,
    terms: Terms | None = None,
    logits_processors: Sequence[Callable[..., Array]] | None = None,
) -> Decodes:
    """Finds `num_decodes` hypotheses for each row, the best last.

    Args:
        inputs: Each row's start token, then its prompt, then zeros.
        cache: A pytree for `tokens_to_logits`, with the batch on axis `cache_offset`.
        tokens_to_logits: Takes a `DecodingState`, and returns the logits and the new cache.
        eos_id: The id that ends a hypothesis.
        num_decodes: The number of beams.
        alpha: The exponent of the brevity penalty.
        max_decode_len: The width of the result, if less than that of `inputs`.
        max_decode_step: If positive, the most new tokens.
        min_log_prob: A row stops once none of its live beams is more probable than this.
        decode_rng: Unused, since the search is deterministic.
        cache_offset: The batch axis of the cache's leaves.
        initial_index: Each row's prompt length, if the cache holds the positions before it.
            Otherwise the prompts are fed one token at a time.
        constraint: What every completion must match.
        vocabulary: For the constraint, if `tokens_to_logits` is not the model's own.
        terms: Required, banned and boosted words. Only for a job that predicts in the engine.
        logits_processors: Pure JAX functions `(tokens, length, logits) -> logits` of one beam.
    """
    given = Arguments(locals())
    loop = CallbackLoop(tokens_to_logits, cache_offset, prefilled=initial_index is not None)
    return _run(given, beam_setup(given), loop)


def temperature_sample(
    inputs: Int[Array, "batch width"],
    cache: PyTree,
    tokens_to_logits: TokensToLogits,
    eos_id: int,
    decode_rng: Array | None = None,
    num_decodes: int = 1,
    temperature: float | Array = 1.0,
    topk: int | Array | None = None,
    topp: float | Array = 0.0,
    cache_offset: int = 0,
    initial_index: Int[Array, " batch"] | None = None,
    max_decode_steps: int | Array | None = None,
    max_decode_steps_hard_limit: int | None = None,
    rescale_log_probs: bool = True,
    state_callback_fn: StateCallback | None = None,
    logit_callback_fn: LogitCallback | None = None,
    *,
    constraint: Constraint | None = None,
    vocabulary: Vocabulary | None = None,
    terms: Terms | None = None,
    logits_processors: Sequence[Callable[..., Array]] | None = None,
) -> Decodes:
    """Draws `num_decodes` samples for each row, the best last.

    The arguments that `beam_search` has too mean the same. `temperature`, `topk`, `topp` and
    `max_decode_steps` take one value, or an array with one for each row.

    Args:
        decode_rng: One key, or one for each row. The default is key 0.
        temperature: At 1e-4 or less, the best token is taken.
        topk: Draws from this many of the best tokens; 0 turns that off. The default is 1, which
            is greedy search, unless `topp` is given.
        topp: Draws from the fewest best tokens that have this much probability; 0 turns that off.
        max_decode_steps: The most new tokens.
        max_decode_steps_hard_limit: A cap on `max_decode_steps`.
        rescale_log_probs: Scores under the distribution sampled from, and not the model's.
        state_callback_fn: Changes the `DecodingState` that `tokens_to_logits` is about to get.
        logit_callback_fn: Takes the logits and the `DecodingState`, and returns other logits.
    """
    given, prefilled = Arguments(locals()), initial_index is not None
    callbacks = logit_callback_fn, state_callback_fn
    loop = CallbackLoop(tokens_to_logits, cache_offset, prefilled, *callbacks)
    return _run(given, sampling_setup(given), loop)


def _run(given: Arguments, setup: SearchSetup, loop: CallbackLoop) -> Decodes:
    if given.terms is not None:
        raise InputError(
            "terms needs the engine: use Predictor.generate, or the infer or eval job in one "
            "process, with a built-in search and no callbacks."
        )
    (kind, options, processors, width), inputs, cache = setup, given.inputs, given.cache
    decoder = loop.tokens_to_logits if isinstance(loop.tokens_to_logits, ModelDecoder) else None
    vocab_size = (
        loop.vocab_size(inputs, cache) if given.constraint or given.logits_processors else 0
    )
    shared = model_processors(decoder.module.banned_ids if decoder else (), given, vocab_size)
    processors += [each.broadcast(given.batch) for each in shared]
    if given.constraint is not None:
        vocabulary: Any = given.vocabulary or (decoder and decoder.vocabulary)
        bound = BatchConstraint(given.constraint, vocabulary, vocab_size)
        processors += bound.open(kind, options, given.width)
    search = search_for(
        kind, int(given.eos_id), decoder.module.backend if decoder else backends.plain()
    )
    arguments = search, options, processors, inputs, cache
    if decoder and isinstance(cache, Cache) and loop.prefilled and loop.state_callback is None:
        results = run_on_shared_cache(*arguments, decoder, loop.logit_callback)
    else:
        results = loop.run(*arguments)
    close_grammars(processors, results)
    columns = results.tokens[..., :width], results.length, results.score, results.reason
    padding = decoder.module.special_tokens.padding if decoder else 0
    return best_last(*columns, given.constraint is not None, padding)


def model_processors(
    banned_ids: Sequence[int], given: Arguments, vocab_size: int
) -> list[LogitsProcessor]:
    """The processors that are the same for every row."""
    processors: list[LogitsProcessor] = [SuppressTokens.of(banned_ids)] if banned_ids else []
    if given.logits_processors:
        processors.append(UserFunctions.from_option(given.logits_processors, vocab_size))
    return processors


@jax.jit
def best_last(
    tokens: Any, lengths: Any, scores: Any, reasons: Any, finished_first: bool, padding: int
) -> Decodes:
    """Sorts each row's hypotheses as T5X does, and pads them."""
    order = best_first(scores, reasons, finished_first)[:, ::-1]
    tokens, lengths, scores = take_lanes((tokens, lengths, scores), order)
    filled = scores > -jnp.inf
    written = filled[..., None] & (jnp.arange(tokens.shape[-1]) < lengths[..., None])
    return jnp.where(written, tokens, padding), jnp.where(filled, scores, EMPTY_SCORE)
