"""One batch's slots on the device: its search state and its cache."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from t5x_lite.base.errors import ConstraintError
from t5x_lite.constraints.base import Cursor
from t5x_lite.engine import slots
from t5x_lite.engine.compiler import Compiler
from t5x_lite.engine.model import Model
from t5x_lite.engine.plans import Decode, Outcome
from t5x_lite.engine.programs import Progress, Slots
from t5x_lite.engine.request import Failed, Finished, Output, Request, Tokens
from t5x_lite.engine.rows import Arrays, Row, copy_in
from t5x_lite.search import grammar
from t5x_lite.search.state import Hypotheses


class _Dispatch(NamedTuple):
    slots: dict[Request, int]
    progress: Progress


class Pool:
    def __init__(self, model: Model, compiler: Compiler) -> None:
        self._model, self._compiler = model, compiler
        self._held: tuple[Arrays, Slots] | None = None
        self._ahead: _Dispatch | None = None
        self._rows: dict[Request, Row] = {}
        """A request that has no slot yet stays in the arrays that it came with."""
        self._grammars: dict[Request, int] = {}
        self._streamed: dict[Request, int] = {}

    @property
    def entries(self) -> int:
        return self._held[0].shape.entries if self._held else 0

    def decode(self, plan: Decode) -> Outcome:
        self._rows |= plan.staged
        self.keep(plan.requests)
        ahead, self._ahead = self._ahead, None
        if ahead is None or self._rows.keys().isdisjoint(ahead.slots):
            ahead = self._dispatch(plan)
        following = self._dispatch(plan) if self._model.backend.tuning.runs_ahead else None
        try:
            progress = ahead.progress if following is None else jax.device_get(ahead.progress)
        except Exception:
            self._held = None
            raise
        self._ahead, stats = following, self._model.stats
        stats.draft_tokens += int(progress.counts.guessed)
        stats.accepted_draft_tokens += int(progress.counts.accepted)
        stepped = {request: at for request, at in ahead.slots.items() if request in self._rows}
        return Outcome(
            steps=int(progress.counts.steps),
            generated={r: int(progress.position[at]) - len(r.prompt) for r, at in stepped.items()},
            events=list(self._events(stepped, progress)),
        )

    def _dispatch(self, plan: Decode) -> _Dispatch:
        model, runs_ahead = self._model, self._model.backend.tuning.runs_ahead
        held, self._held = self._held, None  # A failure may consume its arrays.
        with self._compiler.using(slots.program_for(plan)) as (program, decode):
            if held is None or held[0].shape != program.shape:
                held = model.new_pool(program), slots.empty(program.shape)
            elif runs_ahead:  # The device may not have read these yet.
                held = held[0], jax.tree.map(np.copy, held[1])
            arrays, known = held
            requests = self._insert(arrays, known)
            limits = np.int32(plan.max_steps), np.int32(plan.until_ended)
            carried = arrays.inputs, arrays.outputs, arrays.state
            arrays.outputs, arrays.state, progress = decode(
                model.params, *carried, known, model.rules(program, requests), *limits
            )
            if not runs_ahead:  # So that a stand-in's time is counted.
                progress = jax.device_get(progress)
        self._held = held
        return _Dispatch({request: at for at, request in enumerate(requests) if request}, progress)

    def keep(self, requests: Sequence[Request]) -> None:
        """Forgets all others."""
        self._rows = {request: self._rows[request] for request in requests}
        for request in self._grammars.keys() - self._rows.keys():
            grammar.close_run(self._grammars.pop(request))
        self._streamed = {r: count for r, count in self._streamed.items() if r in self._rows}

    def _insert(self, arrays: Arrays, known: Slots) -> list[Request | None]:
        """Gives the free slots to requests that have none. Returns each slot's request."""
        inside = {row.slot: r for r, row in self._rows.items() if row.arrays is arrays}
        outside = [r for r, row in self._rows.items() if row.arrays is not arrays]
        free = [slot for slot in range(arrays.shape.slots) if slot not in inside]
        arrivals = dict(zip(free, outside, strict=False))
        moves = [(self._rows[request], slot) for slot, request in arrivals.items()]
        copy_in(self._model.backend, arrays, moves, ("inputs", "outputs", "state"))
        known.input_length[free], known.is_new[:] = 0, False  # type: ignore[index]
        for slot, request in arrivals.items():
            is_new = self._rows[request].arrays.state is None
            slots.fill(known, slot, request, self._guide_options(request), is_new=is_new)
            self._rows[request] = Row(arrays, slot)
        return list(map((inside | arrivals).get, range(arrays.shape.slots)))

    def _guide_options(self, request: Request) -> dict[str, int]:
        if not isinstance(request.guide, Cursor):
            return {} if request.guide is None else {"first_node": 0}
        if request not in self._grammars:
            cuts, stats = bool(request.options.keys() & {"top_k", "top_p"}), self._model.stats
            self._grammars[request] = grammar.open_run(
                request.guide, stats, mask_first=cuts, seconds=request.grammar_seconds
            )
        return {"grammar": self._grammars[request]}

    def _events(
        self, stepped: Mapping[Request, int], progress: Progress
    ) -> Iterator[Tokens | Finished | Failed]:
        for request, slot in stepped.items():
            sent, settled = self._streamed.get(request, len(request.prompt)), progress.settled[slot]
            if request in self._grammars and grammar.is_over_time(self._grammars[request]):
                message = f"The constraint took over {request.grammar_seconds:g} s. Simplify it."
                yield Failed(request, ConstraintError(message))
            elif not progress.running[slot]:
                yield Finished(request, _outputs(progress.results, slot, len(request.prompt)))
            elif request.streaming and settled > sent:
                self._streamed[request] = int(settled)
                yield Tokens(request, progress.leading_tokens[slot, sent:settled].tolist())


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
