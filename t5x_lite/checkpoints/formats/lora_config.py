"""Reads and checks PEFT's adapter_config.json."""

import dataclasses
import math
import re
from pathlib import Path
from typing import Any

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.folders import damaged, read_json

CONFIG_FILE = "adapter_config.json"
# PEFT's defaults, and the types that a file may give in their place.
_READ: dict[str, tuple[Any, Any]] = {
    "base_model_name_or_path": ("", str),
    "revision": (None, str | None),
    "r": (8, int),
    "lora_alpha": (8, int | float),
    "rank_pattern": ({}, dict),
    "alpha_pattern": ({}, dict),
    "use_rslora": (False, bool),
    "use_dora": (False, bool),
    "modules_to_save": ([], list),
}
# These affect only training, or list the adapted modules, which the tensors' names give too.
_WITHOUT_EFFECT = (
    *("peft_type", "peft_version", "task_type", "auto_mapping", "inference_mode", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("ensure_weight_tying", "fan_in_fan_out", "merge_weights", "runtime_config", "eva_config"),
    *("megatron_core", "qalora_group_size"),
)
# Values of init_lora_weights. Others, such as PiSSA, OLoRA and LoftQ, change the base weights too.
_PLAIN_STARTS = (True, "gaussian", "eva", "orthogonal")


@dataclasses.dataclass(frozen=True)
class Adapter:
    """A LoRA folder and its settings, under PEFT's names."""

    folder: Path
    base_model_name_or_path: str
    revision: str | None
    r: int
    lora_alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    use_rslora: bool
    use_dora: bool
    modules_to_save: list[str]

    def rank(self, module: str) -> int:
        return _look_up(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        """The factor of a module's low-rank product."""
        alpha, rank = _look_up(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def has_own_copy(self, name: str) -> bool:
        """Whether a tensor is in a module of `modules_to_save`, which PEFT unties."""
        return any(f"{module}." in name for module in self.modules_to_save)


def is_adapter(folder: Path) -> bool:
    return (folder / CONFIG_FILE).is_file()


def read(folder: Path, *, base: Path | None = None) -> Adapter:
    """Reads and checks an adapter's settings. `base` replaces the base model that they name."""
    path = folder / CONFIG_FILE
    given = {key: value for key, value in read_json(path).items() if value is not None}
    if given.get("peft_type") != "LORA":
        raise unsupported(path, f"peft_type={given.get('peft_type')!r}")
    for key, value in given.items():
        is_plain_start = key == "init_lora_weights" and value in _PLAIN_STARTS
        if value and not (key in _READ or key in _WITHOUT_EFFECT or is_plain_start):
            raise unsupported(path, f"{key}={value!r}")
    settings = {key: given.get(key, default) for key, (default, _) in _READ.items()}
    for key, (_, kind) in _READ.items():
        if not isinstance(settings[key], kind):
            raise damaged(path, f"it has {key}={settings[key]!r}")
    adapter = Adapter(folder, **settings)
    _check_numbers(adapter, path)
    if base is not None:
        return dataclasses.replace(adapter, base_model_name_or_path=str(base), revision=None)
    if not adapter.base_model_name_or_path:
        raise CheckpointError(
            f"{path} names no base model. Set its base_model_name_or_path to a hub name or a path."
        )
    return adapter


def unsupported(where: Path, what: str) -> CheckpointError:
    return CheckpointError(
        f"{where} has {what}, which is not supported: only LoRA, rsLoRA and DoRA adapters are "
        "merged here. If PEFT can merge this one, save the result of its merge_and_unload()."
    )


def _check_numbers(adapter: Adapter, path: Path) -> None:
    for rank in (adapter.r, *adapter.rank_pattern.values()):
        if not isinstance(rank, int) or rank < 1:
            raise damaged(path, f"it has the rank {rank!r}")
    for alpha in (adapter.lora_alpha, *adapter.alpha_pattern.values()):
        if not isinstance(alpha, int | float) or not math.isfinite(alpha):
            raise damaged(path, f"it has the alpha {alpha!r}")
    for pattern in (*adapter.rank_pattern, *adapter.alpha_pattern):
        try:
            _matches(pattern, "")
        except re.error as error:
            raise damaged(path, f"{pattern!r} is not a regular expression: {error}") from None


def _look_up(patterns: dict[str, Any], module: str, default: Any) -> Any:
    return next((value for key, value in patterns.items() if _matches(key, module)), default)


def _matches(pattern: str, module: str) -> bool:
    """Whether a pattern matches the end of a module's dotted name, as in PEFT."""
    return re.fullmatch(rf"(.*\.)?({pattern})", module) is not None
