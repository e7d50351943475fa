"""CTranslate2, through `Translator.translate_batch`.

`python -m benchmarks.tools.ctranslate MODEL PRECISION FOLDER` converts a model. That needs torch,
so it has a process of its own and is no part of a worker's time or memory.
"""

import json
import sys
from pathlib import Path
from typing import Any

from benchmarks.protocol import Job, Setup, Tokens
from benchmarks.tools import Answer, Call, Tool, decoder_prefixes, from_clients


class CTranslate2(Tool):
    def __init__(self, setup: Setup) -> None:
        import ctranslate2

        self.setup = setup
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
        ids, given = decoder_prefixes(job, self.setup)
        prefixes = self._pieces(ids) if ids[0] else None
        limit = given + job.limits[0]  # CTranslate2 counts the prefix in its limits.

        if job.ranks:
            return lambda: [
                self._scores(row, self._pieces(job.choice_tokens or [])) for row in source
            ]
        options = {
            "max_batch_size": job.batch_size or 0,
            "beam_size": job.num_beams,
            "max_input_length": 0,
            "min_decoding_length": limit if job.forced else 0,
            "max_decoding_length": limit,
            "return_end_token": True,
        }

        def new_tokens(result: Any) -> list[int]:
            return [self.ids[piece] for piece in result.hypotheses[0][given:]]

        def ask(row: int) -> list[int]:
            (coming,) = self.translator.translate_batch([source[row]], asynchronous=True, **options)
            return new_tokens(coming.result())

        if job.clients:
            return lambda: from_clients(job, ask)
        translate = self.translator.translate_batch
        return lambda: [Answer(new_tokens(each)) for each in translate(source, prefixes, **options)]

    def _scores(self, source: list[str], targets: list[list[str]]) -> Answer:
        """CTranslate2 adds the EOS."""
        results = self.translator.score_batch([source] * len(targets), [t[:-1] for t in targets])
        return Answer([], text=json.dumps([sum(result.log_probs) for result in results]))

    def _pieces(self, rows: Tokens) -> list[list[str]]:
        return [[self.pieces[token] for token in row] for row in rows]


if __name__ == "__main__":
    from ctranslate2.converters import TransformersConverter

    TransformersConverter(sys.argv[1]).convert(sys.argv[3], quantization=sys.argv[2])
