"""The check that the `seqio` extra is installed."""

import importlib.metadata
import importlib.util

from t5x_lite.base.errors import MissingExtraError

_MODULES = ("seqio", "gin", "sacrebleu", "tensorboard")


def require() -> None:
    for module in _MODULES:
        if importlib.util.find_spec(module) is None:
            raise MissingExtraError(
                f"The train, eval and infer jobs need {module}, which is not installed. In "
                f'the source folder of t5x_lite, run: pip install ".[seqio]"{_from_anywhere()}'
            )


def _from_anywhere() -> str:
    """Returns a pip command that lists the extra's packages, for a user with no source folder."""
    try:
        listed = importlib.metadata.requires("t5x-lite") or []
    except importlib.metadata.PackageNotFoundError:
        return ""
    needed = (f'"{line.partition(";")[0]}"' for line in listed if line.endswith('"seqio"'))
    return f"\nOr, in any folder: pip install {' '.join(needed)}"
