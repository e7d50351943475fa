"""Whisper on a long reading: its speed, its word times, gaps with no speech, and memory."""

import dataclasses
import functools
import itertools
import tempfile
import wave
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import word_errors
from benchmarks.bench import Bench
from benchmarks.protocol import Job, Outcome
from benchmarks.workloads.speech import BEAMS, job_for, normaliser, read_set, steered, trial_of

CASES = ("plain", "word-times", "silence", "noise")
RATE = 16_000
GAP_SECONDS = 30
NOISE_LEVELS = {"silence": 0.0, "noise": 0.05}
LONGEST_MINUTES = 60
_WARM_UP_SECONDS = {True: 95, False: 5}  # Ours has to meet windows with earlier text.


@dataclasses.dataclass(frozen=True)
class Reading:
    """The samples of a recording that was joined from clips, and each clip's text and times."""

    samples: np.ndarray
    texts: list[str]
    bounds: list[tuple[float, float]]


def read(bench: Bench, share: int = 1) -> Reading:
    """Returns the first of `share` equal parts of the clips."""
    from faster_whisper import decode_audio

    (row,) = read_set(bench, "long")
    clips = row["segments"][: max(len(row["segments"]) // share, 2)]
    samples = decode_audio(row["path"], RATE)[: round(clips[-1]["end"] * RATE)]
    return Reading(samples, [c["text"] for c in clips], [(c["start"], c["end"]) for c in clips])


def with_gaps(reading: Reading, level: float) -> tuple[np.ndarray, list[int]]:
    """Puts white noise before, inside and after. Also returns the clip that follows each gap."""
    middle = len(reading.texts) // 2
    cut = round(reading.bounds[middle][0] * RATE)
    gaps = np.random.default_rng(0).normal(0, level, (3, GAP_SECONDS * RATE))
    parts = [gaps[0], reading.samples[:cut], gaps[1], reading.samples[cut:], gaps[2]]
    return np.concatenate(parts), [0, middle, len(reading.texts)]


def saved(samples: np.ndarray, folder: str, name: str) -> Job:
    """Writes a WAV file, and returns the job that transcribes it."""
    path = str(Path(folder, f"{name}.wav"))
    with wave.open(path, "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(np.clip(samples * 32768, -32768, 32767).astype("<i2").tobytes())
    return job_for([path], num_beams=BEAMS, is_long=True)


def as_spoken(text: str) -> str:
    """The normaliser deletes what stands in parentheses, but the reader says it."""
    return text.replace("(", "").replace(")", "")


def run_reading(bench: Bench) -> None:
    reading = read(bench, bench.options.every)
    bench.variant = f"{len(reading.samples) / RATE:.0f} s"
    words = normaliser(bench.model.source)
    clips = [words(as_spoken(text)) for text in reading.texts]

    def describe(gaps: list[int], outcome: Outcome) -> dict[str, Any]:
        output = words(outcome.texts[0])
        found = word_errors.error_rates([(list(itertools.chain(*clips)), output, ())])
        found["lost_or_repeated"] = word_errors.lost_or_repeated(clips, output)
        if gaps:
            found["added_words"] = word_errors.added_at(gaps, clips, output)
        if timed := [(w, start, end) for text, start, end in outcome.words[0] for w in words(text)]:
            found["words_in_place"] = word_errors.percent_in_their_clips(
                clips, reading.bounds, timed
            )
        return found | {"transcripts": outcome.texts}

    with tempfile.TemporaryDirectory() as folder:
        workers, trials = bench.start_workers(), []
        openings = {
            is_ours: saved(reading.samples[: seconds * RATE], folder, f"opening{seconds}")
            for is_ours, seconds in _WARM_UP_SECONDS.items()
        }
        for case in filter(bench.wants, CASES):
            samples, gaps = reading.samples, list[int]()
            if case in NOISE_LEVELS:
                samples, gaps = with_gaps(reading, NOISE_LEVELS[case])
            job = dataclasses.replace(saved(samples, folder, case), align=case == "word-times")
            for worker in workers if case == "plain" else steered(workers):
                # Only the plain case's time is compared, so the others need no real warm-up.
                is_compiled = worker.is_ours and case == "plain"
                is_whole = is_compiled and not bench.options.short_warm_up
                trial = trial_of(
                    bench, worker, job, case, describe=functools.partial(describe, gaps)
                )
                trial.warm_up_job = None if is_whole else openings[is_compiled]
                trials.append(trial)
        bench.measure(trials)


def run_hour(bench: Bench) -> None:
    """Measures the peak memory of the reading, repeated for an hour and for a tenth of that."""
    samples, minutes = read(bench).samples, LONGEST_MINUTES / bench.options.every
    bench.variant = f"{minutes:g} minutes"
    with tempfile.TemporaryDirectory() as folder:
        jobs = {
            case: saved(np.resize(samples, round(60 * minutes * share * RATE)), folder, name)
            for name, case, share in [("short", "beam5, a tenth", 0.1), ("long", "beam5", 1)]
        }
        for worker in bench.start_workers():
            if worker.is_ours:  # Compiling would raise the peak that the hour's is divided by.
                worker.run(jobs["beam5, a tenth"])
            for case in jobs if worker.is_ours else ["beam5"]:
                outcome = worker.run(jobs[case])
                found = {"run_peak_bytes": outcome.run_peak_bytes}
                found["words"] = len(outcome.texts[0].split())
                bench.record(worker.fields | {"case": case} | found)
