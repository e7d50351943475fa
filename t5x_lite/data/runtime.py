"""The process-wide settings of TensorFlow and seqio, and TensorBoard's event files."""

import contextlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import seqio
import tensorflow as tf


def configure(*, tfds_data_dir: str | None, cache_dirs: Sequence[str]) -> None:
    # TensorFlow only reads data here; left alone, it would take the accelerators' memory.
    for kind in ("GPU", "TPU"):
        with contextlib.suppress(RuntimeError):
            tf.config.set_visible_devices([], kind)
    if tfds_data_dir is not None:
        seqio.set_tfds_data_dir_override(tfds_data_dir)
    seqio.add_global_cache_dirs(list(cache_dirs))


class ScalarWriter:
    """Writes scalars for TensorBoard, under subfolders of one folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writers: dict[str, tf.summary.SummaryWriter] = {}

    def write(self, subfolder: str, step: int, scalars: Mapping[str, float]) -> None:
        if subfolder not in self._writers:
            self._writers[subfolder] = tf.summary.create_file_writer(str(self._folder / subfolder))
        with self._writers[subfolder].as_default():
            for name, value in scalars.items():
                tf.summary.scalar(name, value, step=step)
        self._writers[subfolder].flush()
