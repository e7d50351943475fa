"""Made-up requests that between them meet every compiled shape up to a size."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

from t5x_lite.base import buckets
from t5x_lite.text.tasks import DEFAULT_NEW_TOKENS, TaskMaker


def warm_up_calls(
    maker: TaskMaker, options: Mapping[str, Any], input_tokens: int, prompt_tokens: int
) -> Iterator[tuple[list[int], list[int], dict[str, Any]]]:
    """Each call's input, prompt and options."""
    limits = maker.limits
    room = limits.max_length - len(maker.vocabulary.special_tokens.forced_first)
    word, other_word = (maker.vocabulary.encode(text)[0] for text in ("1", "2"))
    sizes = itertools.product(
        buckets.resolve(limits.input_lengths, min(input_tokens, limits.max_input_tokens)),
        {0, *buckets.resolve(limits.prefill_lengths, min(prompt_tokens, room - 1))},
    )
    for serial, (input_length, prompt_length) in enumerate(sizes):
        steps = options.get("max_new_tokens") or maker.defaults.max_length or DEFAULT_NEW_TOKENS
        steps = min(steps, room - prompt_length)
        # Each size has its own input, so its first call is new to the prefix cache. The others
        # resume from there with a short chunk and with a long one.
        source = [serial % maker.config.input_vocab_size] * input_length
        for changed in (0, min(3, prompt_length), max(prompt_length - 1, 0)):
            prompt = [word] * (prompt_length - changed) + [other_word] * changed
            forced = {"max_new_tokens": steps, "min_new_tokens": steps, "constrain_prompt": False}
            yield source, prompt, {**options, **forced, "progress": False, "split_sentences": False}
            steps = 1
