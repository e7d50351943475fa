"""Takes rows from the input, through a model, to the output."""

import argparse
import collections
import dataclasses
import itertools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tqdm import tqdm

from t5x_lite.base.errors import InputError
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.inputs import Input
from t5x_lite.cli.layouts import Answer, JsonLinesLayout, Layout, TableLayout, TextLayout
from t5x_lite.cli.manifest import Manifest
from t5x_lite.cli.output import Output
from t5x_lite.cli.settings import digest, settings_of
from t5x_lite.readers import Row, format_of, path_of

_MIN_BATCH, _MAX_BATCH = 16, 512

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Work:
    """What a command does to its rows.

    Attributes:
        answer: Answers rows in order, given how many have been answered before them.
        empty_answer: Every field of an answer, as a blank row has it. Plain text has the first.
        table_fields: The fields that a table has.
        is_random: Whether a row's answer differs from run to run.
        is_repeatable: Whether every run, of any release, gives a row much the same answer.
        on_written: Is called with each row and its answer, once they are written.
    """

    answer: Callable[[Iterator[Row], int], Iterator[Answer]]
    empty_answer: Answer
    table_fields: Sequence[str]
    is_random: bool = False
    is_repeatable: bool = True
    on_written: Callable[[Row, Answer], None] = lambda row, answer: None


def in_batches(
    answer_batch: Callable[[Sequence[Row]], Iterator[Answer]],
) -> Callable[[Iterator[Row], int], Iterator[Answer]]:
    """Makes a `Work.answer` from a function that answers a list of rows.

    Batches start small, so that the first rows come soon. They then grow, because each call has
    costs of its own, such as tokenising the choices.
    """

    def answer(rows: Iterator[Row], answered: int) -> Iterator[Answer]:
        start = 0
        while batch := list(itertools.islice(rows, min(max(start, _MIN_BATCH), _MAX_BATCH))):
            try:
                yield from answer_batch(batch)
            except InputError as error:
                if error.index is not None:
                    error.index += start
                raise
            start += len(batch)

    return answer


def output_format(args: argparse.Namespace) -> str:
    """Returns the format to write, after checking the output flags."""
    path = _output_path(args)
    if args.resume and path is None:
        raise UsageError("--resume needs the --output file that it should finish.")
    if path and path.suffix.lower() == ".json" and not args.output_format:
        raise UsageError("The output has one object on each line. Name it .jsonl, not .json.")
    if path and path.suffix.lower() in (".xlsx", ".xlsm"):
        raise UsageError("Workbooks are not written. Write .csv, and import it as UTF-8.")
    return args.output_format or (format_of(path) if path else "text")


def begin(args: argparse.Namespace, files: Mapping[str, Any]) -> Manifest | None:
    """Returns the output file's manifest. Call it before anything slow, in case of a kill.

    `files` has the content of each file that a flag names, by the flag's name.
    """
    kind, path = output_format(args), _output_path(args)
    if path is None:
        return None
    resolved = {name: f"a file with the digest {digest(each)}" for name, each in files.items()}
    manifest = Manifest(path, settings_of(args, {**resolved, "output_format": kind}))
    if args.overwrite:
        manifest.note_overwrite()
    return manifest


def run(args: argparse.Namespace, source: Input, work: Work, manifest: Manifest | None) -> None:
    layout = _layout(args, source, work)

    def records_for(rows: Sequence[Row], answered: int) -> Iterator[str]:
        return (layout.record(*pair) for pair in _paired(iter(rows), source, work, answered))

    with Output(_output_path(args), layout, manifest) as output:
        output.check(source, may_exist=args.resume or args.overwrite)
        written = answered = 0
        if args.resume and (earlier := output.resume(source)):
            earlier.check_answers(
                records_for, is_random=work.is_random, is_repeatable=work.is_repeatable
            )
            written, answered = earlier.rows, earlier.answered
        if written:
            logger.info("%s already has %s row(s).", args.output, f"{written:,}")
        hidden = not _shows_progress(args, source)
        with tqdm(total=source.total, initial=written, unit="row", disable=hidden) as bar:
            for burst in source.bursts():
                for row, answer in _paired(burst, source, work, answered):
                    output.write(row, answer)
                    work.on_written(row, answer)
                    answered += not source.is_blank(row)
                    bar.update()
        output.finish()


def _paired(
    rows: Iterator[Row], source: Input, work: Work, answered: int
) -> Iterator[tuple[Row, Answer]]:
    """Yields each row with its answer. The model reads ahead, and never sees a blank row."""
    waiting: collections.deque[tuple[int | None, Row]] = collections.deque()

    def for_the_model() -> Iterator[Row]:
        index = 0
        for row in rows:
            if source.is_blank(row):
                waiting.append((None, row))
            else:
                waiting.append((index, row))
                index += 1
                yield row

    def blank_rows() -> Iterator[tuple[Row, Answer]]:
        while waiting and waiting[0][0] is None:
            yield waiting.popleft()[1], {}

    try:
        for answer in work.answer(for_the_model(), answered):
            yield from blank_rows()
            yield waiting.popleft()[1], answer
    except InputError as error:
        if error.index is None or (row := dict(waiting).get(error.index)) is None:
            raise
        raise InputError(f"{source.place(row)}: the input {error.problem}") from error
    yield from blank_rows()


def _output_path(args: argparse.Namespace) -> Path | None:
    return None if args.output in (None, "-") else path_of(args.output)


def _layout(args: argparse.Namespace, source: Input, work: Work) -> Layout:
    kind = output_format(args)
    if kind == "text":
        return TextLayout(next(iter(work.empty_answer)))
    if kind == "jsonl":
        return JsonLinesLayout(work.empty_answer)
    delimiter, guarded = "," if kind == "csv" else "\t", not args.no_formula_guard
    return TableLayout(source.columns, work.table_fields, delimiter, guarded=guarded)


def _shows_progress(args: argparse.Namespace, source: Input) -> bool:
    if args.progress is not None:
        return args.progress
    answers_are_on_screen = _output_path(args) is None and sys.stdout.isatty()
    return sys.stderr.isatty() and not (args.quiet or answers_are_on_screen or source.total == 1)
