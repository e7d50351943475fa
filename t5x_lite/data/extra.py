"""The check that the `seqio` extra is installed. It imports nothing of it, as that is slow."""

import importlib.util

from t5x_lite.base import extras


def require() -> None:
    for module in ("seqio", "gin", "sacrebleu", "tensorboard"):
        if importlib.util.find_spec(module) is None:
            raise extras.missing(module, "seqio")
