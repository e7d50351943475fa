"""Folders that are slow to make, kept in the user's cache: random models and conversions."""

import hashlib
import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs

from benchmarks.processes import child_environment
from benchmarks.protocol import BenchmarkError
from benchmarks.random_model import SHAPES

logger = logging.getLogger(__name__)

_CONVERTERS = {
    "ctranslate2": "ctranslate",
    "faster-whisper": "ctranslate_speech",
    "whisper.cpp": "whisper_cpp",
}


def cache_folder() -> Path:
    return platformdirs.user_cache_path("t5x_lite") / "benchmark"


def random_weights(shape: str) -> Path:
    return _made(f"random-{shape}", SHAPES[shape], "benchmarks.random_model", shape)


def converted(source: str, family: str, precision: str) -> str:
    """Returns the model as that tool reads it. A local folder that changes is converted again."""
    if not (tool := next((_CONVERTERS[n] for n in _CONVERTERS if family.startswith(n)), None)):
        return source
    files = sorted(Path(source).resolve().glob("*"))
    stamp = [source, [(str(file), file.stat().st_mtime_ns) for file in files]]
    name = f"{Path(source).name}-{precision}" + "-ggml" * (family == "whisper.cpp")
    return str(_made(name, stamp, f"benchmarks.tools.{tool}", source, precision))


def _made(name: str, stamp: object, module: str, *arguments: str) -> Path:
    """Has `module` fill the folder, in a process of its own, as it needs torch and much memory."""
    folder = cache_folder() / f"{name}-{hashlib.sha256(repr(stamp).encode()).hexdigest()[:8]}"
    if folder.exists():
        return folder
    logger.info("Making %s", folder)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        unfinished = Path(scratch, name)
        done = subprocess.run(
            [sys.executable, "-m", module, *arguments, str(unfinished)],
            env=child_environment("cpu", 1),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise BenchmarkError(f"{name} could not be made:\n{done.stderr}")
        unfinished.rename(folder)
    return folder
