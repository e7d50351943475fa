"""Exact ranking of given choices, and the likeliest next words."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence

import numpy as np

from t5x_lite.base.errors import InputError
from t5x_lite.engine.request import Ids, Output, Request
from t5x_lite.search.processors.one_word import OneWord
from t5x_lite.search.state import Reason
from t5x_lite.text.results import Ranked
from t5x_lite.text.tasks import Task

MAX_ALTERNATIVES = 50
MAX_WORD_TOKENS = 48
_SHOWN_CHOICES = 10
_SPARE_BEAMS = 3  # Two spellings of one word take two beams.


@dataclasses.dataclass
class Ranking:
    """`edges` has, for each choice, the places of its tokens among the request's scores."""

    request: Request
    choices: Sequence[str]
    edges: Sequence[Sequence[int]]
    top_k: int | None

    def result(self, found: Mapping[Request, list[Output]]) -> list[Ranked]:
        scores = found[self.request][0].log_probs
        log_probs = [math.fsum(scores[edge] for edge in path) for path in self.edges]
        total = np.logaddexp.reduce(log_probs)
        pairs = sorted(zip(self.choices, log_probs, strict=True), key=lambda pair: -pair[1])
        return [Ranked(text, each, math.exp(each - total)) for text, each in pairs[: self.top_k]]


def check_distinct(choices: Sequence[str], targets: Sequence[Ids]) -> None:
    """Refuses choices that have the same ids, which would share one probability."""
    by_ids = collections.defaultdict(list)
    for choice, ids in zip(choices, targets, strict=True):
        by_ids[ids].append(choice)
    if same := next((each for each in by_ids.values() if len(each) > 1), None):
        shown = ", ".join(f"{each!r:.40}" for each in same[:_SHOWN_CHOICES])
        more = f" and {len(same) - _SHOWN_CHOICES:,} more" * (len(same) > _SHOWN_CHOICES)
        raise InputError(
            f"has choices that the model cannot tell apart, as they have the same tokens: {shown}"
            f"{more}. Reword them, or use a model whose vocabulary has their characters."
        )


def beams_for(count: int) -> int:
    return count + _SPARE_BEAMS


def for_one_word(task: Task) -> Request:
    """A beam search that ends each hypothesis with its first word, and ranks by probability."""
    request = task.requests[0].with_processors(OneWord())
    return request.with_options(alpha=0.0, num_results=request.lanes - _SPARE_BEAMS + 1)


def next_words(task: Task, outputs: Sequence[Output], count: int) -> list[Ranked]:
    words: dict[str, float] = {}
    # The caller's own spelling of the healed word, which may have had a stand-in.
    typed = task.prompt[max(len(task.prompt) - len(task.start.pending), 0) :]
    for output in outputs:
        word = typed + "".join(task.writer()(output.tokens, output.log_probs, final=True))
        if output.reason == Reason.EOS and (word := word.strip()):
            words[word] = float(np.logaddexp(words.get(word, -np.inf), output.score))
    best = sorted(words, key=words.__getitem__, reverse=True)[:count]
    return [Ranked(word, words[word], math.exp(words[word])) for word in best]
