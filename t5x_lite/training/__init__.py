"""The training step, its optimiser and its schedules. Needs neither seqio nor gin."""

from t5x_lite.training.optimizers import Adafactor
from t5x_lite.training.schedules import create_learning_rate_scheduler
from t5x_lite.training.trainer import Trainer, TrainState

__all__ = ["Adafactor", "TrainState", "Trainer", "create_learning_rate_scheduler"]
