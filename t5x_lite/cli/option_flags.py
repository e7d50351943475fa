"""Makes flags of the library's options. Only given flags are passed on, so it sets the defaults."""

import argparse
import dataclasses
from collections.abc import Iterable
from typing import Any

from t5x_lite.base.options import flag
from t5x_lite.base.source_options import SourceOptions
from t5x_lite.cli import values
from t5x_lite.server.options import ServerOptions
from t5x_lite.text.options import FOR_AUDIO, EngineOptions, GenerateOptions

SOURCE_OPTIONS = {field.name: field for field in dataclasses.fields(SourceOptions)}
ENGINE_OPTIONS = {field.name: field for field in dataclasses.fields(EngineOptions)}
SERVER_OPTIONS = {field.name: field for field in dataclasses.fields(ServerOptions)}
_WITH_OWN_FLAGS = ("constraint", "terms", "glossary", "prefix")
SEARCH_OPTIONS = {
    f.name: f
    for f in dataclasses.fields(GenerateOptions)
    if f.metadata["kind"].has_flag and f.name not in _WITH_OWN_FLAGS and f not in FOR_AUDIO
}
SCORE_OPTIONS = {
    name: SEARCH_OPTIONS[name] for name in ("truncate", "source_language", "target_language")
}


def add_flags(group: Any, options: Iterable[dataclasses.Field[Any]]) -> None:
    for option in options:
        kind, text = option.metadata["kind"], option.metadata["help"]
        if kind.parse is None:
            group.add_argument(flag(option.name), action="store_true", default=None, help=text)
            continue
        has_default = not isinstance(option.default, bool | None)
        group.add_argument(
            flag(option.name),
            action="append" if kind.repeats else "store",
            type=values.text if kind.metavar == "TEXT" else kind.parse,
            choices=kind.choices,
            metavar=kind.metavar,
            help=f"{text} (default: {option.default})" if has_default else text,
        )


def given(args: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Returns the value of each of these options whose flag was given."""
    return {name: getattr(args, name) for name in names if getattr(args, name, None) is not None}
