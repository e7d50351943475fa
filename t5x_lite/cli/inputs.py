"""Where a command's rows come from: arguments, a file, or a pipe or terminal."""

import argparse
import dataclasses
import functools
import itertools
import logging
import os
import queue
import stat
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence

from t5x_lite.base.errors import FileError
from t5x_lite.cli import encodings
from t5x_lite.cli.flags import UsageError
from t5x_lite.readers import STANDARD_INPUT, Row, format_of, name_of, path_of, read_rows

_READ_AHEAD_ROWS = 1024
_PAUSE_SECONDS = 0.05

logger = logging.getLogger(__name__)


@dataclasses.dataclass
class Input:
    """Rows, and what is known of them before any is answered.

    Attributes:
        name: The file's name; None for arguments.
        columns: The columns of all the rows. For a pipe, those of its first row.
        total: The number of rows; None for a pipe or a terminal.
        status: Identifies the file, so that it is never written to.
    """

    name: str | None
    rows: Iterator[Row]
    columns: Sequence[str]
    total: int | None
    is_plain_text: bool = False
    status: os.stat_result | None = None

    def place(self, row: Row) -> str:
        return f"{self.name}, line {row.line}" if self.name else f"Text {row.line}"

    def peek(self) -> Row | None:
        """Returns the next row, and leaves it in `rows`."""
        ahead = list(itertools.islice(self.rows, 1))
        self.rows = itertools.chain(ahead, self.rows)
        return ahead[0] if ahead else None

    def is_blank(self, row: Row) -> bool:
        """Whether a file's row has no text for the model, which would make up an answer to it."""
        return self.name is not None and not any(map(str.strip, row.values.values()))

    def bursts(self) -> Iterator[Iterator[Row]]:
        """Splits the remaining rows into runs, which end wherever a pipe's writer pauses."""
        return iter([self.rows]) if self.total is not None else _split_at_pauses(self.rows)


def from_arguments(args: argparse.Namespace, records: Sequence[Mapping[str, str]]) -> Input:
    if args.input or args.input_column or args.input_format:
        raise UsageError("Give texts as arguments or with --input and its flags, not both.")
    for text in args.texts:
        # Path raises on a name that is too long. A mere word may be a file's name by chance.
        if "." in text and os.path.isfile(text):  # noqa: PTH113
            raise UsageError(
                f"{text} is a file. To read it, put --input before it. If its name is the input, "
                "give that on standard input."
            )
    rows = [Row(number, record, record) for number, record in enumerate(records, 1)]
    return Input(None, iter(rows), list(records[0]), len(rows))


def from_file(
    args: argparse.Namespace, required: Mapping[str, str], optional: Sequence[str] = ()
) -> Input:
    """Opens `--input`. A file is checked whole first, so that its last row cannot stop a long run.

    `required` maps each column that every row needs to the flag that chooses it.
    """
    path = STANDARD_INPUT if args.input is None else args.input
    name = name_of(path)
    is_plain_text = (args.input_format or format_of(path)) == "text"
    if is_plain_text and args.input_column:
        raise UsageError(f"{name} is read as plain text, with no columns. Pass --input-format.")
    read = functools.partial(
        read_rows,
        path,
        required=list(required),
        optional=optional,
        chosen_by=required,
        format=args.input_format,
        decoding=encodings.of_input(args, path),
        delimiter=args.delimiter,
        quotes=args.quotes,
        sheet=args.sheet,
    )
    status = status_of(path)
    rows, total = read(), None
    if path != STANDARD_INPUT and stat.S_ISREG(status.st_mode):
        columns, total = _survey(read())
    else:
        if path == STANDARD_INPUT and sys.stdin.isatty():
            logger.info("Type one input on each line; Ctrl-D ends.")
        first = list(itertools.islice(rows, 1))
        columns, _ = _survey(iter(first))
        rows = itertools.chain(first, rows)
    if not columns:
        logger.warning("%s has no rows.", name)
    return Input(name, rows, columns or list(required), total, is_plain_text, status)


def status_of(path: str) -> os.stat_result:
    if path == STANDARD_INPUT and sys.stdin is None:
        raise FileError("Standard input is closed. Give texts as arguments, or with --input.")
    try:
        return os.fstat(0) if path == STANDARD_INPUT else path_of(path).stat()
    except OSError as error:
        raise FileError(f"Cannot read {name_of(path)}: {error.strerror}.") from error


def _survey(rows: Iterator[Row]) -> tuple[list[str], int]:
    columns: dict[str, None] = {}
    total = 0
    for row in rows:
        columns.update(dict.fromkeys(row.columns))
        total += 1
    return list(columns), total


def _split_at_pauses(rows: Iterator[Row]) -> Iterator[Iterator[Row]]:
    """Ends a run when no row comes for a moment, as the sender may be waiting for an answer."""
    arrivals: queue.Queue[Row | Exception | None] = queue.Queue(_READ_AHEAD_ROWS)
    ended = False

    def receive() -> None:
        try:
            for row in rows:
                arrivals.put(row)
            arrivals.put(None)
        except Exception as error:
            arrivals.put(error)

    def burst(arrival: Row | Exception | None) -> Iterator[Row]:
        nonlocal ended
        while arrival is not None:
            if isinstance(arrival, Exception):
                raise arrival
            yield arrival
            try:
                arrival = arrivals.get(timeout=_PAUSE_SECONDS)
            except queue.Empty:
                return
        ended = True

    threading.Thread(target=receive, daemon=True).start()
    while not ended and (first := arrivals.get()) is not None:
        yield burst(first)
