"""One adapter for each tool. A worker imports only its own, so it pays for no other."""

import abc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.protocol import OURS, BenchmarkError, Job, Setup, TimedWord, Tokens


class Answer(NamedTuple):
    """What a tool gave for one input. `Outcome` explains the fields."""

    tokens: list[int]
    longest: int = 0
    text: str = ""
    log_prob: float = 0.0
    latency: float = 0.0
    words: Sequence[TimedWord] = ()


Call = Callable[[], list[Answer]]


class Tool(abc.ABC):
    versions: dict[str, str]
    device_name: str = "cpu"

    @abc.abstractmethod
    def prepare(self, job: Job) -> Call:
        """Does what is not timed, and returns the call that is."""

    def counts(self) -> dict[str, int]:
        return {}

    def device_peak_bytes(self) -> int | None:
        return None


def load_tool(setup: Setup) -> Tool:
    if setup.reads_audio:
        return _load_speech_tool(setup)
    if setup.family in ("predict", "infer"):
        from benchmarks.tools.commands import Command

        return Command(setup)
    if setup.family == "server":
        from benchmarks.tools.serving import Serving

        return Serving(setup)
    if setup.family in OURS:
        from benchmarks.tools.ours import Ours

        return Ours(setup)
    if setup.family == "transformers":
        from benchmarks.tools.hugging_face import Transformers

        return Transformers(setup)
    from benchmarks.tools.ctranslate import CTranslate2

    return CTranslate2(setup)


def _load_speech_tool(setup: Setup) -> Tool:
    if setup.family in OURS:
        from benchmarks.tools.ours_speech import OursSpeech

        return OursSpeech(setup)
    if setup.family == "transformers":
        from benchmarks.tools.hugging_face_speech import TransformersSpeech

        return TransformersSpeech(setup)
    if setup.family == "whisper.cpp":
        from benchmarks.tools.whisper_cpp import WhisperCpp

        return WhisperCpp(setup)
    from benchmarks.tools.ctranslate_speech import FasterWhisper

    return FasterWhisper(setup)


def saved_arrays(setup: Setup, **arrays: Any) -> Answer:
    """Arrays are too large for a reply, so its text is the path of a file that has them."""
    import numpy as np

    np.savez(path := Path(setup.scratch, "arrays.npz"), **arrays)
    return Answer([], text=str(path))


def from_clients(job: Job, ask: Callable[[int], list[int]]) -> list[Answer]:
    """Each client takes the next input as soon as it has the answer to its last."""

    def timed(row: int) -> Answer:
        began = time.monotonic()
        return Answer(ask(row), latency=time.monotonic() - began)

    with ThreadPoolExecutor(job.clients) as clients:
        return list(clients.map(timed, range(len(job.inputs))))


def decoder_prefixes(job: Job, setup: Setup) -> tuple[Tokens, int]:
    """What a peer's decoder is given after its start token, and how much of that is not new.

    As in t5x_lite, the tokens that a model forces first are new only where there is no prompt.
    """
    prefixes = [[*setup.forced_first, *prompt] for prompt in job.prompts or [[]] * len(job.inputs)]
    if len(set(map(len, prefixes))) > 1 or len(set(job.limits)) > 1:
        raise BenchmarkError("A peer has one limit for a batch, so the rows must be alike.")
    return prefixes, len(prefixes[0]) if job.prompts else 0
