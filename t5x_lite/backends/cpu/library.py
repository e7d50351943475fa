"""Compiles the kernels on first use, keeps the result, and registers it with JAX."""

import ctypes
import functools
import hashlib
import logging
import os
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import platformdirs

from t5x_lite.backends.cpu import processor
from t5x_lite.base.checks import check_choice

ENVIRONMENT_VARIABLE = "T5X_LITE_CPU_KERNELS"
_SOURCES = Path(__file__).parent
# A sum must round alike in every loop that computes it, so the compiler may fuse no operations.
FLAGS = (
    *("-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-fno-exceptions", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"),
)
_HANDLERS = (
    *("embed", "normalise", "project", "write_entries", "attend"),
    *("take_rows", "log_normaliser", "top_k"),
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
    library = ctypes.CDLL(str(built(instructions)))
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
            _cause(error),
            ENVIRONMENT_VARIABLE,
        )
        return False
    return True


def _cause(error: Exception) -> str:
    """A compiler's first lines may only say which file included which."""
    lines = str(getattr(error, "stderr", None) or error).strip().splitlines()
    return next((line for line in lines if "error" in line), lines[0])


def built(instructions: str) -> Path:
    """A library's name has the digest of what it was made from, and that of its own content."""
    compiler = shutil.which("g++") or shutil.which("clang++")
    if compiler is None:
        raise FileNotFoundError("they need g++ or clang++")
    flags = [*FLAGS, *processor.compiler_flags(instructions), "-shared", "-fPIC"]
    headers = Path(jax.ffi.include_dir())
    sources = [*sorted(_SOURCES.glob("*.h")), _SOURCES / "handlers.cc"]
    texts = [path.read_bytes() for path in (*sources, headers / "xla/ffi/api/c_api.h")]
    recipe = _digest(
        repr((_run(compiler, "--version"), platform.libc_ver(), flags, texts)).encode()
    )
    folder = platformdirs.user_cache_path("t5x_lite") / "kernels"
    for path in folder.glob(f"{instructions}-{recipe}-*.so"):
        if path.stem.endswith(_digest(path.read_bytes())):  # Loading a damaged one would crash.
            return path
    folder.mkdir(parents=True, exist_ok=True)
    # Other processes may be building it too, or loading it.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch) / "kernels.so"
        _run(compiler, *flags, "-isystem", headers, sources[-1], "-o", output)
        return output.replace(folder / f"{instructions}-{recipe}-{_digest(output.read_bytes())}.so")


def _run(*command: str | Path) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
