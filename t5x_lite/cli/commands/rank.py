"""`t5x-lite rank`."""

import argparse
import functools
from collections.abc import Iterator, Sequence

from t5x_lite.cli import flags, inputs, model, option_flags, pipeline, steering
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.layouts import Answer
from t5x_lite.cli.unknown import UnknownCharacters, unknown_in
from t5x_lite.readers import Row
from t5x_lite.text.results import Ranked

SUMMARY = "Give the likeliest choices, with probabilities."
USAGE = "[TEXT ...]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("choices")
    flags.add_choices(group.add_mutually_exclusive_group(required=True).add_argument)
    group.add_argument(
        "--top-k", type=int, metavar="N", default=1, help="how many to write (default: 1)"
    )
    option_flags.add_flags(group, option_flags.SCORE_OPTIONS.values())
    flags.add_input(parser)
    flags.add_output(parser)
    flags.add_model(parser)


def run(args: argparse.Namespace) -> None:
    options = option_flags.given(args, [*option_flags.SCORE_OPTIONS, "prefix"])
    model.check_options(args, options)
    output_format, files = pipeline.output_format(args), steering.read_files(args)
    if args.top_k < 1 or not (choices := list(dict.fromkeys(steering.choices(args, files)))):
        raise UsageError("Give at least one choice, and a --top-k from 1 up.")
    manifest = pipeline.begin(args, files)
    column = args.input_column or "input"
    if args.texts:
        source = inputs.from_arguments(args, [{"input": text} for text in args.texts])
    else:
        source = inputs.from_file(args, {column: "--input-column"})
    predictor, unknown = functools.cache(lambda: model.load(args)), UnknownCharacters()
    unknown_in_choices = functools.cache(lambda: unknown_in(predictor().vocabulary, choices))

    def rankings(rows: Sequence[Row]) -> Iterator[Answer]:
        texts = [row[column] for row in rows]
        found = predictor().rank(texts, choices, top_k=args.top_k, progress=False, **options)
        for text in texts:
            unknown.add(unknown_in(predictor().vocabulary.source, [text]) + unknown_in_choices())
        return (_answer(each, output_format) for each in found)

    work = pipeline.Work(
        answer=pipeline.in_batches(rankings),
        empty_answer=_empty_answer(output_format),
        table_fields=_table_fields(min(args.top_k, len(choices))),
    )
    pipeline.run(args, source, work, manifest)
    unknown.report()


def _table_fields(count: int) -> list[str]:
    suffixes = ["", *(f"_{place}" for place in range(2, count + 1))]
    return [name + suffix for suffix in suffixes for name in ("label", "probability")]


def _empty_answer(output_format: str) -> Answer:
    if output_format == "text":
        return {"ranking": ""}
    return {"label": "", "probability": None, "ranking": []}


def _answer(ranking: Sequence[Ranked], output_format: str) -> Answer:
    if output_format == "text":
        return {"ranking": "\t".join(f"{each.text}\t{each.probability:.4g}" for each in ranking)}
    cells = [cell for each in ranking for cell in (each.text, each.probability)]
    if output_format != "jsonl":
        return dict(zip(_table_fields(len(ranking)), cells, strict=True))
    return {"label": cells[0], "probability": cells[1], "ranking": [e._asdict() for e in ranking]}
