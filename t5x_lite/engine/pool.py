"""One batch's slots on the device: its search state and its cache."""

import dataclasses
import functools
from collections.abc import Hashable, Iterator, Sequence

import jax
import numpy as np

from t5x_lite.base.state import replace
from t5x_lite.base.stats import Stats
from t5x_lite.base.types import Params
from t5x_lite.constraints.base import Automaton, Cursor
from t5x_lite.engine import programs
from t5x_lite.engine.limits import Shape
from t5x_lite.engine.plans import Decode, Insert, Layout, Outcome
from t5x_lite.engine.request import Finished, Kind, Output, Request, Tokens
from t5x_lite.network.base import Network
from t5x_lite.network.cache import Cache
from t5x_lite.search import automata, grammar
from t5x_lite.search.base import Rules, Search
from t5x_lite.search.beam import BeamSearch
from t5x_lite.search.sampling import Sampler
from t5x_lite.search.state import OPTION_SPECS, Hypotheses, Options, SearchState
from t5x_lite.search.stops import Spellings
from t5x_lite.vocabulary import Vocabulary

_REPETITION = {"repetition_penalty", "no_repeat_ngram_size"}
# The options whose rules pass over the whole vocabulary at each step.
_VOCABULARY_WIDE = {"temperature", "first_node", "grammar", *_REPETITION}


def padded_rows(rows: Sequence[Sequence[int]], count: int, width: int) -> np.ndarray:
    array = np.zeros((count, width), np.int32)
    for target, row in zip(array, rows, strict=False):
        target[: len(row)] = row
    return array


def padded(values: Sequence[int], count: int, fill: int = 0) -> np.ndarray:
    return np.array([*values, *[fill] * (count - len(values))], np.int32)


@dataclasses.dataclass
class Model:
    """What all the batches share."""

    network: Network
    params: Params
    vocabulary: Vocabulary
    stats: Stats = dataclasses.field(default_factory=Stats)
    banned_ids: tuple[int, ...] = ()
    """Beyond the network's own."""
    _programs: set[Hashable] = dataclasses.field(default_factory=set)

    @functools.cached_property
    def spellings(self) -> Spellings:
        vocab_size = self.network.config.vocab_size
        pieces = self.vocabulary.with_spare_characters(vocab_size).token_bytes
        return Spellings.of([*pieces, *[b""] * (vocab_size - len(pieces))])

    def count_program(self, *key: Hashable) -> None:
        self._programs.add(key)
        self.stats.compilations = len(self._programs)


class Pool:
    def __init__(self, kind: Kind, model: Model) -> None:
        self._kind, self._model, self._backend = kind, model, model.network.backend
        self._arrays: tuple[SearchState, Cache] | None = None
        self._shape: Shape | None = None
        # Every option that was used since the pool was made. Dropping one would compile again.
        self._used: set[str] = set()
        self._grammars: dict[Request, int] = {}
        self._streamed: dict[Request, int] = {}

    def insert(self, plan: Insert) -> None:
        self._reshape(plan.layout)
        rows, shape = len(plan.staged.input_mask), plan.layout.shape
        columns = {
            name: np.full((rows, *row_shape), off, dtype)
            for name, (off, row_shape, dtype) in OPTION_SPECS.items()
        }
        for row, request in enumerate(plan.requests):
            options = {**request.options, **self._start_guide(request)}
            self._used.update(options)
            for name, value in options.items():
                columns[name][row] = value
        self._arrays = programs.insert(
            self._search(used=set()),
            self._arrays,
            plan.staged,
            Options(**columns),  # type: ignore[arg-type]
            padded_rows([(r.start_token, *r.prompt) for r in plan.requests], rows, shape.capacity),
            padded(plan.slots, rows, shape.slots),
            shape,
        )

    def decode(self, plan: Decode) -> Outcome:
        self._reshape(plan.layout)
        assert self._arrays is not None
        state, cache = self._arrays
        model, search, rules = self._model, self._search(self._used), self._rules(plan.slots)
        structure = jax.tree.structure(rules), tuple(x.shape for x in jax.tree.leaves(rules))
        model.count_program("decode", search, structure, self._shape)
        decode = programs.decode_for(self._backend, bool(self._used & _VOCABULARY_WIDE))
        outputs, state, progress = decode(
            model.network,
            search,
            model.params,
            replace(cache, outputs=()),
            cache.outputs,
            state,
            rules,
            np.array([request is not None for request in plan.slots]),
            np.int32(plan.max_steps),
            np.int32(plan.until_ended),
        )
        self._arrays = state, replace(cache, outputs=outputs)
        progress = jax.device_get(progress)
        events = list(self._events(plan.slots, progress))
        self.close(but=plan.slots)
        return Outcome(steps=int(progress.steps), events=events)

    def close(self, *, but: Sequence[Request | None] = ()) -> None:
        """Forgets the requests that have left."""
        for request in self._grammars.keys() - set(but):
            grammar.close_run(self._grammars.pop(request))
        self._streamed = {r: count for r, count in self._streamed.items() if r in but}

    def _reshape(self, layout: Layout) -> None:
        if self._arrays and layout.kept_slots is not None and layout.shape != self._shape:
            slots = padded(layout.kept_slots, layout.shape.slots)
            self._arrays = programs.reshape(self._backend, *self._arrays, slots, layout.shape)
        self._shape = layout.shape

    def _events(
        self, slots: Sequence[Request | None], progress: programs.Progress
    ) -> Iterator[Tokens | Finished]:
        for slot, request in enumerate(slots):
            if request is None:
                continue
            sent, settled = self._streamed.get(request, len(request.prompt)), progress.settled[slot]
            if not progress.running[slot]:
                yield Finished(request, _outputs(progress.results, slot, len(request.prompt)))
            elif request.streaming and settled > sent:
                self._streamed[request] = int(settled)
                yield Tokens(request, progress.leading_tokens[slot, sent:settled].tolist())

    def _start_guide(self, request: Request) -> dict[str, int]:
        if isinstance(request.guide, Cursor):
            cuts = "top_k" in request.options or "top_p" in request.options
            handle = grammar.open_run(request.guide, self._model.stats, mask_first=cuts)
            self._grammars[request] = handle
            return {"grammar": handle}
        return {} if request.guide is None else {"first_node": 0}

    def _search(self, used: set[str]) -> Search:
        beams, lanes, t5x_scores = self._kind
        network = self._model.network
        shared = lanes, network.special_tokens.end, self._backend
        banned = tuple(sorted({*network.banned_ids, *self._model.banned_ids}))
        if beams:
            return BeamSearch(*shared, rank_live=not t5x_scores, banned_ids=banned)
        cuts = "top_k" in used, "top_p" in used
        return Sampler(*shared, "temperature" in used, *cuts, t5x_scores, banned_ids=banned)

    def _rules(self, slots: Sequence[Request | None]) -> Rules:
        guides = [None if request is None else request.guide for request in slots]
        table = None
        if "first_node" in self._used:
            table = automata.for_rows([g if isinstance(g, Automaton) else None for g in guides])
        return Rules(
            automata=table,
            spellings=self._model.spellings if "stops" in self._used else None,
            repetition=bool(self._used & _REPETITION),
            grammar="grammar" in self._used,
            forced_end="forced_end" in self._used,
            renormalise="renormalise" in self._used,
        )


def _outputs(results: Hypotheses, slot: int, prompt_length: int) -> list[Output]:
    row = jax.tree.map(lambda leaf: leaf[slot], results)
    return [
        Output(
            row.tokens[lane, prompt_length:length].tolist(),
            row.log_probs[lane, prompt_length:length].tolist(),
            float(row.score[lane]),
            int(row.reason[lane]),
            bool(row.forced_close[lane]),
        )
        for lane, length in enumerate(row.length)
        if row.score[lane] > -np.inf
    ]
