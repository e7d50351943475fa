"""The errors that a user can cause."""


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


class MissingExtraError(Error, ImportError):
    """An optional dependency is not installed."""
