"""Builds the constraint, the choices and the terms that the flags describe."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import t5x_lite
from t5x_lite.base.errors import ConstraintError
from t5x_lite.readers import read_choices, read_glossary, read_text


def read_files(args: argparse.Namespace) -> dict[str, Any]:
    """The content of each file that a flag names, by that flag."""
    readers: dict[str, Any] = {
        "choices_file": read_choices,
        "json_schema": read_text,
        "grammar": read_text,
    }
    readers["glossary"] = read_glossary
    paths = {name: getattr(args, name, None) for name in readers}
    return {name: readers[name](path) for name, path in paths.items() if path is not None}


def constraint_from(args: argparse.Namespace, contents: Mapping[str, Any]) -> Any:
    """None if no flag asks for one. `contents` is what `read_files` gave."""
    given = (args.choices, args.choices_file, args.regex, args.json_schema, args.grammar)
    if all(value is None for value in given):
        return None

    from t5x_lite import constraints

    if args.choices is not None or args.choices_file is not None:
        return constraints.Choices(choices_from(args, contents))
    if args.regex is not None:
        return constraints.Regex(args.regex)
    name = "grammar" if args.json_schema is None else "json_schema"
    text, path = contents[name], getattr(args, name)
    suffix = Path(path).suffix.lower()
    try:
        if args.json_schema is not None:
            return constraints.JsonSchema(text)
        is_gbnf = suffix == ".gbnf" or (suffix != ".lark" and "::=" in text)
        return constraints.Gbnf(text) if is_gbnf else constraints.Lark(text)
    except ConstraintError as error:
        raise ConstraintError(f"{path}: {error}") from error


def choices_from(args: argparse.Namespace, contents: Mapping[str, Any]) -> list[str]:
    if args.choices is None:
        return contents["choices_file"]
    if len(args.choices) > 1:
        return args.choices
    return [choice.strip() for choice in args.choices[0].split(",") if choice.strip()]


def steering_from(args: argparse.Namespace, contents: Mapping[str, Any]) -> dict[str, Any]:
    """The options of `generate` that have flags of their own."""
    options = {
        "constraint": constraint_from(args, contents),
        "glossary": contents.get("glossary"),
        "terms": args.ban and t5x_lite.Terms(banned=args.ban),
    }
    if args.glossary and args.prefix:
        from t5x_lite.text.glossary import Glossary

        options["glossary"] = Glossary(contents["glossary"], args.prefix)
    return {name: value for name, value in options.items() if value is not None}
