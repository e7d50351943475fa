"""One batch's slots on the device: its search state and its cache."""

from collections.abc import Iterator, Mapping, Sequence

import jax
import numpy as np

from t5x_lite.constraints.base import Cursor
from t5x_lite.engine import slots
from t5x_lite.engine.compiler import Compiler, Program
from t5x_lite.engine.model import Model
from t5x_lite.engine.plans import Decode, Outcome
from t5x_lite.engine.programs import Progress, Slots
from t5x_lite.engine.request import Finished, Output, Request, Tokens
from t5x_lite.engine.rows import Arrays, Row, copy_in
from t5x_lite.search import grammar
from t5x_lite.search.state import Hypotheses


class Pool:
    def __init__(self, model: Model, compiler: Compiler) -> None:
        self._model, self._compiler = model, compiler
        self.wanted: Program | None = None
        self._held: tuple[Arrays, Slots] | None = None
        self._rows: dict[Request, Row] = {}
        """A request that has no slot yet stays in the arrays that it came with."""
        self._grammars: dict[Request, int] = {}
        self._streamed: dict[Request, int] = {}

    def decode(self, plan: Decode) -> Outcome:
        model = self._model
        self._rows |= plan.staged
        self.keep(plan.requests)
        self.wanted = slots.program_for(plan, self.wanted)
        held, self._held = self._held, None  # A failure may consume its arrays.
        with self._compiler.using(self.wanted) as (program, decode):
            if held is None or held[0].shape != program.shape:
                held = model.new_pool(program), slots.empty(program.shape)
            arrays, known = held
            requests = self._insert(arrays, known)
            limits = np.int32(plan.max_steps), np.int32(plan.until_ended)
            carried = arrays.inputs, arrays.outputs, arrays.state
            arrays.outputs, arrays.state, progress = decode(
                model.params, *carried, known, model.rules(program, requests), *limits
            )
            progress, self._held = jax.device_get(progress), held
        model.stats.draft_tokens += int(progress.counts.guessed)
        model.stats.accepted_draft_tokens += int(progress.counts.accepted)
        stepped = {request: slot for slot, request in enumerate(requests) if request}
        return Outcome(
            steps=int(progress.counts.steps),
            generated={r: int(progress.position[at]) - len(r.prompt) for r, at in stepped.items()},
            events=list(self._events(stepped, progress)),
        )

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
            self._grammars[request] = grammar.open_run(request.guide, stats, mask_first=cuts)
        return {"grammar": self._grammars[request]}

    def _events(
        self, stepped: Mapping[Request, int], progress: Progress
    ) -> Iterator[Tokens | Finished]:
        for request, slot in stepped.items():
            sent, settled = self._streamed.get(request, len(request.prompt)), progress.settled[slot]
            if not progress.running[slot]:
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
        )
        for lane, length in enumerate(row.length)
        if row.score[lane] > -np.inf
    ]
