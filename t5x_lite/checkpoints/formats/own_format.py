"""The t5x_lite checkpoint: T5X's Orbax layout, and a description of the model beside it.

state/               Orbax arrays: `target` (the parameters, or an adapter's) and `optimizer`
t5x_lite/metadata    JSON: the format version, and the fields of `Description`
"""

import dataclasses
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.checkpoint import Contents, TrainedAdapter
from t5x_lite.checkpoints.folders import damaged, read_json
from t5x_lite.checkpoints.formats import own_adapter, stored_arrays, stored_vocabulary
from t5x_lite.network.config import ModelConfig
from t5x_lite.network.families import FAMILIES, family_name
from t5x_lite.vocabulary import Vocabulary

FORMAT_VERSION = 3
ARRAYS_ITEM = "state"
DESCRIPTION_ITEM = "t5x_lite"
# These say how one job computed, not what the model is, so they do not follow it into the next.
_JOB_FIELDS = ("dtype", "remat")


@dataclasses.dataclass(frozen=True)
class Description:
    step: int
    config: ModelConfig
    vocabulary: Vocabulary
    extra: Mapping[str, Any]
    generation: Mapping[str, Any]
    prefix: str
    adapter: own_adapter.Record | None

    def to_json(self) -> dict[str, Any]:
        config = vars(self.config)
        return {
            "format_version": FORMAT_VERSION,
            "step": self.step,
            "prefix": self.prefix,
            "adapter": self.adapter and dataclasses.asdict(self.adapter),
            "family": family_name(self.config),
            "generation": dict(self.generation),
            "config": {key: value for key, value in config.items() if key not in _JOB_FIELDS},
            "extra": dict(self.extra),
            "vocabulary": stored_vocabulary.to_json(self.vocabulary),
        }


def is_checkpoint(path: Path) -> bool:
    return (path / DESCRIPTION_ITEM).is_dir() and (path / ARRAYS_ITEM).is_dir()


def read_description(path: Path) -> Description:
    file = path / DESCRIPTION_ITEM / "metadata"
    content = read_json(file)
    version = content.get("format_version")
    if not isinstance(version, int):
        raise damaged(file, "it has no format_version")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{path} has format version {version}, and this t5x_lite reads up to "
            f"{FORMAT_VERSION}. Upgrade t5x_lite."
        )
    try:
        vocabulary = stored_vocabulary.from_json(content["vocabulary"])
        # Version 1 had only T5, and no search settings. Version 3 added the prefix and adapters.
        config = FAMILIES[content.get("family", "t5")].config(**content["config"])
        adapter = content.get("adapter")
        return Description(
            step=content["step"],
            config=config,
            vocabulary=vocabulary,
            extra=content["extra"],
            generation=content.get("generation", {}),
            prefix=content.get("prefix", ""),
            adapter=adapter and own_adapter.Record.from_json(adapter),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(file, repr(error)) from None


def read(path: Path, read_base: Callable[[own_adapter.Record, Path], Contents]) -> Contents:
    """Reads a checkpoint. If it holds an adapter, `read_base` finds the model to merge it into."""
    found = read_description(path)
    folder = path / ARRAYS_ITEM
    arrays = stored_arrays.open_params(folder, stored_arrays.orbax_leaves(folder))
    special = found.vocabulary.special_tokens
    contents = Contents(
        arrays, found.step, found.config, found.vocabulary, special, found.generation, found.prefix
    )
    if found.adapter is None:
        return contents
    lora = found.adapter.lora
    expected = {each.path: each.shape for each in lora.parameters(found.config)}
    if expected != {name: array.shape for name, array in arrays.items()}:
        raise damaged(path, "its arrays are not those of the adapter that it describes")
    base = read_base(found.adapter, path)
    values = {name: array[...] for name, array in arrays.items()}
    factors = lora.factors(found.config, base.arrays, values)
    return dataclasses.replace(
        contents,
        arrays=own_adapter.merge(base.arrays, arrays, factors),
        adapter=TrainedAdapter(lora, factors, base),
        is_merged=True,
    )
