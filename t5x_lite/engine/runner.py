"""Carries out the scheduler's plans on the device. It knows nothing of queues."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from t5x_lite.base.errors import DeviceMemoryError
from t5x_lite.base.memory import trim_heap
from t5x_lite.base.tuning import CACHE_SHARE_OF_MEMORY
from t5x_lite.engine.compiler import Compiler
from t5x_lite.engine.core import Engine
from t5x_lite.engine.limits import Limits, Shape
from t5x_lite.engine.model import Model
from t5x_lite.engine.plans import (
    Align,
    BatchKey,
    Decode,
    DecoderPass,
    Encode,
    Outcome,
    Plan,
    Program,
    Release,
)
from t5x_lite.engine.pool import Pool
from t5x_lite.engine.rows import Arrays, Row, copy_in, size_in_bytes, trimmed
from t5x_lite.engine.scheduler import Scheduler
from t5x_lite.engine.thread import EngineThread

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
        scheduler, compiler = Scheduler(self.limits, self._model.stats), self.compiler
        return EngineThread(Engine(scheduler, self.run, compiler.prepare, compiler.is_ready))

    def run(self, plan: Plan) -> Outcome:
        advice = "Lower max_batch_size, or num_beams, or choose a narrower precision."
        with jax.default_device(self._model.backend.device), DeviceMemoryError.explained(advice):
            if isinstance(plan, Release):
                return self._release(plan.batch)
            if isinstance(plan, Decode):
                return self._pool(plan.batch).decode(plan)
            work = self._encode if isinstance(plan, Encode) else self._decoder_pass
            parts = self.compiler.run_all_rows(plan, work)
            staged = [row for part in parts for row in part.staged]
            log_probs = [row for part in parts for row in part.log_probs]
            weights = [row for part in parts for row in part.weights]
            return Outcome(
                staged, size_in_bytes(staged), log_probs, weights, hidden=parts[0].hidden
            )

    def _pool(self, batch: BatchKey | None) -> Pool:
        if batch not in self._pools:
            spare = self._spare.pop(batch, None)
            self._pools[batch] = spare or Pool(self._model, self.compiler)
        return self._pools[batch]

    def _release(self, batch: BatchKey) -> Outcome:
        if pool := self._pools.pop(batch, None):
            pool.keep(())
            entries = pool.entries
            self._spare = {batch: pool} if entries <= _SPARE_ENTRIES else {}
            del pool
            if entries >= _TRIMMED_ENTRIES:
                trim_heap()
        return Outcome()

    def _encode(self, program: Program, encode: Callable[..., Any], plan: Encode) -> Outcome:
        model = self._model
        encoded, hidden = encode(model.params, *model.encoder_arguments(plan, program.shape))
        if plan.last < 1:
            return Outcome(hidden=np.asarray(hidden)[0, : plan.inputs[0].length])
        rows = Arrays(program.shape, encoded).rows(plan.num_rows)
        return Outcome(trimmed(model.backend, rows, plan.shape))

    def _decoder_pass(
        self, program: Program, run: Callable[..., Any], plan: DecoderPass
    ) -> Outcome:
        model, arrays = self._model, self._in_shape(plan.staged, program.shape, shared=plan.shared)
        arguments = arrays.cross_attention, arrays.state, *model.pass_arguments(plan, program)
        arrays.state, values = run(model.params, *arguments)
        weights = []
        if isinstance(plan, Align):
            values, padded = values
            each = zip(np.asarray(padded), plan.counts, plan.requests, strict=False)
            weights = [row[:, :count, : r.input.length].copy() for row, count, r in each]
        scored = zip([] if values is None else values.tolist(), plan.counts, strict=False)
        rows = trimmed(model.backend, arrays.rows(plan.num_rows), plan.shape)
        return Outcome(rows, log_probs=[row[:count] for row, count in scored], weights=weights)

    def _in_shape(self, rows: Sequence[Row], shape: Shape, *, shared: bool) -> Arrays:
        """Returns arrays that start with these rows. Rows that are in place are not copied."""
        first, model = rows[0].arrays, self._model
        in_place = list(rows) == first.rows(len(rows)) and first.shape[:2] == shape[:2]
        if in_place and first.shape == shape and not shared:
            return first
        arrays = Arrays(shape, first.cross_attention if in_place else model.new_layers(*shape[:2]))
        if shape.capacity:
            arrays.state["self_attention"] = model.new_layers(shape.slots, shape.capacity)
        copy_in(model.backend, arrays, ((row, slot) for slot, row in enumerate(rows)))
        return arrays


def _affordable_entries(model: Model) -> int:
    """The caches get a share of the memory that the weights leave."""
    config = model.network.config
    weights = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model.params))
    entry_size = 2 * config.num_decoder_layers * config.num_heads * config.head_dim
    entry_bytes = entry_size * jax.numpy.dtype(config.dtype).itemsize
    return int((model.backend.memory_bytes() - weights) * CACHE_SHARE_OF_MEMORY) // entry_bytes
