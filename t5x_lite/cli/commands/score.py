"""`t5x-lite score`."""

import argparse
import functools
import itertools
from collections.abc import Iterator, Sequence

from t5x_lite.cli import flags, inputs, model, option_flags, pipeline, values
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.layouts import Answer
from t5x_lite.cli.unknown import UnknownCharacters, unknown_in
from t5x_lite.readers import Row

SUMMARY = "Give each target's log-probability."
USAGE = "[TEXT ...]"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("target")
    add = group.add_argument
    add("--target", type=values.text, metavar="TEXT", action="append",
        help="one for all inputs, one for each TEXT, or several for one TEXT")  # fmt: skip
    add("--target-column", type=values.text, metavar="NAME", help="(default: target)")
    option_flags.add_flags(group, option_flags.SCORE_OPTIONS.values())
    flags.add_input(parser)
    flags.add_output(parser)
    flags.add_model(parser)


def run(args: argparse.Namespace) -> None:
    options = option_flags.given(args, [*option_flags.SCORE_OPTIONS, "prefix"])
    model.check_options(args, options)
    manifest = pipeline.begin(args, {})
    input_column, target_column = args.input_column or "input", args.target_column or "target"
    source = _read_input(args, input_column, target_column)
    common_target = args.target[0] if args.target and not args.texts else None
    predictor, unknown = functools.cache(lambda: model.load(args)), UnknownCharacters()

    def log_probs(rows: Sequence[Row]) -> Iterator[Answer]:
        texts = [row[input_column] for row in rows]
        targets = [row[target_column] if common_target is None else common_target for row in rows]
        scores, vocabulary = predictor().score(texts, targets, **options), predictor().vocabulary
        for text, target in zip(texts, targets, strict=True):
            unknown.add(unknown_in(vocabulary.source, [text]) + unknown_in(vocabulary, [target]))
        return ({"log_prob": float(each)} for each in scores)

    work = pipeline.Work(
        answer=pipeline.in_batches(log_probs),
        empty_answer={"log_prob": None},
        table_fields=["log_prob"],
    )
    pipeline.run(args, source, work, manifest)
    unknown.report()


def _read_input(args: argparse.Namespace, input_column: str, target_column: str) -> inputs.Input:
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
