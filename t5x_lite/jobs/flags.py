"""Parses a job's flags, which are spelt as T5X's are."""

import argparse
import ast
import contextlib
from collections.abc import Sequence
from typing import Any

from t5x_lite.base.errors import InputError

_LOG_SWITCHES = ("--alsologtostderr", "--logtostderr")
_SWITCHES = (*_LOG_SWITCHES, "--multiprocess", "--multiprocess_gpu")
_TRUTH = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}


def parse(job: str, arguments: Sequence[str]) -> argparse.Namespace:
    """Parses the flags. Those named `--jax_NAME` go in `jax_options`."""
    spelled = [each for argument in arguments for each in _spelled_out(argument)]
    flags = build_parser(job).parse_args([a for a in spelled if not a.startswith("--jax_")])
    flags.jax_options = dict(_jax_option(a) for a in spelled if a.startswith("--jax_"))
    if getattr(flags, "shard_id", None) is not None:
        flags.gin_bindings = [*flags.gin_bindings, f"infer.shard_id={flags.shard_id}"]
    return flags


def build_parser(job: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m t5x_lite.{job}",
        description=f"The {job} job. --gin.NAME=VALUE sets a macro or a parameter, and "
        "--jax_NAME=VALUE one of JAX's options.",
        allow_abbrev=False,
    )
    repeated: dict[str, Any] = {"action": "append", "default": []}
    folders: dict[str, Any] = {"action": "extend", "default": [], "type": lambda s: s.split(",")}
    add = parser.add_argument
    add("--gin_file", **repeated, metavar="FILE", help="read in order; later ones override")
    add("--gin_bindings", **repeated, metavar="NAME=VALUE", help="applied after the files")
    add("--gin_search_paths", **folders, metavar="A,B", help="where to look for gin files")
    add("--tfds_data_dir", metavar="FOLDER", help="where TensorFlow Datasets are kept")
    add("--seqio_additional_cache_dirs", **folders, metavar="A,B", help="where cached tasks are")
    if job == "infer":
        add("--shard_id", type=int, metavar="N", help="overrides infer.shard_id")

    add = parser.add_argument_group("several processes").add_argument
    add("--coordinator_address", metavar="HOST:PORT", help="of process 0")
    add("--process_count", type=int, help="with --coordinator_address")
    add("--process_index", type=int, help="with --coordinator_address, from 0")
    add("--multiprocess", "--multiprocess_gpu", action="store_true",
        help="JAX finds whichever of those is not given (Slurm, Open MPI, Cloud TPU)")  # fmt: skip
    add("--initialization_timeout", type=int, metavar="SECONDS", help="to wait for the others")

    note = "These change nothing: the log always goes to standard error."
    add = parser.add_argument_group("Abseil's logging flags", note).add_argument
    add(*_LOG_SWITCHES, action="store_true")
    add("--verbosity", "-v", "--stderrthreshold", "--log_dir", metavar="VALUE")
    return parser


def _spelled_out(argument: str) -> list[str]:
    """Rewrites `--gin.NAME=VALUE`, and Abseil's `--noSWITCH` and `--SWITCH=true`, for argparse."""
    name, equals, value = argument.partition("=")
    if name.startswith("--gin."):
        if not equals:
            raise InputError(f"{argument} has no value. Write {argument}=VALUE, without spaces.")
        return [argument.replace("--gin.", "--gin_bindings=", 1)]
    if name in _SWITCHES and value.lower() in _TRUTH:
        return [name] if _TRUTH[value.lower()] else []
    if argument.startswith("--nojax_"):
        return [f"--{argument.removeprefix('--no')}=false"]
    return [] if argument in [f"--no{switch[2:]}" for switch in _SWITCHES] else [argument]


def _jax_option(argument: str) -> tuple[str, Any]:
    name, equals, text = argument.removeprefix("--").partition("=")
    with contextlib.suppress(ValueError, SyntaxError):
        return name, ast.literal_eval(text.capitalize()) if equals else True
    return name, text
