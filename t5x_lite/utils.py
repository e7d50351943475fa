"""The names that gin files bind as `utils.NAME`."""

from t5x_lite.data.config import DatasetConfig
from t5x_lite.jobs.configs import (
    CheckpointConfig,
    LoraConfig,
    RestoreCheckpointConfig,
    SaveCheckpointConfig,
    read_choices,
)
from t5x_lite.jobs.sources import checkpoint_config, checkpoint_prefix, checkpoint_vocabulary
from t5x_lite.training import create_learning_rate_scheduler

__all__ = [
    "CheckpointConfig",
    "DatasetConfig",
    "LoraConfig",
    "RestoreCheckpointConfig",
    "SaveCheckpointConfig",
    "checkpoint_config",
    "checkpoint_prefix",
    "checkpoint_vocabulary",
    "create_learning_rate_scheduler",
    "read_choices",
]
