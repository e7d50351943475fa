"""Builds the constraint that the flags describe."""

import argparse
import json
from pathlib import Path
from typing import Any

from t5x_lite.readers import read_text
from t5x_lite.types import ConstraintError


def constraint_from(args: argparse.Namespace) -> Any:
    """None if no flag asks for one."""
    path = args.choices_file or args.json_schema or args.grammar
    if not (path or args.choices or args.regex is not None):
        return None
    text = read_text(path) if path else ""

    from t5x_lite import constraints

    if args.choices:
        only = args.choices[0] if len(args.choices) == 1 else None
        return constraints.Choices(_stripped(only.split(",")) if only else args.choices)
    if args.regex is not None:
        return constraints.Regex(args.regex)
    suffix = Path(path).suffix.lower()
    try:
        if args.choices_file:
            choices = _json_strings(text) if suffix == ".json" else _stripped(text.split("\n"))
            return constraints.Choices(choices)
        if args.json_schema:
            return constraints.JsonSchema(text)
        is_gbnf = suffix == ".gbnf" or (suffix != ".lark" and "::=" in text)
        return constraints.Gbnf(text) if is_gbnf else constraints.Lark(text)
    except ConstraintError as error:
        raise ConstraintError(f"{path}: {error}") from error


def _stripped(choices: list[str]) -> list[str]:
    return [choice.strip() for choice in choices if choice.strip()]


def _json_strings(text: str) -> list[str]:
    try:
        choices = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ConstraintError(f"not valid JSON ({error}).") from None
    if not isinstance(choices, list) or not all(isinstance(each, str) for each in choices):
        raise ConstraintError('expected an array of strings, such as ["yes", "no"].')
    return choices
