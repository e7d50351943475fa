"""Builds the constraint, the choices and the terms that the flags describe."""

import argparse
import functools
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import t5x_lite
from t5x_lite.base.errors import ConstraintError
from t5x_lite.cli import encodings, option_flags
from t5x_lite.readers import read_choices, read_glossary, read_text

# T5's prefix says which of a glossary's columns to use.
_TRANSLATION_PREFIX = re.compile(
    r"translate (from )?(?P<source_language>\w+) (in)?to (?P<target_language>\w+)", re.IGNORECASE
)


def read_files(args: argparse.Namespace) -> dict[str, Any]:
    """Returns the content of each file that a flag names, by the flag's name."""
    task = _TRANSLATION_PREFIX.search(getattr(args, "prefix", None) or "")
    languages: dict[str, Any] = task.groupdict() if task else {}
    languages |= option_flags.given(args, ["source_language", "target_language"])
    readers: dict[str, Callable[..., Any]] = {
        "choices_file": read_choices,
        "json_schema": read_text,
        "grammar": read_text,
        "glossary": functools.partial(read_glossary, **languages),
    }
    return {
        name: read(path, encodings.of_other_file(args, path))
        for name, read in readers.items()
        if (path := getattr(args, name, None)) is not None
    }


def options(args: argparse.Namespace, files: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `generate`'s constraint, glossary and terms. `files` is from `read_files`."""
    found = {
        "constraint": _constraint(args, files),
        "glossary": files.get("glossary"),
        "terms": args.ban and t5x_lite.Terms(banned=args.ban),
    }
    return {name: value for name, value in found.items() if value is not None}


def choices(args: argparse.Namespace, files: Mapping[str, Any]) -> list[str]:
    if args.choices is None:
        return files["choices_file"]
    if len(args.choices) > 1:
        return args.choices
    return [choice.strip() for choice in args.choices[0].split(",") if choice.strip()]


def _constraint(args: argparse.Namespace, files: Mapping[str, Any]) -> Any:
    names = ("choices", "choices_file", "regex", "json_schema", "grammar")
    if all(getattr(args, name, None) is None for name in names):
        return None

    from t5x_lite import constraints

    if args.choices is not None or args.choices_file is not None:
        return constraints.Choices(choices(args, files))
    if args.regex is not None:
        return constraints.Regex(args.regex)
    name = "grammar" if args.json_schema is None else "json_schema"
    text, path = files[name], getattr(args, name)
    suffix = Path(path).suffix.lower()
    try:
        if args.json_schema is not None:
            return constraints.JsonSchema(text)
        is_gbnf = suffix == ".gbnf" or (suffix != ".lark" and "::=" in text)
        return constraints.Gbnf(text) if is_gbnf else constraints.Lark(text)
    except ConstraintError as error:
        raise ConstraintError(f"{path}: {error}") from error
