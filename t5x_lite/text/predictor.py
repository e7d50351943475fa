"""`Predictor`: text in, results out."""

import asyncio
import contextlib
import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from tqdm.auto import tqdm

from t5x_lite import backends
from t5x_lite.backends import compilation_cache as persistent_cache
from t5x_lite.backends import forks, meshes
from t5x_lite.base.checks import check_int
from t5x_lite.base.errors import ClosedError, DeviceMemoryError, InputError
from t5x_lite.base.options import documents, takes
from t5x_lite.base.stats import Stats
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.engine import connections
from t5x_lite.engine.connections import Deadline
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.model import Model
from t5x_lite.engine.runner import Runner
from t5x_lite.engine.thread import CLOSED
from t5x_lite.engine.warm_up import aligning_programs_up_to, programs_up_to
from t5x_lite.network.families import network_for
from t5x_lite.network.layout import for_prediction
from t5x_lite.text import delivery
from t5x_lite.text.calls import Call, Calls
from t5x_lite.text.model_defaults import ModelDefaults
from t5x_lite.text.options import EngineOptions, GenerateOptions
from t5x_lite.text.results import Ranked, Result
from t5x_lite.text.speech.calls import SpeechCalls, as_recordings
from t5x_lite.text.speech.model import SpeechModel
from t5x_lite.text.tasks import TaskMaker, TextOrIds
from t5x_lite.text.translation.aligner import Aligner
from t5x_lite.text.translation.heads import positions
from t5x_lite.vocabulary import Vocabulary

PerInput = str | Sequence[str | None] | None

# By default, the prefix cache gets this much, or this share of the memory if that is less.
_PREFIX_CACHE_BYTES, _PREFIX_CACHE_SHARE = 256 * 2**20, 1 / 16


class Predictor:
    """Generates and scores text. Make one with `from_pretrained`; threads and tasks share it."""

    def __init__(
        self, model: Model, limits: Limits, defaults: ModelDefaults, prefix: str = ""
    ) -> None:
        self._stats, self._vocabulary = model.stats, model.vocabulary
        config, runner = model.network.config, Runner(model, limits)
        limits, banned_ids = runner.limits, model.network.banned_ids
        maker = TaskMaker(model.vocabulary, config, limits, banned_ids, default_prefix=prefix)
        parts = maker, defaults, Aligner(model.vocabulary, config, limits)
        self.calls = Calls(*parts)
        if config.reads_audio:
            self.calls = SpeechCalls(*parts, SpeechModel(model.vocabulary, config, defaults.speech))
        self._runner: Runner | None = runner
        self.engine = self._runner.start_engine()

    @classmethod
    @documents(EngineOptions)
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        *,
        vocabulary: str | os.PathLike[str] | Vocabulary | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
        precision: str = "float32",
        defaults: str | None = None,
        prefill_chunk_size: int | None = None,
        prefill_buckets: Iterable[int] | None = None,
        decode_buckets: Iterable[int] | None = None,
        max_batch_size: int | None = None,
        max_input_tokens: int = 2048,
        max_length: int = 2048,
        prefix_cache_bytes: int | None = None,
        max_programs: int | None = None,
        num_partitions: int | None = None,
        compilation_cache: bool | str | os.PathLike[str] = True,
    ) -> "Predictor":
        """Loads a hub name, a Hugging Face or LoRA folder, or a T5X or t5x_lite checkpoint.

        Args:
            vocabulary: A SentencePiece file or a vocabulary, in place of the checkpoint's.
        """
        options = EngineOptions(**_fields_of(EngineOptions, locals()))
        persistent_cache.configure(compilation_cache)
        forks.check_not_forked()
        checkpoint = open_checkpoint(
            source, vocabulary=vocabulary, revision=revision, subfolder=subfolder
        )
        config, vocabulary = checkpoint.config, checkpoint.vocabulary
        config.check_partitions(options.num_partitions or 1)
        chosen = ModelDefaults()
        if (defaults or ("t5x" if config.model_type == "t5" else "model")) == "model":
            chosen = ModelDefaults.read(
                checkpoint.generation, vocabulary.eos_id, reads_audio=config.reads_audio
            )
        backend = backends.for_prediction(precision, meshes.local_mesh(options.num_partitions))
        network = network_for(config, vocabulary.special_tokens)
        with DeviceMemoryError.explained("Choose a narrower precision, or raise num_partitions."):
            network, params = for_prediction(network, checkpoint.params, backend)
        if options.prefix_cache_bytes is None:
            size = min(_PREFIX_CACHE_BYTES, int(backend.memory_bytes() * _PREFIX_CACHE_SHARE))
            options = dataclasses.replace(options, prefix_cache_bytes=size)
        limits = Limits(tuning=backend.tuning, **_fields_of(Limits, vars(options)))
        if config.reads_audio:
            positions: Any = config.max_encoder_positions
            limits = dataclasses.replace(
                limits, max_input_tokens=positions, has_one_input_length=True
            )
        model = Model(network, params, vocabulary)
        limits = limits.within(config.max_encoder_positions, config.max_decoder_positions)
        return cls(model, limits, chosen, checkpoint.prefix)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._vocabulary

    @property
    def stats(self) -> Stats:
        """The running counts, as they are now."""
        return dataclasses.replace(self._stats)

    @takes(GenerateOptions)
    def generate(
        self,
        inputs: TextOrIds | Iterable[TextOrIds],
        *,
        prompts: TextOrIds | Sequence[TextOrIds | None] | None = None,
        progress: bool | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Any:
        """A `Result` for a string or a list of ids; a list of them, in order, for a sequence.

        The model's own search settings, if it has any, replace the defaults that are shown here.

        Args:
            prompts: Text or ids that the output starts with.
            progress: Shows a progress bar. By default, on a terminal.
            timeout: Past this many seconds, the work is cancelled and a `TimeoutError` is raised.
        """
        deadline = Deadline(timeout)
        return self._run(self.calls.generate(inputs, prompts, options), progress, deadline)

    async def agenerate(
        self,
        inputs: TextOrIds | Iterable[TextOrIds],
        *,
        prompts: TextOrIds | Sequence[TextOrIds | None] | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Any:
        """As `generate`. Cancelling the task frees its slots."""
        deadline = Deadline(timeout)
        options.pop("progress", None)
        call = await asyncio.to_thread(self.calls.generate, inputs, prompts, options)
        found = await connections.arun(self.engine, call.requests, deadline)
        answer = await asyncio.to_thread(call.answer, found)
        return await delivery.aanswer(self.engine, answer, deadline)

    def translate(
        self,
        paragraphs: str | Iterable[str],
        *,
        source_language: str | None = None,
        target_language: str | None = None,
        glossary: Mapping[str, Any] | None = None,
        placeholders: Any = True,
        progress: bool | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Any:
        """Translates text of any length: a `Result` for a string, or a list for a sequence.

        It is `generate` with sentences split, the usual placeholders kept, and 4 beams unless the
        model says otherwise. A language is an ISO code or one of the model's own. For T5, the
        languages make the prefix.
        """
        deadline = Deadline(timeout)
        options |= _fields_of(GenerateOptions, locals())
        return self._run(self.calls.translate(paragraphs, options), progress, deadline)

    @takes(GenerateOptions)
    def transcribe(
        self,
        audio: Any,
        *,
        prompts: TextOrIds | Sequence[TextOrIds | None] | None = None,
        progress: bool | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> Any:
        """Writes down a recording of any length: a `Result`, or a list of them for a sequence.

        It is `generate` for Whisper, where a string is a path. A window whose text is unlikely or
        loops is sampled again, unless a `temperature` is given.

        Args:
            audio: An `Audio`, a path or a file's bytes; or a sequence of those.
            prompts: Text that the transcript starts with.
            progress: Shows a progress bar. By default, on a terminal.
            timeout: Past this many seconds, the work is cancelled and a `TimeoutError` is raised.
        """
        deadline = Deadline(timeout)
        if not isinstance(self.calls, SpeechCalls):
            raise InputError("This model reads text. To transcribe, load 'openai/whisper-base'.")
        call = self.calls.generate(as_recordings(audio), prompts, options)
        return self._run(call, progress, deadline)

    def generate_iter(
        self,
        inputs: Iterable[TextOrIds | tuple[Any, ...]],
        *,
        prompts: TextOrIds | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Yields a `Result` for each input in order, reading at most 2,048 ahead.

        The options are those of `generate`, with one value each. An item may be a pair
        `(input, prompt)`, or have a dict of its own options as a third. A bad item raises its error
        after all the results before it.
        """
        tasks = self.calls.generate_iter(inputs, prompts, options)
        return _counted(delivery.results_in_order(self.engine, tasks), progress)

    def stream(
        self,
        inputs: TextOrIds,
        *,
        prompts: TextOrIds | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> delivery.Stream:
        """Yields pieces that join to the completion of one input, with `generate`'s options.

        Under beam search, a piece comes once all the beams agree on it. After the last piece,
        the stream's `result` is the whole `Result`. A stream that ends at its limit logs a warning.
        """
        deadline = Deadline(timeout)
        return delivery.Stream(self.engine, self.calls.stream(inputs, prompts, options), deadline)

    def astream(
        self,
        inputs: TextOrIds,
        *,
        prompts: TextOrIds | None = None,
        timeout: float | None = None,
        **options: Any,
    ) -> delivery.AsyncStream:
        """As `stream`. Closing it, or cancelling the task that reads it, frees its slot."""
        prepare = functools.partial(self.calls.stream, inputs, prompts, options)
        return delivery.AsyncStream(self.engine, prepare, Deadline(timeout))

    def score(
        self,
        inputs: TextOrIds | Iterable[TextOrIds],
        targets: TextOrIds | Iterable[TextOrIds],
        *,
        prefix: PerInput = None,
        per_token: bool = False,
        truncate: bool = False,
        source_language: PerInput = None,
        target_language: PerInput = None,
    ) -> Any:
        """The log-probability of each target given its input: a float, or a list for sequences.

        Text gets an EOS, which is scored too; ids are used as they are. One input may have many
        targets, and one target many inputs. With `per_token`, each float is a list of them.
        """
        options = _fields_of(GenerateOptions, locals())
        return self._run(self.calls.score(inputs, targets, options, per_token=per_token))

    def align(
        self,
        inputs: TextOrIds | Iterable[TextOrIds],
        outputs: TextOrIds | Iterable[TextOrIds],
        *,
        prefix: PerInput = None,
        truncate: bool = False,
        source_language: PerInput = None,
        target_language: PerInput = None,
    ) -> Any:
        """Links each word of a given output to its input: a list of `Word`, or a list of those.

        Inputs and outputs are paired as in `score`.
        """
        return self._run(self.calls.align(inputs, outputs, _fields_of(GenerateOptions, locals())))

    def rank(
        self,
        inputs: TextOrIds | Iterable[TextOrIds],
        choices: Iterable[str],
        *,
        prefix: PerInput = None,
        top_k: int | None = None,
        progress: bool | None = None,
        truncate: bool = False,
        source_language: PerInput = None,
        target_language: PerInput = None,
    ) -> Any:
        """The choices as a list of `Ranked`, best first; for a sequence, a list of those lists.

        It is exact: each `log_prob` is that of `score`. The probabilities add up to 1 over all
        the choices, of which `top_k` are kept.
        """
        options = _fields_of(GenerateOptions, locals())
        del options["top_k"]
        return self._run(self.calls.rank(inputs, choices, top_k, options), progress)

    def alternatives(
        self,
        inputs: TextOrIds,
        prompt: TextOrIds | None = None,
        *,
        prefix: str | None = None,
        count: int = 5,
        heal_prompt: bool = False,
        truncate: bool = False,
        source_language: str | None = None,
        target_language: str | None = None,
    ) -> list[Ranked]:
        """The likeliest distinct words after the prompt, each with its probability, best first.

        With `heal_prompt`, they are whole words that start as the prompt's last one does.
        """
        options = _fields_of(GenerateOptions, locals())
        return self._run(self.calls.alternatives(inputs, prompt, count, options))

    def warm_up(
        self,
        *,
        batch_size: int = 1,
        input_tokens: int = 64,
        prompt_tokens: int = 32,
        **options: Any,
    ) -> None:
        """Compiles, side by side, what `generate(inputs, **options)` needs up to these sizes.

        Afterwards no call with those options waits for a compilation. A call of another size runs
        in the nearest program that holds it, while its own compiles.
        """
        sizes = (
            check_int("batch_size", batch_size, minimum=1),
            check_int("input_tokens", input_tokens, minimum=1),
            check_int("prompt_tokens", prompt_tokens, minimum=0),
        )
        progress = options.pop("progress", None)
        if (runner := self._runner) is None:
            raise ClosedError(CLOSED)
        prompted = bool(prompt_tokens or options.get("heal_prompt"))
        examples = self.calls.examples(options, prompted=prompted, input_tokens=input_tokens)
        if options.get("glossary"):  # A correction starts from a part of the free translation.
            sizes = batch_size, input_tokens, max(prompt_tokens, input_tokens)
        programs = dict.fromkeys(
            p for r in examples for p in programs_up_to(r, runner.limits, *sizes)
        )
        if isinstance(self.calls, SpeechCalls):
            delivery.answer(self.engine, self.calls.rehearsal())
            heads, lengths = self.calls.model.alignment_heads, (batch_size, 1, 2**31)
            for scores in {False, prompted} if options.get("align") else ():
                each = aligning_programs_up_to((heads, scores), runner.limits, *lengths)
                programs |= dict.fromkeys(each)
        elif any(map(options.get, ("align", "glossary", "placeholders"))):
            heads = positions(delivery.answer(self.engine, self.calls.aligner.choose_heads()))
            lengths = batch_size, input_tokens, 2 * input_tokens
            for scores in {False, bool(options.get("align"))}:
                each = aligning_programs_up_to((heads, scores), runner.limits, *lengths)
                programs |= dict.fromkeys(each)
        compilations = [runner.compiler.start(program) for program in programs]
        with _progress_bar(progress, len(compilations), " programs") as bar:
            for compilation in compilations:
                compilation.wait()
                if compilation.error is not None:
                    raise compilation.error
                bar.update()
        runner.compiler.prefers_narrow = True

    def close(self) -> None:
        """Frees the model's memory and its thread. Calls under way fail, as do later ones."""
        self.engine.close()
        self._runner = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _run(
        self, call: Call, progress: bool | None = False, deadline: Deadline | None = None
    ) -> Any:
        last = {request for each in call.inputs for request in each[-1:]}
        with _progress_bar(progress, len(call.inputs)) as bar:
            found = connections.run(
                self.engine, call.requests, lambda r: bar.update(r in last), deadline
            )
            return delivery.answer(self.engine, call.answer(found), deadline, bar.update)


def _fields_of(options: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        field.name: arguments[field.name]
        for field in dataclasses.fields(options)
        if field.name in arguments
    }


def _counted(results: Iterator[Result], progress: bool | None) -> Iterator[Result]:
    with _progress_bar(progress, None) as bar, contextlib.closing(results):  # type: ignore[type-var]
        for result in results:
            bar.update()
            yield result


def _progress_bar(progress: bool | None, total: int | None, unit: str = " inputs") -> tqdm:
    if progress is None:
        # tqdm's None means "on a terminal". A short job is over before its bar would show.
        return tqdm(total=total, unit=unit, disable=True if total == 1 else None, delay=1)
    return tqdm(total=total, unit=unit, disable=not progress)
