"""Has the engine run the built-in searches, and the scoring, of T5X's array interface."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from t5x_lite import decoding
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.constraints.base import has_spellings
from t5x_lite.constraints.terms import Terms
from t5x_lite.data.batches import Rows
from t5x_lite.decoding.callbacks import Delegate
from t5x_lite.decoding.constrained import BatchConstraint
from t5x_lite.engine.connections import run
from t5x_lite.engine.request import SCORING, Ids, Kind, Request
from t5x_lite.engine.thread import EngineThread
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.search.base import Search
from t5x_lite.search.beam import BeamSearch
from t5x_lite.search.state import OPTION_SPECS, Hypotheses, Options
from t5x_lite.text.steering import guide_of, steered


def can_delegate(model: EncoderDecoderModel) -> bool:
    """Whether the model and its search are the built-in ones, however gin has wrapped them."""
    search: Any = inspect.unwrap(model.decode_fn)
    while isinstance(search, functools.partial):
        search = inspect.unwrap(search.func)
    is_plain = type(model).__module__ == EncoderDecoderModel.__module__
    built_in = search in (decoding.beam_search, decoding.temperature_sample)
    return is_plain and built_in and jax.process_count() == 1


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineDelegate(Delegate):
    engine: EngineThread
    on_finished: Callable[[Request], object]

    def search(
        self,
        search: Search,
        options: Options,
        inputs: Any,
        constraint: BatchConstraint | None,
        terms: Terms | None,
    ) -> Hypotheses:
        inputs, columns = np.asarray(inputs), jax.device_get(vars(options))
        if self.best_only:  # The others need not be searched for.
            columns["num_results"] = np.ones_like(columns["num_results"])
        beams = isinstance(search, BeamSearch)
        kind = Kind(beams, search.num_lanes, getattr(search, "rescale_log_probs", True))
        unused = {"temperature": "random", "top_k": "top_k", "top_p": "top_p"}
        used = {
            name: column
            for name, column in columns.items()
            if np.any(column != OPTION_SPECS[name][0])
            and getattr(search, unused.get(name, ""), True)
        }
        requests = []
        for row, source in enumerate(_unpadded(self.encoder_tokens, self.module.special_tokens)):
            length = columns["prompt_length"][row]
            start, *prompt = inputs[row, : length + 1].tolist()
            steps = max(int(columns["max_length"][row] - length), 0)
            guide = None
            if constraint:
                place = constraint.place(bool(prompt), max(steps, 1))
                guide = guide_of(
                    constraint.constraint, place, terms, num_beams=constraint.num_beams
                )
            own = {name: column[row] for name, column in used.items()}
            own_kind = kind._replace(merges=beams and has_spellings(guide))
            request = Request(source, start, tuple(prompt), own_kind, steps, own, guide)
            vocab_size = self.module.config.vocab_size
            requests.append(steered(request, terms, (), self.vocabulary, vocab_size))
        shape = len(requests), search.num_lanes
        tokens, scores = np.zeros((*shape, inputs.shape[1]), np.int32), np.full(shape, -np.inf, "f")
        lengths, reasons = np.zeros((2, *shape), np.int32)
        for row, outputs in enumerate(run(self.engine, requests, self.on_finished).values()):
            for lane, output in enumerate(outputs):
                whole = [*requests[row].prompt, *output.tokens]
                tokens[row, lane, : len(whole)], lengths[row, lane] = whole, len(whole)
                scores[row, lane], reasons[row, lane] = output.score, output.reason
        return Hypotheses(tokens, None, lengths, scores, reasons, None, None)  # type: ignore[arg-type]

    def score(self, rows: Rows) -> np.ndarray:
        """As `score_batch`."""
        weights = rows["decoder_loss_weights"]
        sources = _unpadded(rows["encoder_input_tokens"], self.module.special_tokens)
        starts = rows["decoder_input_tokens"][:, 0].tolist()
        targets = _cut(rows["decoder_target_tokens"], weights != 0)
        requests = [Request(*each, SCORING) for each in zip(sources, starts, targets, strict=True)]
        found = zip(run(self.engine, requests, self.on_finished).values(), weights, strict=True)
        return np.array([row[: len(out.tokens)] @ out.log_probs for (out,), row in found], "f")


def _unpadded(tokens: Any, special: SpecialTokens) -> list[Ids]:
    return _cut(np.asarray(tokens), np.asarray(tokens) != special.padding)


def _cut(tokens: np.ndarray, used: np.ndarray) -> list[Ids]:
    lengths = used_lengths(used)
    return [tuple(row[: max(n, 1)].tolist()) for row, n in zip(tokens, lengths, strict=True)]


def used_lengths(used: np.ndarray) -> np.ndarray:
    """Up to each row's last True."""
    return (used * np.arange(1, used.shape[1] + 1)).max(axis=1)
