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
"""Where a wheel has them."""
_HANDLERS = (
    *("embed", "normalise", "project", "write_entries", "attend"),
    *("empty_entries", "summarise", "top_k"),
)

_logger = logging.getLogger(__name__)


def chosen() -> str | None:
    """The instruction set to use, with its kernels loaded; None if there are none to use."""
    available, setting = processor.instruction_sets(), os.environ.get(ENVIRONMENT_VARIABLE)
    if setting and setting != "on":
        check_choice(ENVIRONMENT_VARIABLE, setting, ("on", "off", *available))
        available = [] if setting == "off" else [setting]
    return available[0] if available and _loads(available[0]) else None


def target(instructions: str, handler: str) -> str:
    return f"t5x_lite_{instructions}_{handler}"


@functools.cache
def load(instructions: str) -> ctypes.CDLL:
    library = opened(instructions)
    library.set_interface(_interface_version())
    library.set_threads(processor.usable_cores())
    for name in _HANDLERS:
        handler = jax.ffi.pycapsule(getattr(library, name))
        jax.ffi.register_ffi_target(target(instructions, name), handler, platform="cpu")
    return library


@functools.cache
def _loads(instructions: str) -> bool:
    try:
        load(instructions)
    except (OSError, subprocess.CalledProcessError) as error:
        _logger.warning(
            "The CPU kernels could not be built, so prediction will be slower: %s. Set %s=off to "
            "stop trying.",
            building.cause(error),
            ENVIRONMENT_VARIABLE,
        )
        return False
    return True


def opened(instructions: str) -> ctypes.CDLL:
    if shipped := building.find(instructions, SHIPPED):
        with contextlib.suppress(OSError):  # It may need a newer C library than this one.
            return ctypes.CDLL(str(shipped))
    return ctypes.CDLL(str(cached(instructions)))


def cached(instructions: str) -> Path:
    folder = platformdirs.user_cache_path("t5x_lite") / "kernels" / building.toolchain()
    return building.find(instructions, folder) or building.build(instructions, folder)[0]


def _interface_version() -> int:
    """The minor version of XLA's interface. Those only add to what `xla.h` describes."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text()
    versions = dict(re.findall(r"#define XLA_FFI_API_(MAJOR|MINOR) (\d+)", header))
    if versions.get("MAJOR") != "0":
        raise OSError(f"JAX {jax.__version__} calls C++ in a way that they do not know")
    return int(versions["MINOR"])
