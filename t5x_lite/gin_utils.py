"""The name that gin files bind as `gin_utils.summarize_gin_config`."""

from t5x_lite.jobs.configs import summarize_gin_config

__all__ = ["summarize_gin_config"]
