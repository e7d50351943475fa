"""The errors that a user can cause."""

import contextlib
from collections.abc import Iterator


class Error(Exception):
    """The base of every error that a user can cause."""


class InputError(Error, ValueError):
    """An argument, an option or a file's content is not valid."""

    index: int | None = None
    """Which of several inputs it is about, if it is about one."""
    problem: str = ""
    """With `index`, what is wrong with that input: the message without its subject."""


class FileError(Error, OSError):
    """A file cannot be read or written."""


class CheckpointError(Error, ValueError, OSError):
    """A model cannot be found, is damaged, or is not one that we can run."""


class ConstraintError(InputError):
    """A constraint is malformed, too large, or cannot be written in the vocabulary."""


class AudioError(InputError):
    """A recording is damaged, is too long, or has samples that are not sound."""


class DeadlineError(Error, TimeoutError):
    """A call took longer than its timeout."""


class ClosedError(Error, RuntimeError):
    """The predictor has been closed."""


class DeviceMemoryError(Error, MemoryError, RuntimeError):
    """The device has no room for the weights or for a batch."""

    @classmethod
    @contextlib.contextmanager
    def explained(cls, advice: str) -> Iterator[None]:
        """Replaces JAX's own error for this, which is a RuntimeError too."""
        try:
            yield
        except RuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            raise cls(f"The device is out of memory. {advice}") from error


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""
