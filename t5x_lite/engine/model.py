"""A model as the engine runs it: how each program is compiled, and the arguments that it takes."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from t5x_lite.backends import meshes
from t5x_lite.backends.base import Backend
from t5x_lite.base.stats import Stats
from t5x_lite.base.types import Params
from t5x_lite.engine import programs
from t5x_lite.engine.limits import LONG_INPUT, Shape
from t5x_lite.engine.plans import Decode, DecoderPass, Encode, Program, padded_rows
from t5x_lite.engine.request import SearchRequest
from t5x_lite.engine.rows import Arrays, Layers
from t5x_lite.network.base import Network
from t5x_lite.network.cache import KeysValues
from t5x_lite.network.layers import EncoderPart
from t5x_lite.search.base import Search
from t5x_lite.search.drafts import DraftProposer
from t5x_lite.search.state import SearchOptions
from t5x_lite.search.step import search_for
from t5x_lite.vocabulary import Vocabulary


@dataclasses.dataclass
class Model:
    """What all the batches share."""

    network: Network
    params: Params
    vocabulary: Vocabulary
    stats: Stats = dataclasses.field(default_factory=Stats)

    @property
    def backend(self) -> Backend:
        return self.network.backend

    def compile(self, program: Program) -> Callable[..., Any]:
        """The result takes the arguments of its function in `programs`, less the static ones."""
        with jax.default_device(self.backend.device):
            return self.lower(program).compile()

    def identity(self, program: Program) -> Hashable:
        tables = jax.tree.leaves([self._with_tables(key) for key, _ in program.settings])
        return self.network, tuple(map(np.shape, tables)), program

    def forget(self) -> None:
        _state_shapes.clear()
        jax.clear_caches()

    def lower(self, program: Program) -> jax.stages.Lowered:
        """Traces the program, on the arguments of a plan that has no requests."""
        shape, (rows, length, capacity) = program.shape, program.shape
        if program.plan is Encode:
            encode = jax.jit(programs.encode, static_argnames=("network", "length"))
            arguments = self.encoder_arguments(Encode(shape), shape)
            return encode.lower(self.network, self.params, *arguments, length)
        cross = self._layer_shapes(rows, length)
        if program.plan is not Decode:
            state = {"self_attention": self._layer_shapes(rows, capacity)} if capacity else {}
            run = jax.jit(programs.decoder_pass, static_argnums=(0, 1), donate_argnames="state")
            arguments = self.pass_arguments(program.plan(shape, program.size), program)
            return run.lower(self.network, program, self.params, cross, state, *arguments)
        reads_vocabulary = any(key.reads_vocabulary for key, _ in program.settings)
        decode = jax.jit(
            programs.decode,
            static_argnums=(0, 1),
            donate_argnames="stored",
            compiler_options=self.backend.compiler_options(reads_vocabulary=reads_vocabulary),
        )
        state = meshes.spread_shapes(self._state_shapes(program), self.backend.mesh)
        state |= {"self_attention": self._layer_shapes(rows, capacity)}
        arguments = self.slots(program, [None] * rows, {}), np.int32(0), np.int32(0)
        return decode.lower(
            self.network, self.search(program), self.params, cross, state, *arguments
        )

    def search(self, program: Any) -> Search:
        return search_for(program.kind, self.network.special_tokens.end, self.backend)

    def encoder_arguments(self, plan: Encode, shape: Shape) -> tuple[Any, ...]:
        config, (rows, length, _) = self.network.config, shape
        row = config.input_shape(length)
        inputs, part = np.zeros((rows, *row.shape), row.dtype), None
        for target, values in zip(inputs, (each.read() for each in plan.inputs), strict=False):
            target[*map(slice, values.shape)] = values
        if length > LONG_INPUT:
            hidden: Any = np.zeros((rows, length, config.emb_dim), np.float32)
            if plan.hidden is not None:
                hidden[0, : len(plan.hidden)] = plan.hidden
            layers: Any = (
                np.int32(at * config.num_encoder_layers) for at in (plan.first, plan.last)
            )
            part = EncoderPart(*layers, hidden)  # type: ignore[call-arg]
        return inputs, padded_rows([[each.length for each in plan.inputs]], 1, rows)[0], part

    def pass_arguments(self, plan: DecoderPass, program: Program) -> tuple[Any, ...]:
        rows, lengths = program.shape.slots, [request.input.length for request in plan.requests]
        return padded_rows([lengths], 1, rows)[0], *plan.arguments(rows, program.size)

    def slots(
        self,
        program: Program,
        requests: Sequence[SearchRequest | None],
        settings: Mapping[Any, Mapping[Any, Any]],
    ) -> programs.Slots:
        """Stacks the values of the request in each slot. `settings` has each one's, once opened."""
        stacked = [
            self._with_tables(key.stack([r and settings[r].get(key) for r in requests], sizes))
            for key, sizes in program.settings
        ]
        prompts = ((r.start_token, *r.prompt) if r else () for r in requests)
        arrays: Any = (
            np.array([r.input.length if r else 0 for r in requests], np.int32),
            np.zeros(len(requests), bool),
            padded_rows(prompts, len(requests), program.shape.capacity),
        )
        return programs.Slots(  # type: ignore[misc]
            *arrays,
            options=SearchOptions().stack([r.options if r else None for r in requests], ()),
            processors=tuple(each for each in stacked if not isinstance(each, DraftProposer)),
            proposer=next((each for each in stacked if isinstance(each, DraftProposer)), None),
        )

    def new_layers(self, rows: int, entries: int) -> Layers:
        keys, values = self._allocators(rows, entries)
        layers = range(self.network.config.num_decoder_layers)
        return tuple(KeysValues(keys(), values()) for _ in layers)

    def new_pool(self, program: Program) -> Arrays:
        rows, length, capacity = program.shape
        state = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), self._state_shapes(program))
        state |= {"self_attention": self.new_layers(rows, capacity)}
        return Arrays(program.shape, self.new_layers(rows, length), state)

    def _with_tables(self, settings: Any) -> Any:
        return settings.with_vocabulary(self.vocabulary, self.network.config.vocab_size)

    def _state_shapes(self, program: Program) -> dict[str, Any]:
        if (shapes := _state_shapes.get(key := (self.search(program), program))) is None:
            slots = self.slots(program, [None] * program.shape.slots, {})
            state = jax.eval_shape(
                key[0].init, slots.options, slots.decoder_inputs, slots.processors
            )
            shapes = _state_shapes[key] = programs.as_stored(state, ())
        return dict(shapes)

    def _layer_shapes(self, rows: int, entries: int) -> Layers:
        """Also compiles their allocation, so that a program never waits for its cache."""
        layer = KeysValues(*(each.out_info for each in self._allocators(rows, entries)))
        layers = self.network.config.num_decoder_layers
        return (meshes.spread_shapes(layer, self.backend.mesh),) * layers

    def _allocators(self, rows: int, entries: int) -> list[Any]:
        """Returns the programs that allocate one layer's keys and its values."""
        config = self.network.config
        shape = rows, config.num_heads, entries, config.head_dim
        dtypes = self.backend.key_dtype(config.dtype), config.dtype
        return [_allocator(self.backend, shape, dtype) for dtype in dtypes]


_state_shapes: dict[Hashable, dict[str, Any]] = {}


@functools.cache
def _allocator(backend: Backend, shape: tuple[int, ...], dtype: str) -> jax.stages.Compiled:
    def allocate() -> jax.Array:
        return meshes.spread(backend.empty_entries(shape, dtype), backend.mesh)

    return jax.jit(allocate).lower().compile()
