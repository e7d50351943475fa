"""Constraints on what a model writes."""

from t5x_lite.constraints.base import Constraint
from t5x_lite.constraints.choices import Choices
from t5x_lite.constraints.grammars import Gbnf, Lark, Regex
from t5x_lite.constraints.json_schema import JsonSchema
from t5x_lite.constraints.span import Span
from t5x_lite.constraints.terms import Terms

__all__ = ["Choices", "Constraint", "Gbnf", "JsonSchema", "Lark", "Regex", "Span", "Terms"]
