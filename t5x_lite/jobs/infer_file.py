"""One task's file of results, written in parts that outlive a killed job."""

import dataclasses
import json
import logging
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from t5x_lite.base.errors import FileError
from t5x_lite.data import batches
from t5x_lite.data.config import DatasetConfig
from t5x_lite.jobs import outputs
from t5x_lite.jobs.inference import Outputs

logger = logging.getLogger(__name__)

Record = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class InferFile:
    """The output file of one task. `digest` covers its configuration, checkpoint and input."""

    task: Any
    config: DatasetConfig
    examples: int
    path: Path
    digest: str

    @property
    def marker(self) -> Path:
        return self.path.with_name(f"{self.path.name}.COMPLETED")

    @property
    def parts_folder(self) -> Path:
        return self.path.with_name(f"tmp-{self.path.name}")

    def part(self, index: int) -> Path:
        return self.parts_folder / f"{self.digest[:16]}-{index:06}.jsonl"

    def check_nothing_is_overwritten(self) -> None:
        if not self.path.exists():
            return
        if self.marker.exists():
            is_ours = self.marker.read_bytes() == self.digest.encode()
        else:  # A job that is killed just before it writes the marker leaves its parts too.
            is_ours = self.part(0).exists() or not self.path.stat().st_size
        if not is_ours:
            raise FileError(
                f"{self.path} holds the results of another configuration, checkpoint or input. "
                "Remove it, or choose another INFER_OUTPUT_DIR."
            )

    def write(
        self,
        chunks: Iterator[tuple[list[Record], batches.Rows]],
        run: Callable[[batches.Rows, int], Outputs],
        record: Callable[[Record, np.ndarray, Record], Record],
    ) -> None:
        if _as_first_process_says(self.path.exists() and self.marker.exists()):
            logger.info("%s is already complete.", self.path)
            return
        parts, done = [], 0
        for index, (examples, rows) in enumerate(chunks):
            parts.append(self.part(index))
            done += len(examples)
            if _as_first_process_says(parts[-1].exists()):
                logger.info("Kept the results up to example %d from an earlier run.", done)
                continue
            values, aux = run(rows, index)
            if jax.process_index() == 0:
                outputs.made(self.parts_folder)
                with outputs.written_whole(parts[-1]) as file:
                    for row, example in enumerate(examples):
                        line = record(example, values[row], {k: v[row] for k, v in aux.items()})
                        text = json.dumps(line, ensure_ascii=False, default=_json_value)
                        file.write(f"{text}\n".encode())
            logger.info("%s: %d of %d examples.", self.task.name, done, self.examples)
        if jax.process_index() == 0:
            self._join(parts)
            shutil.rmtree(self.parts_folder, ignore_errors=True)

    def _join(self, parts: list[Path]) -> None:
        self.marker.unlink(missing_ok=True)
        with outputs.written_whole(self.path) as file:
            for part in parts:
                file.write(part.read_bytes())
        outputs.write(self.marker, self.digest.encode())
        logger.info("Wrote %s.", self.path)


def _as_first_process_says(answer: bool) -> bool:
    """Returns the first process's answer. All must run the same batches."""
    return bool(multihost_utils.broadcast_one_to_all(answer)) if jax.process_count() > 1 else answer


def _json_value(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value.tolist()
