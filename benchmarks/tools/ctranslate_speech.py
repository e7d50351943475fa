"""faster-whisper, which is Whisper on CTranslate2: plain, batched, or a recording for each core.

`python -m benchmarks.tools.ctranslate_speech MODEL PRECISION FOLDER` converts a model.
"""

import bisect
import itertools
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from benchmarks.protocol import LANGUAGE, Job, Setup
from benchmarks.tools import Answer, Call, Tool

_RATE = 16_000
_DEFAULT_BATCH_SIZE = 8


class FasterWhisper(Tool):
    def __init__(self, setup: Setup) -> None:
        import ctranslate2
        import faster_whisper

        self.is_batched = setup.family == "faster-whisper-batched"
        self.workers = setup.threads if setup.family == "faster-whisper-parallel" else 1
        self.model = faster_whisper.WhisperModel(
            setup.model,
            device=setup.device,
            compute_type=setup.precision,
            cpu_threads=setup.threads // self.workers,
            num_workers=self.workers,
        )
        self.pipeline = faster_whisper.BatchedInferencePipeline(self.model)
        self.versions = {
            "ctranslate2": ctranslate2.__version__,
            "faster-whisper": faster_whisper.__version__,
        }
        self.device_name = setup.device

    def prepare(self, job: Job) -> Call:
        """As in t5x_lite, a clip has no timestamps. A long recording gets the voice detector."""
        options = {"language": LANGUAGE, "beam_size": job.num_beams, "word_timestamps": job.align}
        options |= {"vad_filter": True} if job.is_long else {"without_timestamps": True}
        if self.is_batched:
            options["batch_size"] = job.batch_size or _DEFAULT_BATCH_SIZE
            if not job.is_long:
                return lambda: self._clips_in_batches(job.recordings, options)
        transcriber = self.pipeline if self.is_batched else self.model

        def transcribe(row: int) -> Answer:
            hotwords = " ".join(job.hints[row]) if job.hints else None
            segments, _ = transcriber.transcribe(job.recordings[row], hotwords=hotwords, **options)
            return _answer(segments)

        def call() -> list[Answer]:
            with ThreadPoolExecutor(self.workers) as threads:
                return list(threads.map(transcribe, range(len(job.recordings))))

        return call

    def _clips_in_batches(self, paths: list[str], options: dict[str, Any]) -> list[Answer]:
        """The pipeline batches only within a recording, so the clips are joined and marked."""
        from faster_whisper import decode_audio

        clips = [decode_audio(path) for path in paths]
        bounds = [at / _RATE for at in itertools.accumulate(map(len, clips), initial=0)]
        marks = [{"start": start, "end": end} for start, end in itertools.pairwise(bounds)]
        segments, _ = self.pipeline.transcribe(
            np.concatenate(clips), clip_timestamps=marks, **options
        )
        by_clip: list[list[Any]] = [[] for _ in clips]
        for segment in segments:  # Times are rounded, so a start may be just before its clip's.
            by_clip[bisect.bisect(bounds, segment.start + 0.01, hi=len(clips)) - 1].append(segment)
        return [_answer(each) for each in by_clip]


def _answer(segments: Iterable[Any]) -> Answer:
    segments = list(segments)
    words = [(w.word, float(w.start), float(w.end)) for each in segments for w in each.words or ()]
    return Answer([], text="".join(each.text for each in segments).strip(), words=words)


if __name__ == "__main__":
    from ctranslate2.converters import TransformersConverter

    files = ["tokenizer.json", "preprocessor_config.json"]
    converter = TransformersConverter(sys.argv[1], copy_files=files)
    converter.convert(sys.argv[3], quantization=sys.argv[2])
