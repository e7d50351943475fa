"""The configuration of a job's data set."""

import dataclasses
from collections.abc import Mapping

from t5x_lite.base.checks import check_flag, check_int, check_optional_int
from t5x_lite.base.errors import InputError
from t5x_lite.data.files import FileTask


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
        check_int("BATCH_SIZE", self.batch_size, minimum=1)
        check_flag("USE_CACHED_TASKS", self.use_cached)
        check_flag("DatasetConfig.shuffle", self.shuffle)
        check_flag("DatasetConfig.pack", self.pack)
        check_optional_int("DatasetConfig.seed", self.seed, minimum=0)
        lengths = {} if self.task_feature_lengths is None else self.task_feature_lengths
        if not isinstance(lengths, Mapping):
            raise InputError(
                f"TASK_FEATURE_LENGTHS is {lengths!r}; write it as "
                "{'inputs': 256, 'targets': 64}."
            )
        for feature, length in lengths.items():
            check_int(f"TASK_FEATURE_LENGTHS[{feature!r}]", length, minimum=1)

    @property
    def input_prefix(self) -> str:
        """The prefix of a file's inputs. A seqio task keeps its own inside its preprocessors."""
        task = self.mixture_or_task_name
        return task.input_prefix if isinstance(task, FileTask) else ""
