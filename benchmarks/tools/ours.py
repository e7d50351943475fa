"""t5x_lite, through `Predictor`. Only public names are used, as it may be an earlier release."""

import asyncio
import json
import os
from pathlib import Path
from typing import Any

import jax

import t5x_lite
from benchmarks.protocol import KERNELS_OFF, BenchmarkError, Job, Setup, Tokens
from benchmarks.tools import Answer, Call, Tool
from benchmarks.tools.numbers import NumberVocabulary

COUNTERS = (
    "compilations",
    "prefill_calls",
    "decode_steps",
    "prefix_cache_tokens",
    "grammar_checks",
    "grammar_rejections",
    "grammar_masks",
    "draft_tokens",
    "accepted_draft_tokens",
)


class Ours(Tool):
    def __init__(self, setup: Setup) -> None:
        if setup.checkout and not Path(t5x_lite.__file__).is_relative_to(setup.checkout):
            raise BenchmarkError(f"t5x_lite came from {t5x_lite.__file__}, not {setup.checkout}.")
        jax.config.update("jax_enable_compilation_cache", False)
        options: dict[str, Any] = {"precision": setup.precision, "compilation_cache": False}
        if not setup.prefix_cache:
            options["prefix_cache_bytes"] = 0
        if setup.family == "avx2":
            os.environ["T5X_LITE_CPU_KERNELS"] = "avx2"
        if setup.family == "xla":
            os.environ.update(KERNELS_OFF)
        if setup.family == "replay":
            options["prefill_chunk_size"] = 1
        if size := setup.random_vocabulary_size:
            roles = setup.start_id, setup.end_id, setup.padding_id
            options["vocabulary"] = NumberVocabulary(size, *roles)
        # The job alone sets the search, not generation_config.json. Whisper needs that file's bans.
        if not (setup.is_t5 or setup.reads_audio):
            options["defaults"] = "t5x"
        self.predictor = t5x_lite.Predictor.from_pretrained(setup.model, **options)
        self.versions = {"t5x_lite": t5x_lite.__version__, "jax": jax.__version__}
        self.device_name = jax.devices()[0].device_kind
        self._constraints: dict[str, Any] = {}

    def prepare(self, job: Job) -> Call:
        if job.keywords is not None:
            return lambda: self._on_text(job, job.keywords or {})
        options = self._options(job)
        if job.copies:
            return lambda: self._stream(job.inputs, job.copies or 1, options)
        if job.concurrent:
            return lambda: asyncio.run(self._all_at_once(job.inputs, options))
        if job.ranks:
            return lambda: [Answer([], text=json.dumps(each)) for each in self._rank(job)]
        if job.alternatives:
            return lambda: self._alternatives(job)
        if job.targets:
            return lambda: self._score(job.inputs, job.targets or [])

        def call() -> list[Answer]:
            return [
                Answer(list(result.tokens), max(len(each.tokens) for each in result.hypotheses))
                for result in self.predictor.generate(job.inputs, **options)
            ]

        return call

    def counts(self) -> dict[str, int]:
        return {name: int(getattr(self.predictor.stats, name, 0)) for name in COUNTERS}

    def device_peak_bytes(self) -> int | None:
        return (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")

    def _options(self, job: Job) -> dict[str, Any]:
        options: dict[str, Any] = {"max_new_tokens": job.max_new_tokens, "progress": False}
        if job.prompts:
            options["prompts"] = job.prompts
        if job.forced:
            options["min_new_tokens"] = job.max_new_tokens
        if job.num_beams > 1:
            options.update(num_beams=job.num_beams, early_stopping=job.early_stopping)
        if job.required:
            options["terms"] = [t5x_lite.Terms(required=each) for each in job.required]
        if job.draft:
            options["draft"] = True
        if job.temperature:
            options.update(temperature=job.temperature, seed=0)
        if job.choices or job.schema:
            # Every hypothesis is returned, as the longest tells how long each search ran.
            options.update(constraint=self._constraint(job), num_return_sequences=job.num_beams)
        return options

    def _constraint(self, job: Job) -> Any:
        """Builds each constraint once, as a user would."""
        from t5x_lite.constraints import Choices, JsonSchema

        key = json.dumps([job.choices, job.schema])
        if key not in self._constraints:
            self._constraints[key] = Choices(job.choices) if job.choices else JsonSchema(job.schema)
        return self._constraints[key]

    def _on_text(self, job: Job, keywords: dict[str, Any]) -> list[Answer]:
        if job.outputs:
            aligned = self.predictor.align(job.texts or [], job.outputs, **keywords)
            return [Answer([], text=json.dumps(words, default=vars)) for words in aligned]
        results = self.predictor.generate(job.texts or [], progress=False, **keywords)
        return [Answer(each.tokens, text=each.text) for each in results]

    def _score(self, inputs: Tokens, targets: Tokens) -> list[Answer]:
        return [Answer([], log_prob=float(each)) for each in self.predictor.score(inputs, targets)]

    def _rank(self, job: Job) -> list[list[float]]:
        choices = job.choices or []
        if not hasattr(self.predictor, "rank"):  # An earlier release scores every pair.
            return [list(map(float, self.predictor.score(row, choices))) for row in job.inputs]
        rankings = self.predictor.rank(job.inputs, choices, progress=False)
        by_text = ({each.text: each.log_prob for each in ranking} for ranking in rankings)
        return [[scores[choice] for choice in choices] for scores in by_text]

    def _alternatives(self, job: Job) -> list[Answer]:
        ((source,), (prompt,)), count = (job.inputs, job.prompts or []), job.alternatives or 0
        return [Answer([], text=repr(self.predictor.alternatives(source, prompt, count=count)))]

    async def _all_at_once(self, inputs: Tokens, options: dict[str, Any]) -> list[Answer]:
        calls = (self.predictor.agenerate(row, **options) for row in inputs)
        return [Answer(list(result.tokens)) for result in await asyncio.gather(*calls)]

    def _stream(self, inputs: Tokens, copies: int, options: dict[str, Any]) -> list[Answer]:
        """Keeps only the first copy's results, so that any growth in memory is the engine's."""
        items = (row for _ in range(copies) for row in inputs)
        kept: list[Answer] = []
        count = 0
        for result in self.predictor.generate_iter(items, **options):
            count += 1
            if count <= len(inputs):
                kept.append(Answer(list(result.tokens)))
        if count != copies * len(inputs):
            raise BenchmarkError(f"{copies * len(inputs)} inputs gave {count} results.")
        return kept
