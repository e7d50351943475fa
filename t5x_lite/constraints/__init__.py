"""Constraints on what a model writes."""

from t5x_lite.constraints.base import Constraint

__all__ = ["Constraint"]
