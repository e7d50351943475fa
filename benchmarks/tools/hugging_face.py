"""transformers, through `generate`."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.protocol import Job, Setup, Tokens
from benchmarks.tools import Answer, Call, Tool, decoder_prefixes


class Transformers(Tool):
    def __init__(self, setup: Setup) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(setup.threads)
        self.setup, self.device = setup, setup.device
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(
            setup.model, dtype=getattr(torch, setup.precision)
        )
        # The job alone sets the search, not generation_config.json.
        model.generation_config = transformers.GenerationConfig(
            decoder_start_token_id=setup.start_id,
            eos_token_id=setup.end_id,
            pad_token_id=setup.padding_id,
        )
        self.model = model.to(self.device).eval()
        self.versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
        if self.device == "cuda":
            torch.cuda.synchronize()
            self.device_name = torch.cuda.get_device_name()

    def prepare(self, job: Job) -> Call:
        prefixes, given = decoder_prefixes(job, self.setup)
        limit = given + job.limits[0] - len(prefixes[0])
        options: dict[str, Any] = {"num_beams": job.num_beams, "max_new_tokens": limit}
        if job.forced:
            options["min_new_tokens"] = limit
        if job.num_beams > 1:
            options["early_stopping"] = job.early_stopping
        if job.choice_tokens:
            options["prefix_allowed_tokens_fn"] = allowed_by_trie(job.choice_tokens, self.setup)

        def call() -> list[Answer]:
            order = sorted(range(len(job.inputs)), key=lambda row: len(job.inputs[row]))
            size = job.batch_size or len(order)
            outputs: dict[int, list[int]] = {}
            for start in range(0, len(order), size):
                rows = order[start : start + size]
                outputs.update(zip(rows, self._generate(job.select(rows), options), strict=True))
            return [Answer(outputs[row]) for row in range(len(order))]

        return call

    def device_peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else None

    def _generate(self, job: Job, options: dict[str, Any]) -> Tokens:
        end, padding = self.setup.end_id, self.setup.padding_id
        width = max(map(len, job.inputs))
        padded = [row + [padding] * (width - len(row)) for row in job.inputs]
        prefixes, given = decoder_prefixes(job, self.setup)
        starts = [[self.setup.start_id, *prefix] for prefix in prefixes]
        inputs = torch.tensor(padded, device=self.device)
        with torch.inference_mode():
            sequences = self.model.generate(
                input_ids=inputs,
                attention_mask=(inputs != padding).long(),
                decoder_input_ids=torch.tensor(starts, device=self.device),
                **options,
            )
        # The copy to the host waits for the device, so the clock stops after the work does.
        rows = sequences[:, 1 + given :].tolist()
        return [row[: row.index(end) + 1] if end in row else row for row in rows]


def allowed_by_trie(choices: Tokens, setup: Setup) -> Callable[[int, Any], list[int]]:
    root: dict[int, Any] = {}
    for choice in choices:
        node = root
        for token in [*setup.forced_first, *choice, setup.end_id]:
            node = node.setdefault(token, {})

    def allowed(_row: int, sequence: Any) -> list[int]:
        node = root
        for token in sequence.tolist()[1:]:
            node = node.get(token, {})
        # Finished rows and spare beams are asked too, and may not be given an empty list.
        return list(node) or [setup.end_id]

    return allowed
