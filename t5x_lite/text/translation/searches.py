"""Searches for one sentence's translation, or again from a place in it, and keeps its values."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from t5x_lite.engine.connections import Found
from t5x_lite.text.model_defaults import ModelDefaults
from t5x_lite.text.options import GenerateOptions
from t5x_lite.text.results import Result
from t5x_lite.text.rounds import Job
from t5x_lite.text.tasks import Task, TaskMaker, TextOrIds
from t5x_lite.text.translation import rejoining
from t5x_lite.text.translation.aligner import Pair
from t5x_lite.text.translation.offsets import TracedText, token_spans
from t5x_lite.text.translation.values import Values


class Version(NamedTuple):
    """One translation, with markers for its values and without its tags."""

    source: TracedText
    pair: Pair
    result: Result
    """Its text is `pair.output`, and its completion is all that follows the caller's prompt."""

    @property
    def typed(self) -> int:
        """The length of the caller's prompt."""
        return len(self.result.text) - len(self.result.completion)


@dataclasses.dataclass(frozen=True)
class Searcher:
    """What all the searches for one sentence share."""

    maker: TaskMaker
    prompt: TextOrIds | None
    options: GenerateOptions
    defaults: ModelDefaults
    values: Values
    moved: frozenset[str] = frozenset()
    """The markers that it has already tried to put in order."""

    def versions(
        self, source: TracedText, task: Task, found: Found, options: GenerateOptions, prompt: Any
    ) -> Job[list[Version]]:
        """Returns a task's hypotheses. If they lost a value, it searches again, requiring it."""
        result = task.result(found)
        overtaken = self.values.first_overtaken(result.text)
        if overtaken and overtaken not in task.prompt and overtaken not in self.moved:
            head = source.text[: source.text.index(overtaken) + len(overtaken)]
            if self.values.only_in(head) != self.values:
                return [(yield from self._in_order(source, head, overtaken, options, prompt))]
        if not all(self.values.are_intact(each.text) for each in result.hypotheses):
            required = self.values.required(task.prompt)
            task = self.maker.task(source.text, prompt, options, self.defaults, required)
            result = task.result((yield task.requests))
        request, prefix = task.requests[0], self.maker.prefix(options, source.text)
        versions = []
        for each in result.hypotheses:
            ids = (*request.prompt, *each.tokens[len(task.forced) :])
            pair = Pair(request, prefix, source.text, each.text, ids, task.start.vocabulary)
            versions.append(Version(source, pair, each))
        return versions

    def _in_order(
        self, source: TracedText, head: str, marker: str, options: GenerateOptions, prompt: Any
    ) -> Job[Version]:
        """Translates the input's `head`, which ends with `marker`, and goes on from there.

        A search that only had to keep the markers in order would swap their names, and the meaning.
        """
        plain = dataclasses.replace(options, num_return_sequences=1, terms=None, stop=None)
        own = dataclasses.replace(self, values=self.values.only_in(head))
        task = self.maker.task(head, prompt, plain, self.defaults)
        (start,) = yield from own.versions(
            TracedText.of(head), task, (yield task.requests), plain, prompt
        )
        end = start.result.text.index(marker) + len(marker)
        later = dataclasses.replace(self, moved=self.moved | {marker})
        return (yield from later.again(start, source, end))

    def mended(
        self, old: Version, source: TracedText, first: int, last: int, terms: Sequence[str]
    ) -> Job[Version]:
        """Searches again from `first`, until it is past `last` and agrees with `old` again."""
        # Values and required terms are checked and searched for in whole sentences.
        is_whole = self.values.by_marker or (self.options.terms and self.options.terms.required)
        points = {} if is_whole else rejoining.meeting_points(old.result, last)
        new = yield from self.again(old, source, first, stop=tuple(points))
        if new.result.finish_reason != "stop":
            return new
        if (whole := rejoining.rejoined(old.result, new.result, points, terms)) is None:
            return (yield from self.again(new, source, len(new.result.text)))
        ids = (*new.pair.output_ids, *whole.tokens[len(new.result.tokens) :])
        return Version(source, new.pair._replace(output=whole.text, output_ids=ids), whole)

    def again(
        self,
        old: Version,
        source: TracedText,
        position: int,
        term: str = "",
        stop: tuple[str, ...] = (),
    ) -> Job[Version]:
        """Keeps `old` up to `position`, puts `term` there, and searches for the rest.

        The model chooses the term's ending.
        """
        result = old.result
        ends = list(itertools.accumulate(map(len, result.pieces), initial=old.typed))
        cut = max(end for end in ends if end == old.typed or _is_cut(result.text, end, position))
        options = dataclasses.replace(
            self.options,
            num_return_sequences=1,
            glossary=None,
            placeholders=None,
            stop=stop or None,
        )
        prompt: Any = self.prompt
        kept = ends.index(cut)
        if kept or term:
            prompt = result.text[:position] + term if term else result.text[:cut]
            options = self._going_on(options, prompt, kept, heals=bool(term))
        task = self.maker.task(source.text, prompt, options, self.defaults)
        (new,) = yield from self.versions(source, task, (yield task.requests), options, prompt)
        if not (kept or term):
            return new
        return new._replace(result=self._joined(old, cut, kept, new))

    def _going_on(
        self, options: GenerateOptions, prompt: str, kept: int, *, heals: bool
    ) -> GenerateOptions:
        """The tokens that are kept count towards the caller's limits."""
        most, least = options.max_new_tokens, max(options.min_new_tokens - kept, 0)
        if most is not None:
            length = len(self.maker.vocabulary.encode(prompt))
            most = max(min(most - kept, self.maker.limits.max_length - length - 2), 1)
        least = min(least, most or least)
        changes = {"max_new_tokens": most, "min_new_tokens": least, "heal_prompt": heals}
        return dataclasses.replace(options, **changes)  # type: ignore[arg-type]

    def _joined(self, old: Version, cut: int, kept: int, new: Version) -> Result:
        """A term's tokens that the model did not choose have the log-probability 0."""
        first, last, given = old.result, new.result, new.pair.request.prompt
        spans = token_spans(new.pair.output, new.pair.output_ids, new.pair.output_vocabulary)
        placed = [token for token, span in zip(given, spans, strict=False) if span[1] > cut]
        pieces = [""] * len(placed) + last.pieces
        pieces[0] = last.text[cut : new.typed] + pieces[0]
        log_probs = first.token_log_probs[:kept] + [0.0] * len(placed) + last.token_log_probs
        top = None
        if first.top_log_probs is not None and last.top_log_probs is not None:
            top = first.top_log_probs[:kept] + [[] for _ in placed] + last.top_log_probs
        log_prob = math.fsum(log_probs)
        return dataclasses.replace(
            last,
            completion=last.text[old.typed :],
            tokens=first.tokens[:kept] + placed + last.tokens,
            token_log_probs=log_probs,
            log_prob=log_prob,
            score=last.score * log_prob / last.log_prob if last.log_prob else log_prob,
            pieces=first.pieces[:kept] + pieces,
            top_log_probs=top,
            unknown=first.unknown,
        )


def _is_cut(text: str, end: int, position: int) -> bool:
    """A prompt ends before the space that the next word's first token brings."""
    return end <= position and not text[end - 1 : end].isspace()
