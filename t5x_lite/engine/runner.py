"""Holds one batch of slots on the device. It knows nothing of queues."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from t5x_lite.backends import cpu as kernels
from t5x_lite.constraints.base import Automaton, Cursor
from t5x_lite.engine import programs
from t5x_lite.engine.limits import Shape
from t5x_lite.engine.network_calls import NetworkCalls, padded, padded_rows
from t5x_lite.engine.request import Kind, Output, Request
from t5x_lite.network.cache import Cache
from t5x_lite.search import automata, grammar
from t5x_lite.search.base import Rules, Search
from t5x_lite.search.beam import BeamSearch
from t5x_lite.search.sampling import Sampler
from t5x_lite.search.state import OPTION_SPECS, Hypotheses, Options, Reason, SearchState, replace

_REPETITION = {"repetition_penalty", "no_repeat_ngram_size"}
# The options that have XLA pass over the whole vocabulary at each step.
_VOCABULARY_WIDE = {"temperature", "first_node", "grammar", *_REPETITION}


class Runner:
    """The scheduler's `Device`."""

    def __init__(self, kind: Kind, network: NetworkCalls) -> None:
        self._network = network
        eos_id = network.vocabulary.eos_id
        self._search: Search = (
            BeamSearch(kind.lanes, eos_id, native=True, rank_live=True)
            if kind.beams
            else Sampler(kind.lanes, eos_id, native=True)
        )
        self._pool: tuple[SearchState, Cache] | None = None
        # Every option that was used since the pool was made. Dropping one would compile again.
        self._used: set[str] = set()
        self._grammars: dict[Request, int] = {}
        self.encode = network.encode
        self.restore = network.restore
        self.prefill = network.prefill
        self.size_in_bytes = network.size_in_bytes

    def clear(self) -> None:
        self._pool, self._used = None, set()
        self._close_grammars(but=())

    def reshape(self, shape: Shape, kept_slots: Sequence[int]) -> None:
        assert self._pool is not None
        slots = padded(kept_slots, shape.slots)
        self._pool = programs.reshape(self._network.model, *self._pool, slots, shape)

    def admit(
        self, staged: Cache, requests: Sequence[Request], slots: Sequence[int], shape: Shape
    ) -> None:
        rows = len(staged.input_mask)
        columns = {
            name: np.full((rows, *row_shape), neutral, dtype)
            for name, (neutral, row_shape, dtype) in OPTION_SPECS.items()
        }
        for row, request in enumerate(requests):
            options = {**request.options, **self._start_guide(request)}
            self._used.update(options)
            for name, value in options.items():
                columns[name][row] = value
        self._pool = programs.admit(
            self._network.model,
            self._search,
            self._pool,
            staged,
            Options(**columns),  # type: ignore[arg-type]
            padded_rows([(0, *request.prompt) for request in requests], rows, shape.capacity),
            padded(slots, rows, shape.slots),
            shape,
        )

    def run(self, slots: Sequence[Request | None], max_steps: int, until_ended: int) -> int:
        assert self._pool is not None
        state, cache = self._pool
        network, search, rules = self._network, self._compiled_search(), self._rules(slots)
        structure = jax.tree.structure(rules), tuple(x.shape for x in jax.tree.leaves(rules))
        network.count_program("run", search, structure, cache.input_mask.shape, cache.capacity)
        outputs, state, progress = programs.run(
            network.model,
            search,
            network.params,
            replace(cache, outputs=()),
            cache.outputs,
            state,
            rules,
            np.array([request is not None for request in slots]),
            np.int32(max_steps),
            np.int32(until_ended),
            one_thread=self._kernels_do_the_heavy_work(len(slots)),
        )
        self._pool = state, replace(cache, outputs=outputs)
        progress = jax.device_get(progress)
        for slot, request in enumerate(slots):
            if request is None:
                continue
            if not progress.running[slot]:
                request.outputs = _outputs(progress.results, slot, len(request.prompt))
            elif request.streaming:
                new = slice(len(request.prompt), progress.settled[slot])
                request.settled = progress.leading_tokens[slot, new].tolist()
        self._close_grammars(but=slots)
        return int(progress.steps)

    def _kernels_do_the_heavy_work(self, slots: int) -> bool:
        # The embedding has the shape and the precision of the largest product's weights.
        largest = self._network.params["token_embedder"]["weight"]
        rows = slots * self._search.num_lanes
        return kernels.can_project(rows, largest) and not self._used & _VOCABULARY_WIDE

    def _start_guide(self, request: Request) -> dict[str, int]:
        if isinstance(request.guide, Cursor):
            cuts = "top_k" in request.options or "top_p" in request.options
            handle = grammar.open_run(request.guide, self._network.stats, mask_first=cuts)
            self._grammars[request] = handle
            return {"grammar": handle}
        return {} if request.guide is None else {"first_node": 0}

    def _close_grammars(self, *, but: Sequence[Request | None]) -> None:
        for request in self._grammars.keys() - set(but):
            grammar.close_run(self._grammars.pop(request))

    def _compiled_search(self) -> Search:
        if not isinstance(self._search, Sampler):
            return self._search
        used = self._used
        return dataclasses.replace(
            self._search, random="temperature" in used, top_k="top_k" in used, top_p="top_p" in used
        )

    def _rules(self, slots: Sequence[Request | None]) -> Rules:
        guides = [None if request is None else request.guide for request in slots]
        table = None
        if "first_node" in self._used:
            table = automata.for_rows([g if isinstance(g, Automaton) else None for g in guides])
        return Rules(
            automata=table,
            spellings=self._network.spellings if "stops" in self._used else None,
            repetition=bool(self._used & _REPETITION),
            grammar="grammar" in self._used,
        )


def _outputs(results: Hypotheses, slot: int, prompt_length: int) -> list[Output]:
    outputs = []
    for lane, score in enumerate(results.score[slot].tolist()):
        if score > -np.inf:
            new = slice(prompt_length, results.length[slot, lane])
            output = Output(
                tokens=results.tokens[slot, lane, new].tolist(),
                log_probs=results.log_probs[slot, lane, new].tolist(),
                score=score,
                finish_reason=Reason(int(results.reason[slot, lane])).name.lower(),
                forced_close=bool(results.forced_close[slot, lane]),
            )
            outputs.append(output)
    return outputs
