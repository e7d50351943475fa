"""The t5x_lite checkpoint: T5X's Orbax layout, and a description of the model beside it.

state/               Orbax arrays: `target` (the parameters) and `optimizer`
t5x_lite/metadata    JSON: format version, step, family, config, vocabulary, settings, job state
"""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.checkpoint import Contents
from t5x_lite.checkpoints.folders import damaged, read_json
from t5x_lite.checkpoints.formats import stored_arrays, stored_vocabulary
from t5x_lite.network.config import ModelConfig
from t5x_lite.network.families import FAMILIES, family_name
from t5x_lite.vocabulary import Vocabulary

FORMAT_VERSION = 2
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

    def to_json(self) -> dict[str, Any]:
        config = vars(self.config)
        return {
            "format_version": FORMAT_VERSION,
            "step": self.step,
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
        # Version 1 had only T5, and no search settings.
        config = FAMILIES[content.get("family", "t5")].config(**content["config"])
        return Description(
            content["step"], config, vocabulary, content["extra"], content.get("generation", {})
        )
    except (KeyError, TypeError, ValueError) as error:
        raise damaged(file, repr(error)) from None


def read(path: Path) -> Contents:
    description = read_description(path)
    folder = path / ARRAYS_ITEM
    arrays = stored_arrays.open_params(folder, stored_arrays.orbax_leaves(folder))
    step, config, vocabulary, _, generation = vars(description).values()
    return Contents(arrays, step, config, vocabulary, vocabulary.special_tokens, generation)
