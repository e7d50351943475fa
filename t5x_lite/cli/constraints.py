"""Builds the constraint that the flags describe."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from t5x_lite.base.errors import ConstraintError
from t5x_lite.readers import read_choices, read_text


def read_constraint_file(args: argparse.Namespace) -> dict[str, Any]:
    """The content of the file that a flag names, if one does, by that flag."""
    readers = {"choices_file": read_choices, "json_schema": read_text, "grammar": read_text}
    paths = {name: getattr(args, name) for name in readers}
    return {name: readers[name](path) for name, path in paths.items() if path is not None}


def constraint_from(args: argparse.Namespace, contents: Mapping[str, Any]) -> Any:
    """None if no flag asks for one. `contents` is what `read_constraint_file` gave."""
    given = (args.choices, args.choices_file, args.regex, args.json_schema, args.grammar)
    if all(value is None for value in given):
        return None

    from t5x_lite import constraints

    if args.choices is not None:
        return constraints.Choices(_listed(args.choices))
    if args.choices_file is not None:
        return constraints.Choices(contents["choices_file"])
    if args.regex is not None:
        return constraints.Regex(args.regex)
    ((name, text),) = contents.items()
    path = getattr(args, name)
    suffix = Path(path).suffix.lower()
    try:
        if args.json_schema is not None:
            return constraints.JsonSchema(text)
        is_gbnf = suffix == ".gbnf" or (suffix != ".lark" and "::=" in text)
        return constraints.Gbnf(text) if is_gbnf else constraints.Lark(text)
    except ConstraintError as error:
        raise ConstraintError(f"{path}: {error}") from error


def _listed(arguments: list[str]) -> list[str]:
    if len(arguments) > 1:
        return arguments
    return [choice.strip() for choice in arguments[0].split(",") if choice.strip()]
