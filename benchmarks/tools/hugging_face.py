"""transformers, through `generate`."""

from collections.abc import Callable
from typing import Any

import torch
import transformers

from benchmarks.protocol import EOS_ID, PAD_ID, Job, Setup, Tokens
from benchmarks.tools import Call, Tool


class Transformers(Tool):
    def __init__(self, setup: Setup) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(setup.threads)
        self.device = setup.device
        model = transformers.T5ForConditionalGeneration.from_pretrained(
            setup.model, dtype=getattr(torch, setup.precision)
        )
        self.model = model.to(self.device).eval()
        self.versions = {"transformers": transformers.__version__, "torch": str(torch.__version__)}
        if self.device == "cuda":
            torch.cuda.synchronize()
            self.device_name = torch.cuda.get_device_name()

    def prepare(self, job: Job) -> Call:
        options: dict[str, Any] = {
            "do_sample": False,
            "num_beams": job.num_beams,
            "max_new_tokens": job.max_new_tokens,
        }
        if job.forced:
            options["min_new_tokens"] = job.max_new_tokens
        if job.num_beams > 1:
            options["early_stopping"] = job.early_stopping
        if job.choice_tokens:
            options["prefix_allowed_tokens_fn"] = allowed_by_trie(job.choice_tokens)

        def call() -> list[Tokens]:
            order = sorted(range(len(job.inputs)), key=lambda row: len(job.inputs[row]))
            size = job.batch_size or len(order)
            outputs: dict[int, list[int]] = {}
            for start in range(0, len(order), size):
                rows = order[start : start + size]
                outputs.update(zip(rows, self._generate(job.select(rows), options), strict=True))
            return [[outputs[row]] for row in range(len(order))]

        return call

    def device_peak_bytes(self) -> int | None:
        return torch.cuda.max_memory_allocated() if self.device == "cuda" else None

    def _generate(self, job: Job, options: dict[str, Any]) -> Tokens:
        width = max(map(len, job.inputs))
        padded = [row + [PAD_ID] * (width - len(row)) for row in job.inputs]
        starts = [[PAD_ID, *prompt] for prompt in job.prompts or [[]] * len(padded)]
        inputs = torch.tensor(padded, device=self.device)
        with torch.inference_mode():
            sequences = self.model.generate(
                input_ids=inputs,
                attention_mask=(inputs != PAD_ID).long(),
                decoder_input_ids=torch.tensor(starts, device=self.device),
                **options,
            )
        # The copy to the host waits for the device, so the clock stops after the work does.
        rows = sequences[:, len(starts[0]) :].tolist()
        return [row[: row.index(EOS_ID) + 1] if EOS_ID in row else row for row in rows]


def allowed_by_trie(choices: Tokens) -> Callable[[int, Any], list[int]]:
    root: dict[int, Any] = {}
    for choice in choices:
        node = root
        for token in [*choice, EOS_ID]:
            node = node.setdefault(token, {})

    def allowed(_row: int, sequence: Any) -> list[int]:
        node = root
        for token in sequence.tolist()[1:]:
            node = node.get(token, {})
        # Finished rows and spare beams are asked too, and may not be given an empty list.
        return list(node) or [EOS_ID]

    return allowed
