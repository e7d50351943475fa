"""Turns one input's options into its search: the kind, the options and the logits processors."""

import dataclasses
import functools
import math
import pkgutil
import secrets
from collections.abc import Iterator

from t5x_lite.base import buckets
from t5x_lite.base.errors import InputError
from t5x_lite.base.limits import MAX_TOP_LOG_PROBS
from t5x_lite.base.options import named
from t5x_lite.constraints.base import Start
from t5x_lite.constraints.runtime.hint_trie import hint_trie
from t5x_lite.engine.request import Ids, SearchRequest
from t5x_lite.search.kind import SearchKind
from t5x_lite.search.processors.base import LogitsProcessor
from t5x_lite.search.processors.forced_eos import ForcedEos
from t5x_lite.search.processors.hints import HintBonus
from t5x_lite.search.processors.small_letters import SmallLetters
from t5x_lite.search.processors.stops import LEADING_SPACE, StopStrings
from t5x_lite.search.processors.suppress import SuppressTokens
from t5x_lite.search.processors.temperature import Temperature
from t5x_lite.search.state import SearchOptions
from t5x_lite.text.model_defaults import ModelDefaults
from t5x_lite.text.options import GenerateOptions
from t5x_lite.vocabulary.capitals import missing_capitals
from t5x_lite.vocabulary.sentinels import sentinels_of

# Samples in one request share their prompt's cache, but each attends over all their entries.
_SAMPLES_PER_REQUEST = 4
_TOP_SIZES = (0, 5, MAX_TOP_LOG_PROBS)
_PROCESSOR_OPTIONS = [f for f in dataclasses.fields(GenerateOptions) if "processor" in f.metadata]
_suppress = functools.lru_cache(maxsize=16)(SuppressTokens.of)


def search_kind(options: GenerateOptions, defaults: ModelDefaults) -> SearchKind:
    top = buckets.fit(_TOP_SIZES, options.top_log_probs or 0)
    if options.num_beams > 1:
        return SearchKind(
            True, options.num_beams, renormalise=defaults.renormalises, top_log_probs=top
        )
    lanes = min(buckets.power_of_two(options.num_return_sequences), _SAMPLES_PER_REQUEST)
    return SearchKind(False, 1 if options.draft else lanes, top_log_probs=top)


def search_options(
    start: Start, options: GenerateOptions, defaults: ModelDefaults, *, length: int, given: int
) -> SearchOptions:
    """The search starts after `length` tokens, and the caller counts new ones from `given`."""
    limit, as_transformers = length + start.max_new_tokens, options.length_penalty is not None
    values: dict = {
        "prompt_length": length,
        "max_length": limit,
        "min_length": given + options.min_new_tokens
        if options.min_new_tokens
        else defaults.min_length,
        "num_ids": start.vocabulary.vocab_size,
        "alpha": options.length_penalty if as_transformers else options.alpha,
        "horizon": limit if options.early_stopping == "never" else 0,
        "power_penalty": as_transformers,
        "penalty_offset": given,
        # transformers waits for all the beams.
        "num_results": options.num_beams if as_transformers else options.num_return_sequences,
        "early_stopping": options.early_stopping is True,
        "finished_first": options.constraint is not None,
    }
    return SearchOptions(**values)


def processors_of(
    start: Start, options: GenerateOptions, defaults: ModelDefaults, *, given: int
) -> Iterator[LogitsProcessor]:
    """An option that is off has no processor, so the step is compiled without it."""
    if defaults.bad_words:
        biases = (*(options.sequence_bias or ()), *((ids, -math.inf) for ids in defaults.bad_words))
        options = dataclasses.replace(options, sequence_bias=biases)
    for field in _PROCESSOR_OPTIONS:
        if (value := getattr(options, field.name)) and value != field.metadata.get("off"):
            processor = pkgutil.resolve_name(
                f"t5x_lite.search.processors.{field.metadata['processor']}"
            )
            try:
                yield processor.from_option(value, start.vocab_size)
            except InputError as error:
                raise InputError(
                    f"cannot use its {named(field.name)}. {error}"
                ) from error.__cause__
    # Banned terms and stop strings are matched against the tokens, which would hide a capital.
    matched = "".join([*(options.stop or ()), *(options.terms.banned if options.terms else ())])
    is_free = matched.isascii() and not (
        options.allow_unknown or options.constraint or options.temperature
    )
    if is_free and (capitals := missing_capitals(start.vocabulary)):
        yield SmallLetters(capitals.stand_ins, capitals.space, start.vocabulary.unk_id)  # type: ignore[arg-type]
    if options.hints:
        yield HintBonus.of(hint_trie(options.hints, start.vocabulary, start.vocab_size))
    if defaults.forces_end:
        yield ForcedEos()
    if options.stop:
        yield StopStrings.of(
            options.stop,
            start.vocabulary.text_before(start.prompt, start.pending),
            skipped=LEADING_SPACE if start.drops_space else len(start.pending.encode()),
            min_length=given + options.min_new_tokens,
        )


def suppressed(
    start: Start, options: GenerateOptions, defaults: ModelDefaults, *, banned: Ids, seen: Ids
) -> SuppressTokens:
    """Bans the model's ids, the unknown id, and the sentinels unless one has been `seen`."""
    vocabulary, ids, end = start.vocabulary, banned + defaults.suppressed, 2**31 - 1
    # A constraint allows neither, and may need the ids that follow the sentinels.
    if not options.allow_unknown and options.constraint is None:
        # Some tokenisers name their EOS as the unknown token.
        ids += (vocabulary.unk_id,) * (vocabulary.unk_id != vocabulary.eos_id)
        if (sentinels := sentinels_of(vocabulary)).ids.isdisjoint(seen):
            ids, end = ids + sentinels.below_limit, sentinels.limit
    # A healed prompt's first new token is still the prompt's own text.
    return _suppress(ids, () if start.pending else defaults.suppressed_first, end)


def for_all_samples(request: SearchRequest, options: GenerateOptions) -> list[SearchRequest]:
    """Adds the temperature, and repeats the request until there is a lane for each sample."""
    if options.temperature == 0:
        return [request]
    key = divmod(secrets.randbits(64) if options.seed is None else int(options.seed), 2**32)
    return [
        request.with_processors(Temperature(options.temperature, key, first_sample))  # type: ignore[arg-type]
        for first_sample in range(0, options.num_return_sequences, request.lanes)
    ]
