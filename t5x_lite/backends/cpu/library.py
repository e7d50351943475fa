"""Compiles the kernels on first use, against the installed JAX, and keeps the result."""

import ctypes
import functools
import hashlib
import logging
import shutil
import subprocess
import tempfile
from pathlib import Path

import jax
import jaxlib
import platformdirs

ENVIRONMENT_VARIABLE = "T5X_LITE_CPU_KERNELS"
_SOURCES = Path(__file__).parent
_FLAGS = ("-std=c++17", "-O3", "-mavx2", "-mfma", "-ffp-contract=fast", "-fno-strict-aliasing")
_TARGETS = ("project", "attend", "take_rows", "log_normaliser", "top_k")

_logger = logging.getLogger(__name__)


@functools.cache
def processor_flags() -> frozenset[str]:
    """What an x86 processor can do, on Linux; nothing anywhere else."""
    try:
        with Path("/proc/cpuinfo").open() as lines:
            return frozenset(next((x for x in lines if x.startswith("flags")), "").split())
    except OSError:
        return frozenset()


@functools.cache
def load() -> bool:
    """Registers the kernels with JAX, if they can run here."""
    if not {"avx2", "fma"} <= processor_flags():
        return False
    try:
        library = ctypes.CDLL(str(_built()))
    except (OSError, subprocess.CalledProcessError) as error:
        _logger.warning(
            "The CPU kernels could not be built, so prediction will be slower: %s. Set %s=off to "
            "stop trying.",
            _cause(error),
            ENVIRONMENT_VARIABLE,
        )
        return False
    for name in (f"t5x_lite_{target}" for target in _TARGETS):
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), platform="cpu")
    return True


def _cause(error: Exception) -> str:
    """A compiler's first lines may only say which file included which."""
    lines = str(getattr(error, "stderr", None) or error).strip().splitlines()
    return next((line for line in lines if "error" in line), lines[0])


def _built() -> Path:
    sources = sorted([*_SOURCES.glob("*.h"), *_SOURCES.glob("*.cc")])
    recipe = repr((_FLAGS, jaxlib.__version__, [source.read_bytes() for source in sources]))
    folder = platformdirs.user_cache_path("t5x_lite") / "kernels"
    path = folder / f"{hashlib.sha256(recipe.encode()).hexdigest()[:16]}.so"
    if path.exists():
        return path
    compiler = shutil.which("g++") or shutil.which("clang++")
    if compiler is None:
        raise FileNotFoundError("they need g++ or clang++")
    folder.mkdir(parents=True, exist_ok=True)
    # Other processes may be building it too, or loading it.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch) / path.name
        command = [compiler, *_FLAGS, "-shared", "-fPIC", "-pthread", "-w"]
        command += ["-I", jax.ffi.include_dir(), str(_SOURCES / "handlers.cc"), "-o", str(output)]
        subprocess.run(command, check=True, capture_output=True, text=True)
        output.replace(path)
    return path
