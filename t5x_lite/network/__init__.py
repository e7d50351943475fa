"""T5 in Flax Linen."""

from t5x_lite.network.config import T5Config

__all__ = ["T5Config"]
