"""The names that gin files bind as `adafactor.NAME`."""

from t5x_lite.training.optimizers import Adafactor, standard_logical_factor_rules

__all__ = ["Adafactor", "standard_logical_factor_rules"]
