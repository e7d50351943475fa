"""Transcribes one recording of any length, a window at a time."""

import dataclasses
from typing import Any

import regex

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.engine.trees import Ids
from t5x_lite.speech import loops, segments, windows
from t5x_lite.speech.audio import Audio, Tape
from t5x_lite.speech.features import RATE, WINDOW
from t5x_lite.speech.windows import Window
from t5x_lite.text.options import GenerateOptions
from t5x_lite.text.results import Result, Segment
from t5x_lite.text.rounds import Job
from t5x_lite.text.speech.fallback import Attempt, WindowDecoder
from t5x_lite.text.speech.hearing import Hearing
from t5x_lite.text.speech.model import SpeechModel
from t5x_lite.text.speech.transcript import Transcript, selected

# Text that was sampled hotter than this would mislead the next window.
_HOTTEST_CONTEXT = 0.5
_ENDS_A_CLAUSE = regex.compile(r"\p{Term}\p{P}*$")


def first_window(tape: Tape, options: GenerateOptions, purpose: str) -> tuple[Any, bool]:
    """Returns the samples of a recording that must fit one window, and whether they were cut."""
    samples = tape.read(0, WINDOW + 1)
    if len(samples) > WINDOW and not options.truncate:
        raise InputError(
            f"is over 30 s long, which is the limit for {purpose}. Cut it, or pass "
            f"{named('truncate', True)} for its first 30 s."
        )
    return samples[:WINDOW], len(samples) > WINDOW


def needs_one_window(options: GenerateOptions) -> str:
    """Names an option that is about the whole output, and so cannot be met window by window."""
    whole = {
        "a constraint": options.constraint is not None,
        "required terms": options.terms and options.terms.required,
        named("num_return_sequences"): options.num_return_sequences > 1,
    }
    return next(filter(whole.get, whole), "")


class Transcription:
    """One recording's job, which is `run`. It streams each `Segment`, and then that one's text."""

    def __init__(
        self, model: SpeechModel, decoder: WindowDecoder, language: str | None, prompt: str
    ) -> None:
        self._model, self._decoder, self._options = model, decoder, (options := decoder.options)
        self._limited_by = needs_one_window(options)
        if options.timestamps and self._limited_by:
            raise InputError(
                f"has {named('timestamps')} and {self._limited_by}, which do not go together. "
                f"{named('align', True)} gives times under any option."
            )
        words: Any = [] if options.align else None
        self._transcript = Transcript(prompt, words, language)
        self._context = tuple(model.vocabulary.encode(options.context or ""))
        self._history: Ids = ()
        self._language = language

    def run(self, audio: Audio) -> Job[Result]:
        with Tape(audio) as tape:
            if self._limited_by or len(tape.read(0, WINDOW + 1)) <= WINDOW:
                return (yield from self._short(tape))
            if self._options.timestamps is None:
                self._decoder = dataclasses.replace(self._decoder, timestamps=True)
            yield from self._from(tape, 0)
            return self._transcript.result(tape.decoded / RATE, truncated=False)

    def _short(self, tape: Tape) -> Job[Result]:
        """A recording that fits one window is heard as it is, as transformers hears it."""
        samples, truncated = first_window(tape, self._options, self._limited_by)
        seconds, results = len(samples) / RATE, []
        window = windows.whole(samples, detects_voice=self._options.vad_filter)
        hearing = window and Hearing(self._model, window, is_remembered=True)
        if not (hearing and (attempt := (yield from self._decode(hearing)))):
            return self._transcript.result(seconds, truncated=truncated)
        if self._options.num_return_sequences == 1:
            seek = yield from self._keep(hearing, attempt)
            if seek is not None and seek < len(samples):
                yield from self._from(tape, seek)
            return self._transcript.result(seconds, truncated=truncated)
        blank = self._transcript
        for each in attempt.result.hypotheses:
            words: Any = [] if self._options.align else None
            self._transcript = Transcript(blank.prompt, words, blank.language)
            yield from self._keep(hearing, attempt._replace(result=each))
            results += self._transcript.result(seconds, truncated=truncated).hypotheses
        return dataclasses.replace(results[0], hypotheses=results)

    def _from(self, tape: Tape, seek: int | None) -> Job[None]:
        """This is Whisper's seek loop: each window starts where the last one's text ended."""
        while seek is not None:
            window = windows.next_window(tape, seek, detects_voice=self._options.vad_filter)
            if not isinstance(window, Window):
                seek = window
                yield []
                continue
            if window.is_cut and not self._decoder.timestamps:
                window = windows.ending_quietly(window)
            hearing = Hearing(self._model, window, is_remembered=not seek)
            attempt = yield from self._decode(hearing)
            seek = window.stop if attempt is None else (yield from self._keep(hearing, attempt))

    def _decode(self, hearing: Hearing) -> Job[Attempt | None]:
        transcript = self._transcript
        language = yield from hearing.language(self._language)
        prompt = "" if transcript.parts else transcript.prompt
        # Half of the positions are left for the output, and a prompt takes its share of the rest.
        room = self._decoder.maker.limits.max_length // 2 - 1
        room = max(room - len(self._model.vocabulary.encode(prompt)), 0)
        own = self._context[len(self._context) - min(room, len(self._context)) :]
        history = self._history[max(len(self._history) - room + len(own), 0) :]
        attempt = yield from self._decoder.decode(hearing, language, prompt, (own + history, own))
        if attempt is not None:
            transcript.language = language
            # A jingle must not decide the language of the speech after it.
            self._language = self._language if hearing.window.is_doubtful else language
        return attempt

    def _keep(self, hearing: Hearing, attempt: Attempt) -> Job[int | None]:
        """Adds a window's finished segments to the transcript, and returns where to go on."""
        window, vocabulary, transcript = hearing.window, self._model.vocabulary, self._transcript
        result, eos = attempt.result, vocabulary.eos_id
        if attempt.is_looping:
            result = selected(result, loops.kept(result.pieces, result.tokens, eos))
        if len(result.tokens) < len(attempt.result.tokens):
            result = dataclasses.replace(result, finish_reason="loop")
        typed = "" if transcript.parts else transcript.prompt
        body = result.tokens[: len(result.tokens) - (result.tokens[-1:] == [eos])]
        first, length = self._model.controls.first_timestamp, len(window.samples)
        spans, used = segments.split(body, first, length, has_text=bool(typed)), length
        if self._decoder.timestamps:
            is_complete = result.finish_reason in ("eos", "stop")
            spans, used = segments.settle(spans, window, is_complete=is_complete)
        end = spans[-1].tokens.stop if spans else 0
        if used < length and _ENDS_A_CLAUSE.search("".join(result.pieces[:end])):
            used = windows.pause_near(window.samples, used)
            spans[-1] = spans[-1]._replace(stop=max(min(spans[-1].stop, used), spans[-1].start))
        if end < len(body) and used < length:  # The next window has the rest, so nothing is cut.
            result = dataclasses.replace(result, finish_reason="eos")
        result = selected(result, range(end if end < len(body) else len(result.tokens)))
        result = self._after_a_space(result)
        words = yield from self._words(hearing, attempt.prompt, result)
        transcript.parts.append(result)
        for span in spans:
            piece = "".join(result.pieces[span.tokens])
            times = hearing.seconds(span.start), hearing.seconds(span.stop)
            if words and not self._decoder.timestamps:
                times = words[0].start, words[-1].end
            text, typed = (typed + piece).strip(), ""
            if text:
                transcript.segments.append(Segment(text, *times))
                yield transcript.segments[-1]
            if piece:
                yield piece
        is_misleading = attempt.is_looping or attempt.temperature > _HOTTEST_CONTEXT
        history = (*self._history, *attempt.prompt, *result.tokens[:end])
        self._history = () if is_misleading else history[-self._decoder.maker.limits.max_length :]
        return None if result.finish_reason == "stop" else window.start + used

    def _after_a_space(self, result: Result) -> Result:
        """Gives a later window's text back the space that only marks the first word of a text."""
        texts = self._model.vocabulary.token_bytes
        at = next((index for index, token in enumerate(result.tokens) if texts[token]), None)
        if at is None or not self._transcript.segments or texts[result.tokens[at]][:1] != b" ":
            return result
        pieces = [*result.pieces[:at], f" {result.pieces[at]}", *result.pieces[at + 1 :]]
        return dataclasses.replace(result, pieces=pieces)

    def _words(self, hearing: Hearing, prompt: Ids, result: Result) -> Job[list[Any]]:
        transcript, eos = self._transcript, self._model.vocabulary.eos_id
        if transcript.words is None or transcript.language is None:
            return []
        text = [index for index, token in enumerate(result.tokens) if token < eos]
        tokens = (*prompt, *(result.tokens[index] for index in text))
        log_probs = None if prompt else [result.token_log_probs[index] for index in text]
        framing = self._model.framing(transcript.language, translates=self._decoder.translates)
        words = yield from hearing.words(framing, tokens, log_probs)
        transcript.words += words
        return words
