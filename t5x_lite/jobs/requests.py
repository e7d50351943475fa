"""Turns a job's rows and gin bindings into the engine's requests, and their outputs into arrays."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import jax
import numpy as np

from t5x_lite import decoding
from t5x_lite.base.encoder_input import EncoderInput
from t5x_lite.base.errors import InputError
from t5x_lite.data.batches import PROMPT_FEATURE, Rows
from t5x_lite.decoding.arguments import Arguments, beam_setup, sampling_setup
from t5x_lite.decoding.constrained import BatchConstraint
from t5x_lite.decoding.functions import best_last, model_processors
from t5x_lite.engine.request import Output, Request, ScoreRequest, SearchRequest
from t5x_lite.jobs.bindings import bound_in_scope
from t5x_lite.models.encoder_decoder import EncoderDecoderModel, check_batch, decode_keywords
from t5x_lite.text.steering import with_constraint, with_terms

Outputs = tuple[np.ndarray, dict[str, np.ndarray]]
Run = Callable[[Sequence[Request]], list[list[Output]]]

_SETUPS: dict[Any, Any] = {
    decoding.beam_search: beam_setup,
    decoding.temperature_sample: sampling_setup,
}


@dataclasses.dataclass(frozen=True)
class BoundSearch:
    """A model's built-in search, with the arguments that gin gives to it and to the model."""

    model: EncoderDecoderModel
    function: Callable[..., Any]
    search_keywords: dict[str, Any]
    predict_keywords: dict[str, Any]

    @classmethod
    def of(cls, model: EncoderDecoderModel) -> Self | None:
        """None if only `predict_batch_with_aux` can run it, as with a model of the user's own."""
        search: Any = model.decode_fn
        fixed: dict[str, Any] = {}
        while isinstance(search, functools.partial):
            search, fixed = search.func, search.keywords | fixed
        is_ours = type(model).__module__ == EncoderDecoderModel.__module__
        if not is_ours or inspect.unwrap(search) not in _SETUPS or jax.process_count() > 1:
            return None
        own = bound_in_scope(search, EncoderDecoderModel, "decode_fn")
        predict = bound_in_scope(type(model).predict_batch_with_aux)
        if own is None or predict is None:
            return None
        keywords = own | fixed | dict(predict.get("decoder_params") or {})
        if keywords.get("state_callback_fn") or keywords.get("logit_callback_fn"):
            return None
        return cls(model, inspect.unwrap(search), own | fixed, predict)

    def predict(self, rows: Rows, key: jax.Array, run: Run) -> Outputs:
        """Gives what `predict_batch_with_aux` would."""
        given, width, requests = self.requests(rows, key)
        shape = len(requests), requests[0].lanes
        tokens, scores = np.zeros((*shape, given.width), np.int32), np.full(shape, -np.inf, "f")
        lengths, reasons = np.zeros((2, *shape), np.int32)
        for row, outputs in enumerate(run(requests)):
            for lane, output in enumerate(outputs):
                whole = [*requests[row].prompt, *output.tokens]
                tokens[row, lane, : len(whole)], lengths[row, lane] = whole, len(whole)
                scores[row, lane], reasons[row, lane] = output.score, output.reason
        order = reasons, given.constraint is not None, self.model.network.special_tokens.padding
        tokens, scores = jax.device_get(best_last(tokens[..., :width], lengths, scores, *order))
        kept = slice(None) if self._returns_all else -1
        return tokens[:, kept], {"scores": scores[:, kept]}

    def requests(self, rows: Rows, key: jax.Array) -> tuple[Arguments, int, list[SearchRequest]]:
        """Also returns the search's arguments, and the width of its result."""
        model, network, given = self.model, self.model.network, self._arguments(rows, key)
        vocabulary, vocab_size = (
            given.vocabulary or model.output_vocabulary,
            network.config.vocab_size,
        )
        kind, *batched, width = _SETUPS[self.function](given)
        (options, processors), inputs = jax.device_get(batched), np.asarray(given.inputs)
        samples = not kind.beams and (processors or kind.lanes > 1)
        if given.terms and given.terms.required and (samples or given.constraint):
            other = "sampling" if samples else "a constraint"
            raise InputError(f"Required terms and {other} do not go together. Leave one out.")
        if not self._returns_all:  # The other hypotheses need not be searched for.
            options = dataclasses.replace(options, num_results=np.ones_like(options.num_results))
        shared, requests = model_processors(network.banned_ids, given, vocab_size), []
        for row, source in enumerate(_encoder_inputs(model, rows)):
            request = SearchRequest(
                input=source,
                start_token=int(inputs[row, 0]),
                prompt=tuple(inputs[row, 1 : options.prompt_length[row] + 1].tolist()),
                kind=kind,
                options=options.row(row),
                processors=(*(each.row(row) for each in processors), *shared),
            )
            if given.constraint:
                bound = BatchConstraint(given.constraint, vocabulary, vocab_size)
                start = bound.start(bool(request.prompt), request.max_new_tokens)
                request = with_constraint(request, given.constraint, start, given.terms)
            requests.append(with_terms(request, given.terms, (), vocabulary, vocab_size))
        return given, width, requests

    @property
    def _returns_all(self) -> bool:
        bound = self.predict_keywords.get("return_all_decodes")
        return self.model.default_decoder_params.return_all_decodes if bound is None else bound

    def _arguments(self, rows: Rows, key: jax.Array) -> Arguments:
        bound, prompts = (
            self.predict_keywords,
            rows.get(PROMPT_FEATURE, rows["decoder_input_tokens"]),
        )
        check_batch(self.model, {**rows, "decoder_input_tokens": prompts})
        _, keywords = decode_keywords(
            self.model,
            prompts,
            key,
            bound.get("decoder_params"),
            bound.get("num_decodes"),
            PROMPT_FEATURE in rows or bound.get("prompt_with_targets", False),
        )
        keywords = self.search_keywords | keywords | {"cache": None, "tokens_to_logits": None}
        call = inspect.signature(self.function).bind(**keywords)
        call.apply_defaults()
        return Arguments(call.arguments)


def score(model: EncoderDecoderModel, rows: Rows, run: Run) -> np.ndarray:
    """Gives what `score_batch` would."""
    check_batch(model, rows, scoring=True)
    weights, starts = rows["decoder_loss_weights"], rows["decoder_input_tokens"][:, 0].tolist()
    targets = _cut(rows["decoder_target_tokens"], weights != 0)
    requests = [
        ScoreRequest(input=source, start_token=start, prompt=target)
        for source, start, target in zip(_encoder_inputs(model, rows), starts, targets, strict=True)
    ]
    found = zip(run(requests), weights, strict=True)
    return np.array([row[: len(output.tokens)] @ output.log_probs for (output,), row in found], "f")


def used_lengths(used: np.ndarray) -> np.ndarray:
    """Each row's length, up to its last True."""
    return (used * np.arange(1, used.shape[1] + 1)).max(axis=1)


def _encoder_inputs(model: EncoderDecoderModel, rows: Rows) -> list[EncoderInput]:
    tokens = rows["encoder_input_tokens"]
    return list(
        map(EncoderInput.of_ids, _cut(tokens, tokens != model.network.special_tokens.padding))
    )


def _cut(tokens: np.ndarray, used: np.ndarray) -> list[tuple[int, ...]]:
    lengths = used_lengths(used)
    return [tuple(row[: max(n, 1)].tolist()) for row, n in zip(tokens, lengths, strict=True)]
