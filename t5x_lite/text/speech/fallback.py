"""Decodes one window, and samples it again at rising temperatures while the output looks wrong."""

import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from t5x_lite.engine.trees import Ids
from t5x_lite.search.processors.timestamps import Phase, Timestamps
from t5x_lite.speech import loops
from t5x_lite.speech.features import RATE
from t5x_lite.text.model_defaults import ModelDefaults
from t5x_lite.text.options import GenerateOptions
from t5x_lite.text.results import Result
from t5x_lite.text.rounds import Job
from t5x_lite.text.speech.hearing import Hearing
from t5x_lite.text.tasks import Task, TaskMaker
from t5x_lite.vocabulary.words import WORD

_TEMPERATURES = (0.2, 0.4, 0.6, 0.8, 1.0)
_SAMPLES = 4
_LEAST_MEAN_LOG_PROB = -1.0
_MOST_NO_SPEECH = 0.6
# Punctuation marks count too, as does each character of a script that has no spaces.
_MOST_WORDS_PER_SECOND = 8


class Attempt(NamedTuple):
    """One search's output.

    Attributes:
        prompt: The ids of the caller's prompt that the decoder was given.
        is_sound: It has no loop, and the model was fairly sure of it.
    """

    result: Result
    prompt: Ids
    temperature: float
    is_looping: bool
    is_sound: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowDecoder:
    """What holds for all the windows of one recording."""

    maker: TaskMaker
    options: GenerateOptions
    defaults: ModelDefaults
    translates: bool
    timestamps: bool
    falls_back: bool

    def decode(
        self, hearing: Hearing, language: str, prompt: str, contexts: tuple[Ids, Ids]
    ) -> Job[Attempt | None]:
        """Returns the best attempt, or None if the window has no speech.

        Retries use the second of `contexts`, as earlier output is what most often starts a loop.
        """
        is_doubtful, attempts = hearing.window.is_doubtful, list[Attempt]()
        if is_doubtful and (yield from self._hears_no_speech(hearing)):
            return None
        for options in self.schedule(hearing):
            task, given = self.task(hearing, language, prompt, contexts[bool(attempts)], options)
            result = task.result((yield task.requests))
            candidates = result.hypotheses if attempts else [result]
            judged = (self._judged(each, given, options) for each in candidates)
            attempts.append(attempt := max(judged, key=_merit))
            # Steering excuses an unlikely text only where there surely is speech.
            if attempt.is_looping or _mean_log_prob(attempt.result) < _LEAST_MEAN_LOG_PROB:
                if is_doubtful:
                    return None
                if not self.options.vad_filter and (yield from self._hears_no_speech(hearing)):
                    return None
            if len(attempts) == 2 and _is_really_repeated(attempts[0], candidates, hearing):
                return attempts[0]._replace(is_looping=False)
            if attempt.is_sound:
                return attempt
        # A sample that is no better than the first search is only noisier.
        return attempts[0] if not attempts[0].is_looping else max(attempts, key=_merit)

    def _hears_no_speech(self, hearing: Hearing) -> Job[bool]:
        return (yield from hearing.impression()).no_speech_probability > _MOST_NO_SPEECH

    def schedule(self, hearing: Hearing) -> Iterator[GenerateOptions]:
        yield self.options
        for number, temperature in enumerate(_TEMPERATURES if self.falls_back else ()):
            # The seed depends only on the window's place, so a transcript is repeatable.
            seed = hearing.window.start + number
            sampling = {"num_beams": 1, "num_return_sequences": _SAMPLES, "draft": False}
            yield dataclasses.replace(self.options, temperature=temperature, seed=seed, **sampling)  # type: ignore[arg-type]

    def task(
        self, hearing: Hearing, language: str, prompt: str, context: Ids, options: GenerateOptions
    ) -> tuple[Task, Ids]:
        model, first = hearing.model, hearing.model.controls.first_timestamp
        framing = model.framing(
            language, translates=self.translates, timestamps=self.timestamps, context=context
        )
        rules = None
        if self.timestamps:
            phase = Phase.TEXT if prompt else Phase.NOTHING
            rules = Timestamps(first, phase, model.latest_first_timestamp)  # type: ignore[arg-type]
            if prompt:  # It is the start of a segment that opened at 0.
                framing = framing._replace(forced_first=(*framing.forced_first, first))
        task = hearing.maker(self.maker, framing, rules).task("", prompt, options, self.defaults)
        return task, task.requests[0].prompt[len(framing.forced_first) :]

    def _judged(self, result: Result, prompt: Ids, options: GenerateOptions) -> Attempt:
        """A caller who steers has asked for what the model finds unlikely, so that is no fault."""
        text_ids = [token for token in result.tokens if token < self.maker.vocabulary.eos_id]
        is_looping = options.constraint is None and loops.is_looping(result.completion, text_ids)
        steering = options.constraint, options.terms, options.hints, options.sequence_bias
        is_steered = any(steering) or options.logits_processors or result.text != result.completion
        is_sure = bool(is_steered) or _mean_log_prob(result) >= _LEAST_MEAN_LOG_PROB
        return Attempt(result, prompt, options.temperature, is_looping, is_sure and not is_looping)


def _is_really_repeated(first: Attempt, samples: Sequence[Result], hearing: Hearing) -> bool:
    """Tells a speaker who repeats a phrase from a loop, which no second search would match.

    The first search must have ended by itself, at a pace that can be spoken.
    """
    result, seconds = first.result, len(hearing.window.samples) / RATE
    if not first.is_looping or result.finish_reason != "eos":
        return False
    words = WORD.findall(result.completion.lower())
    is_matched = any(WORD.findall(each.completion.lower()) == words for each in samples)
    return is_matched and len(words) <= _MOST_WORDS_PER_SECOND * seconds


def _mean_log_prob(result: Result) -> float:
    return statistics.fmean(result.token_log_probs or [0.0])


def _merit(attempt: Attempt) -> tuple[bool, float]:
    return attempt.is_sound, _mean_log_prob(attempt.result)
