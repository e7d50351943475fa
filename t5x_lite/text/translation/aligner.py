"""Asks the engine for the alignment of an output with its input."""

import itertools
import math
from typing import NamedTuple

import numpy as np

from t5x_lite.base.encoder_input import EncoderInput
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.request import AlignRequest, Ids, Request
from t5x_lite.network.config import ModelConfig
from t5x_lite.text.results import LinkedWords, Word
from t5x_lite.text.rounds import Job
from t5x_lite.text.translation import heads
from t5x_lite.text.translation.alignment import Alignment, Side
from t5x_lite.text.translation.languages import own_code
from t5x_lite.text.translation.offsets import Spans, overlaps, token_spans
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.languages import Framing


class Pair(NamedTuple):
    """An input and an output, each as text and as the ids that the model had."""

    request: Request
    """Any request for the input."""
    prefix: str
    source: str
    output: str
    output_ids: Ids
    output_vocabulary: Vocabulary


class Aligner:
    """One model's alignment heads, which are chosen when they are first needed."""

    def __init__(self, vocabulary: Vocabulary, config: ModelConfig, limits: Limits) -> None:
        self._vocabulary, self._config, self._limits = vocabulary, config, limits
        self._heads: tuple[heads.Head, ...] = ()

    def choose_heads(self) -> Job[tuple[heads.Head, ...]]:
        """Callers run this before many alignments, so that not each of those runs the probes."""
        if not self._heads:
            layers, count = self._config.num_decoder_layers, self._config.num_heads
            every = tuple(itertools.product(range(layers), range(count)))
            pairs = [self._probe(*texts) for texts in heads.PROBES]
            requests = [self._request(pair, every, scores=False) for pair in pairs]
            found = yield requests
            weights = (found[request][0].weights for request in requests)
            probes = ((each, *self._sides(p)) for each, p in zip(weights, pairs, strict=True))
            self._heads = heads.best_heads(every, probes)  # type: ignore[arg-type]
        return self._heads

    def align(self, pair: Pair, *, scores: bool = False) -> Job[tuple[Alignment, list[float]]]:
        """With `scores`, it also returns the log-probability of each of the output's ids."""
        chosen = yield from self.choose_heads()
        request = self._request(pair, heads.positions(chosen), scores=scores)
        (output,) = (yield [request])[request]
        assert output.weights is not None
        return Alignment(
            *self._sides(pair), heads.mean_weights(chosen, output.weights)
        ), output.log_probs

    def words(self, pair: Pair) -> Job[list[Word]]:
        alignment, log_probs = yield from self.align(pair, scores=True)
        return LinkedWords(words_of(alignment, log_probs, alignment.source.words), pair.source)

    def _request(
        self, pair: Pair, wanted: tuple[tuple[int, int], ...], *, scores: bool
    ) -> AlignRequest:
        return AlignRequest(
            input=pair.request.input,
            start_token=pair.request.start_token,
            prompt=(*self._without_end(pair.output_ids), self._vocabulary.eos_id),
            heads=wanted,
            scores=scores,
        )

    def _sides(self, pair: Pair) -> tuple[Side, Side]:
        ids = pair.request.input.read().tolist()
        spans = token_spans(pair.prefix + pair.source, ids, self._vocabulary.source)
        output_ids = self._without_end(pair.output_ids)
        written = token_spans(pair.output, output_ids, pair.output_vocabulary)
        return Side.of(pair.source, spans - len(pair.prefix)), Side.of(pair.output, written)

    def _without_end(self, ids: Ids) -> Ids:
        return ids[:-1] if ids[-1:] == (self._vocabulary.eos_id,) else ids

    def _probe(self, source: str, output: str) -> Pair:
        vocabulary, framing = self._vocabulary, self._english_framing()
        ids = (*framing.before_input, *vocabulary.source.encode(source), *framing.after_input)
        encoded = EncoderInput.of_ids(ids[: self._limits.max_input_tokens])
        output_ids = (*framing.forced_first, *vocabulary.encode(output))
        request = Request(input=encoded, start_token=framing.start)
        return Pair(
            request, "", source, output, output_ids[: self._limits.max_length - 1], vocabulary
        )

    def _english_framing(self) -> Framing:
        languages = self._vocabulary.source.languages
        english = own_code("en", languages)
        code = english if english in languages.codes else next(iter(languages.codes), None)
        return self._vocabulary.framing(code if languages.source_place else None, code)


def words_of(alignment: Alignment, log_probs: list[float], origins: Spans) -> list[Word]:
    """Lists the output's words. `origins` has each input word's offsets in the caller's text."""
    output = alignment.output
    totals = overlaps(output.words, output.tokens) @ np.array(log_probs[: len(output.tokens)])
    places = origins.tolist()
    return [
        Word(
            text, math.exp(total), *((places[at[0]][0], places[at[-1]][1]) if at else (None, None))
        )
        for text, total, at in zip(output.texts(), totals.tolist(), alignment.links, strict=True)
    ]
