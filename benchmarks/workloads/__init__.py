"""The workloads, and which tools, data and defaults each has."""

import dataclasses
from collections.abc import Callable

from benchmarks.bench import Bench
from benchmarks.protocol import FASTER_WHISPER
from benchmarks.workloads import (
    catalogue,
    ceilings,
    cold,
    constraints,
    corpus,
    correct,
    engine,
    forced,
    infer,
    load,
    reading,
    serving,
    speech,
    startup,
    steering,
    summarise,
    translation,
)

OUR_MODES = ("t5x_lite:float32", "t5x_lite:bfloat16", "t5x_lite:int8")
CTRANSLATE2_MODES = ("ctranslate2:float32", "ctranslate2:int8")
EVERY_TOOL = (*OUR_MODES, "transformers:float32", *CTRANSLATE2_MODES)
ACCELERATOR_TOOLS = (
    *OUR_MODES[:2],
    "replay:float32",
    "transformers:float32",
    "transformers:bfloat16",
    "ctranslate2:float16",
)
BOTH_CHECKOUTS = ("t5x_lite", "baseline")
OURS_AND_PEERS = (*BOTH_CHECKOUTS, "transformers", "ctranslate2")


@dataclasses.dataclass(frozen=True)
class Workload:
    run: Callable[[Bench], None]
    tools: tuple[str, ...]  # Those that run by default.
    families: tuple[str, ...]  # Those that can.
    repeats: int = 5
    model: str = "google/flan-t5-small"
    files: tuple[str, ...] = ()  # What it reads from the data folder.
    needs_text: bool = True  # If so, it cannot run on random weights.


def _forced(*more_families: str) -> Workload:
    tools = (*EVERY_TOOL, *(f"{family}:float32" for family in more_families))
    families = (*OURS_AND_PEERS, "avx2", "xla", *more_families)
    return Workload(forced.run, tools, families, needs_text=False)


def _speech(
    run: Callable[[Bench], None], tools: tuple[str, ...], families: tuple[str, ...]
) -> Workload:
    return Workload(run, tools, families, 1, "openai/whisper-base", speech.FILES)


_TRANSCRIBERS = ("t5x_lite", "avx2", *FASTER_WHISPER, "whisper.cpp")
_SPEECH_MODES = (
    *("t5x_lite:float32", "t5x_lite:int8", "faster-whisper:float32", "faster-whisper:int8"),
    "faster-whisper-batched:int8",
)
_NARROW_PAIR = ("t5x_lite:int8", "faster-whisper:int8"), ("t5x_lite", "faster-whisper")

WORKLOADS = {
    "greedy1": _forced(),
    "beam8": _forced(),
    "prompt8": _forced("replay"),
    "long1": _forced(),
    "wide8": _forced(),
    "batch256": _forced(),
    "corpus": Workload(
        corpus.run,
        (*OUR_MODES, "ctranslate2-parallel:float32", "ctranslate2-parallel:int8"),
        (*OURS_AND_PEERS, "avx2", "ctranslate2-parallel"),
        repeats=1,
        model="google-t5/t5-small",
        files=corpus.FILES,
    ),
    "cold": Workload(
        cold.run,
        ("t5x_lite:int8", "ctranslate2:int8"),
        (*BOTH_CHECKOUTS, "ctranslate2"),
        repeats=2,
        model="google-t5/t5-small",
        files=corpus.FILES,
    ),
    "correct": Workload(
        correct.run, ("t5x_lite:float32", "t5x_lite:int8"), BOTH_CHECKOUTS, 2, files=corpus.FILES
    ),
    "summarise": Workload(
        summarise.run,
        ("t5x_lite:float32", "t5x_lite:int8", *CTRANSLATE2_MODES),
        OURS_AND_PEERS,
        repeats=3,
        model="facebook/bart-large-cnn",
        files=summarise.FILES,
    ),
    "typing": Workload(
        engine.run_typing,
        ("t5x_lite:float32", "ctranslate2:float32"),
        OURS_AND_PEERS,
        repeats=2,
        files=corpus.FILES,
    ),
    "limit": Workload(engine.run_limit, OUR_MODES[:1], BOTH_CHECKOUTS, 9, files=corpus.FILES),
    "scaling": Workload(engine.run_scaling, OUR_MODES[:1], BOTH_CHECKOUTS, 1, files=corpus.FILES),
    "load": Workload(load.run, OUR_MODES[2:], BOTH_CHECKOUTS, 3, needs_text=False),
    "constraints": Workload(
        constraints.run,
        ("t5x_lite:float32", "transformers:float32"),
        (*BOTH_CHECKOUTS, "transformers"),
        repeats=9,
        files=constraints.FILES,
    ),
    "infer": Workload(
        infer.run,
        ("predict:float32", "infer:float32"),
        ("predict", "infer"),
        repeats=1,
        model="google-t5/t5-small",
        files=corpus.FILES,
    ),
    "terms": Workload(
        steering.run_terms, OUR_MODES[2:], BOTH_CHECKOUTS, 1, "google-t5/t5-small", corpus.FILES
    ),
    "links": Workload(
        translation.run_links, OUR_MODES[2:], ("t5x_lite",), 1, "google-t5/t5-small", corpus.FILES
    ),
    "translation": Workload(
        translation.run, OUR_MODES[2:], ("t5x_lite",), 3, "google-t5/t5-small", corpus.FILES
    ),
    "catalogue": Workload(catalogue.run, OUR_MODES[2:], ("t5x_lite",), 1, "google-t5/t5-small"),
    "rank": Workload(
        steering.run_rank,
        ("t5x_lite:float32", "ctranslate2:float32"),
        (*BOTH_CHECKOUTS, "ctranslate2"),
        repeats=3,
        files=constraints.FILES,
    ),
    "serve": Workload(
        serving.run_serve,
        ("t5x_lite:int8", "server:int8", "ctranslate2-parallel:int8"),
        ("t5x_lite", "server", "ctranslate2", "ctranslate2-parallel"),
        repeats=1,
        model="google-t5/t5-small",
        files=corpus.FILES,
    ),
    "contention": Workload(
        serving.run_contention, ("server:float32",), ("server",), 1, files=corpus.FILES
    ),
    "utterances": _speech(
        speech.run_utterances, (*_SPEECH_MODES, "faster-whisper-parallel:int8"), _TRANSCRIBERS
    ),
    "reading": _speech(reading.run_reading, _SPEECH_MODES, _TRANSCRIBERS),
    "hour": _speech(reading.run_hour, *_NARROW_PAIR),
    "digits": _speech(speech.run_digits, ("t5x_lite:int8",), _NARROW_PAIR[1]),
    "parity": _speech(
        speech.run_parity, ("t5x_lite", "transformers"), ("t5x_lite", "transformers")
    ),
    "ceilings": Workload(ceilings.run, OUR_MODES[:1], ("t5x_lite",), needs_text=False),
    "startup": Workload(
        startup.run,
        ("t5x_lite:float32", "transformers:float32"),
        (*BOTH_CHECKOUTS, "transformers"),
        3,
    ),
}
CASES = (
    *corpus.CASES,
    *summarise.CASES,
    *correct.TASKS,
    *engine.SEARCHES,
    *engine.COPIES,
    *load.CASES,
    *constraints.CASES,
    *speech.CASES,
    *speech.SEARCHES,
    *reading.CASES[1:],
)
