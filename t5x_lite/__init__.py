"""Fast prompted prediction for encoder-decoder models.

The names below are imported on first use, so that `t5x-lite --help` does not wait for JAX.
"""

import importlib
from typing import TYPE_CHECKING, Any

from t5x_lite.base.errors import Error

if TYPE_CHECKING:
    from t5x_lite.checkpoints.loading import load
    from t5x_lite.constraints.terms import Terms
    from t5x_lite.speech.audio import Audio
    from t5x_lite.text.predictor import Predictor
    from t5x_lite.text.results import Ranked, Result, Segment, Word
    from t5x_lite.text.speech.subtitles import subtitles

__version__ = "0.1.0"
__all__ = [
    "Audio",
    "Error",
    "Predictor",
    "Ranked",
    "Result",
    "Segment",
    "Terms",
    "Word",
    "load",
    "subtitles",
]

_HOMES = {
    "Audio": "speech.audio",
    "load": "checkpoints.loading",
    "Predictor": "text.predictor",
    "Ranked": "text.results",
    "Result": "text.results",
    "Segment": "text.results",
    "subtitles": "text.speech.subtitles",
    "Terms": "constraints.terms",
    "Word": "text.results",
}
_SUBMODULES = ("constraints", "decoding", "models", "network", "vocabulary")


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_SUBMODULES})
