"""Ends a correction where it meets the free translation again, whose rest is then kept.

That changes no more than a translator would, and saves searching to the end of the sentence.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from t5x_lite.base.limits import MAX_STOP_BYTES, MAX_STOPS
from t5x_lite.text.results import Result
from t5x_lite.text.translation.offsets import word_spans
from t5x_lite.vocabulary.words import WORD

# Enough for a comma and a relative pronoun, or a verb, which may have to agree with the term.
_WORDS_IN_COMMON = 3
_LONG_WORD, _STEM = 5, 4


def meeting_points(old: Result, position: int) -> dict[str, int]:
    """Returns runs of words after the one at `position`, each with the tokens up to its end."""
    typed = len(old.text) - len(old.completion)
    counts = {end: n for n, end in enumerate(itertools.accumulate(map(len, old.pieces)), 1)}
    words = [span for span in word_spans(old.text).tolist() if span[0] > position]
    points: dict[str, int] = {}
    for (start, _), (_, end) in zip(words, words[_WORDS_IN_COMMON - 1 : -2], strict=False):
        run = old.text[start:end]
        is_usable = old.text.count(run) == 1 and len(run.encode()) <= MAX_STOP_BYTES
        if is_usable and end - typed in counts and len(points) < MAX_STOPS:
            points[run] = counts[end - typed]
    return points


def rejoined(
    old: Result, new: Result, points: dict[str, int], terms: Sequence[str]
) -> Result | None:
    """Returns `new` and the rest of `old`, or None if that might lose or repeat something."""
    count = next((count for run, count in points.items() if new.text.endswith(run)), None)
    if count is None:
        return None
    rest = "".join(old.pieces[count:])
    before, after = (_stems(text) for text in (old.text.removesuffix(rest), new.text))
    own = _stems(" ".join(terms))
    # A new long word may be the verb, which the rest would then say again.
    if after - before - own or len(before - after) > max(len(own), len(terms)):
        return None
    log_probs = new.token_log_probs + old.token_log_probs[count:]
    tops = new.top_log_probs, old.top_log_probs
    return dataclasses.replace(
        new,
        text=new.text + rest,
        completion=new.completion + rest,
        tokens=new.tokens + old.tokens[count:],
        token_log_probs=log_probs,
        log_prob=math.fsum(log_probs),
        score=old.score * math.fsum(log_probs) / old.log_prob if old.log_prob else old.score,
        finish_reason=old.finish_reason,
        pieces=new.pieces + old.pieces[count:],
        top_log_probs=None if tops[0] is None or tops[1] is None else tops[0] + tops[1][count:],
    )


def _stems(text: str) -> set[str]:
    return {word[:_STEM].lower() for word in WORD.findall(text) if len(word) >= _LONG_WORD}
