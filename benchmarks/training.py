"""Measures a training step beside transformers and PEFT: `python -m benchmarks.training`.

All tools get the same weights, batch, dropout rate and optimiser. They compute in float32, except
for `t5x_lite_lean`, which has bfloat16 and `remat`. Each has a process of its own, and their steps
alternate, so that none gets the quieter minute. Peak memory is that of the whole process.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np

LEARNING_RATE = 0.001
WEIGHT_DECAY = 0.01
# Lets the threads of the tool that has just run stop spinning.
PAUSE_SECONDS = 0.3

Step = Callable[[], float]


@dataclasses.dataclass(frozen=True)
class Workload:
    model: str
    optimizer: str
    batch_size: int
    input_length: int
    target_length: int
    dropout: float
    lora_rank: int
    """0 trains all the weights."""
    lora_targets: tuple[str, ...]
    dtype: str = "float32"
    remat: bool = False

    def tokens(self, vocab_size: int) -> tuple[np.ndarray, np.ndarray]:
        generator = np.random.default_rng(0)
        inputs, targets = (
            generator.integers(3, vocab_size, (self.batch_size, length))
            for length in (self.input_length, self.target_length)
        )
        return inputs, targets


def our_step(workload: Workload) -> Step:
    import jax
    import optax

    from t5x_lite.checkpoints import open_checkpoint
    from t5x_lite.models import EncoderDecoderModel
    from t5x_lite.network.families import network_for
    from t5x_lite.network.lora import Lora
    from t5x_lite.training import Adafactor, Trainer, create_learning_rate_scheduler
    from t5x_lite.training.trainable import AdapterWeights

    checkpoint = open_checkpoint(workload.model)
    settings = {"dropout_rate": workload.dropout, "dtype": workload.dtype, "remat": workload.remat}
    config = checkpoint.config.replace(**settings)
    adamw = functools.partial(optax.adamw, weight_decay=WEIGHT_DECAY)
    optimizer = adamw if workload.optimizer == "adamw" else Adafactor()
    vocabulary = checkpoint.vocabulary
    model = EncoderDecoderModel(
        network_for(config, vocabulary.special_tokens), vocabulary, vocabulary, optimizer
    )
    trainable = None
    if rank := workload.lora_rank:
        lora = Lora(rank, alpha=2 * rank, targets=workload.lora_targets)
        trainable = AdapterWeights(config, lora)
    schedule = create_learning_rate_scheduler("constant", LEARNING_RATE)
    trainer = Trainer(model, schedule, trainable=trainable)
    state, key = trainer.state_from(checkpoint.params), jax.random.key(0)
    inputs, targets = workload.tokens(config.vocab_size)
    batch = {
        "encoder_input_tokens": inputs,
        "decoder_input_tokens": np.pad(targets[:, :-1], ((0, 0), (1, 0))),
        "decoder_target_tokens": targets,
    }

    def step() -> float:
        nonlocal state
        state, metrics = jax.block_until_ready(trainer.train_step(state, batch, key))
        return float(metrics["loss"]) / targets.size

    return step


def transformers_step(workload: Workload) -> Step:
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = transformers.T5ForConditionalGeneration.from_pretrained(
        workload.model, dropout_rate=workload.dropout, use_cache=False, dtype=torch.float32
    )
    if rank := workload.lora_rank:
        import peft

        targets = list(workload.lora_targets) or "all-linear"
        lora = peft.LoraConfig("SEQ_2_SEQ_LM", r=rank, lora_alpha=2 * rank, target_modules=targets)
        model = peft.get_peft_model(model, lora)
    model.to(device).train()
    trained = [each for each in model.parameters() if each.requires_grad]
    if workload.optimizer == "adamw":
        optimizer = torch.optim.AdamW(trained, LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
    else:
        optimizer = transformers.Adafactor(trained, LEARNING_RATE, relative_step=False)
    inputs, targets = (
        torch.from_numpy(tokens).to(device) for tokens in workload.tokens(model.config.vocab_size)
    )

    def step() -> float:
        loss = model(input_ids=inputs, labels=targets).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def our_full_step(workload: Workload) -> Step:
    return our_step(dataclasses.replace(workload, lora_rank=0))


def our_lean_step(workload: Workload) -> Step:
    return our_step(dataclasses.replace(workload, dtype="bfloat16", remat=True))


TOOLS = {
    "t5x_lite": our_step,
    "transformers": transformers_step,
    "t5x_lite_full": our_full_step,
    "t5x_lite_lean": our_lean_step,
}


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    loss: float
    peak_mib: float


@functools.cache
def _loaded(tool: str, workload: Workload) -> Step:
    return TOOLS[tool](workload)


def measured_step(tool: str, workload: Workload) -> Measured:
    """Runs one step, in the tool's process. The loss is the mean over tokens."""
    step = _loaded(tool, workload)
    start, cpu_start = time.perf_counter(), time.process_time()
    loss = step()
    seconds, cpu_seconds = time.perf_counter() - start, time.process_time() - cpu_start
    unit = 2**20 if sys.platform == "darwin" else 2**10
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / unit
    return Measured(seconds, cpu_seconds, loss, peak)


def measure(tools: list[str], workload: Workload, steps: int) -> dict[str, dict[str, float]]:
    runs: dict[str, list[Measured]] = {tool: [] for tool in tools}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {tool: stack.enter_context(ProcessPoolExecutor(1, spawn)) for tool in tools}
        for _ in range(1 + steps):
            for tool, pool in pools.items():
                runs[tool].append(pool.submit(measured_step, tool, workload).result())
                time.sleep(PAUSE_SECONDS)
    return {
        tool: {
            "first_step_seconds": first.seconds,
            "first_loss": first.loss,
            "best_seconds": min(each.seconds for each in rest),
            "median_seconds": statistics.median(each.seconds for each in rest),
            "median_cpu_seconds": statistics.median(each.cpu_seconds for each in rest),
            "peak_mib": rest[-1].peak_mib,
        }
        for tool, (first, *rest) in runs.items()
    }


def parse_options() -> dict[str, Any]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    add = parser.add_argument
    add("--model", default="google/flan-t5-small")
    add("--optimizer", choices=("adafactor", "adamw"), default="adafactor")
    add("--batch-size", type=int, default=8)
    add("--input-length", type=int, default=64)
    add("--target-length", type=int, default=32)
    add("--dropout", type=float, default=0.0, help="ours draws fewer, wider masks")
    add("--lora-rank", type=int, default=0, help="also runs our full fine-tuning, to compare")
    add("--lora-targets", nargs="+", default=(), help="such as q v; by default, every projection")
    add("--tools", nargs="+", choices=TOOLS)
    add("--steps", type=int, default=7, help="timed, after one that compiles")
    options = parser.parse_args()
    if options.steps < 1:
        parser.error("--steps must be 1 or more.")
    options.tools = options.tools or list(TOOLS)[: None if options.lora_rank else 2]
    options.lora_targets = tuple(options.lora_targets)
    return vars(options)


def main() -> None:
    options = parse_options()
    tools, steps = options.pop("tools"), options.pop("steps")
    workload = Workload(**options)
    results = measure(tools, workload, steps)
    first, *others = tools
    ours = results[first]
    report: dict[str, Any] = {"workload": dataclasses.asdict(workload), **results}
    for tool in others:
        report[f"{first} beside {tool}"] = {
            "speed_up": results[tool]["median_seconds"] / ours["median_seconds"],
            "share_of_memory": ours["peak_mib"] / results[tool]["peak_mib"],
        }
    print(json.dumps(report, indent=2))
    # A new adapter changes nothing, so every tool starts with the model's own loss.
    for tool in () if workload.dropout else others:
        tolerance = 1e-2 if "t5x_lite_lean" in (first, tool) else 1e-3
        if not math.isclose(ours["first_loss"], results[tool]["first_loss"], rel_tol=tolerance):
            sys.exit("The first losses differ, so the tools did not do the same work.")


if __name__ == "__main__":
    main()
