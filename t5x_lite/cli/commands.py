"""What each command does."""

import argparse
import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import t5x_lite
from t5x_lite.base.errors import InputError, MissingExtraError
from t5x_lite.base.limits import MAX_BEAMS
from t5x_lite.cli import inputs, option_flags, pipeline, ranking
from t5x_lite.cli.constraints import choices_from, read_files, steering_from
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.layouts import Answer
from t5x_lite.cli.settings import digest, may_have_own_settings
from t5x_lite.cli.unknown import UnknownCharacters, unknown_in
from t5x_lite.readers import Row
from t5x_lite.text.options import EngineOptions, OptionTable
from t5x_lite.text.results import Result

if TYPE_CHECKING:
    from t5x_lite.text.predictor import Predictor

# The answer to a blank line. A header takes its fields from this, before any result exists.
_EMPTY_RESULT: Answer = dataclasses.asdict(Result("", "", [], [], 0, 0, "")) | dict.fromkeys(
    ["log_prob", "score", "finish_reason"]
)
_NOT_IN_TABLES = ("top_log_probs", "unknown")
_CUT_SHORT = {
    "length": "reached the token limit; see --max-new-tokens",
    "dead_end": "could not be completed under the constraint",
    "truncated": "came from an input that was cut; see --max-input-tokens",
}
_ROWS_SCORED_AT_ONCE = 256

logger = logging.getLogger(__name__)


def predict(args: argparse.Namespace) -> None:
    output_format = pipeline.output_format(args)
    search = option_flags.given(args, option_flags.SEARCH_OPTIONS)
    contents = read_files(args)
    manifest = pipeline.begin(args, _digests(contents))
    search |= steering_from(args, contents)
    input_column = args.input_column or "input"
    span_column = args.span_column or (args.span and input_column)
    _check_options(
        args, search | ({"constraint": t5x_lite.constraints.Span("a")} if span_column else {})
    )
    prompt_column = _prompt_column(args, input_column)
    source = _predict_input(args, input_column, prompt_column)
    places = range(2, (args.num_return_sequences or 1) + 1)
    runners_up = [f"text_{place}" for place in places]
    if runners_up and output_format == "text":
        logger.warning("Plain text has only the best hypothesis. See --output-format.")
    predictor = functools.cache(lambda: _load(args))
    endings: collections.Counter[str] = collections.Counter()
    unknown = UnknownCharacters()
    with_span = {"constrain_prompt": search.pop("constrain_prompt", False)} if span_column else {}

    def item(row: Row) -> tuple[Any, ...]:
        pair = args.prefix + row[input_column], row.values.get(prompt_column) or args.prompt
        if not span_column:
            return pair
        if not row[span_column].strip():
            raise InputError(f"{source.place(row)}: there is no text to take a span from.")
        return *pair, with_span | {"constraint": t5x_lite.constraints.Span(row[span_column])}

    def answer(rows: Iterator[Row], answered: int) -> Iterator[Answer]:
        items = map(item, rows)
        if (first := next(items, None)) is None:
            return
        seed = {} if args.seed is None else {"seed": args.seed + answered}
        for result in predictor().generate_iter(
            itertools.chain([first], items), **search | seed, progress=False
        ):
            fields = dataclasses.asdict(result)
            if output_format != "jsonl":
                for place, other in enumerate(result.hypotheses[1:], 2):
                    fields |= {f"text_{place}": other.text, f"score_{place}": other.score}
            unknown.add(result.unknown)
            yield fields

    def count(fields: Answer) -> None:
        endings[fields.get("finish_reason", "")] += 1
        endings["truncated"] += fields.get("truncated", False)

    scalars = [
        name for name, value in _EMPTY_RESULT.items() if value != [] and name not in _NOT_IN_TABLES
    ]
    # Releases differ in the tokens with which they spell a constraint's text.
    is_constrained = span_column or "constraint" in search
    is_repeatable = not is_constrained and (args.seed is not None or not args.temperature)
    columns = [*scalars, *runners_up, *(f"score_{place}" for place in places)]
    work = pipeline.Work(answer, _EMPTY_RESULT, columns, is_repeatable, count, scalars + runners_up)
    pipeline.run(args, source, work, manifest)
    for ending, remark in _CUT_SHORT.items():
        if endings[ending]:
            logger.warning("%s answer(s) %s.", f"{endings[ending]:,}", remark)
    unknown.report()


def score(args: argparse.Namespace) -> None:
    options = option_flags.given(args, option_flags.SCORE_OPTIONS)
    _check_options(args, options)
    manifest = pipeline.begin(args, {})
    input_column, target_column = args.input_column or "input", args.target_column or "target"
    source = _score_input(args, input_column, target_column)
    shared, unknown = None if args.texts else args.target, UnknownCharacters()
    predictor = functools.cache(lambda: _load(args))

    def log_probs(rows: Sequence[Row]) -> Iterator[Answer]:
        texts = [args.prefix + row[input_column] for row in rows]
        targets = [shared[0] if shared else row[target_column] for row in rows]
        scores, vocabulary = predictor().score(texts, targets, **options), predictor().vocabulary
        for text, target in zip(texts, targets, strict=True):
            unknown.add(unknown_in(vocabulary.source, [text]) + unknown_in(vocabulary, [target]))
        return ({"log_prob": float(each)} for each in scores)

    work = pipeline.Work(_in_batches(log_probs), {"log_prob": None}, ["log_prob"])
    pipeline.run(args, source, work, manifest)
    unknown.report()


def rank(args: argparse.Namespace) -> None:
    options = option_flags.given(args, option_flags.SCORE_OPTIONS)
    _check_options(args, options)
    output_format, contents = pipeline.output_format(args), read_files(args)
    if args.top_k < 1 or not (choices := list(dict.fromkeys(choices_from(args, contents)))):
        raise UsageError("Give at least one choice, and a --top-k from 1 up.")
    manifest = pipeline.begin(args, _digests(contents))
    column, unknown = args.input_column or "input", UnknownCharacters()
    if args.texts:
        source = inputs.from_arguments(args, [{"input": text} for text in args.texts])
    else:
        source = inputs.from_file(args, {column: "--input-column"})
    predictor = functools.cache(lambda: _load(args))

    def rankings(rows: Sequence[Row]) -> Iterator[Answer]:
        texts = [args.prefix + row[column] for row in rows]
        found = predictor().rank(texts, choices, top_k=args.top_k, progress=False, **options)
        in_choices = unknown_in(predictor().vocabulary, choices)
        for text in texts:
            unknown.add(unknown_in(predictor().vocabulary.source, [text]) + in_choices)
        return (ranking.answer_of(each, output_format) for each in found)

    fields = ranking.table_fields(min(args.top_k, len(choices)))
    work = pipeline.Work(_in_batches(rankings, 16), ranking.empty_answer(output_format), fields)
    pipeline.run(args, source, work, manifest)
    unknown.report()


def serve(args: argparse.Namespace) -> None:
    from t5x_lite.server.options import DEFAULT_MAX_PROGRAMS, ServerOptions

    args.max_programs = DEFAULT_MAX_PROGRAMS if args.max_programs is None else args.max_programs
    _check_options(args, {})
    options = ServerOptions(**option_flags.given(args, option_flags.SERVER_OPTIONS))
    try:
        from t5x_lite.server import app
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'Serving needs {error.name}. Install the extra: pip install "t5x-lite[serve]".'
        ) from error
    app.serve(functools.partial(_load, args), args.model, options)


def export(args: argparse.Namespace) -> None:
    from t5x_lite.checkpoints.export import export as write_folder

    where = option_flags.given(args, option_flags.SOURCE_OPTIONS)
    write_folder(args.source, args.folder, vocabulary=_vocabulary(args), **where)
    logger.info("Wrote %s.", args.folder)


def _in_batches(
    answer_batch: Callable[[Sequence[Row]], Iterator[Answer]], size: int = _ROWS_SCORED_AT_ONCE
) -> Callable[[Iterator[Row], int], Iterator[Answer]]:
    def answer(rows: Iterator[Row], answered: int) -> Iterator[Answer]:
        for start in itertools.count(0, size):
            if not (batch := list(itertools.islice(rows, size))):
                return
            try:
                yield from answer_batch(batch)
            except InputError as error:
                if error.index is not None:
                    error.index += start
                raise

    return answer


def _digests(contents: dict[str, Any]) -> dict[str, str]:
    return {name: f"a file with the digest {digest(text)}" for name, text in contents.items()}


def _check_options(args: argparse.Namespace, search: dict[str, Any]) -> None:
    """Has the library check them now, so that a contradiction does not wait for the model."""
    # The model's own number of beams is not known yet.
    one_beam = search.get("temperature") or search.get("draft")
    beams_may_come = may_have_own_settings(args) and not one_beam
    enough = {"num_beams": MAX_BEAMS} if beams_may_come and "num_return_sequences" in search else {}
    try:
        EngineOptions(**option_flags.given(args, option_flags.ENGINE_OPTIONS))
        OptionTable(enough | search, None)
    except InputError as error:
        raise UsageError(str(error)) from error


def _prompt_column(args: argparse.Namespace, input_column: str) -> str:
    """Empty if the inputs themselves are in that column, as they are in many data sets."""
    column = args.prompt_column or "prompt"
    return "" if column.casefold() == input_column.casefold() else column


def _predict_input(args: argparse.Namespace, input_column: str, prompt_column: str) -> inputs.Input:
    if args.texts and args.span_column:
        raise UsageError("--span-column goes with --input. For texts as arguments, pass --span.")
    if args.texts:
        source = inputs.from_arguments(args, [{"input": text} for text in args.texts])
    else:
        required = {input_column: "--input-column"}
        if args.span_column:
            required.setdefault(args.span_column, "--span-column")
        source = inputs.from_file(args, required, [prompt_column] if prompt_column else [])
    if args.prompt_column and prompt_column not in source.columns and source.total != 0:
        raise InputError(
            f"--prompt-column: the input has no separate column named {args.prompt_column!r}; "
            f"it has {', '.join(map(repr, source.columns))}."
        )
    return source


def _score_input(args: argparse.Namespace, input_column: str, target_column: str) -> inputs.Input:
    texts, targets = args.texts, args.target or []
    if args.target_column and (texts or targets):
        raise UsageError("--target-column goes with --input, and not with --target.")
    if not texts:
        if len(targets) > 1:
            raise UsageError("With a file, give one --target for all rows, or a target column.")
        columns = {input_column: "--input-column"}
        if not targets:
            columns[target_column] = "--target-column"
        return inputs.from_file(args, columns)
    if not targets or (len(texts) != len(targets) and 1 not in (len(texts), len(targets))):
        raise UsageError(
            f"There are {len(texts)} text(s) and {len(targets)} target(s). "
            "Give one --target, or one for each text."
        )
    pairs = zip(itertools.cycle(texts), itertools.cycle(targets))
    records = [
        {"input": text, "target": target}
        for text, target in itertools.islice(pairs, max(len(texts), len(targets)))
    ]
    return inputs.from_arguments(args, records)


def _load(args: argparse.Namespace) -> "Predictor":
    keywords = option_flags.given(args, option_flags.ENGINE_OPTIONS)
    return t5x_lite.Predictor.from_pretrained(args.model, vocabulary=_vocabulary(args), **keywords)


def _vocabulary(args: argparse.Namespace) -> Any:
    if args.vocabulary != "bytes":
        return args.vocabulary

    from t5x_lite.vocabulary import ByteVocabulary

    return ByteVocabulary()
