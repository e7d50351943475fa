"""A request's options, as its row of the search's."""

import secrets
from typing import Any

from t5x_lite.constraints.base import Start
from t5x_lite.search.stops import LEADING_SPACE, stop_table, tail_of
from t5x_lite.text.model_defaults import ModelDefaults
from t5x_lite.text.options import GenerateOptions
from t5x_lite.text.prompts import Prompt


def search_options(
    start: Start,
    prompt: Prompt,
    options: GenerateOptions,
    defaults: ModelDefaults,
    length: int,
    given: int,
) -> dict[str, Any]:
    """An option that is off is left out, so that the step is compiled without it.

    The search starts after `length` tokens, and the caller counts new ones from `given`.
    """
    row: dict[str, Any] = {
        "prompt_length": length,
        "max_length": length + start.max_new_tokens,
        "horizon": length + start.max_new_tokens if options.early_stopping == "never" else 0,
        "num_ids": start.vocabulary.vocab_size,
        "alpha": options.alpha,
        "early_stopping": options.early_stopping is True,
        "num_results": options.num_return_sequences,
        "finished_first": options.constraint is not None,
    }
    if options.length_penalty is not None:
        row |= {"plain_penalty": True, "alpha": options.length_penalty, "uncounted": given}
        row["num_results"] = options.num_beams  # transformers waits for all the beams.
    if options.min_new_tokens:
        row["min_length"] = row["min_stop_length"] = given + options.min_new_tokens
    elif defaults.min_length:
        row["min_length"] = defaults.min_length
    if defaults.forces_end:
        row["forced_end"] = True
    if defaults.renormalises and options.num_beams > 1:
        row["renormalise"] = True
    if options.temperature > 0:
        seed = secrets.randbits(64) if options.seed is None else int(options.seed)
        row |= {"temperature": options.temperature, "key": divmod(seed, 2**32)}
    for name, off in (
        ("top_k", 0),
        ("top_p", 1),
        ("repetition_penalty", 1),
        ("no_repeat_ngram_size", 0),
    ):
        if getattr(options, name) not in (None, off):
            row[name] = getattr(options, name)
    if options.stop:
        typed = start.vocabulary.text_before(prompt.text, prompt.pending)
        row |= {
            "stops": stop_table(options.stop),
            "prompt_tail": tail_of(typed.encode()),
            "unseen_bytes": LEADING_SPACE if start.drops_space else len(prompt.pending.encode()),
        }
    return row
