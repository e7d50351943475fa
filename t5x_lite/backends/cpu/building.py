"""Compiles the kernels. It imports nothing of the package, so that `setup.py` can run it alone."""

import hashlib
import platform
import shutil
import subprocess
import tempfile
from pathlib import Path

SOURCES = Path(__file__).parent
# A sum must round alike in every loop that computes it, so the compiler may fuse no operations.
FLAGS = (
    *("-std=c++20", "-O2", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing"),
    *("-fno-exceptions", "-fvisibility=hidden", "-pthread", "-Wall", "-Wextra"),
)
_AVX2 = ("avx2", "fma")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
FEATURES = {
    "avx512_bf16": (*_AVX512, "avx512_vnni", "avx512_bf16"),
    "avx512_vnni": (*_AVX512, "avx512_vnni"),
    "avx512": _AVX512,
    "avx2": _AVX2,
    "neon": ("asimddp",),
}
"""Each instruction set, the fastest first, and what it needs under Linux's names."""


def buildable() -> list[str]:
    """Lists the instruction sets of this kind of machine, whether or not its processor has them."""
    by_system = {
        ("Linux", "x86_64"): [name for name in FEATURES if name != "neon"],
        ("Linux", "aarch64"): ["neon"],
        ("Darwin", "arm64"): ["neon"],
    }
    return by_system.get((platform.system(), platform.machine()), [])


def instruction_flags(instructions: str) -> list[str]:
    if instructions == "neon":
        return ["-march=armv8.2-a+dotprod"]
    return [f"-m{feature.replace('_', '')}" for feature in FEATURES[instructions]]


def name_of(instructions: str) -> str:
    """Names a library by a digest of the sources, so that it is never used after they change."""
    texts = [
        path.read_bytes() for path in sorted(SOURCES.iterdir()) if path.suffix in (".h", ".cc")
    ]
    return f"{instructions}-{_digest(repr((FLAGS, texts)).encode())}"


def toolchain() -> str:
    """Returns a digest of the compiler's and the C library's versions."""
    return _digest(repr((_run(_compiler(), "--version").stdout, platform.libc_ver())).encode())


def find(instructions: str, folder: Path) -> Path | None:
    """Returns an undamaged library, if the folder has one.

    Loading a damaged one would crash, so each file's name ends in a digest of its content.
    """
    paths = folder.glob(f"{name_of(instructions)}-*.so")
    return next((path for path in paths if path.stem.endswith(_digest(path.read_bytes()))), None)


def build(instructions: str, folder: Path) -> tuple[Path, str]:
    """Compiles a library into the folder, and returns its path and the compiler's warnings."""
    folder.mkdir(parents=True, exist_ok=True)
    # Other processes may be building it too, or loading it.
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        output = Path(scratch) / "kernels.so"
        flags = [*FLAGS, *instruction_flags(instructions), "-shared", "-fPIC"]
        warnings = _run(_compiler(), *flags, SOURCES / "handlers.cc", "-o", output).stderr
        name = f"{name_of(instructions)}-{_digest(output.read_bytes())}.so"
        return output.replace(folder / name), warnings


def cause(error: Exception) -> str:
    """Picks the line of a failed build's output that names the error."""
    lines = str(getattr(error, "stderr", None) or error).strip().splitlines()
    return next((line for line in lines if "error" in line), lines[0])


def _compiler() -> str:
    if compiler := shutil.which("g++") or shutil.which("clang++"):
        return compiler
    raise FileNotFoundError("they need g++ or clang++")


def _run(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, check=True, capture_output=True, text=True)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
