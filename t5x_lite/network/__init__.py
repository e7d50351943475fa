"""The networks, in Flax Linen."""

from t5x_lite.network.families.t5 import T5Config, Transformer

__all__ = ["T5Config", "Transformer"]
