"""A model as the engine runs it: which program a plan needs, and how that is compiled."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import numpy as np

from t5x_lite.backends import meshes
from t5x_lite.backends.base import Backend
from t5x_lite.base.state import replace
from t5x_lite.base.stats import Stats
from t5x_lite.base.types import Params
from t5x_lite.engine import programs, slots
from t5x_lite.engine.compiler import Program
from t5x_lite.engine.limits import LONG_INPUT, Shape
from t5x_lite.engine.request import Kind, Request
from t5x_lite.engine.rows import Arrays, Layers
from t5x_lite.network.base import Network
from t5x_lite.network.cache import KeysValues
from t5x_lite.network.layers import EncoderPart
from t5x_lite.search.base import Rules, Search
from t5x_lite.search.beam import BeamSearch
from t5x_lite.search.sampling import Sampler
from t5x_lite.search.state import SearchState
from t5x_lite.search.stops import Spellings
from t5x_lite.search.words import Words
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.sentinels import sentinels_of


@dataclasses.dataclass
class Model:
    """What all the batches share."""

    network: Network
    params: Params
    vocabulary: Vocabulary
    stats: Stats = dataclasses.field(default_factory=Stats)
    banned_ids: tuple[int, ...] = ()
    """Beyond the network's own."""

    @property
    def backend(self) -> Backend:
        return self.network.backend

    @functools.cached_property
    def spellings(self) -> Spellings:
        vocab_size = self.network.config.vocab_size
        pieces = self.vocabulary.with_spare_characters(vocab_size).token_bytes
        return Spellings.of([*pieces, *[b""] * (vocab_size - len(pieces))])

    @functools.cached_property
    def words(self) -> Words:
        return Words.of(self.vocabulary, self.network.config.vocab_size)

    def search(self, program: Program) -> Search:
        kind, used = program.kind, program.features
        assert isinstance(kind, Kind)
        shared = kind.lanes, self.network.special_tokens.end, self.backend
        banned = tuple(sorted({*self.network.banned_ids, *self.banned_ids}))
        unknown, sentinels = self.vocabulary.unk_id, sentinels_of(self.vocabulary)
        common: dict[str, Any] = {
            "banned_ids": banned,
            # Some tokenisers name their EOS as the unknown token.
            "unknown_id": -1 if unknown in (self.vocabulary.eos_id, *banned) else unknown,
            "sentinel_ids": sentinels.below_limit,
            "sentinel_limit": sentinels.limit,
            "top": kind.top,
        }
        if kind.beams:
            own = not kind.t5x_scores, kind.required_forms, kind.merges
            return BeamSearch(*shared, *own, **common)
        flags = "temperature" in used, "top_k" in used, "top_p" in used, kind.t5x_scores
        return Sampler(*shared, *flags, **common)

    def rules(self, program: Program, requests: Sequence[Request | None]) -> Rules:
        spellings, words = self._tables(program)
        return replace(slots.rules_of(program, requests), spellings=spellings, words=words)

    def _tables(self, program: Program) -> tuple[Spellings | None, Words | None]:
        reads_words = any(program.term_tables) or "one_word" in program.features
        spellings = self.spellings if "stops" in program.features else None
        return spellings, self.words if reads_words else None

    def new_layers(self, rows: int, entries: int) -> Layers:
        make = self._allocator(rows, entries)
        layers = range(self.network.config.num_decoder_layers)
        return tuple(KeysValues(make(), make()) for _ in layers)

    def new_pool(self, program: Program) -> Arrays:
        shape = program.shape
        state = _state_shapes(self.search(program), shape)
        inputs, outputs = (self.new_layers(shape.slots, entries) for entries in shape[1:])
        zeros = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)
        return Arrays(shape, inputs, outputs, zeros)

    def identity(self, program: Program) -> Hashable:
        shapes = tuple(each and each.data.shape for each in self._tables(program))
        bans = self.banned_ids, self.vocabulary.unk_id, sentinels_of(self.vocabulary)
        return self.network, bans, shapes, program

    def compile(self, program: Program) -> Callable[..., Any]:
        """It takes the arguments of its function in `programs`, from `params` on."""
        with jax.default_device(self.backend.device):
            return self.lower(program).compile()

    def forget(self) -> None:
        jax.clear_caches()

    def lower(self, program: Program) -> jax.stages.Lowered:
        (rows, length, capacity), common = program.shape, (self.network, self.params)

        def ints(*sizes: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(sizes, np.int32)

        if program.name == "encode":
            encode = jax.jit(programs.encode, static_argnums=0)
            hidden = jax.ShapeDtypeStruct((rows, length, self.network.config.emb_dim), np.float32)
            part = EncoderPart(ints(), ints(), hidden) if length > LONG_INPUT else None  # type: ignore[arg-type]
            return encode.lower(*common, ints(rows, length), ints(rows), part)
        if program.name == "rank":
            nodes, edges = ints(3, rows, program.size), ints(2, rows, 2 * program.size)
            arguments: Any = self._layer_shapes(rows, length), ints(rows), nodes, edges
            return jax.jit(programs.score_trees, static_argnums=0).lower(*common, *arguments)
        cache = self._layer_shapes(rows, length), self._layer_shapes(rows, capacity)
        if program.name == "prefill":
            each, chunk = ints(rows), ints(rows, program.size)
            prefill = jax.jit(programs.prefill, static_argnums=0, donate_argnames="outputs")
            targets = chunk if program.kind == "scoring" else None
            return prefill.lower(*common, *cache, each, chunk, each, each, targets)
        search, empty = self.search(program), [None] * rows
        reads_vocabulary = bool(program.features & slots.VOCABULARY_WIDE)
        decode = jax.jit(
            programs.decode,
            static_argnums=(0, 1),
            donate_argnames=("state", "outputs"),
            compiler_options=self.backend.compiler_options(reads_vocabulary=reads_vocabulary),
        )
        state = meshes.spread_shapes(_state_shapes(search, program.shape), self.backend.mesh)
        arguments = state, slots.empty(program.shape), self.rules(program, empty), ints(), ints()
        return decode.lower(self.network, search, self.params, *cache, *arguments)

    def _layer_shapes(self, rows: int, entries: int) -> Layers:
        """It compiles their allocation too, so that a program never lacks its cache."""
        leaf = meshes.spread_shapes(self._allocator(rows, entries).out_info, self.backend.mesh)
        return (KeysValues(leaf, leaf),) * self.network.config.num_decoder_layers

    def _allocator(self, rows: int, entries: int) -> Any:
        config = self.network.config
        shape = rows, config.num_heads, entries, config.head_dim
        return _allocator(self.backend, shape, config.dtype)


@functools.cache
def _allocator(backend: Backend, shape: tuple[int, ...], dtype: str) -> jax.stages.Compiled:
    def allocate() -> jax.Array:
        return meshes.spread(backend.empty_entries(shape, dtype), backend.mesh)

    return jax.jit(allocate).lower().compile()


@functools.cache
def _state_shapes(search: Search, shape: Shape) -> SearchState:
    empty = slots.empty(shape)
    return replace(jax.eval_shape(search.init, empty.options, empty.decoder_inputs), options=None)
