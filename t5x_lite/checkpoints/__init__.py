"""Reads Hugging Face, T5X and t5x_lite checkpoints. `manager` and `export` write them."""

from t5x_lite.checkpoints.checkpoint import Checkpoint
from t5x_lite.checkpoints.opening import open_checkpoint

__all__ = ["Checkpoint", "open_checkpoint"]
