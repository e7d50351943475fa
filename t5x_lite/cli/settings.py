"""The settings that decide a command's output, which `--resume` must find unchanged.

Every flag and every declared option counts unless it is listed here, so a new one is covered.
"""

import argparse
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from t5x_lite.base.options import flag
from t5x_lite.cli.flags import DEFAULT_MODEL
from t5x_lite.cli.option_flags import ENGINE_OPTIONS, SEARCH_OPTIONS
from t5x_lite.readers import path_of

Settings = dict[str, Any]

_NOT_DECISIVE = {
    # The rows themselves are compared, wherever they come from.
    *("texts", "input", "input_format", "encoding", "delimiter", "quotes", "sheet"),
    *("output", "resume", "overwrite", "progress", "quiet"),
    # Speed and memory.
    *("max_batch_size", "prefill_chunk_size", "prefill_buckets", "decode_buckets"),
    *("prefix_cache_bytes", "max_programs", "num_partitions", "compilation_cache", "draft"),
    # A run that has stopped at a limit goes on once that is raised.
    *("truncate", "max_input_tokens", "max_length"),
}
_DEFAULTS = {name: option.default for name, option in (ENGINE_OPTIONS | SEARCH_OPTIONS).items()} | {
    "input_column": "input",
    "target_column": "target",
    "prefix": "",
    "prompt": "",
    "no_formula_guard": False,
}
_CUT_AT = "--max-input-tokens, at which inputs are cut,"
_SAMPLE_BYTES = 1 << 16


def settings_of(args: argparse.Namespace, resolved: Mapping[str, Any]) -> Settings:
    """Returns the flags that are not at their defaults. `resolved` replaces some values."""
    values = {**vars(args), "model": _model_identity(args.model, args.subfolder), **resolved}
    defaults = _DEFAULTS | dict.fromkeys(
        [*SEARCH_OPTIONS, "prefix"] if may_have_own_settings(args) else ()
    )
    settings = {
        name if name == "command" else flag(name): value
        for name, value in values.items()
        if name not in _NOT_DECISIVE and value is not None and value != defaults.get(name)
    }
    if getattr(args, "truncate", False):
        settings[_CUT_AT] = args.max_input_tokens or _DEFAULTS["max_input_tokens"]
    return json.loads(json.dumps(settings, default=repr))


def may_have_own_settings(args: argparse.Namespace) -> bool:
    """Whether the model may have its own defaults for the search. Only loading it would tell."""
    return args.defaults == "model" if args.defaults else args.model != DEFAULT_MODEL


def differences(earlier: Settings, present: Settings) -> list[str]:
    """Describes each setting that has changed."""
    return [
        f"{name} was {_shown(earlier.get(name))} and is {_shown(present.get(name))}"
        for name in earlier | present
        if earlier.get(name) != present.get(name)
        and (name != _CUT_AT or (name in earlier and name in present))
    ]


def digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:12]


def _shown(value: Any) -> str:
    return "at its default" if value is None else f"{value!r:.200}"


def _model_identity(model: str, subfolder: str | None) -> str:
    """Identifies a model. A folder may be trained further, so its weights count too."""
    folder = path_of(model) / (subfolder or "")
    if not os.path.isdir(folder):  # noqa: PTH112 (Path raises on a name that is too long)
        return model
    steps = [path.name.removeprefix("checkpoint_") for path in folder.glob("checkpoint_*")]
    last_step = max(map(int, filter(str.isdecimal, steps)), default=None)
    files = sorted([*folder.glob("*.safetensors"), *folder.glob("*_model*.bin")])
    weights = [_middle_of(path) for path in files if path.is_file()]
    return f"{folder.resolve()} (weights {digest([last_step, weights])})"


def _middle_of(path: Path) -> bytes:
    with path.open("rb") as file:
        file.seek(path.stat().st_size // 2)
        return file.read(_SAMPLE_BYTES)
