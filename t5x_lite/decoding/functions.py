"""`beam_search` and `temperature_sample`: T5X's arguments, turned into a search and its options."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from t5x_lite import backends
from t5x_lite.backends.base import Backend
from t5x_lite.base.checks import check_int, check_optional_int
from t5x_lite.base.errors import InputError
from t5x_lite.base.state import replace
from t5x_lite.base.types import PyTree
from t5x_lite.constraints.base import Constraint
from t5x_lite.constraints.terms import Terms
from t5x_lite.decoding.callbacks import Delegate, ModelDecoder, NeedsEngineError
from t5x_lite.decoding.constrained import BatchConstraint
from t5x_lite.decoding.loops import (
    CallbackLoop,
    LogitCallback,
    StateCallback,
    TokensToLogits,
    run_on_shared_cache,
)
from t5x_lite.network.cache import Cache
from t5x_lite.search.base import Rules, Search
from t5x_lite.search.beam import BeamSearch
from t5x_lite.search.sampling import GREEDY_TEMPERATURE, Sampler
from t5x_lite.search.state import Hypotheses, Options, best_first, broadcast_options, take_lanes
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
    """
    del decode_rng
    inputs = _checked_inputs(inputs, num_decodes)
    _check("alpha", alpha, np.isfinite, "a finite number")
    _check("max_decode_step", max_decode_step, np.isfinite, "a whole number")
    _check("min_log_prob", min_log_prob, lambda p: ~np.isnan(p), "a number")
    check_optional_int("max_decode_len", max_decode_len, minimum=1)
    width = max_decode_len or inputs.shape[1]
    if width > inputs.shape[1]:
        raise InputError(
            f"max_decode_len is {width}, but the decoder's inputs are {inputs.shape[1]} wide. "
            "Give a value from 1 to that width, or widen the inputs."
        )
    prompt_length = _prompt_lengths(inputs, initial_index)
    _check("The longest prompt", prompt_length.max(), lambda n: n <= width, f"at most {width}")
    step_limit = jnp.where(max_decode_step > 0, prompt_length + max_decode_step, width)
    options = broadcast_options(
        len(inputs),
        prompt_length=prompt_length,
        max_length=jnp.minimum(step_limit, width),
        horizon=width + 1,
        alpha=alpha,
        min_log_prob=min_log_prob,
        num_results=num_decodes,
    )
    loop = CallbackLoop(tokens_to_logits, cache_offset, prefilled=initial_index is not None)
    search = BeamSearch(int(num_decodes), int(eos_id), _backend_of(tokens_to_logits))
    tokens, scores = _run(search, options, inputs, cache, loop, constraint, vocabulary, terms)
    return tokens[..., :width], scores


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
    inputs = _checked_inputs(inputs, num_decodes)
    batch, width = inputs.shape
    _check("topp", topp, lambda p: (p >= 0) & (p <= 1), "from 0 to 1")
    if topk is None:
        topk = jnp.where(topp > 0, 0, 1) if isinstance(topp, jax.Array) else 1 - np.greater(topp, 0)
    assert topk is not None
    _check("temperature", temperature, lambda t: np.isfinite(t) & (t >= 0), "a number from 0 up")
    _check("topk", topk, lambda k: k >= 0, "0 or more")
    prompt_length = _prompt_lengths(inputs, initial_index)
    max_length = jnp.full(batch, width)
    for limit in (max_decode_steps, max_decode_steps_hard_limit):
        if limit is not None:
            _check("The limit on decode steps", limit, lambda n: n >= 0, "0 or more")
            max_length = jnp.minimum(max_length, prompt_length + jnp.asarray(limit))
    options = broadcast_options(
        batch,
        prompt_length=prompt_length,
        max_length=max_length,
        temperature=jnp.where(jnp.asarray(topk) == 1, 0.0, jnp.asarray(temperature)),
        top_k=topk,
        top_p=topp,
        key=_row_keys(decode_rng, batch),
    )
    random = _may(temperature, lambda t: t > GREEDY_TEMPERATURE) and _may(topk, lambda k: k != 1)
    search = Sampler(
        int(num_decodes),
        int(eos_id),
        _backend_of(tokens_to_logits),
        random=random,
        top_k=random and _may(topk, lambda k: k > 1),
        top_p=random and _may(topp, lambda p: (p > 0) & (p < 1)),
        rescale_log_probs=rescale_log_probs,
    )
    prefilled = initial_index is not None
    loop = CallbackLoop(
        tokens_to_logits, cache_offset, prefilled, logit_callback_fn, state_callback_fn
    )
    return _run(search, options, inputs, cache, loop, constraint, vocabulary, terms)


def _backend_of(decoder: TokensToLogits) -> Backend:
    return decoder.module.backend if isinstance(decoder, ModelDecoder) else backends.plain()


def _run(
    search: Search,
    options: Options,
    inputs: Int[Array, "batch width"],
    cache: PyTree,
    loop: CallbackLoop,
    constraint: Constraint | None,
    vocabulary: Vocabulary | None,
    terms: Terms | None,
) -> Decodes:
    decoder = loop.tokens_to_logits
    if terms is not None:
        _check_terms(terms, search, constraint)
    bound = (
        None if constraint is None else _bind(constraint, vocabulary, search, loop, inputs, cache)
    )
    options = replace(options, finished_first=jnp.full(len(inputs), bound is not None))
    padding = 0
    if isinstance(decoder, ModelDecoder | Delegate):
        padding = decoder.module.special_tokens.padding
        search = dataclasses.replace(search, banned_ids=decoder.module.banned_ids)
    if isinstance(decoder, Delegate) and not (loop.logit_callback or loop.state_callback):
        results = decoder.search(search, options, inputs, bound, terms)
        return _best_last(results, options.finished_first, padding)
    if terms is not None:
        raise NeedsEngineError(
            "terms needs the engine: use Predictor.generate, or the infer or eval job in one "
            "process, with a built-in search and no callbacks."
        )
    rules = Rules()
    if bound is not None:
        cuts = isinstance(search, Sampler) and (search.top_k or search.top_p)
        options, rules = bound.open(options, inputs.shape[1], mask_first=cuts)
        search = bound.fitted(search, inputs.shape[1])
    unchanged = isinstance(cache, Cache) and loop.prefilled and loop.state_callback is None
    if isinstance(decoder, ModelDecoder) and unchanged:
        results = run_on_shared_cache(
            search, options, rules, inputs, cache, decoder, loop.logit_callback
        )
    else:
        results = loop.run(search, options, rules, inputs, cache)
    BatchConstraint.close(options, rules, results)
    return _best_last(results, options.finished_first, padding)


def _check_terms(terms: Terms, search: Search, constraint: Constraint | None) -> None:
    if not isinstance(terms, Terms):
        raise InputError(f"terms is {terms!r:.40}; give a t5x_lite.Terms.")
    samples = isinstance(search, Sampler) and (search.random or search.num_lanes > 1)
    if terms.required and (samples or constraint is not None):
        other = "sampling" if samples else "a constraint"
        raise InputError(f"Required terms and {other} do not go together. Leave one out.")


def _bind(
    constraint: Constraint,
    vocabulary: Vocabulary | None,
    search: Search,
    loop: CallbackLoop,
    inputs: Int[Array, "batch width"],
    cache: PyTree,
) -> BatchConstraint:
    if not isinstance(constraint, Constraint):
        raise InputError(f"constraint is {constraint!r}; give one from t5x_lite.constraints.")
    decoder = loop.tokens_to_logits
    if vocabulary is None and isinstance(decoder, ModelDecoder | Delegate):
        vocabulary = decoder.vocabulary
    if not isinstance(vocabulary, Vocabulary):
        raise InputError("A constraint needs a t5x_lite vocabulary here. Pass vocabulary=.")
    num_beams = search.num_lanes if isinstance(search, BeamSearch) else 1
    return BatchConstraint(constraint, vocabulary, loop.vocab_size(inputs, cache), num_beams)


@jax.jit
def _best_last(results: Hypotheses, finished_first: Bool[Array, " batch"], padding: int) -> Decodes:
    order = best_first(results.score, results.reason, finished_first[:, None])[:, ::-1]
    tokens, lengths, scores = take_lanes((results.tokens, results.length, results.score), order)
    filled = scores > -jnp.inf
    written = filled[..., None] & (jnp.arange(tokens.shape[-1]) < lengths[..., None])
    return jnp.where(written, tokens, padding), jnp.where(filled, scores, EMPTY_SCORE)


def prompt_lengths(inputs: Int[Array, "batch width"], padding: int = 0) -> Int[Array, " batch"]:
    """Up to each row's last id that is not padding, so that a prompt may have that id too."""
    return jnp.where(inputs != padding, jnp.arange(inputs.shape[1], dtype=jnp.int32), 0).max(axis=1)


def _prompt_lengths(inputs: Array, initial_index: Array | None) -> Int[Array, " batch"]:
    if initial_index is None:
        return prompt_lengths(inputs)
    width = inputs.shape[1]
    _check("initial_index", initial_index, lambda n: (n >= 0) & (n < width), f"0 to {width - 1}")
    return jnp.broadcast_to(jnp.asarray(initial_index, jnp.int32), (len(inputs),))


def _row_keys(rng: Array | None, batch: int) -> Array:
    data = jax.random.key_data(jax.random.key(0) if rng is None else rng)
    if data.ndim > 1:
        return data[:, -2:]
    key = jax.random.wrap_key_data(data[-2:], impl="threefry2x32")
    return jax.random.key_data(jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(batch)))


def _checked_inputs(inputs: Any, num_decodes: int) -> Int[Array, "batch width"]:
    check_int("num_decodes", num_decodes, minimum=1)
    inputs = jnp.asarray(inputs, jnp.int32)
    if inputs.ndim != 2 or 0 in inputs.shape:
        raise InputError(f"inputs has shape {inputs.shape}; give [batch, width], neither 0.")
    return inputs


def _may(value: Any, holds: Callable[[np.ndarray], Any]) -> bool:
    """Whether `holds` is true of any row, or cannot be known until the program runs."""
    return isinstance(value, jax.core.Tracer) or bool(np.any(holds(np.asarray(value))))


def _check(name: str, value: Any, valid: Callable[[np.ndarray], Any], wanted: str) -> None:
    if isinstance(value, jax.core.Tracer):
        return
    array = np.asarray(value)
    if array.dtype.kind in "OSU" or not np.all(valid(array)):
        raise InputError(f"{name} is {value}; it must be {wanted}.")
