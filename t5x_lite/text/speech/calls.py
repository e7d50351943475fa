"""`SpeechCalls`: `Predictor`'s calls for a model whose inputs are recordings."""

import dataclasses
import itertools
import operator
import os
from collections.abc import Callable, Collection, Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np

from t5x_lite.base.errors import AudioError, InputError
from t5x_lite.base.options import named
from t5x_lite.engine.request import SearchRequest
from t5x_lite.speech.audio import Audio, Tape
from t5x_lite.speech.features import RATE
from t5x_lite.speech.voice import first_voice
from t5x_lite.speech.windows import Window
from t5x_lite.text.arguments import blaming, choices_of, items_of, prompts_for, unpacked
from t5x_lite.text.calls import Call, Calls, Keywords
from t5x_lite.text.options import GenerateOptions, OptionTable, check_count, from_column
from t5x_lite.text.results import Result
from t5x_lite.text.rounds import Job, Many, Pace, together
from t5x_lite.text.speech.fallback import WindowDecoder
from t5x_lite.text.speech.hearing import Hearing
from t5x_lite.text.speech.model import ENGLISH, SpeechModel
from t5x_lite.text.speech.transcription import Transcription, first_window, needs_one_window
from t5x_lite.text.tasks import is_one_item
from t5x_lite.vocabulary.languages import Framing

_ONLY_FOR_TEXT = ("prefix", "glossary", "placeholders", "split_sentences")
# A recording under way holds its encoded window, and a copy in its slot beside the decoder's own.
_ENTRIES_PER_RECORDING = 4096
_LANES_PER_RECORDING = 16

OnWindow = Callable[[Hearing, Framing], Job[Any]]


def is_one_recording(value: Any) -> bool:
    """Bare samples count as one, so that they get the error which asks for their rate."""
    if isinstance(value, Audio | str | os.PathLike | bytes | bytearray | memoryview | Mapping):
        return True
    if hasattr(value, "__array__"):
        return np.asarray(value).dtype.kind in "fiu"
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Real)
    return not isinstance(value, Iterable) or hasattr(value, "read")


def _one_or_list(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        raise InputError("The recordings are a set, which has no order. Give a list.")
    return value if is_one_recording(value) else list(value)


def _listed(inputs: Any) -> list[Any]:
    return [inputs] if is_one_recording(inputs) else inputs


def as_recordings(value: Any) -> Any:
    """Makes an `Audio` of each path, or each file's bytes."""
    if is_one_recording(value := _one_or_list(value)):
        return value if isinstance(value, Audio) else Audio(value)
    recordings = []
    for index, each in enumerate(value):
        with blaming(index, "cannot be heard. "):
            recordings.append(each if isinstance(each, Audio) else Audio(each))
    return recordings


@dataclasses.dataclass(frozen=True)
class SpeechCalls(Calls):
    """Each input is a job, as its requests depend on its language and on its earlier windows."""

    model: SpeechModel

    def generate(self, inputs: Any, prompts: Any, options: Keywords) -> Call:
        items = _listed(inputs := _one_or_list(inputs))
        table = self._table(options, len(items))
        rows = enumerate(zip(items, prompts_for(prompts, len(items)), strict=True))
        jobs = [self._transcription(index, table, *row) for index, row in rows]
        return self._call(jobs, inputs)

    def translate(self, inputs: Any, options: Keywords) -> Call:
        raise InputError(
            "translate takes text. For speech, use transcribe with "
            f"{named('target_language', ENGLISH)}."
        )

    def generate_iter(self, inputs: Any, prompts: Any, options: Keywords) -> Many:  # type: ignore[override]
        if is_one_recording(inputs):
            raise InputError("generate_iter takes an iterable of inputs. For one, use generate.")
        table, items = self._table(options, None), enumerate(inputs)
        jobs = (self._transcription(n, table, *unpacked(item, prompts)) for n, item in items)
        return Many(jobs, self._pace)

    def stream(self, inputs: Any, prompts: Any, options: Keywords) -> Many:  # type: ignore[override]
        if not is_one_recording(inputs):
            raise InputError("stream takes one input. For many, use generate or generate_iter.")
        if options.get("num_return_sequences") not in (None, 1):
            raise InputError("stream gives one sequence. Leave num_return_sequences out.")
        own = {k: v for k, v in options.items() if k != "progress"} | {"num_return_sequences": 1}
        job = self._transcription(0, self._table(own, 1), inputs, prompts_for(prompts, 1)[0])
        return Many([job], self._pace)

    def score(self, inputs: Any, targets: Any, options: Keywords, *, per_token: bool) -> Call:
        def score(target: Any) -> OnWindow:
            return self._as_text(lambda calls: calls.score("", target, {}, per_token=per_token))

        return self._paired(inputs, "targets", targets, options, "score", score)

    def align(self, inputs: Any, outputs: Any, options: Keywords) -> Call:
        def align(output: Any) -> OnWindow:
            def on_window(hearing: Hearing, framing: Framing) -> Job[Any]:
                maker, eos = hearing.maker(self.maker, framing), self.model.vocabulary.eos_id

                def words(text: Any) -> Job[Any]:
                    ids = maker.target(text, GenerateOptions())[len(framing.forced_first) :]
                    return hearing.words(framing, tuple(each for each in ids if each < eos))

                if is_one_item(output):
                    return (yield from words(output))
                return (yield from together([words(each) for each in output]))

            return on_window

        return self._paired(inputs, "outputs", outputs, options, "align", align)

    def rank(self, inputs: Any, choices: Any, top_k: int | None, options: Keywords) -> Call:
        inputs, texts = _one_or_list(inputs), choices_of(choices)
        rank = self._as_text(lambda calls: calls.rank("", texts, top_k, {}))
        return self._on_windows(inputs, [rank] * len(_listed(inputs)), options, "rank")

    def alternatives(self, source: Any, prompt: Any, count: int, options: Keywords) -> Call:
        if not is_one_recording(source):
            raise InputError("alternatives takes one input.")
        own = {"heal_prompt": options.get("heal_prompt", False)}
        search = self._as_text(lambda calls: calls.alternatives("", prompt, count, own))
        return self._on_windows(source, [search], options, "alternatives")

    def examples(
        self, options: Keywords, *, prompted: bool, input_tokens: int
    ) -> list[SearchRequest]:
        """Includes the sampling that a window falls back on."""
        hearing = Hearing(self.model, Window(0, np.zeros(RATE, np.float32)), is_remembered=False)
        table = self._table({**options, "constrain_prompt": False}, 1)
        decoder = self._decoder(table.row(0), table.names, "1 " * prompted)
        modes = [False, True] if decoder.options.timestamps is None else [decoder.timestamps]
        decoders = (dataclasses.replace(decoder, timestamps=each) for each in modes)
        return [
            each.task(hearing, ENGLISH, prompt, (), attempt)[0].requests[0]
            for each in decoders
            if not (each.timestamps and needs_one_window(each.options))
            for attempt in itertools.islice(each.schedule(hearing), 2)
            for prompt in (("", "1", "1 ") if prompted else ("",))
        ]

    def rehearsal(self) -> Job[Any]:
        """Loads the voice detector, and runs the detection of a language once."""
        hum = Window(0, np.full(RATE, 0.1, np.float32))
        first_voice(hum.samples)
        return Hearing(self.model, hum, is_remembered=False).impression()

    @property
    def _pace(self) -> Pace:
        limits = self.maker.limits
        affordable = limits.max_entries // _ENTRIES_PER_RECORDING
        return Pace(limits.max_slots(_LANES_PER_RECORDING, affordable), in_step=True)

    def _call(self, jobs: list[Job[Any]], inputs: Any) -> Call:
        answer = operator.itemgetter(0) if is_one_recording(inputs) else list
        return Call([[] for _ in jobs], lambda found: Many(jobs, self._pace, answer))

    def _transcription(
        self, index: int, table: OptionTable, audio: Any, prompt: Any, own: Keywords | None = None
    ) -> Job[Result]:
        with blaming(index, "has a prompt that "):
            prompt = self._text(prompt)
        with blaming(index, "has a bad option: "):
            options = table.row(index, own)
            decoder = self._decoder(options, {*table.names, *(own or ())}, prompt)
            language = self.model.source_language(options)
        with blaming(index):
            transcription = Transcription(self.model, decoder, language, prompt)
            return _blamed(index, transcription.run(_checked(audio)))

    def _text(self, prompt: Any) -> str:
        """Ids may hold timestamps, which a prompt has no use for."""
        if isinstance(prompt, str | None):
            return prompt or ""
        return self.maker.text_of(prompt, is_input=False)

    def _decoder(
        self, options: GenerateOptions, given: Collection[str], prompt: str
    ) -> WindowDecoder:
        if unusable := [name for name in _ONLY_FOR_TEXT if getattr(options, name)]:
            raise InputError(f"{named(unusable[0])} is only for text inputs. Leave it out.")
        if options.draft is True:
            raise InputError(f"A recording has no text to copy. Give {named('draft')} a text.")
        wanted = [phrase for phrase, _ in options.hints.bonuses] if options.hints else []
        wanted += itertools.chain.from_iterable(options.terms.required if options.terms else ())
        wanted += prompt.split()[-1:] if options.heal_prompt else ()
        defaults = self.defaults.for_options(options, given)
        defaults = dataclasses.replace(
            defaults,
            # The model's own limit would count the earlier text too.
            max_new_tokens=defaults.max_new_tokens or self.maker.limits.max_length,
            suppressed=self.model.not_in(wanted, defaults.suppressed),
            # A prompt may be the whole transcript.
            suppressed_first=defaults.suppressed_first if not prompt else (),
        )
        return WindowDecoder(
            maker=self.maker,
            options=options,
            defaults=defaults,
            translates=self.model.translates(options),
            timestamps=bool(options.timestamps),
            falls_back=not ("temperature" in given or needs_one_window(options)),
        )

    def _as_text(self, make: Callable[[Calls], Call]) -> OnWindow:
        """Runs one of the calls for text, with the window in the place of its input."""

        def on_window(hearing: Hearing, framing: Framing) -> Job[Any]:
            try:
                call = make(Calls(hearing.maker(self.maker, framing), self.defaults, self.aligner))
            except InputError as error:  # Its index is not the recording's.
                raise type(error)(error.problem or f"has a bad option: {error}") from None
            return call.answer((yield call.requests))

        return on_window

    def _paired(
        self,
        inputs: Any,
        name: str,
        texts: Any,
        options: Keywords,
        purpose: str,
        work: Callable[[Any], OnWindow],
    ) -> Call:
        """One recording may have many texts, and is still encoded once."""
        inputs, texts = _one_or_list(inputs), from_column(name, texts)
        each = items_of(name, texts)
        if is_one_recording(inputs):
            each = [texts if is_one_item(texts) else each]
        elif is_one_item(texts):
            each *= len(inputs)
        check_count(name, each, len(_listed(inputs)))
        return self._on_windows(inputs, list(map(work, each)), options, purpose)

    def _on_windows(
        self, inputs: Any, works: list[OnWindow], options: Keywords, purpose: str
    ) -> Call:
        """Makes a call about given texts. Those are scored even if no voice is heard."""

        def job(audio: Audio, work: OnWindow, decoder: WindowDecoder, given: Any) -> Job[Any]:
            with Tape(audio) as tape:
                samples, _ = first_window(tape, decoder.options, purpose)
            hearing = Hearing(self.model, Window(0, samples), is_remembered=True)
            language = yield from hearing.language(given)
            framing = self.model.framing(language, translates=decoder.translates)
            return (yield from work(hearing, framing))

        table, jobs = OptionTable(options, len(works)), []
        for index, (audio, work) in enumerate(zip(_listed(inputs), works, strict=True)):
            with blaming(index, "has a bad option: "):
                decoder = self._decoder(table.row(index), (), "")
                language = self.model.source_language(decoder.options)
            with blaming(index):
                jobs.append(_blamed(index, job(_checked(audio), work, decoder, language)))
        return self._call(jobs, inputs)


def _checked(audio: Any) -> Audio:
    if not isinstance(audio, Audio):
        raise InputError(
            f"is {audio!r:.40}, but this model reads audio. Wrap a path or samples in "
            "t5x_lite.Audio, or call transcribe."
        )
    return audio


def _blamed(index: int, job: Job[Any]) -> Job[Any]:
    with blaming(index):
        try:
            return (yield from job)
        except AudioError as error:
            raise AudioError(f"cannot be heard. {error}") from None
