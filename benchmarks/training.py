"""Times a training step beside transformers with torch: `python -m benchmarks.training`.

Both get the same weights, batch, dropout rate and optimiser, in float32. Each has a process of its
own, and their steps alternate, so that neither gets the quieter minute.
"""

import argparse
import contextlib
import dataclasses
import functools
import json
import math
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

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
    from t5x_lite.training import Adafactor, Trainer, create_learning_rate_scheduler

    checkpoint = open_checkpoint(workload.model)
    config = checkpoint.config.replace(dropout_rate=workload.dropout)
    adamw = functools.partial(optax.adamw, weight_decay=WEIGHT_DECAY)
    optimizer = adamw if workload.optimizer == "adamw" else Adafactor()
    vocabulary = checkpoint.vocabulary
    model = EncoderDecoderModel(
        network_for(config, vocabulary.special_tokens), vocabulary, vocabulary, optimizer
    )
    trainer = Trainer(model, create_learning_rate_scheduler("constant", LEARNING_RATE))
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
    model.to(device).train()
    if workload.optimizer == "adamw":
        optimizer = torch.optim.AdamW(
            model.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True
        )
    else:
        optimizer = transformers.Adafactor(model.parameters(), LEARNING_RATE, relative_step=False)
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


TOOLS = {"t5x_lite": our_step, "transformers": transformers_step}


@functools.cache
def _loaded(tool: str, workload: Workload) -> Step:
    return TOOLS[tool](workload)


def timed_step(tool: str, workload: Workload) -> tuple[float, float]:
    """Runs in the tool's process, and returns the step's seconds and its loss for each token."""
    step = _loaded(tool, workload)
    start = time.perf_counter()
    loss = step()
    return time.perf_counter() - start, loss


def measure(workload: Workload, steps: int) -> dict[str, dict[str, float]]:
    runs: dict[str, list[tuple[float, float]]] = {tool: [] for tool in TOOLS}
    with contextlib.ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        pools = {tool: stack.enter_context(ProcessPoolExecutor(1, spawn)) for tool in TOOLS}
        for _ in range(1 + steps):
            for tool, pool in pools.items():
                runs[tool].append(pool.submit(timed_step, tool, workload).result())
                time.sleep(PAUSE_SECONDS)
    return {
        tool: {
            "first_step_seconds": first[0],
            "first_loss": first[1],
            "best_seconds": min(seconds for seconds, _ in rest),
            "median_seconds": statistics.median(seconds for seconds, _ in rest),
        }
        for tool, (first, *rest) in runs.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.training", description=__doc__)
    parser.add_argument("--model", default="google/flan-t5-small")
    parser.add_argument("--optimizer", choices=("adafactor", "adamw"), default="adafactor")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--input-length", type=int, default=64)
    parser.add_argument("--target-length", type=int, default=32)
    parser.add_argument("--dropout", type=float, default=0.0, help="ours draws fewer, wider masks")
    parser.add_argument("--steps", type=int, default=7, help="timed, after one that compiles")
    options = vars(parser.parse_args())
    if (steps := options.pop("steps")) < 1:
        parser.error("--steps must be 1 or more.")
    workload = Workload(**options)
    results = measure(workload, steps)
    ours, theirs = results["t5x_lite"], results["transformers"]
    report: dict[str, Any] = {"workload": dataclasses.asdict(workload), **results}
    report["speed_up"] = theirs["median_seconds"] / ours["median_seconds"]
    print(json.dumps(report, indent=2))
    same_loss = math.isclose(ours["first_loss"], theirs["first_loss"], rel_tol=1e-3)
    if not workload.dropout and not same_loss:
        sys.exit("The first losses differ, so the two did not do the same work.")


if __name__ == "__main__":
    main()
