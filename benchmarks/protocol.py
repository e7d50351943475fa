"""What the driver and its workers say to each other. Every field travels as JSON."""

import dataclasses
from typing import Any

# The tools that are t5x_lite. "baseline" is that of another checkout.
OURS = ("t5x_lite", "baseline", "replay", "avx2", "xla", "predict", "infer", "server")
FASTER_WHISPER = ("faster-whisper", "faster-whisper-batched", "faster-whisper-parallel")
PRECISIONS = {
    **dict.fromkeys(OURS, ("float32", "bfloat16", "float16", "int8")),
    "transformers": ("float32", "bfloat16"),
    "ctranslate2": ("float32", "bfloat16", "float16", "int8"),
    "ctranslate2-parallel": ("float32", "int8"),
    **dict.fromkeys(FASTER_WHISPER, ("float32", "int8")),
    "whisper.cpp": ("float16", "int8"),
}
KERNELS_OFF = {"T5X_LITE_CPU_KERNELS": "off", "T5X_LITE_GPU_KERNELS": "off"}
LANGUAGE = "en"  # Every tool is told what is spoken.

Tokens = list[list[int]]
TimedWord = tuple[str, float, float]


class BenchmarkError(Exception):
    """A measurement could not be made, or would not be a fair one."""


@dataclasses.dataclass(frozen=True)
class Setup:
    """How a worker loads its tool."""

    family: str
    precision: str
    model: str
    threads: int = 1
    device: str = "cpu"
    prefix_cache: bool = False
    start_id: int = 0
    end_id: int = 1
    padding_id: int = 0
    forced_first: tuple[int, ...] = ()  # New tokens where there is no prompt, else part of it.
    random_vocabulary_size: int | None = None  # Set if the weights are random.
    is_t5: bool = True
    reads_audio: bool = False
    checkout: str | None = None  # Where t5x_lite is imported from, if not from this one.
    scratch: str = ""  # A folder that is removed when the worker ends.


@dataclasses.dataclass(frozen=True)
class Job:
    """One timed piece of work. Inputs are whole; a limit that is a list has one for each input."""

    inputs: Tokens
    prompts: Tokens | None = None
    num_beams: int = 1
    max_new_tokens: int | list[int] = 32
    forced: bool = False  # EOS is banned, so each output has exactly max_new_tokens.
    early_stopping: bool = True
    draft: bool = False
    temperature: float = 0.0
    batch_size: int | None = None  # For the peers: ours batches by itself.
    one_at_a_time: bool = False
    concurrent: bool = False  # Each input is an agenerate call, and all start at once.
    copies: int | None = None  # Stream the inputs this many times through generate_iter.
    choices: list[str] | None = None
    choice_tokens: Tokens | None = None
    schema: dict[str, Any] | None = None
    texts: list[str] | None = None  # The inputs as text, for a command.
    targets: Tokens | None = None  # To score, in place of a search.
    ranks: bool = False  # Scores every choice, in place of a search. The scores come as JSON text.
    required: list[list[str]] | None = None
    alternatives: int | None = None
    clients: int | None = None  # Each asks for one input at a time.
    keywords: dict[str, Any] | None = None  # For `generate` on `texts`.
    outputs: list[str] | None = (
        None  # To align with `texts`, in place of a search. Words come as JSON.
    )
    background: Tokens | None = None  # A job that runs while the inputs are typed.
    recordings: list[str] = dataclasses.field(default_factory=list)  # A file for each empty input.
    hints: list[list[str]] | None = None
    align: bool = False
    is_long: bool = False  # The recordings are over 30 s long.
    is_plain_search: bool = False  # No voice detector and no fallback, as in transformers.

    @property
    def limits(self) -> list[int]:
        if isinstance(self.max_new_tokens, list):
            return self.max_new_tokens
        return [self.max_new_tokens] * len(self.inputs)

    def select(self, rows: list[int]) -> "Job":
        """The same job on some of its inputs."""
        limit = self.max_new_tokens
        return dataclasses.replace(
            self,
            inputs=[self.inputs[row] for row in rows],
            prompts=[self.prompts[row] for row in rows] if self.prompts else None,
            recordings=[self.recordings[row] for row in rows] if self.recordings else [],
            hints=[self.hints[row] for row in rows] if self.hints else None,
            max_new_tokens=[limit[row] for row in rows] if isinstance(limit, list) else limit,
        )


@dataclasses.dataclass(frozen=True)
class Outcome:
    """What one run of a job gave. `seconds` has one entry for each call of the tool."""

    seconds: list[float]
    tokens: Tokens  # The best hypothesis of each input: new tokens only, with EOS if one came.
    longest: list[int]  # The length of each input's longest hypothesis.
    texts: list[str]  # Only from a command, or of recordings.
    log_probs: list[float]  # Only of targets.
    counts: dict[str, int]  # How far the tool's counters moved.
    run_peak_bytes: int
    process_peak_bytes: int
    device_peak_bytes: int | None
    latencies: list[float] = dataclasses.field(default_factory=list)  # Only with several callers.
    words: list[list[TimedWord]] = dataclasses.field(default_factory=list)  # Only with `align`.
