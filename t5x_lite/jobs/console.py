"""Writes a job's log lines to standard error, with a progress bar below them."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

# Warnings of gin and seqio that do not apply to these jobs.
_NOISE = (
    "Path not found",
    "Given sequence lengths",
    "'logger_cls' is empty",
    "Features not in `features_length`",
)


def progress_bar(total: int, unit: str, **options: Any) -> tqdm:
    """Returns a bar that is shown only on a terminal, and only by the first process."""
    import jax  # Late, so that --help does not wait for it.

    return tqdm(total=total, unit=unit, disable=jax.process_index() > 0 or None, **options)


class _BesideProgressBar(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not record.getMessage().startswith(_NOISE):
            tqdm.write(self.format(record), file=sys.stderr)


@contextlib.contextmanager
def logging_to_standard_error() -> Iterator[None]:
    handler = _BesideProgressBar()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    ours = logging.getLogger("t5x_lite")
    level = ours.level
    ours.setLevel(logging.INFO)
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)
        ours.setLevel(level)
