"""The model under test: where each tool finds it, its sizes and its vocabulary."""

import dataclasses
import hashlib
import logging
import subprocess
import sys
from pathlib import Path

import platformdirs

from benchmarks.processes import child_environment
from benchmarks.protocol import EOS_ID, BenchmarkError
from benchmarks.random_model import CONFIGS, write_random_model
from benchmarks.results import public_name
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.network import T5Config
from t5x_lite.vocabulary import Vocabulary

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Model:
    name: str
    source: str
    config: T5Config
    vocabulary: Vocabulary | None  # None for random weights, which have no text.

    def encode(self, text: str) -> list[int]:
        assert self.vocabulary is not None
        return list(self.vocabulary.encode(text))

    def encode_input(self, text: str) -> list[int]:
        return [*self.encode(text), EOS_ID]

    def decode(self, tokens: list[int]) -> str:
        assert self.vocabulary is not None
        return self.vocabulary.decode([token for token in tokens if token != EOS_ID])


def open_model(source: str) -> Model:
    checkpoint = open_checkpoint(source)
    return Model(public_name(source), source, checkpoint.config, checkpoint.vocabulary)


def random_model(size: str, folder: Path) -> Model:
    logger.info("Writing random weights of size %s", size)
    write_random_model(CONFIGS[size], folder)
    return Model(f"random {size}", str(folder), CONFIGS[size], None)


def converted_for_ctranslate2(model: Model, precision: str) -> Path:
    """Converts once, into the user's cache folder. A local folder that changes is done again."""
    files = sorted(Path(model.source).resolve().glob("*"))
    stamp = repr([model.source, [(str(file), file.stat().st_mtime_ns) for file in files]])
    name = f"{Path(model.name).name}-{precision}-{hashlib.sha256(stamp.encode()).hexdigest()[:8]}"
    folder = platformdirs.user_cache_path("t5x_lite") / "benchmark" / name
    if not folder.exists():
        logger.info("Converting %s to %s for CTranslate2", model.name, precision)
        command = [sys.executable, "-m", "benchmarks.tools.ctranslate"]
        done = subprocess.run(
            [*command, model.source, str(folder), precision],
            env=child_environment("cpu", 1),
            capture_output=True,
            text=True,
        )
        if done.returncode:
            raise BenchmarkError(f"CTranslate2 could not convert {model.name}:\n{done.stderr}")
    return folder
