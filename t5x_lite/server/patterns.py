"""Refuses a client's `placeholders` pattern if compiling or matching it would take much memory."""

import contextlib
import re
import sys
from collections.abc import Iterator

import psutil
import regex

from t5x_lite.base.errors import InputError

MAX_CHARACTERS = 1000
MAX_COMPILED_BYTES = 2**20
_TRIAL_BYTES = 32 * 2**20
# A call of a group, by its number or name, or of the whole pattern.
_CALL = re.compile(r"\(\?(?:[R\d&]|[+-][\d\s#]|P[^<=])")


def check_text(pattern: str) -> None:
    """Checks what shows without compiling. A group that calls itself may recurse without end."""
    if len(pattern) > MAX_CHARACTERS:
        raise InputError(
            f"placeholders is {len(pattern):,} characters long; the limit is {MAX_CHARACTERS:,}."
        )
    if _CALL.search(re.sub(r"\\.", "x", pattern)):
        raise InputError(
            "placeholders is recursive, as with (?R) or (?1), which the server does not allow. "
            "Write the nested levels out."
        )


def check_size(pattern: str) -> None:
    """Compiles the pattern, which unrolls its repeats. Call it only in a trial's own process."""
    try:
        with _memory_limited():
            is_too_large = sys.getsizeof(regex.compile(pattern)) > MAX_COMPILED_BYTES
    except MemoryError:
        is_too_large = True
    except Exception:  # The option's own check reports a malformed pattern.
        return
    finally:
        regex.purge()
    if is_too_large:
        raise InputError("placeholders is too large once its repeats are written out. Simplify it.")


@contextlib.contextmanager
def _memory_limited() -> Iterator[None]:
    """Linux enforces the limit. Elsewhere, only the trial's time is limited."""
    if not psutil.LINUX:
        yield
        return
    process = psutil.Process()
    soft, hard = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + _TRIAL_BYTES, hard))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, (soft, hard))
