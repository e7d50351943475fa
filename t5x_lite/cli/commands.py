"""What `predict`, `score` and `export` do."""

import argparse
import collections
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import t5x_lite
from t5x_lite.base.errors import InputError
from t5x_lite.base.limits import MAX_BEAMS
from t5x_lite.cli import inputs, option_flags, pipeline
from t5x_lite.cli.constraints import constraint_from, read_constraint_file
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.layouts import Answer
from t5x_lite.cli.settings import digest, may_have_own_settings
from t5x_lite.readers import Row
from t5x_lite.text.options import EngineOptions, OptionTable
from t5x_lite.text.results import Result

if TYPE_CHECKING:
    from t5x_lite.text.predictor import Predictor

# The answer to a blank line. A header takes its fields from this, before any result exists.
_EMPTY_RESULT: Answer = dataclasses.asdict(Result("", "", [], [], 0, 0, "")) | dict.fromkeys(
    ["log_prob", "score", "finish_reason"]
)
_CUT_SHORT = {
    "length": "reached the token limit; see --max-new-tokens",
    "dead_end": "could not be completed under the constraint",
    "truncated": "came from an input that was cut; see --max-input-tokens",
}
_PAIRS_SCORED_AT_ONCE = 256

logger = logging.getLogger(__name__)


def predict(args: argparse.Namespace) -> None:
    output_format = pipeline.output_format(args)
    search = option_flags.given(args, option_flags.SEARCH_OPTIONS)
    contents = read_constraint_file(args)
    files = {name: f"a file with the digest {digest(text)}" for name, text in contents.items()}
    manifest = pipeline.begin(args, files)
    if (constraint := constraint_from(args, contents)) is not None:
        search["constraint"] = constraint
    _check_options(args, search)
    input_column = args.input_column or "input"
    prompt_column = _prompt_column(args, input_column)
    source = _predict_input(args, input_column, prompt_column)
    runners_up = [f"text_{rank}" for rank in range(2, (args.num_return_sequences or 1) + 1)]
    if runners_up and output_format == "text":
        logger.warning("Plain text has only the best hypothesis. See --output-format.")
    predictor = functools.cache(lambda: _load(args))
    endings: collections.Counter[str] = collections.Counter()

    def answer(rows: Iterator[Row], answered: int) -> Iterator[Answer]:
        items = (
            (args.prefix + row[input_column], row.values.get(prompt_column) or args.prompt)
            for row in rows
        )
        if (first := next(items, None)) is None:
            return
        seed = {} if args.seed is None else {"seed": args.seed + answered}
        for result in predictor().generate_iter(
            itertools.chain([first], items), **search | seed, progress=False
        ):
            fields = dataclasses.asdict(result)
            if output_format != "jsonl":
                others = (each.text for each in result.hypotheses[1:])
                fields.update(zip(runners_up, others, strict=False))
            yield fields

    def count(fields: Answer) -> None:
        endings[fields.get("finish_reason", "")] += 1
        endings["truncated"] += fields.get("truncated", False)

    scalars = [name for name, value in _EMPTY_RESULT.items() if value != []]
    # Releases differ in the tokens with which they spell a constraint's text.
    is_repeatable = constraint is None and (args.seed is not None or not args.temperature)
    work = pipeline.Work(answer, _EMPTY_RESULT, scalars + runners_up, is_repeatable, count)
    pipeline.run(args, source, work, manifest)
    for ending, remark in _CUT_SHORT.items():
        if endings[ending]:
            logger.warning("%s answer(s) %s.", f"{endings[ending]:,}", remark)


def score(args: argparse.Namespace) -> None:
    options = option_flags.given(args, option_flags.SCORE_OPTIONS)
    _check_options(args, options)
    manifest = pipeline.begin(args, {})
    input_column, target_column = args.input_column or "input", args.target_column or "target"
    source = _score_input(args, input_column, target_column)
    shared = None if args.texts else args.target
    predictor = functools.cache(lambda: _load(args))

    def log_probs(rows: Sequence[Row]) -> Iterator[Answer]:
        texts = [args.prefix + row[input_column] for row in rows]
        targets = [shared[0] if shared else row[target_column] for row in rows]
        scores = predictor().score(texts, targets, **options)
        return ({"log_prob": float(each)} for each in scores)

    def answer(rows: Iterator[Row], answered: int) -> Iterator[Answer]:
        for start in itertools.count(0, _PAIRS_SCORED_AT_ONCE):
            if not (batch := list(itertools.islice(rows, _PAIRS_SCORED_AT_ONCE))):
                return
            try:
                yield from log_probs(batch)
            except InputError as error:
                if error.index is not None:
                    error.index += start
                raise

    pipeline.run(args, source, pipeline.Work(answer, {"log_prob": None}, ["log_prob"]), manifest)


def export(args: argparse.Namespace) -> None:
    from t5x_lite.checkpoints.export import export as write_folder

    where = option_flags.given(args, option_flags.SOURCE_OPTIONS)
    write_folder(args.source, args.folder, vocabulary=_vocabulary(args), **where)
    logger.info("Wrote %s.", args.folder)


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
    if args.texts:
        source = inputs.from_arguments(args, [{"input": text} for text in args.texts])
    else:
        optional = [prompt_column] if prompt_column else []
        source = inputs.from_file(args, {input_column: "--input-column"}, optional)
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
