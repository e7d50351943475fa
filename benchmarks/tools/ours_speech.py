"""t5x_lite with a Whisper model, through `transcribe` and `rank`."""

import functools
import json
from typing import Any

import jax
import numpy as np

import t5x_lite
from benchmarks.protocol import LANGUAGE, Job, Setup
from benchmarks.tools import Answer, Call, saved_arrays
from benchmarks.tools.ours import Ours

_PADDED_LENGTH = 224  # One length, so that the logits need one program.


class OursSpeech(Ours):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.setup = setup

    def prepare(self, job: Job) -> Call:
        if job.ranks:
            return lambda: self._rank_recordings(job)
        if job.targets:
            return lambda: [self._arrays(job.recordings[0], *job.targets or ())]
        options: dict[str, Any] = {"num_beams": job.num_beams, "source_language": LANGUAGE}
        if job.hints:
            options["hints"] = job.hints
        if job.align:
            options["align"] = True
        if job.is_plain_search:
            options.update(temperature=0.0, vad_filter=False)

        def answer(result: Any) -> Answer:
            words = [(word.text, word.start, word.end) for word in result.words or ()]
            return Answer(list(result.tokens), text=result.text, words=words)

        transcribe = functools.partial(self.predictor.transcribe, progress=False, **options)
        return lambda: [answer(result) for result in transcribe(job.recordings)]

    def _rank_recordings(self, job: Job) -> list[Answer]:
        recordings = [t5x_lite.Audio(path) for path in job.recordings]
        rankings = self.predictor.rank(
            recordings, job.choices or [], source_language=LANGUAGE, progress=False
        )
        return [Answer([], text=json.dumps([each.text for each in row])) for row in rankings]

    @functools.cached_property
    def _network(self) -> tuple[Any, int]:
        model, params = t5x_lite.load(self.setup.model, precision=self.setup.precision)
        apply = functools.partial(jax.jit(model.module.apply), {"params": params})
        return apply, model.module.config.input_shape(1).shape[0]

    def _arrays(self, path: str, tokens: list[int]) -> Answer:
        apply, num_mels = self._network
        features = t5x_lite.Audio(path).features(num_mels)
        padded = np.pad(tokens, (0, max(_PADDED_LENGTH - len(tokens), 0)))
        logits = np.asarray(apply(features[None], padded[None]))[0, : len(tokens)]
        return saved_arrays(self.setup, features=features, logits=logits)
