"""Fast prompted prediction for T5 models."""

from t5x_lite.types import Error

__version__ = "0.1.0"
__all__ = ["Error"]
