"""The name that gin files bind as `trainer.Trainer`."""

from t5x_lite.training import Trainer

__all__ = ["Trainer"]
