"""Turns one input and its options into the engine's requests, and their outputs into a `Result`."""

import dataclasses
import math
import secrets
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from t5x_lite.base import buckets
from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.constraints.base import Automaton, Cursor, Start
from t5x_lite.constraints.runtime.healing import healing_automaton
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.request import SCORING, Kind, Output, Request
from t5x_lite.search.state import Reason, best_first
from t5x_lite.search.stops import LEADING_SPACE, stop_table, tail_of
from t5x_lite.text.options import GenerateOptions, is_listed
from t5x_lite.text.prompts import Prompt
from t5x_lite.text.results import Result
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.detokeniser import Detokeniser

TextOrIds = str | Sequence[int]

DEFAULT_NEW_TOKENS = 256
# Samples in one request share their prompt's cache, but each attends over all their entries.
_SAMPLES_PER_REQUEST = 4


def is_one_item(value: Any) -> bool:
    """A string, or a flat list of ids."""
    if isinstance(value, str):
        return True
    if not is_listed(value) or len(value) == 0:
        return False
    first = next(iter(value))
    return isinstance(first, Integral) or getattr(first, "shape", None) == ()


@dataclasses.dataclass
class Task:
    requests: list[Request]
    start: Start
    num_results: int
    truncated: bool

    def detokeniser(self) -> Detokeniser:
        start = self.start
        skip = len(start.pending.encode())
        return Detokeniser(start.vocabulary.token_bytes, skip=skip, drops_space=start.drops_space)

    def result(self, found: Mapping[Request, list[Output]]) -> Result:
        outputs = [each for request in self.requests for each in found[request]][: self.num_results]
        scores, reasons = np.array([(each.score, each.reason) for each in outputs]).T
        order = best_first(scores, reasons, self.requests[0].options["finished_first"])
        return self._as_result(outputs[order[0]], [self._as_result(outputs[i], []) for i in order])

    def _as_result(self, output: Output, hypotheses: list[Result]) -> Result:
        pieces = self.detokeniser().add(output.tokens, final=True)
        completion = "".join(pieces)
        return Result(
            text=self.start.prompt + completion,
            completion=completion,
            tokens=output.tokens,
            token_log_probs=output.log_probs,
            log_prob=math.fsum(output.log_probs),
            score=output.score,
            finish_reason=Reason(output.reason).name.lower(),
            truncated=self.truncated,
            forced_close=output.forced_close,
            hypotheses=hypotheses,
        )._with_pieces(pieces)


@dataclasses.dataclass(frozen=True)
class TaskMaker:
    """Its errors read on from "Input 3 "."""

    vocabulary: Vocabulary
    vocab_size: int
    limits: Limits

    def task(self, source: TextOrIds, prompt: TextOrIds | None, options: GenerateOptions) -> Task:
        ids, truncated = self.input_ids(source, truncate=options.truncate)
        vocabulary = self.vocabulary
        if options.constraint is not None:
            vocabulary = vocabulary.with_spare_characters(self.vocab_size)
        prefix = self._prompt(prompt, vocabulary)
        new_tokens = self._new_tokens(len(prefix.ids), options)
        if options.heal_prompt:
            prefix = prefix.healed(vocabulary)
        start = Start(
            vocabulary,
            self.vocab_size,
            prefix.text,
            options.constrain_prompt,
            new_tokens + prefix.held_back,
            prefix.pending,
        )
        guide = _guide(start, options)
        row = _search_options(start, prefix, options)
        if options.num_beams > 1:
            kind, count = Kind(beams=True, lanes=options.num_beams), 1
        else:
            lanes = min(buckets.power_of_two(options.num_return_sequences), _SAMPLES_PER_REQUEST)
            kind = Kind(beams=False, lanes=lanes)
            count = math.ceil(options.num_return_sequences / lanes)
        rows = [{**row, "first_sample": index * kind.lanes} for index in range(count)]
        first, steps = vocabulary.special_tokens.start, start.max_new_tokens
        requests = [Request(ids, first, prefix.ids, kind, steps, each, guide) for each in rows]
        return Task(requests, start, options.num_return_sequences, truncated)

    def input_ids(self, source: TextOrIds, *, truncate: bool) -> tuple[tuple[int, ...], bool]:
        """The ids, and whether they were cut. Text gets an EOS; ids are used as they are."""
        ids, limit = self._ended_ids(source, "is"), self.limits.max_input_tokens
        if len(ids) <= limit:
            return ids, False
        if not truncate:
            raise InputError(
                f"has {len(ids):,} tokens; the limit is {limit:,}. "
                f"Raise {named('max_input_tokens')}, or pass {named('truncate', True)}."
            )
        ending = ids[-1:] if ids[-1] == self.vocabulary.eos_id else ()
        return ids[: limit - len(ending)] + ending, True

    def scoring(self, source: TextOrIds, target: TextOrIds, *, truncate: bool) -> Request:
        given, _ = self.input_ids(source, truncate=truncate)
        ids = self._ended_ids(target, "has a target that is")
        if len(ids) > self.limits.max_length:
            raise InputError(
                f"has a target of {len(ids):,} tokens; the limit is {self.limits.max_length:,}. "
                f"Raise {named('max_length')}."
            )
        return Request(given, self.vocabulary.special_tokens.start, ids, SCORING)

    def _ended_ids(self, item: TextOrIds, subject: str) -> tuple[int, ...]:
        ids = self._ids(item, self.vocabulary, subject)
        if isinstance(item, str):
            return (*ids, self.vocabulary.eos_id)
        if not ids:
            raise InputError(f"{subject} an empty list of ids. Give at least EOS, or a string.")
        return ids

    def _ids(self, item: Any, vocabulary: Vocabulary, subject: str) -> tuple[int, ...]:
        if isinstance(item, str):
            try:
                return tuple(vocabulary.encode(item))
            except InputError as error:
                raise InputError(f"{subject} not valid text. {error}") from None
        ids = item.tolist() if hasattr(item, "tolist") else item
        if not is_listed(ids) or not all(isinstance(token, Integral) for token in ids):
            raise InputError(f"{subject} {item!r:.40}. Give a string, or a list of token ids.")
        for token in ids:
            if not 0 <= token < self.vocab_size:
                raise InputError(
                    f"{subject} a list with the id {token}; this model's ids run from 0 to "
                    f"{self.vocab_size - 1}."
                )
        return tuple(map(int, ids))

    def _prompt(self, prompt: TextOrIds | None, vocabulary: Vocabulary) -> Prompt:
        given = self._ids("" if prompt is None else prompt, vocabulary, "has a prompt that is")
        ids = tuple(token for token in given if token != vocabulary.eos_id)
        return Prompt(prompt if isinstance(prompt, str) else vocabulary.decode(ids), ids)

    def _new_tokens(self, prompt_length: int, options: GenerateOptions) -> int:
        room = self.limits.max_length - prompt_length
        needed = options.max_new_tokens or max(options.min_new_tokens, 1)
        if needed > room:
            raise InputError(
                f"has a prompt of {prompt_length:,} tokens and asks for {needed:,} more; the limit "
                f"on both together is {self.limits.max_length:,}. Raise {named('max_length')}."
            )
        return options.max_new_tokens or min(max(DEFAULT_NEW_TOKENS, needed), room)


def _guide(start: Start, options: GenerateOptions) -> Automaton | Cursor | None:
    if options.constraint is None:
        return healing_automaton(start.vocabulary, start.pending) if start.pending else None
    try:
        return options.constraint.start(start)
    except InputError as error:
        raise type(error)(f"cannot meet its constraint. {error}") from None


def _search_options(start: Start, prompt: Prompt, options: GenerateOptions) -> dict[str, Any]:
    """An option that is off is left out, so that the step is compiled without it."""
    length = len(prompt.ids)
    row: dict[str, Any] = {
        "prompt_length": length,
        "max_length": length + start.max_new_tokens,
        "horizon": length + start.max_new_tokens,
        "num_ids": start.vocabulary.vocab_size,
        "alpha": options.alpha,
        "early_stopping": options.early_stopping,
        "num_results": options.num_return_sequences,
        "finished_first": options.constraint is not None,
    }
    if options.min_new_tokens:
        row["min_length"] = length + prompt.held_back + options.min_new_tokens
    if options.temperature > 0:
        seed = secrets.randbits(64) if options.seed is None else int(options.seed)
        row |= {"temperature": options.temperature, "key": divmod(seed, 2**32)}
    for name, off in (
        ("top_k", 0),
        ("top_p", 1),
        ("repetition_penalty", 1),
        ("no_repeat_ngram_size", 0),
    ):
        if getattr(options, name) not in (None, off):
            row[name] = getattr(options, name)
    if options.stop:
        given = prompt.text
        if start.vocabulary.adds_leading_space:  # The next token brings the space again.
            given = given.removesuffix(prompt.pending.lstrip()).rstrip(" ")
        row |= {
            "stops": stop_table(options.stop),
            "prompt_tail": tail_of(given.encode()),
            "unseen_bytes": LEADING_SPACE if start.drops_space else len(prompt.pending.encode()),
        }
    return row
