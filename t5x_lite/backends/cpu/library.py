"""Finds the kernels in the package or the cache, or builds them, and registers them with JAX."""

import contextlib
import ctypes
import functools
import logging
import os
import re
import subprocess
from pathlib import Path

import jax
import platformdirs

from t5x_lite.backends.cpu import building, processor
from t5x_lite.base.checks import check_choice

ENVIRONMENT_VARIABLE = "T5X_LITE_CPU_KERNELS"
SHIPPED = building.SOURCES / "built"
"""The folder of the libraries that were built at install."""
HANDLERS = (
    *("embed", "normalise", "project", "write_entries", "attend"),
    *("empty_entries", "summarise", "top_k", "shortlist"),
)

_logger = logging.getLogger(__name__)


def choose() -> tuple[str | None, str]:
    """Returns the instruction set to use, with its kernels loaded, or None; and the reason."""
    available, setting = processor.instruction_sets(), os.environ.get(ENVIRONMENT_VARIABLE) or "on"
    check_choice(ENVIRONMENT_VARIABLE, setting, ("on", "off", *available))
    if setting == "off":
        return None, f"{ENVIRONMENT_VARIABLE} is off"
    if not available:
        return None, "the CPU kernels need Linux with AVX2 or NEON's dot products, or Apple silicon"
    instructions = available[0] if setting == "on" else setting
    if problem := _problem_loading(instructions):
        return None, f"the {instructions} kernels could not be built: {problem}"
    if setting == "on":
        return instructions, "they are the fastest that this processor can run"
    return instructions, f"{ENVIRONMENT_VARIABLE} names them"


def chosen() -> str | None:
    return choose()[0]


def build_of(instructions: str) -> str:
    """Returns the loaded library's name, which has digests of its source and its content."""
    return Path(load(instructions)._name).stem


def target(instructions: str, handler: str) -> str:
    return f"t5x_lite_{instructions}_{handler}"


@functools.cache
def load(instructions: str) -> ctypes.CDLL:
    library = opened(instructions)
    library.set_interface(_interface_version())
    library.set_threads(processor.usable_cores())
    for name in HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, name))
        jax.ffi.register_ffi_target(target(instructions, name), handler, platform="cpu")
    return library


@functools.cache
def _problem_loading(instructions: str) -> str | None:
    try:
        load(instructions)
    except (OSError, subprocess.CalledProcessError) as error:
        _logger.warning(
            "The CPU kernels could not be built, so prediction will be slower: %s. Set %s=off to "
            "stop trying.",
            building.cause(error),
            ENVIRONMENT_VARIABLE,
        )
        return building.cause(error)
    return None


def opened(instructions: str) -> ctypes.CDLL:
    if shipped := building.find(instructions, SHIPPED):
        with contextlib.suppress(OSError):  # It may need a newer C library than this one.
            return ctypes.CDLL(str(shipped))
    return ctypes.CDLL(str(cached(instructions)))


def cached(instructions: str) -> Path:
    folder = platformdirs.user_cache_path("t5x_lite") / "kernels" / building.toolchain()
    return building.find(instructions, folder) or building.build(instructions, folder)[0]


def _interface_version() -> int:
    """Returns the minor version of XLA's FFI. Minor versions only add to what `xla.h` has."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    versions = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    if versions.get("MAJOR") != "0":
        raise OSError(f"they do not support the FFI version of JAX {jax.__version__}")
    return int(versions["MINOR"])
