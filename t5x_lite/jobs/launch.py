"""A job's command line: flags, the distributed runtime and errors."""

import argparse
import importlib
import ipaddress
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

from t5x_lite.base.errors import Error, InputError
from t5x_lite.jobs import console

_FUNCTIONS = {"train": "train", "eval": "evaluate", "infer": "infer"}


def job_attribute(job: str) -> Callable[[str], Any]:
    """A module's `__getattr__`, which has the job's function."""

    def attribute(name: str) -> Any:
        if name != _FUNCTIONS[job]:
            raise AttributeError(f"module 't5x_lite.{job}' has no attribute {name!r}")
        return _function(job)

    return attribute


def _function(job: str) -> Callable[..., Any]:
    importlib.import_module("t5x_lite.data")  # First, as it names a missing extra.
    return getattr(importlib.import_module(f"t5x_lite.jobs.{job}"), _FUNCTIONS[job])


def main(job: str, arguments: Sequence[str] | None = None) -> int:
    """Runs a job, and returns its exit status. An error that a user can cause is one message."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
    try:
        with console.logging_to_standard_error():
            run(job, sys.argv[1:] if arguments is None else arguments)
    except Error as error:
        # gin appends the chain of configurables to an error that passes through them.
        message = str(error).split("\n  In call to configurable")[0]
        sys.stderr.write(f"error: {message}\n")
        return 1
    except (MemoryError, RuntimeError) as error:
        # A device that runs out of memory raises JAX's kind of RuntimeError.
        if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
            raise
        sys.stderr.write("error: out of memory. Lower BATCH_SIZE or TASK_FEATURE_LENGTHS.\n")
        return 1
    except KeyboardInterrupt:
        sys.stderr.write("Interrupted. Run the same command to go on.\n")
        return 130
    return 0


def run(job: str, arguments: Sequence[str]) -> Any:
    """Runs a job in this process, and returns what its function does."""
    flags = _parser(job).parse_args(_spelled_out(arguments))
    _join_processes(flags)
    function = _function(job)
    from t5x_lite.backends import compilation_cache
    from t5x_lite.data import runtime
    from t5x_lite.jobs import bindings

    compilation_cache.configure(True)
    runtime.configure(
        tfds_data_dir=flags.tfds_data_dir, cache_dirs=flags.seqio_additional_cache_dirs
    )
    with bindings.parsed(flags.gin_file, flags.gin_bindings, flags.gin_search_paths):
        return bindings.configured(function, job)()


def _spelled_out(arguments: Sequence[str]) -> list[str]:
    """Turns `--gin.NAME=VALUE` into a `--gin_bindings` flag, keeping the order."""
    spelled = []
    for argument in arguments:
        if argument.startswith("--gin.") and "=" not in argument:
            raise InputError(f"{argument} has no value. Write {argument}=VALUE, without spaces.")
        is_binding = argument.startswith("--gin.")
        spelled.append(argument.replace("--gin.", "--gin_bindings=", 1) if is_binding else argument)
    return spelled


def _parser(job: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"python -m t5x_lite.{job}",
        description=f"The {job} job. --gin.NAME=VALUE sets a macro or a parameter.",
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
    add("--coordinator_address", metavar="HOST:PORT", help="of process 0, for several processes")
    add("--process_count", type=int, help="with --coordinator_address")
    add("--process_index", type=int, help="with --coordinator_address, from 0")
    add(
        "--multiprocess",
        "--multiprocess_gpu",
        action="store_true",
        help="several processes, which JAX finds by itself (Slurm, Open MPI, Cloud TPU)",
    )
    return parser


def _join_processes(flags: argparse.Namespace) -> None:
    import jax

    address, count, index = flags.coordinator_address, flags.process_count, flags.process_index
    if address is None and count is None and index is None:
        if flags.multiprocess:
            jax.distributed.initialize()
        return
    if address is None or count is None or index is None or not 0 <= index < count:
        raise InputError(
            "Several processes need --coordinator_address=HOST:PORT, --process_count=N, and a "
            "--process_index from 0 to N - 1."
        )
    jax.distributed.initialize(
        address,
        count,
        index,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address if _is_loopback(address) else None,
    )


def _is_loopback(address: str) -> bool:
    """By default the coordinator listens on every interface, which a local run does not need."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
