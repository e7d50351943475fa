"""Which examples a job reads, and how."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t5x_lite.data.files import FileTask
from t5x_lite.types import InputError
from t5x_lite.validation import check_int


def check_count(name: str, value: Any, *, optional: bool = False) -> None:
    if value is not None or not optional:
        check_int(name, value, minimum=1)


@dataclasses.dataclass(frozen=True)
class DatasetConfig:
    """T5X's `utils.DatasetConfig`.

    Attributes:
        mixture_or_task_name: A name in seqio's registry, or a `FileTask`.
        task_feature_lengths: Tokens in a row, EOS included. By default, the longest example's.
        batch_size: Rows in a batch, over all devices.
        seed: Of shuffling and random preprocessing. By default, the job's.
        module: A Python module to import, which registers the task.
    """

    mixture_or_task_name: str | FileTask
    task_feature_lengths: Mapping[str, int] | None = None
    split: str = "train"
    batch_size: int = 32
    shuffle: bool = False
    seed: int | None = None
    use_cached: bool = False
    pack: bool = False
    module: str | None = None

    def __post_init__(self) -> None:
        check_count("BATCH_SIZE", self.batch_size)
        lengths = self.task_feature_lengths or {}
        if not isinstance(lengths, Mapping):
            raise InputError(
                f"TASK_FEATURE_LENGTHS is {lengths!r}; write it as "
                "{'inputs': 256, 'targets': 64}."
            )
        for feature, length in lengths.items():
            check_count(f"TASK_FEATURE_LENGTHS[{feature!r}]", length)
