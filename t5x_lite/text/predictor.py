"""`Predictor`: text in, results out."""

import collections
import contextlib
import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from tqdm.auto import tqdm

from t5x_lite import backends
from t5x_lite.backends import compilation_cache as persistent_cache
from t5x_lite.backends import meshes
from t5x_lite.base.checks import check_int
from t5x_lite.base.errors import InputError
from t5x_lite.base.options import documents, named, takes
from t5x_lite.base.stats import Stats
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.engine.limits import Limits
from t5x_lite.engine.model import Model
from t5x_lite.engine.request import Tokens
from t5x_lite.engine.runner import Runner
from t5x_lite.engine.warm_up import plans_up_to
from t5x_lite.network.families import network_for
from t5x_lite.network.layout import for_prediction
from t5x_lite.text import sentences
from t5x_lite.text.model_defaults import ModelDefaults
from t5x_lite.text.options import (
    EngineOptions,
    GenerateOptions,
    OptionTable,
    check_count,
    is_listed,
)
from t5x_lite.text.results import Result
from t5x_lite.text.sentences import Document
from t5x_lite.text.tasks import Task, TaskMaker, TextOrIds, is_one_item
from t5x_lite.vocabulary import Vocabulary

# `generate_iter` sorts a window at a time. The first is small, so that results start early.
_FIRST_WINDOW, _LARGEST_WINDOW = 64, 1024


class Predictor:
    """Generates and scores text. Make one with `from_pretrained`; threads may share it."""

    def __init__(self, model: Model, limits: Limits, defaults: ModelDefaults) -> None:
        self._model, self._defaults = model, defaults
        self._maker = TaskMaker(model.vocabulary, model.network.config, limits)
        self._runner = Runner(model, limits)
        self._engine = self._runner.start_engine()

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
        prefix_cache_bytes: int = 256 * 2**20,
        num_partitions: int | None = None,
        compilation_cache: bool | str | os.PathLike[str] = True,
    ) -> "Predictor":
        """Loads a hub name, a Hugging Face or LoRA folder, or a T5X or t5x_lite checkpoint.

        Args:
            vocabulary: A SentencePiece file or a vocabulary, in place of the checkpoint's.
        """
        options = EngineOptions(**_fields_of(EngineOptions, locals()))
        persistent_cache.configure(compilation_cache)
        checkpoint = open_checkpoint(
            source, vocabulary=vocabulary, revision=revision, subfolder=subfolder
        )
        config, vocabulary = checkpoint.config, checkpoint.vocabulary
        config.check_partitions(options.num_partitions or 1)
        chosen = ModelDefaults()
        if (defaults or ("t5x" if config.model_type == "t5" else "model")) == "model":
            chosen = ModelDefaults.read(checkpoint.generation, vocabulary.eos_id)
        backend = backends.for_prediction(precision, meshes.local_mesh(options.num_partitions))
        network = network_for(config, vocabulary.special_tokens)
        network, params = for_prediction(network, checkpoint.params, backend)
        limits = Limits(tuning=backend.tuning, **_fields_of(Limits, vars(options)))
        model = Model(network, params, vocabulary, banned_ids=chosen.banned_ids)
        return cls(model, limits.within(config.max_positions), chosen)

    @property
    def vocabulary(self) -> Vocabulary:
        return self._model.vocabulary

    @property
    def stats(self) -> Stats:
        """The running counts, as they are now."""
        return dataclasses.replace(self._model.stats)

    @takes(GenerateOptions)
    def generate(
        self,
        inputs: TextOrIds | Iterable[TextOrIds],
        *,
        prompts: TextOrIds | Sequence[TextOrIds | None] | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Any:
        """A `Result` for a string or a list of ids; a list of them, in order, for a sequence.

        The model's own search settings, if it has any, replace the defaults that are shown here.

        Args:
            prompts: Text or ids that the output starts with.
            progress: Shows a progress bar. By default, on a terminal.
        """
        items = _items("inputs", inputs)
        table = self._table(options, len(items))
        rows = enumerate(zip(items, _prompts(prompts, len(items)), strict=True))
        tasks = [self._task(index, source, prompt, table) for index, (source, prompt) in rows]
        requests = [request for task in tasks for request in task.requests]
        last = {request for task in tasks for request in task.requests[-1:]}
        with _progress_bar(progress, len(tasks)) as bar:
            found = self._engine.run(requests, lambda request: bar.update(request in last))
        results = [task.result(found) for task in tasks]
        return results[0] if is_one_item(inputs) else results

    def generate_iter(
        self,
        inputs: Iterable[TextOrIds | tuple[TextOrIds, TextOrIds | None]],
        *,
        prompts: TextOrIds | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> Iterator[Result]:
        """Yields a `Result` for each input in order, reading at most 2,048 ahead.

        An item may be a pair `(input, prompt)`. The options are those of `generate`, with one
        value each. A bad item raises its error after all the results before it.
        """
        if isinstance(inputs, str) or not isinstance(inputs, Iterable):
            raise InputError("generate_iter takes an iterable of inputs. For one, use generate.")
        table = self._table(options, None)
        tasks = (
            self._task(index, *_with_prompt(item, prompts), table)
            for index, item in enumerate(inputs)
        )
        return self._results_in_order(tasks, progress)

    def stream(
        self, inputs: TextOrIds, *, prompts: TextOrIds | None = None, **options: Any
    ) -> Iterator[str]:
        """Yields pieces that join to the completion of one input, with `generate`'s options.

        Under beam search, a piece comes once all the beams agree on it.
        """
        if not is_one_item(inputs):
            raise InputError("stream takes one input. For many, use generate or generate_iter.")
        options.pop("progress", None)
        options.setdefault("num_return_sequences", 1)  # Whatever the model's settings say.
        task = self._task(0, inputs, _prompts(prompts, 1)[0], self._table(options, 1))
        document = task if isinstance(task, Document) else Document([task], ["", ""])
        if any(each.num_results > 1 for each in document.tasks):
            raise InputError("stream gives one sequence. Leave num_return_sequences out.")
        return self._pieces(document)

    def score(
        self,
        inputs: TextOrIds | Iterable[TextOrIds],
        targets: TextOrIds | Iterable[TextOrIds],
        *,
        truncate: bool = False,
        source_language: str | Sequence[str | None] | None = None,
        target_language: str | Sequence[str | None] | None = None,
    ) -> Any:
        """The log-probability of each target given its input: a float, or a list for sequences.

        Text gets an EOS, which is scored too; ids are used as they are. One input may have many
        targets, and one target many inputs.
        """
        sources, answers = _items("inputs", inputs), _items("targets", targets)
        if is_one_item(inputs):
            sources *= len(answers)
        elif is_one_item(targets):
            answers *= len(sources)
        check_count("targets", answers, len(sources))
        options = {"source_language": source_language, "target_language": target_language}
        table = OptionTable(options | {"truncate": truncate}, len(sources))
        requests, forced = [], []
        for index, (source, target) in enumerate(zip(sources, answers, strict=True)):
            with _blaming(index):
                request, count = self._maker.scoring(source, target, table.row(index))
            requests.append(request)
            forced.append(count)
        found = zip(self._engine.run(requests).values(), forced, strict=True)
        scores = [math.fsum(outputs[0].log_probs[count:]) for outputs, count in found]
        return scores[0] if is_one_item(inputs) and is_one_item(targets) else scores

    def warm_up(
        self,
        *,
        batch_size: int = 1,
        input_tokens: int = 64,
        prompt_tokens: int = 32,
        **options: Any,
    ) -> None:
        """Compiles, side by side, what `generate(inputs, **options)` needs up to these sizes.

        Afterwards no call with those options waits for a compilation. One of another size runs
        in the nearest program that holds it, while its own is compiled.
        """
        sizes = (
            check_int("batch_size", batch_size, minimum=1),
            check_int("input_tokens", input_tokens, minimum=1),
            check_int("prompt_tokens", prompt_tokens, minimum=0),
        )
        progress = options.pop("progress", None)
        options |= {"constrain_prompt": False, "split_sentences": False}
        # Healing is another program, and healing a trailing space needs the largest table.
        table, prompts = self._table(options, 1), ("", "1", "1 ") if prompt_tokens else ("",)
        examples = [self._task(0, "1", prompt, table).requests[0] for prompt in prompts]
        plans = (
            plan for each in examples for plan in plans_up_to(each, self._runner.limits, *sizes)
        )
        programs = dict.fromkeys(map(self._runner.program_for, plans))
        compilations = [self._runner.compiler.start(program) for program in programs]
        with _progress_bar(progress, len(compilations), " programs") as bar:
            for compilation in compilations:
                compilation.wait()
                if compilation.error is not None:
                    raise compilation.error
                bar.update()
        self._runner.compiler.prefers_narrow = True

    def _table(self, options: Mapping[str, Any], count: int | None) -> OptionTable:
        return OptionTable(options, count, self._defaults.fill_in)

    def _task(self, index: int, source: Any, prompt: Any, table: OptionTable) -> Task | Document:
        with _blaming(index, "has a bad option: "):
            options = table.row(index)
        defaults = self._defaults.for_options(options, table.names)
        with _blaming(index):
            if not options.split_sentences:
                return self._maker.task(source, prompt, options, defaults)
            if not isinstance(source, str) or not (prompt is None or len(prompt) == 0):
                raise InputError(
                    f"has ids or a prompt, but {named('split_sentences')} takes only text."
                )
            found, gaps = sentences.split(source, options.source_language)
            return Document(
                [self._maker.task(each, None, options, defaults) for each in found], gaps
            )

    def _results_in_order(
        self, tasks: Iterator[Task | Document], progress: bool | None
    ) -> Iterator[Result]:
        ahead: collections.deque[Task | Document] = collections.deque()
        window, exhausted, failure = _FIRST_WINDOW, False, None
        with self._engine.connect() as connection, _progress_bar(progress, None) as bar:
            while ahead or not exhausted:
                if not exhausted and len(ahead) <= window:
                    fresh: list[Task | Document] = []
                    try:
                        fresh.extend(itertools.islice(tasks, window))
                    except Exception as error:
                        failure = error
                    connection.submit([request for task in fresh for request in task.requests])
                    ahead += fresh
                    exhausted, window = len(fresh) < window, min(2 * window, _LARGEST_WINDOW)
                if ahead:
                    task = ahead.popleft()
                    found = {request: connection.outputs_of(request) for request in task.requests}
                    bar.update()
                    yield task.result(found)
        if failure is not None:
            raise failure

    def _pieces(self, document: Document) -> Iterator[str]:
        for gap, task in itertools.zip_longest(document.gaps, document.tasks):
            if gap:
                yield gap
            if task is not None:
                yield from self._stream(task)

    def _stream(self, task: Task) -> Iterator[str]:
        request = dataclasses.replace(task.requests[0], streaming=True)
        detokeniser, sent = task.detokeniser(), 0
        with self._engine.connect() as connection:
            connection.submit([request])
            while isinstance(event := connection.next_event(), Tokens):
                sent += len(event.tokens)
                if piece := "".join(detokeniser.add(event.tokens, final=False)):
                    yield piece
            rest = connection.outputs_of(request)[0].tokens[sent:]
        if piece := "".join(detokeniser.add(rest, final=True)):
            yield piece


def _fields_of(options: type, arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {
        field.name: arguments[field.name]
        for field in dataclasses.fields(options)
        if field.name in arguments
    }


@contextlib.contextmanager
def _blaming(index: int, link: str = "") -> Iterator[None]:
    try:
        yield
    except InputError as cause:
        error = type(cause)(f"Input {index} {link}{cause}")
        error.index, error.problem = index, f"{link}{cause}"
        raise error from None


def _items(name: str, value: Any) -> list[Any]:
    if is_one_item(value):
        return [value]
    if isinstance(value, bytes | Mapping | set | frozenset) or not isinstance(value, Iterable):
        raise InputError(
            f"{name} is a {type(value).__name__}; give a string, a list of ids, or a list of those."
        )
    return list(value)


def _prompts(prompts: Any, count: int) -> list[Any]:
    if not is_listed(prompts) or is_one_item(prompts) or (count == 1 and len(prompts) == 0):
        return [prompts] * count
    check_count("prompts", prompts, count)
    return list(prompts)


def _with_prompt(item: Any, default: TextOrIds | None) -> tuple[Any, Any]:
    if isinstance(item, tuple) and len(item) == 2 and not is_one_item(item):
        return item[0], default if item[1] is None else item[1]
    return item, default


def _progress_bar(progress: bool | None, total: int | None, unit: str = " inputs") -> tqdm:
    if progress is None:
        # tqdm's None means "on a terminal". A short job is over before its bar would show.
        return tqdm(total=total, unit=unit, disable=True if total == 1 else None, delay=1)
    return tqdm(total=total, unit=unit, disable=not progress)
