"""Turns the arguments of one call into the engine's requests, and says how to read the answer."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from t5x_lite.base.checks import check_flag, check_int
from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.engine.connections import Found
from t5x_lite.engine.request import RankRequest, Request, SearchRequest
from t5x_lite.engine.trees import as_trees
from t5x_lite.search.drafts import DRAFT_LENGTHS, DraftProposer
from t5x_lite.search.processors.required_terms import RequiredTerms
from t5x_lite.text import ranking, rounds, sentences
from t5x_lite.text.arguments import blaming, choices_of, items_of, prompts_for, stream_of, unpacked
from t5x_lite.text.model_defaults import ModelDefaults
from t5x_lite.text.options import FOR_AUDIO, OptionTable, check_count, from_column
from t5x_lite.text.rounds import Job
from t5x_lite.text.sentences import AnyTask, Document
from t5x_lite.text.steering import requiring
from t5x_lite.text.tasks import Task, TaskMaker, is_one_item
from t5x_lite.text.translation import languages
from t5x_lite.text.translation.aligner import Aligner, Pair
from t5x_lite.text.translation.placeholders import Mark, find_marks, marks_between
from t5x_lite.text.translation.sentence import Sentence

Keywords = Mapping[str, Any]

_TRANSLATION_BEAMS = 4


@dataclasses.dataclass
class Call:
    """The requests of each input, and the function from all their outputs to the answer.

    An answer that takes more rounds is a job or `Many` of them, which `delivery.answer` runs.
    """

    inputs: list[list[Request]]
    answer: Callable[[Found], Any]

    @property
    def requests(self) -> list[Request]:
        return [request for each in self.inputs for request in each]


@dataclasses.dataclass(frozen=True)
class Calls:
    """`Predictor` explains the arguments of each method."""

    maker: TaskMaker
    defaults: ModelDefaults
    aligner: Aligner

    def generate(self, inputs: Any, prompts: Any, options: Keywords) -> Call:
        inputs = from_column("inputs", inputs)
        items = items_of("inputs", inputs)
        table = self._table(options, len(items))
        rows = enumerate(zip(items, prompts_for(prompts, len(items)), strict=True))
        tasks = [self._task(index, table, source, prompt) for index, (source, prompt) in rows]

        def in_rounds(found: Found) -> Job[Any]:
            return _one_or_all((yield from sentences.finish_all(tasks, found)), inputs)

        def at_once(found: Found) -> Any:
            return _one_or_all([task.result(found) for task in tasks], inputs)  # type: ignore[union-attr]

        answer = in_rounds if sentences.sentences_in(tasks) else at_once
        return Call([[*task.requests] for task in tasks], answer)

    def translate(self, inputs: Any, options: Keywords) -> Call:
        maker, given = self.maker, {k: v for k, v in options.items() if v is not None}
        own: dict[str, Any] = {"split_sentences": True, "placeholders": True}
        if "num_beams" not in self.defaults.search and not given.get("draft"):
            own["num_beams"] = 1 if given.get("temperature") else _TRANSLATION_BEAMS
        codes = maker.vocabulary.source.languages
        own = languages.for_model(own | given, codes, maker.config, maker.default_prefix)
        return self.generate(inputs, None, own)

    def align(self, inputs: Any, outputs: Any, options: Keywords) -> Call:
        inputs, outputs = from_column("inputs", inputs), from_column("outputs", outputs)
        maker, pairs = self.maker, []
        for index, (source, output, row) in enumerate(_paired(inputs, "outputs", outputs, options)):
            with blaming(index):
                request, _ = maker.scoring(source, output, row)
                prefix = maker.prefix(row, source) if isinstance(source, str) else ""
                text = source if isinstance(source, str) else maker.text_of(source)
                written = (
                    output if isinstance(output, str) else maker.text_of(output, is_input=False)
                )
            pairs.append(Pair(request, prefix, text, written, request.prompt, maker.vocabulary))

        def answer(found: Found) -> Job[Any]:
            yield from self.aligner.choose_heads()
            each = yield from rounds.in_groups(self.aligner.words(pair) for pair in pairs)
            return _one_or_all(each, inputs) if is_one_item(outputs) else each

        return Call([[] for _ in pairs], answer)

    def generate_iter(self, inputs: Any, prompts: Any, options: Keywords) -> Iterator[AnyTask]:
        items, table = enumerate(stream_of(inputs)), self._table(options, None)
        return (self._task(index, table, *unpacked(item, prompts)) for index, item in items)

    def stream(self, inputs: Any, prompts: Any, options: Keywords) -> Document:
        if not is_one_item(from_column("inputs", inputs)):
            raise InputError("stream takes one input. For many, use generate or generate_iter.")
        # One sequence, whatever the model's settings say.
        own = {"num_return_sequences": 1} | {k: v for k, v in options.items() if k != "progress"}
        task = self._task(0, self._table(own, 1), inputs, prompts_for(prompts, 1)[0])
        document = task if isinstance(task, Document) else Document([task])
        if own["num_return_sequences"] not in (None, 1):
            raise InputError("stream gives one sequence. Leave num_return_sequences out.")
        return document

    def score(self, inputs: Any, targets: Any, options: Keywords, *, per_token: bool) -> Call:
        check_flag("per_token", per_token)
        inputs, targets = from_column("inputs", inputs), from_column("targets", targets)
        pairs = []
        for index, row in enumerate(_paired(inputs, "targets", targets, options)):
            with blaming(index):
                pairs.append(self.maker.scoring(*row))

        def answer(found: Found) -> Any:
            each = [found[request][0].log_probs[forced:] for request, forced in pairs]
            scores = each if per_token else [math.fsum(tokens) for tokens in each]
            return _one_or_all(scores, inputs) if is_one_item(targets) else scores

        return Call([[request] for request, _ in pairs], answer)

    def rank(self, inputs: Any, choices: Any, top_k: int | None, options: Keywords) -> Call:
        inputs = from_column("inputs", inputs)
        sources, texts = items_of("inputs", inputs), choices_of(choices)
        top_k = None if top_k is None else check_int(named("top_k"), top_k, minimum=1)
        table, rankings, forests = OptionTable(options, len(sources)), [], {}
        for index, source in enumerate(sources):
            with blaming(index):
                row = table.row(index)
                request, forced = self.maker.scoring(source, "", row)
                if (key := (request.start_token, request.prompt)) not in forests:
                    targets = [self.maker.target(text, row) for text in texts]
                    ranking.check_distinct(texts, targets)
                    for text, ids in zip(texts, targets, strict=True):
                        self.maker.check_readable(text, ids)
                    trees, edges = as_trees(request.start_token, targets)
                    forests[key] = trees, [path[forced:] for path in edges]
            trees, edges = forests[key]
            ranked = RankRequest(input=request.input, start_token=request.start_token, trees=trees)
            rankings.append(ranking.Ranking(ranked, texts, edges, top_k))
        return Call(
            [[each.request] for each in rankings],
            lambda found: _one_or_all([each.result(found) for each in rankings], inputs),
        )

    def alternatives(self, source: Any, prompt: Any, count: int, options: Keywords) -> Call:
        count = check_int("count", count, minimum=1, maximum=ranking.MAX_ALTERNATIVES)
        if not is_one_item(from_column("inputs", source)):
            raise InputError("alternatives takes one input.")
        own = {**options, "num_beams": ranking.beams_for(count)}
        if isinstance(prompt, str) and prompt != prompt.rstrip():  # Its last word is whole.
            prompt, own["heal_prompt"] = prompt.rstrip(), False
        defaults = ModelDefaults(
            max_new_tokens=ranking.MAX_WORD_TOKENS, suppressed=self.defaults.suppressed
        )
        row = OptionTable(own, 1).row(0)
        with blaming(0):
            task = self.maker.task(source, prompt, row, defaults)
        request = ranking.for_one_word(task)
        return Call([[request]], lambda found: ranking.next_words(task, found[request], count))

    def examples(
        self, options: Keywords, *, prompted: bool, input_tokens: int
    ) -> list[SearchRequest]:
        """One request for each kind of search that `generate` can start with these options."""
        own = {**options, "constrain_prompt": False}
        checked = self._table(own, 1).row(0)
        # Healing is another program, and healing a trailing space needs the largest table.
        prompts = ("", "1", "1 ") if prompted and not checked.split_sentences else ("",)
        own |= {"glossary": None, "placeholders": None}
        found: list[Any] = [self.generate("1", prompt, own).requests[0] for prompt in prompts]
        if checked.glossary:  # A correction has stop strings, or a term as its prompt's end.
            plain = dataclasses.replace(checked, glossary=None, placeholders=None)
            defaults = self.defaults.for_options(plain, own)
            stop = None if plain.terms and plain.terms.required else ("1",)
            for heals, stops in ((True, None), (True, stop), (False, stop)):
                each = dataclasses.replace(plain, heal_prompt=heals, stop=stops)
                found += self.maker.task("1", "1", each, defaults).requests[:1]
        if checked.draft is True:  # It is then as long as the input.
            longest = DraftProposer([0] * min(input_tokens, DRAFT_LENGTHS[-1]))  # type: ignore[arg-type]
            found = [dataclasses.replace(each, proposer=longest) for each in found]
        return found + [requiring(each, RequiredTerms()) for each in found if checked.placeholders]

    def _table(self, options: Keywords, count: int | None) -> OptionTable:
        return OptionTable(options, count, self.defaults.fill_in)

    def _task(
        self, index: int, table: OptionTable, source: Any, prompt: Any, own: Keywords | None = None
    ) -> AnyTask:
        with blaming(index, "has a bad option: "):
            options = table.row(index, own)
            if unusable := [f.name for f in FOR_AUDIO if getattr(options, f.name) != f.default]:
                raise InputError(f"{named(unusable[0])} is only for recordings. Leave it out.")
        defaults = self.defaults.for_options(options, {*table.names, *(own or ())})
        with blaming(index):
            marks = []
            if options.placeholders:
                if not isinstance(source, str):
                    raise InputError(f"is ids, but {named('placeholders')} needs text.")
                marks = find_marks(options.pattern, source)

            def task(source: Any, marks: Sequence[Mark]) -> Task | Sentence:
                if not (options.align or options.glossary or options.placeholders):
                    return self.maker.task(source, prompt, options, defaults)
                shared: Any = {"defaults": defaults, "maker": self.maker, "aligner": self.aligner}
                return Sentence(source, marks, prompt, options, index=index, **shared).simplified()

            if not options.split_sentences:
                return task(source, marks)
            if not isinstance(source, str) or not (prompt is None or len(prompt) == 0):
                raise InputError(
                    f"has ids or a prompt, but {named('split_sentences')} takes only text."
                )
            known, given = self.maker.vocabulary.source.languages, options.source_language
            language = languages.iso_code(given or known.default_source)
            if given and not language and given not in known.codes:
                raise InputError(
                    f"has the {named('source_language')} {given!r}. Give a code such as 'de'."
                )
            spans = sentences.split(source, language, marks)
            tasks = [task(source[a:b], marks_between(marks, a, b)) for a, b in spans]
            return Document(tasks, source, spans, has_words=options.align)


def _paired(inputs: Any, name: str, outputs: Any, options: Keywords) -> Iterator[tuple[Any, ...]]:
    """Yields each input, its output and its options. One may have many, and many one."""
    sources, answers = items_of("inputs", inputs), items_of(name, outputs)
    if is_one_item(inputs):
        sources *= len(answers)
    elif is_one_item(outputs):
        answers *= len(sources)
    check_count(name, answers, len(sources))
    table = OptionTable(options, len(sources))
    for index, pair in enumerate(zip(sources, answers, strict=True)):
        with blaming(index):
            row = table.row(index)
        yield *pair, row


def _one_or_all(answers: list[Any], inputs: Any) -> Any:
    return answers[0] if is_one_item(inputs) else answers
