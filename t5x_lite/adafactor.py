"""The name that gin files bind as `adafactor.Adafactor`."""

from t5x_lite.training import Adafactor

__all__ = ["Adafactor"]
