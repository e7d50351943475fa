"""One batch's slots on the device: its search state and its cache."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from t5x_lite.base.errors import Error
from t5x_lite.engine.compiler import Compiler
from t5x_lite.engine.model import Model
from t5x_lite.engine.plans import Decode, Outcome, Program
from t5x_lite.engine.programs import Progress, Slots
from t5x_lite.engine.request import Event, Failed, Finished, NewTokens, Output, SearchRequest
from t5x_lite.engine.rows import Arrays, Row, copy_in
from t5x_lite.search.state import Hypotheses


class _Held(NamedTuple):
    program: Program
    arrays: Arrays
    requests: list[SearchRequest | None]
    slots: Slots | None


class _Dispatch(NamedTuple):
    requests: list[SearchRequest | None]
    progress: Progress


class Pool:
    def __init__(self, model: Model, compiler: Compiler) -> None:
        self._model, self._compiler = model, compiler
        self._held: _Held | None = None
        self._ahead: _Dispatch | None = None
        self._rows: dict[Any, Row] = {}
        """A request that has no slot yet stays in the arrays that it came with."""
        self._opened: dict[SearchRequest, dict[Any, Any]] = {}
        """Each request's `settings`, after `open`."""
        self._streamed: dict[SearchRequest, int] = {}

    @property
    def entries(self) -> int:
        return self._held.program.shape.entries if self._held else 0

    def decode(self, plan: Decode) -> Outcome:
        self._rows |= plan.staged
        self.keep(plan.requests)
        dispatch = functools.partial(self._compiler.run, plan.program, self._dispatch, plan)
        ahead, self._ahead = self._ahead, None
        if ahead is None or self._rows.keys().isdisjoint(ahead.requests):
            ahead = dispatch()
        following = dispatch() if self._model.backend.tuning.runs_ahead else None
        try:
            progress = ahead.progress if following is None else jax.device_get(ahead.progress)
        except Exception:
            self._held = None
            raise
        self._ahead, stats = following, self._model.stats
        stats.draft_tokens += int(progress.counts.proposed)
        stats.accepted_draft_tokens += int(progress.counts.accepted)
        stepped = {r: slot for slot, r in enumerate(ahead.requests) if r and r in self._rows}
        return Outcome(
            steps=int(progress.counts.steps),
            generated={r: int(progress.position[at]) - len(r.prompt) for r, at in stepped.items()},
            events=list(self._events(stepped, progress)),
        )

    def keep(self, requests: Sequence[SearchRequest]) -> None:
        """Forgets all other requests."""
        self._rows = {request: self._rows[request] for request in requests}
        for request in self._opened.keys() - self._rows.keys():
            for each in self._opened.pop(request).values():
                each.close()
        self._streamed = {r: count for r, count in self._streamed.items() if r in self._rows}

    def _dispatch(self, program: Program, decode: Callable[..., Any], plan: Decode) -> _Dispatch:
        model = self._model
        held, self._held = self._held, None  # A failure may consume its arrays.
        if held is None or held.program != program:
            held = _Held(program, model.new_pool(program), [], None)
        arrays, slots = held.arrays, held.slots
        requests, is_new = self._insert(arrays)
        if slots is None or requests != held.requests:
            slots = model.slots(program, requests, self._opened)
        limits = np.int32(plan.max_steps), np.int32(plan.until_ended)
        arrays.state, progress = decode(
            model.params,
            arrays.cross_attention,
            arrays.state,
            slots._replace(is_new=is_new),
            *limits,
        )
        if not model.backend.tuning.runs_ahead:  # The compiler times this call.
            progress = jax.device_get(progress)
        self._held = _Held(program, arrays, requests, slots)
        return _Dispatch(requests, progress)

    def _insert(self, arrays: Arrays) -> tuple[list[SearchRequest | None], Any]:
        """Gives the free slots to requests with none. Returns each slot's, and which are new."""
        inside = {row.slot: r for r, row in self._rows.items() if row.arrays is arrays}
        outside = [r for r, row in self._rows.items() if row.arrays is not arrays]
        free = [slot for slot in range(arrays.shape.slots) if slot not in inside]
        arrivals, is_new = (
            dict(zip(free, outside, strict=False)),
            np.zeros(len(inside) + len(free), bool),
        )
        copy_in(self._model.backend, arrays, [(self._rows[r], at) for at, r in arrivals.items()])
        for slot, request in arrivals.items():
            self._rows[request], is_new[slot] = Row(arrays, slot), request not in self._opened
            if is_new[slot]:
                opened = (each.open(self._model.stats) for each in request.settings.values())
                self._opened[request] = dict(zip(request.settings, opened, strict=True))
        return list(map((inside | arrivals).get, range(arrays.shape.slots))), is_new

    def _events(self, stepped: Mapping[SearchRequest, int], progress: Progress) -> Iterator[Event]:
        for request, slot in stepped.items():
            try:
                for each in self._opened[request].values():
                    each.check()
            except Error as error:
                yield Failed(request, error)
                continue
            sent, settled = self._streamed.get(request, len(request.prompt)), progress.settled[slot]
            if not progress.running[slot]:
                yield Finished(request, _outputs(progress.results, slot, len(request.prompt)))
            elif request.streaming and settled > sent:
                self._streamed[request] = int(settled)
                yield NewTokens(
                    request, *(x[slot, sent:settled].tolist() for x in progress.leading)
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
            None if row.top_ids is None else _top(row, lane)[prompt_length:length],
        )
        for lane, length in enumerate(row.length)
        if row.score[lane] > -np.inf
    ]


def _top(row: Any, lane: int) -> list[list[tuple[int, float]]]:
    width = row.tokens.shape[-1]
    ids, values = (
        each[lane].reshape(width, -1).tolist() for each in (row.top_ids, row.top_log_probs)
    )
    return [list(zip(*pair, strict=True)) for pair in zip(ids, values, strict=True)]
