"""Turns one input and its options into the engine's requests, and their outputs into a `Result`."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np

from t5x_lite.base.encoder_input import EncoderInput
from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.base.prefixes import lacks_prefix
from t5x_lite.constraints.base import Start
from t5x_lite.constraints.json_schema import JsonSchema
from t5x_lite.constraints.runtime.healing import healing_automaton
from t5x_lite.constraints.runtime.term_tables import Required
from t5x_lite.constraints.span import Span
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.request import Ids, Output, Request, ScoreRequest, SearchRequest
from t5x_lite.network.config import ModelConfig
from t5x_lite.search.drafts import DRAFT_LENGTHS, DraftProposer
from t5x_lite.search.processors.automaton import TokenAutomaton
from t5x_lite.search.processors.small_letters import SmallLetters
from t5x_lite.search.state import Reason, best_first
from t5x_lite.speech.audio import Audio
from t5x_lite.text.copying import Rewriting, rewritten
from t5x_lite.text.model_defaults import ModelDefaults
from t5x_lite.text.options import GenerateOptions, is_listed
from t5x_lite.text.prompts import Prompt
from t5x_lite.text.results import Result
from t5x_lite.text.search_options import (
    for_all_samples,
    processors_of,
    search_kind,
    search_options,
    suppressed,
)
from t5x_lite.text.steering import has_ended_ban, with_constraint, with_terms
from t5x_lite.vocabulary import Vocabulary
from t5x_lite.vocabulary.capitals import Capitaliser, missing_capitals
from t5x_lite.vocabulary.detokeniser import Detokeniser
from t5x_lite.vocabulary.languages import Framing

TextOrIds = str | Sequence[int]

_EMPTY = "an empty list of ids. Give at least EOS, or a string."
# The default limit on new tokens. A translation may take far more tokens than its source.
_USUAL_LIMIT, _LIMIT_PER_INPUT_TOKEN = 256, 3
_LIMIT_PER_JSON_TOKEN = 4  # The shortest JSON has only empty values, and real ones need room.


def is_one_item(value: Any) -> bool:
    """A string, or a flat list of ids."""
    if isinstance(value, str | Audio):
        return True
    if not is_listed(value) or len(value) == 0:
        return False
    first = next(iter(value))
    if isinstance(first, str | bytes):  # NumPy's have the shape of a number.
        return False
    return isinstance(first, Integral) or getattr(first, "shape", None) == ()


@dataclasses.dataclass
class Task:
    requests: list[Any]
    """Its `SearchRequest`s: one, or several if it has many samples."""
    start: Start
    num_results: int
    truncated: bool
    forced: Ids
    """The new tokens that the model's framing gives before the search's."""
    prompt: str
    """As the caller gave it."""
    top: int | None
    unknown: str
    rewriting: Rewriting
    span: Span | None

    def writer(self) -> Callable[..., list[str]]:
        """Returns `write(tokens, log_probs, final=...)`, which gives the next tokens' pieces."""
        start, request = self.start, self.requests[0]
        has_stand_ins = any(isinstance(each, SmallLetters) for each in request.processors)
        capitals = missing_capitals(start.vocabulary) if has_stand_ins else None
        table, skip = (capitals or start.vocabulary).token_bytes, len(start.pending.encode())
        pieces = self.rewriting.restorer(
            Detokeniser(table, skip=skip, drops_space=start.drops_space)
        )
        capitaliser = capitals and Capitaliser(capitals, (request.start_token, *request.prompt)[-1])

        def write(tokens: Sequence[int], log_probs: Sequence[float], *, final: bool) -> list[str]:
            shown = capitaliser.add(tokens, log_probs, final=final) if capitaliser else tokens
            return pieces.add(shown, final=final)

        return write

    def result(self, found: Mapping[Request, list[Output]]) -> Result:
        outputs = [each for request in self.requests for each in found[request]][: self.num_results]
        scores, reasons = np.array([(each.score, each.reason) for each in outputs]).T
        order = best_first(scores, reasons, self.requests[0].options.finished_first)
        return self._as_result(outputs[order[0]], [self._as_result(outputs[i], []) for i in order])

    def _as_result(self, output: Output, hypotheses: list[Result]) -> Result:
        pieces = [""] * len(self.forced) + self.writer()(
            output.tokens, output.log_probs, final=True
        )
        completion = "".join(pieces)
        constrained = self.prompt * self.start.constrain_prompt + completion
        return Result(
            text=self.prompt + completion,
            completion=completion,
            tokens=[*self.forced, *output.tokens],
            token_log_probs=[0.0] * len(self.forced) + output.log_probs,
            log_prob=math.fsum(output.log_probs),
            score=output.score,
            finish_reason=Reason(output.reason).name.lower(),
            truncated=self.truncated,
            forced_close=output.forced_close,
            hypotheses=hypotheses,
            pieces=pieces,
            top_log_probs=self._top_log_probs(output),
            unknown=self.unknown,
            span=self.span.find(constrained.strip()) if self.span else None,
        )

    def _top_log_probs(self, output: Output) -> list[list[tuple[str, float]]] | None:
        if output.top is None:
            return None
        texts = self.start.vocabulary.token_bytes
        steps = [[(token, 0.0)] for token in self.forced] + output.top

        def piece(token: int, at: int) -> str:
            """As in `pieces`, the first has no leading space. Part of a character is escaped."""
            text = texts[token].decode(errors="backslashreplace")
            is_first = at == len(self.forced) and self.start.drops_space
            return text.removeprefix(" ") if is_first else text

        return [
            [(piece(token, at), value) for token, value in step[: self.top]]
            for at, step in enumerate(steps)
        ]


@dataclasses.dataclass(frozen=True)
class TaskMaker:
    """Builds requests. Callers put the input's index before its errors."""

    vocabulary: Vocabulary
    config: ModelConfig
    limits: Limits
    banned_ids: Ids = ()
    """The network's own."""
    grammar_seconds: float | None = None
    most_new_tokens: int = 2**31
    on_made: Callable[[Sequence[Request]], None] = lambda requests: None
    """Called with each input's requests. It may raise, to refuse them."""
    default_prefix: str = ""
    """The prefix of a text whose options give none, unless the text starts with it."""

    def task(
        self,
        source: TextOrIds,
        prompt: TextOrIds | None,
        options: GenerateOptions,
        defaults: ModelDefaults,
        required: Sequence[Required] = (),
    ) -> Task:
        """`required` has more terms than those of the options."""
        framing, vocab_size = self.framing(options), self.config.vocab_size
        typed, span = prompt, options.constraint if isinstance(options.constraint, Span) else None
        if self.default_prefix and options.prefix is None and isinstance(source, str):
            # The prefix is settled first, as rewriting could disguise one that the text has.
            source = source.removeprefix(self.default_prefix)
            options = dataclasses.replace(options, prefix=self.prefix(options, source))
        ids, truncated = self._input_ids(source, framing, options)
        unknown = self.vocabulary.source.unknown_in(source, ids)
        rewriting = rewritten(self.vocabulary, source, prompt, options, has_unknown=bool(unknown))
        if rewriting.source is not source:
            ids, truncated = self._input_ids(rewriting.source, framing, options)
        source, prompt, options = rewriting.source, rewriting.prompt, rewriting.options
        vocabulary = self.vocabulary
        if options.constraint is not None:
            vocabulary = vocabulary.with_spare_characters(vocab_size)
        opening = self._prompt(prompt, vocabulary, framing)
        # As in transformers, the forced tokens belong to the prompt if there is one, or are new.
        forced = () if opening.ids or self.config.reads_audio else framing.forced_first
        given = len(framing.forced_first) + len(opening.ids) - len(forced)
        limit = min(self._new_tokens(len(ids), given, options, defaults), self.most_new_tokens)
        new_tokens = max(limit - len(forced), 1)
        unknown = "".join(dict.fromkeys(unknown + vocabulary.unknown_in(prompt, opening.ids)))
        healed = opening.healed(vocabulary) if options.heal_prompt else opening
        opening = opening if has_ended_ban(healed.pending, options.terms) else healed
        start = Start(
            vocabulary,
            vocab_size,
            opening.text,
            options.constrain_prompt,
            new_tokens + opening.held_back,
            opening.pending,
        )
        prompt_ids = (*framing.forced_first, *opening.ids)
        bans = suppressed(start, options, defaults, banned=self.banned_ids, seen=ids + prompt_ids)
        draft: Any = self._draft(options.draft, source, vocabulary)
        request = SearchRequest(
            input=self.encoder_input(ids),
            start_token=framing.start,
            prompt=prompt_ids,
            kind=search_kind(options, defaults),
            options=search_options(start, options, defaults, length=len(prompt_ids), given=given),
            processors=(bans, *processors_of(start, options, defaults, given=given)),
            proposer=DraftProposer(draft) if draft else None,
        )
        request = self._steered(request, start, options, required, opening)
        requests = for_all_samples(request, options)
        self.on_made(requests)
        return Task(
            requests,
            start,
            num_results=options.num_return_sequences,
            truncated=truncated,
            forced=forced,
            prompt=typed if isinstance(typed, str) else opening.text,
            top=options.top_log_probs,
            unknown=unknown,
            rewriting=rewriting,
            span=span,
        )

    def _steered(
        self,
        request: SearchRequest,
        start: Start,
        options: GenerateOptions,
        required: Sequence[Required],
        opening: Prompt,
    ) -> SearchRequest:
        """Adds the constraint, or else the healing of the prompt, and then the terms."""
        problem, constraint, terms = "cannot meet its constraint", options.constraint, options.terms
        try:
            if constraint is not None:
                request = with_constraint(request, constraint, start, terms, self.grammar_seconds)
            elif start.pending:
                healing = healing_automaton(start.vocabulary, start.pending)
                request = request.with_processors(TokenAutomaton(healing))
            problem, after_space = "cannot have its terms", start.drops_space and bool(start.prompt)
            arguments = request, terms, required, self.vocabulary, start.vocab_size
            framed = len(request.prompt) - len(opening.ids)
            return with_terms(
                *arguments, held_back=opening.held_back, after_space=after_space, framed=framed
            )
        except InputError as error:
            raise type(error)(f"{problem}. {error}") from None

    def prefix(self, options: GenerateOptions, text: str) -> str:
        """What goes before `text`: the caller's prefix, or the model's if the text lacks it."""
        if options.prefix is not None:
            return options.prefix
        return self.default_prefix if lacks_prefix(text, self.default_prefix) else ""

    def text_of(self, ids: Any, *, is_input: bool = True) -> str:
        """Checks and decodes the ids of an input or an output."""
        vocabulary = self.vocabulary.source if is_input else self.vocabulary
        size = self.config.input_vocab_size if is_input else self.config.vocab_size
        return vocabulary.decode(self._ids(ids, vocabulary, size, "is"))

    def scoring(
        self, source: TextOrIds, target: TextOrIds, options: GenerateOptions
    ) -> tuple[Request, int]:
        """The request, and how many of its tokens are forced, which are not to be counted."""
        framing = self.framing(options)
        given, _ = self._input_ids(source, framing, options)
        encoded, ids = self.encoder_input(given), self.target(target, options)
        request = ScoreRequest(input=encoded, start_token=framing.start, prompt=ids)
        self.check_readable(target, request.prompt)
        self.on_made([request])
        return request, len(framing.forced_first)

    def target(self, target: TextOrIds, options: GenerateOptions) -> Ids:
        framing, subject = self.framing(options), "has a target that is"
        ids = self._ids(target, self.vocabulary, self.config.vocab_size, subject)
        if isinstance(target, str):
            ids += (self.vocabulary.eos_id,)
        elif not ids:
            raise InputError(f"{subject} {_EMPTY}")
        ids = framing.forced_first + _without_forced(ids, framing)
        if len(ids) > self.limits.max_length:
            raise InputError(
                f"has a target of {len(ids):,} tokens; {self._limit('max_length', 'Shorten it')}."
            )
        return ids

    def check_readable(self, target: TextOrIds, ids: Ids) -> None:
        """Refuses a text whose ids have the unknown one, with no letter or digit beside it."""
        unknown = self.vocabulary.unk_id
        if not isinstance(target, str) or unknown not in ids[:-1]:
            return
        if not any(map(str.isalnum, self.vocabulary.decode(t for t in ids if t != unknown))):
            raise InputError(
                f"has the target {target!r:.40}, of which the model can read nothing. Use a model "
                "whose vocabulary has those characters."
            )

    def encoder_input(self, ids: Ids) -> EncoderInput:
        return EncoderInput.of_ids(ids)

    def framing(self, options: GenerateOptions) -> Framing:
        languages, source = self.vocabulary.source.languages, options.source_language
        if options.split_sentences and not (languages.source_place or languages.trained_sources):
            source = None  # It only chooses the rules for sentences.
        try:
            return self.vocabulary.framing(source, options.target_language)
        except InputError as error:
            raise InputError(f"has a bad option: {error}") from None

    def _input_ids(
        self, source: TextOrIds, framing: Framing, options: GenerateOptions
    ) -> tuple[Ids, bool]:
        """The ids, and whether they were cut. Text is framed; ids are used as they are."""
        if isinstance(source, str):
            source = self.prefix(options, source) + source
        elif options.prefix and is_one_item(source):
            raise InputError(f"is a list of ids, but {named('prefix')} only goes before text.")
        ids = self._ids(source, self.vocabulary.source, self.config.input_vocab_size, "is")
        limit, ending = self.limits.max_input_tokens, framing.after_input
        if isinstance(source, str):
            ids = (*framing.before_input, *ids, *ending)
            if options.target_language is None:
                self.vocabulary.source.languages.check_has_target(ids)
        elif not ids:
            raise InputError(f"is {_EMPTY}")
        if len(ids) <= limit:
            return ids, False
        if not options.truncate:
            raise InputError(
                f"has {len(ids):,} tokens; {self._limit('max_input_tokens', 'Shorten it')}, or "
                f"pass {named('truncate', True)}."
            )
        kept = ending[-limit:] if ids[-len(ending) :] == ending else ()
        return ids[: limit - len(kept)] + kept, True

    def _limit(self, name: str, otherwise: str, scope: str = "") -> str:
        """States a limit and the way out, which is to raise it unless it is the model's own."""
        limit = getattr(self.limits, name)
        stack = "decoder" if name == "max_length" else "encoder"
        if limit == getattr(self.config, f"max_{stack}_positions"):
            return f"the limit{scope} is {limit:,}, where the model's positions end. {otherwise}"
        return f"the limit{scope} is {limit:,}. Raise {named(name)}"

    def _ids(self, item: Any, vocabulary: Vocabulary, vocab_size: int, subject: str) -> Ids:
        if isinstance(item, Audio):
            raise InputError(f"{subject} a recording, where this model takes text.")
        if isinstance(item, str):
            try:
                return tuple(vocabulary.encode(item))
            except InputError as error:
                raise InputError(f"{subject} not valid text. {error}") from None
        ids = item.tolist() if hasattr(item, "tolist") else item
        if not is_listed(ids) or not all(isinstance(token, Integral) for token in ids):
            raise InputError(f"{subject} {item!r:.40}. Give a string, or a list of token ids.")
        for token in ids:
            if not 0 <= token < vocab_size:
                raise InputError(
                    f"{subject} a list with the id {token}; this model's ids run from 0 to "
                    f"{vocab_size - 1}."
                )
        return tuple(map(int, ids))

    def _prompt(self, prompt: TextOrIds | None, vocabulary: Vocabulary, framing: Framing) -> Prompt:
        item, subject = "" if prompt is None else prompt, "has a prompt that is"
        given = self._ids(item, vocabulary, self.config.vocab_size, subject)
        ids = _without_forced(
            tuple(token for token in given if token != vocabulary.eos_id), framing
        )
        return Prompt(prompt if isinstance(prompt, str) else vocabulary.decode(ids), ids)

    def _draft(self, draft: bool | str, source: TextOrIds, vocabulary: Vocabulary) -> Ids:
        """A draft cannot change a result, so a very long one is simply cut."""
        text = source if draft is True else draft or ""
        if not isinstance(text, str) and self.vocabulary.source is not self.vocabulary:
            text = self.vocabulary.source.decode(text)  # The output has other ids than the input.
        found = self._ids(text, vocabulary, self.config.vocab_size, "has a draft that is")
        if draft is True and isinstance(text, str):
            found += (vocabulary.eos_id,)
        return found[: DRAFT_LENGTHS[-1]]

    def _new_tokens(
        self, input_length: int, given: int, options: GenerateOptions, defaults: ModelDefaults
    ) -> int:
        """The limit on new tokens, after a prompt of `given`. A default one shrinks to fit."""
        room = self.limits.max_length - given
        needed = options.max_new_tokens or max(options.min_new_tokens, 1)
        if needed > room:
            limit = self._limit("max_length", "Ask for fewer", " on both together")
            raise InputError(
                f"has a prompt of {given:,} tokens and asks for {needed:,} more; {limit}."
            )
        if options.max_new_tokens:
            return options.max_new_tokens
        if defaults.max_new_tokens is not None:
            return min(max(defaults.max_new_tokens, needed), room)
        if defaults.max_length is None:
            if isinstance(schema := options.constraint, JsonSchema):
                size = self.config.vocab_size
                shortest = schema.shortest_length(self.vocabulary.with_spare_characters(size), size)
                needed = max(needed, _LIMIT_PER_JSON_TOKEN * shortest)
            return min(max(_USUAL_LIMIT, _LIMIT_PER_INPUT_TOKEN * input_length, needed), room)
        if defaults.max_length <= given and not options.min_new_tokens:
            raise InputError(
                f"has a prompt of {given:,} tokens, but the model's settings end an output at "
                f"{defaults.max_length:,}. Give {named('max_new_tokens')}."
            )
        return min(max(defaults.max_length - given, needed), room)


def _without_forced(ids: Ids, framing: Framing) -> Ids:
    """A result's own tokens may be given back as a prompt or a target."""
    count = len(framing.forced_first)
    return ids[count:] if ids[:count] == framing.forced_first else ids
