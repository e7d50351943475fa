"""Constraints on what a model writes."""

from t5x_lite.constraints.base import Constraint
from t5x_lite.constraints.choices import Choices
from t5x_lite.constraints.grammars import Gbnf, Lark, Regex
from t5x_lite.constraints.json_schema import JsonSchema

__all__ = ["Choices", "Constraint", "Gbnf", "JsonSchema", "Lark", "Regex"]
