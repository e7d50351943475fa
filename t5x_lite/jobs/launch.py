"""Starts a job from the command line, and turns its errors into messages."""

import argparse
import importlib
import ipaddress
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from t5x_lite.base import process
from t5x_lite.base.errors import Error, InputError
from t5x_lite.jobs.flags import parse

_FUNCTIONS = {"train": "train", "eval": "evaluate", "infer": "infer"}
_INTERRUPTED = "Interrupted. Run the same command to go on."
_PROCESS_FLAGS = (
    "--coordinator_address=HOST:PORT, --process_count=N, and a --process_index from 0 to N - 1"
)


def job_attribute(job: str) -> Callable[[str], Any]:
    """Returns a module `__getattr__` that imports the job's function on first use."""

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
    process.fill_closed_streams()
    try:
        with process.interruptible(_INTERRUPTED):
            from t5x_lite.jobs import console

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
        sys.stderr.write(f"{_INTERRUPTED}\n")
        return process.INTERRUPTED
    return 0


def run(job: str, arguments: Sequence[str]) -> Any:
    """Runs a job in this process, and returns its function's result."""
    flags = parse(job, arguments)
    _configure_jax(flags.jax_options)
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


def _configure_jax(options: Mapping[str, Any]) -> None:
    import jax

    for name, value in options.items():
        try:
            jax.config.update(name, value)
        except (AttributeError, TypeError, ValueError) as error:
            raise InputError(f"--{name}: JAX refuses it ({error}).") from None


def _join_processes(flags: argparse.Namespace) -> None:
    import jax

    address, count, index = flags.coordinator_address, flags.process_count, flags.process_index
    missing = [address, count, index].count(None)
    if missing == 3 and not flags.multiprocess:
        return
    if (missing and not flags.multiprocess) or (not missing and not 0 <= index < count):
        raise InputError(f"Several processes need {_PROCESS_FLAGS}.")
    options: dict[str, Any] = {}
    if flags.initialization_timeout:
        options["initialization_timeout"] = flags.initialization_timeout
    if not missing:
        options["cluster_detection_method"] = "deactivate"
    if address is not None and _is_loopback(address):
        options["coordinator_bind_address"] = address
    try:
        jax.distributed.initialize(address, count, index, **options)
    except ValueError as error:
        raise InputError(
            f"JAX cannot find the other processes ({error}). Give {_PROCESS_FLAGS}. One process "
            "uses all of its machine's devices without --multiprocess_gpu."
        ) from None


def _is_loopback(address: str) -> bool:
    """Whether the address is this machine's own. The coordinator then listens only there."""
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
