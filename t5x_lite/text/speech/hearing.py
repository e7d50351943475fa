"""`Hearing`: the requests that can be made about one window, which is encoded only once."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from t5x_lite.base.encoder_input import EncoderInput
from t5x_lite.engine.request import AlignRequest, RankRequest
from t5x_lite.engine.trees import Ids, as_trees
from t5x_lite.search.processors.timestamps import Timestamps
from t5x_lite.speech.features import RATE, SAMPLES_PER_POSITION
from t5x_lite.speech.windows import Window
from t5x_lite.speech.word_times import timed_words
from t5x_lite.text.options import GenerateOptions
from t5x_lite.text.results import Word
from t5x_lite.text.rounds import Job
from t5x_lite.text.speech.model import ENGLISH, SpeechModel
from t5x_lite.text.tasks import Task, TaskMaker
from t5x_lite.vocabulary.detokeniser import Detokeniser
from t5x_lite.vocabulary.languages import Framing


@dataclasses.dataclass(frozen=True, kw_only=True)
class WindowMaker(TaskMaker):
    """Builds requests whose input is one window, whatever text it is given as the input."""

    input: EncoderInput
    window_framing: Framing
    timestamps: Timestamps | None = None

    def task(self, *arguments: Any, **keywords: Any) -> Task:
        """Adds the rules for timestamps, or else bans every id that is not text."""
        task, rules = super().task(*arguments, **keywords), self.timestamps
        text_only = {"num_ids": self.vocabulary.eos_id + 1}
        task.requests = [
            each.with_processors(rules) if rules else each.with_options(**text_only)
            for each in task.requests
        ]
        return task

    def framing(self, options: GenerateOptions) -> Framing:
        return self.window_framing

    def encoder_input(self, ids: Ids) -> EncoderInput:
        return self.input


class Impression(NamedTuple):
    """What the model makes of a window before it writes anything."""

    language: str
    no_speech_probability: float


class Hearing:
    def __init__(self, model: SpeechModel, window: Window, *, is_remembered: bool) -> None:
        """`is_remembered` leaves the encoded window in the prefix cache, for later calls."""
        self.model, self.window = model, window
        self._input = window.encoder_input(model.num_mels, is_remembered=is_remembered)
        self._impression: Impression | None = None

    def maker(
        self, like: TaskMaker, framing: Framing, timestamps: Timestamps | None = None
    ) -> WindowMaker:
        shared = {field.name: getattr(like, field.name) for field in dataclasses.fields(like)}
        return WindowMaker(
            **shared, input=self._input, window_framing=framing, timestamps=timestamps
        )

    def impression(self) -> Job[Impression]:
        """Ranks the languages, and the token for no speech, right after the start token."""
        if self._impression is None:
            controls, languages = self.model.controls, self.model.languages
            tokens = [(token,) for token in (controls.no_speech, *languages.values())]
            trees, paths = as_trees(controls.start, tokens)
            request = RankRequest(input=self._input, start_token=controls.start, trees=trees)
            (output,) = (yield [request])[request]
            no_speech, *scores = (output.log_probs[edge] for (edge,) in paths)
            _, language = max(zip(scores, languages, strict=True), default=(0.0, ENGLISH))
            self._impression = Impression(language, math.exp(no_speech))
        return self._impression

    def language(self, given: str | None) -> Job[str]:
        return given or (yield from self.impression()).language

    def words(
        self, framing: Framing, tokens: Ids, log_probs: Sequence[float] | None = None
    ) -> Job[list[Word]]:
        """Times the words of `tokens`, which are all text. Missing `log_probs` are computed."""
        if not tokens:
            return []
        vocabulary, skipped = self.model.vocabulary, len(framing.forced_first)
        request = AlignRequest(
            input=self._input,
            start_token=framing.start,
            prompt=(*framing.forced_first, *tokens, vocabulary.eos_id),
            heads=self.model.alignment_heads,
            scores=log_probs is None,
        )
        (output,) = (yield [request])[request]
        assert output.weights is not None
        positions = max(math.ceil(len(self.window.samples) / SAMPLES_PER_POSITION), 1)
        found = timed_words(
            Detokeniser(vocabulary.token_bytes).add(tokens, final=True),
            output.log_probs[skipped:] if log_probs is None else log_probs,
            output.weights[:, skipped - 1 : len(request.prompt), :positions],
        )
        return [
            Word(text, probability, *(self.seconds(at * SAMPLES_PER_POSITION) for at in times))
            for text, probability, *times in found
            if text
        ]

    def seconds(self, sample: int) -> float:
        """Converts the index of one of the window's samples to a time in the recording."""
        return round((self.window.start + sample) / RATE, 3)
