"""Compares JAX's default device with float32 on a CPU: `python -m benchmarks.gpu.checks PART`.

With random weights, narrow numbers pick other tokens. So transformers scores the tokens that the
device picked, and the log-probabilities are compared.
"""

import functools
import json
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import jsonschema
import numpy as np
import optax
import torch
from flax import traverse_util

import t5x_lite
from benchmarks.gpu import models
from benchmarks.gpu.models import RandomModel
from benchmarks.protocol import BenchmarkError
from t5x_lite import backends, constraints
from t5x_lite.network.lora import Lora
from t5x_lite.training import Trainer, create_learning_rate_scheduler
from t5x_lite.training.trainable import AdapterWeights

# The largest error in a log-probability, as a share of the spread of its row's logits.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1, "int8": 0.3}
_NEW = {"min_new_tokens": 8, "max_new_tokens": 8}
_SCHEMA = {
    "type": "object",
    "properties": {"age": {"type": "integer"}, "name": {"type": "string", "maxLength": 5}},
    "required": ["age", "name"],
    "additionalProperties": False,
}

# Each case's name, and a function that returns its error as a share of what is allowed.
Cases = Iterator[tuple[str, Callable[[], float]]]


def _ids(rows: int, length: int) -> list[list[int]]:
    return np.random.default_rng(length).integers(4, 250, (rows, length)).tolist()


def _predictor(model: RandomModel, precision: str, **options: Any) -> t5x_lite.Predictor:
    backend, reason = backends.choose(precision)
    # The product falls back on XLA, which would pass.
    if not backend.kernels and backends.for_platform(backend.platform, precision).kernels:
        raise BenchmarkError(f"The kernels were not used: {reason}.")
    return t5x_lite.Predictor.from_pretrained(
        model.folder, precision=precision, compilation_cache=False, **options
    )


def _error(
    model: RandomModel, source: Any, given: Sequence[int], result: t5x_lite.Result, precision: str
) -> float:
    rows = model.log_probs(source, given, result.tokens)
    exact = rows[np.arange(len(rows)), result.tokens]
    return float(np.abs(exact - result.token_log_probs).max() / rows.std() / TOLERANCES[precision])


def _search(model: RandomModel, precision: str, rows: int, num_beams: int) -> float:
    sources = [each[: 20 + n % 8] for n, each in enumerate(_ids(rows, 28))]
    sources, prompts = [[*each, model.numbers.eos_id] for each in sources], _ids(rows, 9)
    with _predictor(model, precision, vocabulary=model.numbers, defaults="t5x") as predictor:
        results = predictor.generate(sources, prompts=prompts, num_beams=num_beams, **_NEW)
    checked = list(zip(sources, prompts, results, strict=True))[:: max(rows // 16, 1)]
    errors = [_error(model, *each, precision) for each in checked]
    if num_beams == 1:
        errors += [_shortfall(model, *each) / TOLERANCES[precision] for each in checked]
    return float(np.max(errors))


def _shortfall(
    model: RandomModel, source: Any, given: Sequence[int], result: t5x_lite.Result
) -> float:
    """How far a greedy token falls below the best one, as a share of the logits' spread."""
    rows = model.log_probs(source, given, result.tokens)
    best = np.delete(rows, list(model.numbers.special_ids), 1).max(-1)
    return float((best - rows[np.arange(len(rows)), result.tokens]).max() / rows.std())


def family(shape: str, folder: Path) -> Cases:
    model = models.text_model(shape, folder)
    for precision in TOLERANCES:
        yield f"{precision}, 4 beams", functools.partial(_search, model, precision, 4, 4)
    yield "bfloat16, greedy", functools.partial(_search, model, "bfloat16", 1, 1)


def batch256(folder: Path) -> Cases:
    model = models.text_model("small", folder)
    yield "bfloat16, 4 beams", functools.partial(_search, model, "bfloat16", 256, 4)


def whisper(folder: Path) -> Cases:
    model = models.whisper(folder)
    audio = t5x_lite.Audio(np.random.default_rng(0).normal(0, 0.1, 48_000), rate=16_000)

    def transcribe(precision: str, **options: Any) -> float:
        with _predictor(model, precision) as predictor:
            result = predictor.transcribe(
                audio, source_language="en", vad_filter=False, temperature=0, **_NEW, **options
            )
        return _error(model, audio.features(), models.whisper_task(), result, precision)

    for precision in TOLERANCES:
        yield f"{precision}, 5 beams", functools.partial(transcribe, precision, num_beams=5)
    yield "bfloat16, hints", functools.partial(transcribe, "bfloat16", hints=["Siobhan"])


def constrained(folder: Path) -> Cases:
    model, source = models.text_model("small", folder), [*_ids(1, 20)[0], 1]
    predictor = _predictor(
        model, "bfloat16", vocabulary=models.BytesAndNumbers(model.numbers.vocab_size)
    )

    def obeys(is_right: Callable[[str], Any], **options: Any) -> float:
        (result,) = predictor.generate([source], max_new_tokens=48, **options)
        if not is_right(result.text):
            raise BenchmarkError(f"{result.text!r} breaks its constraint.")
        return _error(model, source, (), result, "bfloat16")

    def fits_schema(text: str) -> bool:
        return jsonschema.Draft202012Validator(_SCHEMA).is_valid(json.loads(text))

    labels, date = ["yes", "no", "not sure"], r"[0-9]{4}-[0-9]{2}"
    schema, beams = constraints.JsonSchema(_SCHEMA), functools.partial(obeys, num_beams=4)
    grammar = constraints.Lark('start: "(" start ")" | "x"')
    yield "choices", lambda: beams(labels.__contains__, constraint=constraints.Choices(labels))
    yield "regex", lambda: beams(re.compile(date).fullmatch, constraint=constraints.Regex(date))
    yield "grammar", lambda: beams(re.compile(r"\(*x\)*").fullmatch, constraint=grammar)
    yield "JSON Schema, 4 beams", lambda: beams(fits_schema, constraint=schema)
    yield "JSON Schema, sampled", lambda: obeys(fits_schema, constraint=schema, temperature=1.0)
    yield "terms", lambda: beams(re.compile("ferry").search, terms=t5x_lite.Terms(["ferry"]))


def arrays(folder: Path) -> Cases:
    model = models.text_model("small", folder)
    sources, prompts = _ids(4, 24), _ids(4, 5)
    batch = {
        "encoder_input_tokens": np.array(sources),
        "decoder_input_tokens": np.pad(prompts, ((0, 0), (1, 10))),
    }

    def predict(precision: str | None) -> float:
        ours, params = t5x_lite.load(folder, vocabulary=model.numbers, precision=precision)
        options = {"num_decodes": 4, "prompt_with_targets": True, "decoder_params": {"alpha": 0.0}}
        run = jax.jit(functools.partial(ours.predict_batch_with_aux, **options))  # type: ignore[arg-type]
        tokens, aux = jax.device_get(run(params, batch))
        errors = []
        for source, prompt, row, score in zip(sources, prompts, tokens, aux["scores"], strict=True):
            new = row[len(prompt) :].tolist()
            new = new[: new.index(1) + 1] if 1 in new else new
            rows = model.log_probs(source, prompt, new)
            errors.append(abs(rows[np.arange(len(new)), new].sum() - score) / rows.std() / len(new))
        return float(np.max(errors)) / TOLERANCES[precision or "float32"]

    for precision in (None, "bfloat16"):
        yield f"predict_batch_with_aux, {precision=}", functools.partial(predict, precision)


def training(folder: Path) -> Cases:
    model, sources, targets = models.text_model("base", folder), _ids(8, 64), _ids(8, 32)
    batch = {
        "encoder_input_tokens": np.array(sources),
        "decoder_input_tokens": np.pad(targets, ((0, 0), (1, 0)))[:, :-1],
        "decoder_target_tokens": np.array(targets),
    }
    loss = model.peer(torch.tensor(sources), labels=torch.tensor(targets)).loss * np.size(targets)
    loss.backward()

    def step(lora: Lora | None) -> float:
        """With plain descent at a rate of 1, a step takes the gradient off the weights."""
        ours, params = t5x_lite.load(folder, vocabulary=model.numbers, optimizer_def=optax.sgd)
        config = ours.module.config
        trainable = AdapterWeights(config, lora) if lora else None
        trainer = Trainer(
            ours, create_learning_rate_scheduler("constant", 1.0), trainable=trainable
        )
        state = trainer.state_from(params)
        before = traverse_util.flatten_dict(jax.tree.map(np.array, state.params))
        state, metrics = trainer.train_step(state, batch, jax.random.key(0))
        after = traverse_util.flatten_dict(jax.device_get(state.params))
        errors = [abs(float(metrics["loss"]) / loss.item() - 1)]
        for matrix in Lora(8, 8).matrices(config):
            path, theirs = matrix.path, model.peer.get_parameter(matrix.name).grad.numpy().T
            if lora:
                path, theirs = (*path[:-1], "lora", "b"), before[*path[:-1], "lora", "a"] @ theirs
                theirs = theirs.T
            gradient = before[path] - after[path]
            errors.append(float(np.linalg.norm(gradient - theirs) / np.linalg.norm(theirs)))
        return float(np.max(errors)) / TOLERANCES["float32"]

    yield "all the weights", functools.partial(step, None)
    yield "LoRA", functools.partial(step, Lora(8, 8))


PARTS: dict[str, Callable[[Path], Cases]] = {
    "t5": functools.partial(family, "base"),
    "bart": functools.partial(family, "bart-large"),
    "marian": functools.partial(family, "opus-mt"),
    "nllb": functools.partial(family, "nllb-600m"),
    "whisper": whisper,
    "batch256": batch256,
    "constraints": constrained,
    "arrays": arrays,
    "training": training,
}


def run(cases: Cases) -> bool:
    """Prints a line for each case, and returns whether all passed."""
    passed = True
    for name, case in cases:
        began = time.monotonic()
        try:
            share = case()
            outcome = f"{share:.1%} of the allowed error"
        except Exception as error:
            traceback.print_exc()
            share, outcome = np.inf, f"{error!r:.300}"
        passed &= share <= 1
        verdict, seconds = "ok" if share <= 1 else "FAILED", time.monotonic() - began
        print(f"{verdict}: {name}: {outcome}, {seconds:.0f} s", flush=True)
    return passed


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not run(PARTS[sys.argv[1]](Path(scratch))))
