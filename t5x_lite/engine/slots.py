"""Turns the requests in a batch's slots into the arguments of its search."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from t5x_lite.constraints.base import Automaton
from t5x_lite.engine.compiler import Program
from t5x_lite.engine.limits import Shape
from t5x_lite.engine.plans import Decode
from t5x_lite.engine.programs import Slots
from t5x_lite.engine.request import Kind, Request
from t5x_lite.engine.rows import padded_rows
from t5x_lite.search import automata, terms
from t5x_lite.search.base import Rules
from t5x_lite.search.state import OPTION_SPECS, Options

VOCABULARY_WIDE = {"temperature", "automata", "grammar", "repetition", "biases", "one_word"}
"""The features whose rules pass over the whole vocabulary at each step."""


def program_for(plan: Decode) -> Program:
    """It has the rules of the whole batch, since dropping one would compile again."""
    requests = plan.requests
    features = plan.batch.features if plan.batch else requests[0].features
    size = automata.table_size(_automata(requests)) if "automata" in features else 0
    required = terms.num_nodes(r.required for r in requests) if plan.kind.required_forms else 0
    biases = [request.biases for request in requests]
    biased = (terms.num_nodes(biases), terms.num_tokens(biases)) if "biases" in features else (0, 0)
    return Program("decode", plan.kind, plan.shape, size, features, (required, *biased))


def rules_of(program: Program, requests: Sequence[Request | None]) -> Rules:
    used, (rows, width, _) = program.features, program.shape
    drafts = (() if request is None else request.draft for request in requests)
    flags = ("repetition", "grammar", "forced_end", "renormalise", "one_word")
    required_nodes, bias_nodes, bias_tokens = program.term_tables
    biases = tuple(None if request is None else request.biases for request in requests)
    required = tuple(None if request is None else request.required for request in requests)
    assert isinstance(program.kind, Kind)
    forms = program.kind.required_forms
    return Rules(
        automata=automata.for_rows(_automata(requests), program.size) if program.size else None,
        biases=terms.biases_for(biases, bias_nodes, bias_tokens) if bias_nodes else None,
        required=terms.requirements_for(required, required_nodes, forms) if forms else None,
        drafts=padded_rows(drafts, rows, width, -1) if "drafts" in used else None,  # type: ignore[arg-type]
        **{name: name in used for name in flags},  # type: ignore[arg-type]
    )


def _automata(requests: Iterable[Request | None]) -> list[Automaton | None]:
    guides = (None if request is None else request.guide for request in requests)
    return [guide if isinstance(guide, Automaton) else None for guide in guides]


def empty(shape: Shape) -> Slots:
    """NumPy arrays, for `fill`."""
    rows = shape.slots
    columns: Any = {
        name: np.full((rows, *row_shape), off, dtype)
        for name, (off, row_shape, dtype) in OPTION_SPECS.items()
    }
    lengths, is_new, tokens = (
        np.zeros(rows, np.int32),
        np.zeros(rows, bool),
        np.zeros((rows, shape.capacity), np.int32),
    )
    return Slots(lengths, is_new, Options(**columns), tokens)  # type: ignore[arg-type]


def fill(slots: Any, slot: int, request: Request, more: Mapping[str, int], *, is_new: bool) -> None:
    slots.input_length[slot], slots.is_new[slot] = len(request.input), is_new
    options = {**request.options, **more}
    for name, (off, _, _) in OPTION_SPECS.items():
        getattr(slots.options, name)[slot] = options.get(name, off)
    slots.decoder_inputs[slot, : 1 + len(request.prompt)] = request.start_token, *request.prompt
