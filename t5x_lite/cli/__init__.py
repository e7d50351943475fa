"""The t5x-lite command. Nothing here imports JAX until a model is needed."""

from t5x_lite.cli.app import main

__all__ = ["main"]
