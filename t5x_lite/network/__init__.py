"""T5 in Flax Linen."""

from t5x_lite.network.config import T5Config
from t5x_lite.network.transformer import Transformer

__all__ = ["T5Config", "Transformer"]
