"""Carries out the scheduler's plans on the device. It knows nothing of queues."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from t5x_lite.base.errors import DeviceMemoryError
from t5x_lite.base.memory import trim_heap
from t5x_lite.engine import slots
from t5x_lite.engine.compiler import Compiler, Program
from t5x_lite.engine.core import Engine
from t5x_lite.engine.limits import LONG_INPUT, Limits, Shape
from t5x_lite.engine.model import Model
from t5x_lite.engine.plans import BatchKey, Decode, Encode, Outcome, Plan, Prefill, Release, Work
from t5x_lite.engine.pool import Pool
from t5x_lite.engine.request import RANKING, SCORING
from t5x_lite.engine.rows import Arrays, Row, copy_in, padded, padded_rows, size_in_bytes, trimmed
from t5x_lite.engine.scheduler import Scheduler
from t5x_lite.engine.thread import EngineThread
from t5x_lite.network.layers import EncoderPart

# The cache is briefly held twice while it moves to another shape.
_CACHE_SHARE_OF_MEMORY = 0.2
_SPARE_ENTRIES, _TRIMMED_ENTRIES = 1024, 8192


class Runner:
    def __init__(self, model: Model, limits: Limits) -> None:
        self._model = model
        self.limits = dataclasses.replace(limits, max_entries=_affordable_entries(model))
        self.compiler = Compiler(model, self.limits)
        self._pools: dict[BatchKey | None, Pool] = {}
        self._spare: dict[BatchKey | None, Pool] = {}
        """The last small pool that was released. Making one is a tenth of a short call."""

    def start_engine(self) -> EngineThread:
        scheduler = Scheduler(self.limits, self._model.stats)
        return EngineThread(Engine(scheduler, self.run, self.prepare, self.is_ready))

    def run(self, plan: Plan) -> Outcome:
        advice = "Lower max_batch_size, or num_beams, or choose a narrower precision."
        with jax.default_device(self._model.backend.device), DeviceMemoryError.explained(advice):
            match plan:
                case Encode():
                    return self._encode(plan)
                case Prefill() if plan.requests[0].kind == RANKING:
                    return self._score_trees(plan)
                case Prefill():
                    return self._prefill(plan)
                case Decode():
                    if plan.batch not in self._pools:
                        spare = self._spare.pop(plan.batch, None)
                        self._pools[plan.batch] = spare or Pool(self._model, self.compiler)
                    return self._pools[plan.batch].decode(plan)
                case Release(batch):
                    self._release(batch)
                    return Outcome()

    def prepare(self, plan: Work) -> None:
        self.compiler.prepare(self.program_for(plan))

    def is_ready(self, plan: Plan) -> bool:
        return isinstance(plan, Release) or self.compiler.is_ready(self.program_for(plan))

    def program_for(self, plan: Work) -> Program:
        if isinstance(plan, Encode):
            return Program("encode", None, plan.shape)
        if isinstance(plan, Prefill) and plan.requests[0].kind == RANKING:
            return Program("rank", None, plan.shape, plan.size)
        if isinstance(plan, Prefill):
            kind = "scoring" if plan.requests[0].kind == SCORING else None
            return Program("prefill", kind, plan.shape, plan.size)
        return slots.program_for(plan)

    def _release(self, batch: BatchKey) -> None:
        if (pool := self._pools.pop(batch, None)) is None:
            return
        pool.keep(())
        entries = pool.entries
        self._spare = {batch: pool} if entries <= _SPARE_ENTRIES else {}
        del pool
        if entries >= _TRIMMED_ENTRIES:
            trim_heap()

    def _encode(self, plan: Encode) -> Outcome:
        """In one call, unless a narrower program has to stand in."""
        staged: list[Row] = []
        while len(staged) < len(plan.inputs):
            with self.compiler.using(self.program_for(plan)) as (program, encode):
                rows, length, _ = program.shape
                inputs = plan.inputs[len(staged) :][:rows]
                arguments = padded_rows(inputs, rows, length), padded([*map(len, inputs)], rows)
                part = self._part(plan, program.shape) if length > LONG_INPUT else None
                encoded, hidden = encode(self._model.params, *arguments, part)
            if part is not None and part.last < self._model.network.config.num_encoder_layers:
                return Outcome(hidden=np.asarray(hidden)[0, : len(inputs[0])])
            staged += trimmed(
                self._model.backend, Arrays(program.shape, encoded).rows(len(inputs)), plan.shape
            )
        return Outcome(staged, size_in_bytes(staged))

    def _part(self, plan: Encode, shape: Shape) -> EncoderPart:
        config = self._model.network.config
        hidden: Any = np.zeros((*shape[:2], config.emb_dim), np.float32)
        if plan.hidden is not None:
            hidden[0, : len(plan.hidden)] = plan.hidden
        first, last = (np.int32(at * config.num_encoder_layers) for at in (plan.first, plan.last))
        return EncoderPart(first, last, hidden)  # type: ignore[arg-type]

    def _score_trees(self, plan: Prefill) -> Outcome:
        log_probs: list[list[float]] = []
        while len(log_probs) < len(plan.requests):
            with self.compiler.using(self.program_for(plan)) as (program, score):
                rows, size = program.shape.slots, program.size
                part = slice(len(log_probs), len(log_probs) + rows)
                requests = plan.requests[part]
                trees = [
                    request.trees[at] if at < len(request.trees) else ([],) * 5
                    for request, at in zip(requests, plan.starts[part], strict=True)
                ]
                fields = list(zip(*trees, strict=True))
                scores = score(
                    self._model.params,
                    self._in_shape(plan.staged[part], program.shape, shared=False).inputs,
                    padded([len(request.input) for request in requests], rows),
                    np.stack([padded_rows(each, rows, size, -1) for each in fields[:3]]),
                    np.stack([padded_rows(each, rows, 2 * size) for each in fields[3:]]),
                ).tolist()
            log_probs += [row[: len(edges)] for row, edges in zip(scores, fields[4], strict=False)]
        return Outcome(plan.staged, log_probs=log_probs)

    def _prefill(self, plan: Prefill) -> Outcome:
        staged: list[Row] = []
        log_probs: list[list[float]] = []
        while len(staged) < len(plan.requests):
            with self.compiler.using(self.program_for(plan)) as (program, prefill):
                rows, scores = self._prefill_from(len(staged), plan, program, prefill)
            staged += trimmed(self._model.backend, rows, plan.shape)
            log_probs += scores
        return Outcome(staged, size_in_bytes(staged), log_probs)

    def _prefill_from(
        self, first: int, plan: Prefill, program: Program, prefill: Callable[..., Any]
    ) -> tuple[list[Row], list[list[float]]]:
        """As many rows as the program takes."""
        rows, size = program.shape.slots, program.size
        part = slice(first, first + rows)
        requests, starts = plan.requests[part], plan.starts[part]
        # Other rows of the plan may lie in the same arrays.
        shared = plan.shared or len(requests) < len(plan.requests)
        arrays = self._in_shape(plan.staged[part], program.shape, shared=shared)
        spans = [(r, slice(at, at + plan.size)) for r, at in zip(requests, starts, strict=True)]
        chunks = [request.prefill_tokens[span] for request, span in spans]
        targets = [request.prompt[span] for request, span in spans]
        arrays.outputs, scores = prefill(
            *(self._model.params, arrays.inputs, arrays.outputs),
            padded([len(request.input) for request in requests], rows),
            padded_rows(chunks, rows, size),
            padded(starts, rows),
            padded([at + len(chunk) for at, chunk in zip(starts, chunks, strict=True)], rows),
            padded_rows(targets, rows, size) if program.kind else None,
        )
        scored = zip([] if scores is None else scores.tolist(), chunks, strict=False)
        return arrays.rows(len(requests)), [row[: len(chunk)] for row, chunk in scored]

    def _in_shape(self, rows: Sequence[Row], shape: Shape, *, shared: bool) -> Arrays:
        """Arrays that start with these rows. It copies only what does not already lie so."""
        first, model = rows[0].arrays, self._model
        in_place = list(rows) == first.rows(len(rows)) and first.shape[:2] == shape[:2]
        if in_place and first.shape == shape and not shared:
            return first
        inputs = first.inputs if in_place else model.new_layers(*shape[:2])
        outputs = model.new_layers(shape.slots, shape.capacity) if shape.capacity else None
        arrays = Arrays(shape, inputs, outputs)
        parts = ("outputs",) if in_place else ("inputs", "outputs")
        copy_in(model.backend, arrays, ((row, slot) for slot, row in enumerate(rows)), parts)
        return arrays


def _affordable_entries(model: Model) -> int:
    """The caches get a share of the memory that the weights leave."""
    config = model.network.config
    weights = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model.params))
    entry_size = 2 * config.num_decoder_layers * config.num_heads * config.head_dim
    entry_bytes = entry_size * jax.numpy.dtype(config.dtype).itemsize
    return int((model.backend.memory_bytes() - weights) * _CACHE_SHARE_OF_MEMORY) // entry_bytes
