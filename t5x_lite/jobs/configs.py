"""The option classes that gin files fill in, under T5X's names."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from jax.sharding import Mesh

from t5x_lite import constraints, readers
from t5x_lite.backends import meshes
from t5x_lite.base.checks import check_choice, check_int, check_optional_int, check_path
from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.checkpoints.folders import list_checkpoints
from t5x_lite.network.lora import Lora


@dataclasses.dataclass(frozen=True)
class RestoreCheckpointConfig:
    """The checkpoint or checkpoints that a job reads its weights from.

    Attributes:
        path: Whatever `Predictor.from_pretrained` takes, or a list of such.
        mode: "specific"; or, for a folder of checkpoints, "latest" or "all".
        dtype: "bfloat16" makes that the precision of eval and infer, unless one is set.
    """

    path: str | Sequence[str] | None = None
    _: dataclasses.KW_ONLY
    mode: str = "specific"
    dtype: str | None = None

    def __post_init__(self) -> None:
        for name, allowed in {
            "mode": ("specific", "latest", "all"),
            "dtype": (None, "float32", "bfloat16"),
        }.items():
            if getattr(self, name) not in allowed:
                raise InputError(
                    f"RestoreCheckpointConfig.{name} is {getattr(self, name)!r}; "
                    f"choose from {allowed}."
                )

    def sources(self) -> list[str]:
        if self.path is None:
            return []
        paths = self.path if isinstance(self.path, list | tuple) else [self.path]
        checked = (check_path("CHECKPOINT_PATH or INITIAL_CHECKPOINT_PATH", path) for path in paths)
        return [source for path in checked for source in self._expand(path)]

    def only_source(self) -> str | None:
        sources = self.sources()
        if len(sources) > 1:
            raise InputError(
                f"This job reads one checkpoint, but RestoreCheckpointConfig names {len(sources)}. "
                "Give one path, with the mode 'specific' or 'latest'."
            )
        return sources[0] if sources else None

    def _expand(self, path: str) -> list[str]:
        if self.mode == "specific":
            return [path]
        found = saved_checkpoints(path)
        if not found:
            raise CheckpointError(
                f"{path} has no checkpoint_<step> folders, which the mode {self.mode!r} looks "
                "for. Give a model folder, or use the mode 'specific'."
            )
        return found if self.mode == "all" else found[-1:]


@dataclasses.dataclass(frozen=True, kw_only=True)
class SaveCheckpointConfig:
    """Saves every `period` steps and at the end, and keeps the last `keep`; None or 0 is all.

    With a `best_metric`, the checkpoint with its best validation value is kept too. `best_mode` is
    "min" or "max"; by default, "min" for a loss and "max" for any other metric.

    `save_dataset` changes nothing, as a job always resumes at its place in the data.
    """

    period: int = 1000
    keep: int | None = None
    dtype: str = "float32"
    save_dataset: bool = False
    best_metric: str | None = None
    best_mode: str | None = None

    def __post_init__(self) -> None:
        check_choice("SaveCheckpointConfig.best_mode", self.best_mode, (None, "min", "max"))
        if not isinstance(self.best_metric, str | None):
            raise InputError(f"BEST_METRIC is {self.best_metric!r}; give a name, such as 'loss'.")
        check_int("SaveCheckpointConfig.period", self.period, minimum=1)
        check_optional_int("SaveCheckpointConfig.keep", self.keep, minimum=0)
        object.__setattr__(self, "keep", self.keep or None)
        if self.dtype != "float32":
            raise InputError(
                f"SaveCheckpointConfig.dtype is {self.dtype!r}, but checkpoints are always "
                "float32. Remove the binding."
            )


@dataclasses.dataclass(frozen=True)
class CheckpointConfig:
    """How training saves, and which checkpoint it starts from if it has none to resume."""

    save: SaveCheckpointConfig | None = None
    restore: RestoreCheckpointConfig | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraConfig:
    """With a `rank`, training freezes the model and trains a LoRA adapter.

    Attributes:
        alpha: The update is multiplied by `alpha / rank`. By default, twice the rank.
        targets: The layers to adapt: a list of names, or names with commas between. By default,
            every projection in attention and in the MLPs, which PEFT calls "all-linear".
    """

    rank: int | None = None
    alpha: float | None = None
    targets: str | Sequence[str] | None = None

    def to_lora(self, new_tokens: Sequence[int]) -> Lora | None:
        if self.rank is None:
            if (self.alpha, self.targets) != (None, None):
                raise InputError("LORA_ALPHA and LORA_TARGETS need a LORA_RANK, such as 8.")
            return None
        names = self.targets.split(",") if isinstance(self.targets, str) else self.targets
        if names is not None and not (isinstance(names, list | tuple) and names):
            raise InputError(f"LORA_TARGETS is {names!r}; give names, such as ['query', 'value'].")
        targets = tuple(str(name).strip() for name in names or () if name != "all-linear")
        alpha = 2 * self.rank if self.alpha is None else self.alpha
        return Lora(self.rank, alpha, targets, tuple(new_tokens))


@dataclasses.dataclass(frozen=True)
class PjitPartitioner:
    """Splits the model `num_partitions` ways, and the batch over the devices that remain.

    A `model_parallel_submesh` counts only by its size, and comes before `num_partitions`.
    """

    num_partitions: int = 1
    _: dataclasses.KW_ONLY
    model_parallel_submesh: Sequence[int] | None = None
    logical_axis_rules: Any = None

    def __post_init__(self) -> None:
        if self.logical_axis_rules is not None:
            raise InputError(
                "PjitPartitioner.logical_axis_rules can only be the standard ones. Remove the "
                "binding."
            )
        if submesh := self.model_parallel_submesh:
            sides = submesh if isinstance(submesh, list | tuple) else [submesh]
            name = "PjitPartitioner.model_parallel_submesh"
            size = math.prod(check_int(name, side, minimum=1) for side in sides)
            object.__setattr__(self, "num_partitions", size)

    @property
    def mesh(self) -> Mesh:
        return meshes.make_mesh(self.num_partitions)


def standard_logical_axis_rules(
    activation_partitioning_dims: int = 1, parameter_partitioning_dims: int = 1
) -> None:
    """Does nothing. T5X's gin files bind it, but there is only one layout here."""


def summarize_gin_config() -> None:
    """Does nothing. T5X's gin files bind it, but every job writes its `config.gin` anyway."""


def saved_checkpoints(model_dir: str | None) -> list[str]:
    found = [] if model_dir is None else list_checkpoints(str(model_dir))
    return [str(path) for path in found]


def read_choices(path: str | None) -> constraints.Constraint | None:
    """Reads a file of choices: a JSON list of strings, or else one on each line."""
    if path is None:
        return None
    return constraints.Choices(readers.read_choices(check_path("CHOICES_FILE", path)))
