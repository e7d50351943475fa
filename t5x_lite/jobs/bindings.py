"""Reads gin files and flags, and names what is missing from them or misspelt."""

import contextlib
import functools
import inspect
import os
import re
import sys
import tokenize
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import gin

from t5x_lite import constraints, readers
from t5x_lite.base.errors import FileError, InputError
from t5x_lite.jobs.macros import Macros

DEFAULTS = "t5x_lite/configs/defaults.gin"
# A flag cannot import, so these names are registered with gin beforehand.
_NAMES_FOR_FLAGS = f"""
from __gin__ import dynamic_registration
import optax
import seqio
from t5x_lite import adafactor
from t5x_lite import constraints
from t5x_lite import data
from t5x_lite import decoding
from t5x_lite import models
from t5x_lite import partitioning
from t5x_lite import trainer
from t5x_lite import utils
from t5x_lite import vocabulary
METHODS = [@models.EncoderDecoderModel.predict_batch_with_aux]
NAMES = [
    @adafactor.Adafactor, @optax.adamw, @trainer.Trainer, @partitioning.PjitPartitioner,
    @adafactor.standard_logical_factor_rules, @partitioning.standard_logical_axis_rules,
    @models.DecoderParams, @decoding.beam_search, @decoding.temperature_sample,
    {", ".join(f"@constraints.{name}" for name in constraints.__all__)},
    @data.TightPackingConverter, @data.exact_match, @data.bleu,
    @vocabulary.SentencePieceVocabulary, @vocabulary.ByteVocabulary,
    @utils.create_learning_rate_scheduler,
]
"""
_LITERAL = re.compile(
    r"""[\[({'"@%].*|True|False|None|[-+]?(\d[\d_]*\.?|\.\d)\d*(e[-+]?\d+)?""", re.S
)
_UNBOUND = re.compile(
    r"No values supplied by Gin or caller for arguments: \['(\w+)'.*?configurable '(\w+)'", re.S
)
_search_folders: list[Path] = []


def _find(name: str) -> Path | None:
    return next((folder / name for folder in _search_folders if (folder / name).is_file()), None)


gin.config.register_file_reader(
    lambda name: Path(_find(name) or name).open(encoding="utf-8-sig"),  # noqa: SIM115
    lambda name: _find(name) is not None,
)


@contextlib.contextmanager
def parsed(
    files: Sequence[str], flags: Sequence[str], search_paths: Sequence[str]
) -> Iterator[None]:
    """Parses the configuration, and clears it on exit. Includes may lie beside the files."""
    folders = [Path(path).resolve() for path in (".", *search_paths)]
    _search_folders[:] = folders
    _search_folders.extend(found.parent.resolve() for found in map(_find, files) if found)
    import_paths = sys.path[:]
    sys.path += map(os.fspath, _search_folders)
    try:
        gin.parse_config(_NAMES_FOR_FLAGS)
        gin.clear_config()
        gin.parse_config_file(DEFAULTS)
        defaults = Macros()
        for file in files:
            _parse(functools.partial(_parse_file, file), file)
        for flag in flags:
            _parse(functools.partial(gin.parse_config, _with_quotes(flag)), f"--gin.{flag}")
        Macros().check(defaults)
        yield
    finally:
        gin.clear_config()
        sys.path[:] = import_paths


def configured(function: Callable[..., Any], job: str) -> Callable[[], Any]:
    """Returns the job's function, after checking that gin binds all its required arguments."""
    bound = bound_to(function, resolve_references=False)
    parameters = inspect.signature(function).parameters.values()
    missing = [p.name for p in parameters if p.default is p.empty and p.name not in bound]
    if missing:
        run_file = "finetune" if job == "train" else job
        raise InputError(
            f"No value is bound for {function.__name__}'s {', '.join(missing)}. Add a run file: "
            f"--gin_file=t5x_lite/configs/runs/{run_file}.gin"
        )
    return functools.partial(_call, gin.get_configurable(function))


def _call(function: Callable[[], Any]) -> Any:
    """Calls the job, and rewords gin's error for a parameter that has no value."""
    try:
        return function()
    except TypeError as error:
        unbound = _UNBOUND.search(str(error))
        if unbound is None:
            raise
        name = f"{unbound[2]}.{unbound[1]}"
        raise InputError(
            f"No value is bound for {name}. Set it in a gin file, or pass --gin.{name}=VALUE."
        ) from None


def config_text() -> str:
    return gin.config_str()


def bound_to(configurable: Any, *, resolve_references: bool = True) -> dict[str, Any]:
    try:
        gin.get_configurable(configurable)
    except ValueError:  # No file has mentioned it.
        return {}
    return gin.get_bindings(configurable, resolve_references=resolve_references)


def bound_in_scope(wrapper: Any, owner: Any = None, parameter: str = "") -> dict[str, Any] | None:
    """What gin passes to a function that it may have wrapped; None if that cannot be told.

    A wrapper does not show its scope, but the reference that is bound to its `owner` does.
    """
    function = inspect.unwrap(wrapper)
    with contextlib.suppress(ValueError):  # No file has mentioned it.
        if wrapper is gin.get_configurable(function):
            return bound_to(function)
    reference: Any = owner and bound_to(owner, resolve_references=False).get(parameter)
    while repr(reference).startswith("%"):  # A macro may hold the reference.
        reference = gin.query_parameter(repr(reference))
    if getattr(reference, "scoped_configurable_fn", None) is wrapper:
        with gin.config_scope(reference.scopes):
            return bound_to(function)
    return {} if wrapper is function else None


def _parse_file(name: str) -> None:
    """gin's own reader does not skip a byte-order mark, so it gets only the packaged files."""
    if (path := _find(name)) is None:
        gin.parse_config_file(name)
    else:
        gin.parse_config(readers.read_text(path))


def _with_quotes(flag: str) -> str:
    """Takes a bare word or path as a string, which saves a second pair of quotes in a shell."""
    name, equals, value = flag.partition("=")
    if not equals or "\n" in flag or (value.strip() and _LITERAL.fullmatch(value.strip())):
        return flag
    return f"{name}={value!r}"


def _parse(parse: Callable[[], Any], source: str) -> None:
    try:
        parse()
    except OSError as error:
        missing = re.search(r"Unable to open file: (.*?)\. Searched", str(error))
        if missing is None:
            raise FileError(f"In {source}: {_one_line(error)}") from None
        raise FileError(
            f"The gin file {missing[1]} was not found. Ours are named like "
            "t5x_lite/configs/runs/finetune.gin; --gin_search_paths adds folders."
        ) from None
    except ImportError as error:
        moved = "No module named 't5x'" in str(error)
        hint = " Import from t5x_lite instead of t5x." if moved else ""
        raise InputError(f"In {source}: {_one_line(error)}{hint}") from None
    except (ValueError, SyntaxError, NameError, AttributeError, KeyError) as error:
        raise InputError(f"In {source}: {_one_line(error)}") from None
    except tokenize.TokenError:
        raise InputError(f"In {source}: a bracket or a quote is never closed.") from None


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
