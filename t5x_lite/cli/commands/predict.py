"""`t5x-lite predict`."""

import argparse
import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import t5x_lite
from t5x_lite.base.errors import InputError
from t5x_lite.cli import flags, inputs, model, option_flags, pipeline, steering, values
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.incomplete import IncompleteAnswers
from t5x_lite.cli.layouts import Answer
from t5x_lite.cli.unknown import UnknownCharacters
from t5x_lite.readers import Row
from t5x_lite.text.results import Result

SUMMARY = "Generate an answer for each input."
USAGE = "[TEXT ...]"

_ONLY_FOR_RECORDINGS = ("language", "segments", "duration")


def _fields_of(result: Result) -> dict[str, Any]:
    def for_text(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in pairs if name not in _ONLY_FOR_RECORDINGS}

    return dataclasses.asdict(result, dict_factory=for_text)


# The answer to a blank row.
EMPTY_RESULT: Answer = _fields_of(Result("", "", [], [], 0, 0, "")) | dict.fromkeys(
    ["log_prob", "score", "finish_reason"]
)
TABLE_FIELDS = (
    *("text", "completion", "log_prob", "score"),
    *("finish_reason", "truncated", "forced_close"),
)

logger = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("prompt").add_argument
    add("--prompt", type=values.text, metavar="TEXT", default="",
        help="text that each output starts with, unless its row has a prompt")  # fmt: skip
    add("--prompt-column", type=values.text, metavar="NAME", help="(default: prompt)")
    flags.add_input(parser)
    flags.add_output(parser)
    search = parser.add_argument_group("search")
    option_flags.add_flags(search, option_flags.SEARCH_OPTIONS.values())
    search.add_argument(
        "--no-early-stopping", dest="early_stopping", action="store_const", const="never",
        help="T5X's rule: beams go on while one could still win at the token limit. Slower.",
    )  # fmt: skip
    flags.add_constraint(parser)
    flags.add_terms(parser)
    flags.add_model(parser)


def run(args: argparse.Namespace) -> None:
    output_format, files = pipeline.output_format(args), steering.read_files(args)
    manifest = pipeline.begin(args, files)
    options = option_flags.given(args, [*option_flags.SEARCH_OPTIONS, "prefix"])
    options |= steering.options(args, files)
    input_column = args.input_column or "input"
    span_column = args.span_column or (args.span and input_column)
    model.check_options(
        args, options | ({"constraint": t5x_lite.constraints.Span("a")} if span_column else {})
    )
    prompt_column = _prompt_column(args, input_column)
    source = _read_input(args, input_column, prompt_column)
    places = range(2, (args.num_return_sequences or 1) + 1)
    if places and output_format == "text":
        logger.warning("Plain text has only the best hypothesis. See --output-format.")
    predictor, unknown = functools.cache(lambda: model.load(args)), UnknownCharacters()
    constrain_prompt = options.pop("constrain_prompt", False) if span_column else False

    def item(row: Row) -> tuple[Any, ...]:
        pair = row[input_column], row.values.get(prompt_column) or args.prompt
        if not span_column:
            return pair
        if not row[span_column].strip():
            raise InputError(f"{source.place(row)}: there is no text to take a span from.")
        span = t5x_lite.constraints.Span(row[span_column])
        return *pair, {"constraint": span, "constrain_prompt": constrain_prompt}

    def answer(rows: Iterator[Row], answered: int) -> Iterator[Answer]:
        items = map(item, rows)
        if (first := next(items, None)) is None:
            return
        seed = {} if args.seed is None else {"seed": args.seed + answered}
        for result in predictor().generate_iter(
            itertools.chain([first], items), **options | seed, progress=False
        ):
            fields = _fields_of(result)
            if output_format != "jsonl":
                for place, other in enumerate(result.hypotheses[1:], 2):
                    fields |= {f"text_{place}": other.text, f"score_{place}": other.score}
            unknown.add(result.unknown)
            yield fields

    # Releases spell a constraint's text with different tokens, so their answers may differ.
    is_constrained = span_column or "constraint" in options
    is_random = bool(args.temperature) and args.seed is None
    runners_up = [f"{name}_{place}" for name in ("text", "score") for place in places]
    with IncompleteAnswers(source, limit_is_given=args.max_new_tokens is not None) as incomplete:
        work = pipeline.Work(
            answer=answer,
            empty_answer=EMPTY_RESULT,
            table_fields=[*TABLE_FIELDS, *runners_up],
            is_random=is_random,
            is_repeatable=not (is_random or is_constrained),
            on_written=incomplete.add,
        )
        pipeline.run(args, source, work, manifest)
    unknown.report()


def _prompt_column(args: argparse.Namespace, input_column: str) -> str:
    """Names the column of prompts; "" if the inputs are in it, as in many data sets."""
    column = args.prompt_column or "prompt"
    return "" if column.casefold() == input_column.casefold() else column


def _read_input(args: argparse.Namespace, input_column: str, prompt_column: str) -> inputs.Input:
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
