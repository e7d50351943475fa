"""Carries out the scheduler's plans on the device. It knows nothing of queues."""

import dataclasses

import jax

from t5x_lite.base import buckets
from t5x_lite.base.state import replace
from t5x_lite.engine import programs
from t5x_lite.engine.core import Engine
from t5x_lite.engine.limits import Limits, Shape
from t5x_lite.engine.plans import Decode, Encode, Insert, Outcome, Plan, Prefill, Release, Restore
from t5x_lite.engine.pool import Model, Pool, padded, padded_rows
from t5x_lite.engine.request import Kind
from t5x_lite.engine.scheduler import Scheduler
from t5x_lite.engine.thread import EngineThread
from t5x_lite.network.cache import Cache

# The cache is briefly held twice while it moves to another shape.
_CACHE_SHARE_OF_MEMORY = 0.2


def start_engine(model: Model, limits: Limits) -> EngineThread:
    """The caches get a share of the memory that the weights leave."""
    config, backend = model.network.config, model.network.backend
    weights = sum(leaf.addressable_shards[0].data.nbytes for leaf in jax.tree.leaves(model.params))
    entry_size = 2 * config.num_decoder_layers * config.num_heads * config.head_dim
    entry_bytes = entry_size * jax.numpy.dtype(config.dtype).itemsize
    entries = int((backend.memory_bytes() - weights) * _CACHE_SHARE_OF_MEMORY) // entry_bytes
    limits = dataclasses.replace(limits, max_entries=entries)
    return EngineThread(Engine(Scheduler(limits, model.stats), Runner(model).run))


class Runner:
    def __init__(self, model: Model) -> None:
        self._model, self._backend = model, model.network.backend
        self._pools: dict[Kind, Pool] = {}

    def run(self, plan: Plan) -> Outcome:
        with jax.default_device(self._backend.device):
            match plan:
                case Encode():
                    return _staged(self._encode(plan))
                case Restore():
                    return _staged(self._restore(plan))
                case Prefill():
                    return self._prefill(plan)
                case Insert(layout):
                    if layout.kept_slots is None:
                        self._pools[layout.kind] = Pool(layout.kind, self._model)
                    self._pools[layout.kind].insert(plan)
                case Decode(layout):
                    return self._pools[layout.kind].decode(plan)
                case Release(kind):
                    if pool := self._pools.pop(kind, None):
                        pool.close()
        return Outcome()

    def _encode(self, plan: Encode) -> Cache:
        self._model.count_program("encode", plan.rows, plan.length)
        tokens = padded_rows(plan.inputs, plan.rows, plan.length)
        lengths = padded([len(row) for row in plan.inputs], plan.rows)
        return programs.encode(self._model.network, self._model.params, tokens, lengths)

    def _restore(self, plan: Restore) -> Cache:
        sources, rows = plan
        blocks = {id(block): block for block, _ in sources}.values()
        input_length = max(block.input_mask.shape[1] for block in blocks)
        shape = Shape(rows, input_length, max(block.capacity for block in blocks))
        staged = None
        for block in blocks:
            moves = [(row, at) for at, (source, row) in enumerate(sources) if source is block]
            count = rows if len(blocks) == 1 else buckets.power_of_two(len(moves))
            origins, targets = zip(*moves, strict=True)
            indices = padded(origins, count), padded(targets, count, rows)
            staged = programs.copy_rows(self._backend, staged, block, *indices, shape)
        assert staged is not None
        return staged

    def _prefill(self, plan: Prefill) -> Outcome:
        staged, chunks, starts, size, capacity, targets = plan
        rows, outputs = len(staged.input_mask), staged.outputs
        # A first chunk as large as the cache simply becomes the cache.
        whole = staged.capacity == 0 and size == capacity
        self._model.count_program(
            "prefill", staged.input_mask.shape, size, capacity, whole, not targets
        )
        if not whole and staged.capacity != capacity:
            outputs = programs.with_capacity(self._backend, outputs, capacity)
        outputs, scores = programs.prefill(
            self._model.network,
            self._model.params,
            replace(staged, outputs=()),
            outputs,
            padded_rows(chunks, rows, size),
            None if whole else padded(starts, rows),
            padded([at + len(chunk) for at, chunk in zip(starts, chunks, strict=True)], rows),
            None if targets is None else padded_rows(targets, rows, size),
        )
        scored = zip([] if scores is None else scores.tolist(), chunks, strict=False)
        log_probs = [row[: len(chunk)] for row, chunk in scored]
        return _staged(replace(staged, outputs=outputs))._replace(log_probs=log_probs)


def _staged(cache: Cache) -> Outcome:
    return Outcome(cache, sum(leaf.nbytes for leaf in jax.tree.leaves(cache)))
