"""CTranslate2, through `Translator.translate_batch`.

`python -m benchmarks.tools.ctranslate MODEL FOLDER PRECISION` converts a model. That needs torch,
so it has a process of its own and is no part of a worker's time or memory.
"""

import json
import sys
from pathlib import Path

from benchmarks.protocol import BenchmarkError, Job, Setup, Tokens
from benchmarks.tools import Call, Tool


class CTranslate2(Tool):
    def __init__(self, setup: Setup) -> None:
        import ctranslate2

        parallel = setup.family == "ctranslate2-parallel"
        self.translator = ctranslate2.Translator(
            setup.model,
            device=setup.device,
            compute_type=setup.precision,
            inter_threads=setup.threads if parallel else 1,
            intra_threads=1 if parallel else setup.threads,
        )
        self.pieces = json.loads(Path(setup.model, "shared_vocabulary.json").read_bytes())
        self.ids = {piece: index for index, piece in enumerate(self.pieces)}
        self.versions = {"ctranslate2": ctranslate2.__version__}
        self.device_name = setup.device

    def prepare(self, job: Job) -> Call:
        source = self._pieces(job.inputs)
        prefixes = self._pieces(job.prompts) if job.prompts else None
        prefix_length, limit = decoding_lengths(job)

        def call() -> list[Tokens]:
            results = self.translator.translate_batch(
                source,
                prefixes,
                max_batch_size=job.batch_size or 0,
                beam_size=job.num_beams,
                max_input_length=0,
                min_decoding_length=limit if job.forced else 0,
                max_decoding_length=limit,
                return_end_token=True,
            )
            completions = (result.hypotheses[0][prefix_length:] for result in results)
            return [[[self.ids[piece] for piece in pieces]] for pieces in completions]

        return call

    def _pieces(self, rows: Tokens) -> list[list[str]]:
        return [[self.pieces[token] for token in row] for row in rows]


def decoding_lengths(job: Job) -> tuple[int, int]:
    """The prompts' length and the limit to pass: CTranslate2 counts the prompt in its limits."""
    lengths = {len(prompt) for prompt in job.prompts or [[]]}
    if len(lengths) > 1 or len(set(job.limits)) > 1:
        raise BenchmarkError("CTranslate2 has one limit for a batch, so rows must be alike.")
    prefix_length = lengths.pop()
    return prefix_length, prefix_length + job.limits[0]


def convert(model: str, folder: Path, precision: str) -> None:
    from ctranslate2.converters import TransformersConverter

    unfinished = folder.with_name(f"{folder.name}.unfinished")
    folder.parent.mkdir(parents=True, exist_ok=True)
    TransformersConverter(model).convert(str(unfinished), quantization=precision, force=True)
    unfinished.rename(folder)


if __name__ == "__main__":
    convert(sys.argv[1], Path(sys.argv[2]), sys.argv[3])
