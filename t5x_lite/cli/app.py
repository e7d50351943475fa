"""Runs a command, and turns whatever stops it into one line and an exit status."""

import contextlib
import logging
import sys
from collections.abc import Iterator, Sequence

from t5x_lite.base import process
from t5x_lite.base.errors import Error
from t5x_lite.base.options import named_as_flags
from t5x_lite.cli.flags import UsageError
from t5x_lite.cli.parser import command_module, parse


def main(argv: Sequence[str] | None = None) -> int:
    """Runs a command line, and returns its exit status. `--help` exits by itself."""
    process.fill_closed_streams()
    interrupted = "interrupted."
    try:
        args = parse(sys.argv[1:] if argv is None else argv)
        if hasattr(args, "resume") and args.output:
            interrupted += " Run it again with --resume to finish."
        with (
            process.interruptible(f"t5x-lite: {interrupted}"),
            _logging_to_stderr(quiet=args.quiet),
            named_as_flags(),
        ):
            status = command_module(args.command).run(args)
    except UsageError as error:
        return _stop(2, f"error: {error}")
    except BrokenPipeError:
        return _stop(141, "stopped: the program that was reading the output has ended.")
    except (Error, OSError, MemoryError, RuntimeError) as error:
        # A device that runs out of memory raises JAX's kind of RuntimeError.
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            return _stop(
                1, "error: out of memory. Lower --max-batch-size, or try --precision int8."
            )
        if not isinstance(error, Error | OSError):
            raise
        return _stop(1, f"error: {error}")
    except KeyboardInterrupt:
        return _stop(process.INTERRUPTED, interrupted)
    return status or 0


def _stop(status: int, message: str) -> int:
    print("t5x-lite:", *filter(None, map(str.strip, message.splitlines())), file=sys.stderr)
    return status


@contextlib.contextmanager
def _logging_to_stderr(*, quiet: bool) -> Iterator[None]:
    said: set[str] = set()

    def is_new(record: logging.LogRecord) -> bool:
        """Drops a repeated message. An input file is read twice."""
        message = record.getMessage()
        new = message not in said
        said.add(message)
        return new

    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(logging.Formatter("t5x-lite: %(message)s"))
    handler.addFilter(is_new)
    logger = logging.getLogger("t5x_lite")
    level, propagate = logger.level, logger.propagate
    logger.addHandler(handler)
    logger.setLevel(logging.ERROR if quiet else logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
        logger.propagate = propagate
