"""Converts between a Hugging Face config.json and a family's settings."""

import math
from pathlib import Path

from t5x_lite.base.errors import CheckpointError
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.checkpoints.folders import read_json
from t5x_lite.checkpoints.formats.generation_config import id_settings
from t5x_lite.network.config import ModelConfig, Settings
from t5x_lite.network.families import FAMILIES


def read_settings(path: Path) -> tuple[type[ModelConfig], Settings]:
    """Returns the family and the file's checked settings, with transformers' defaults added."""
    given = {key: value for key, value in read_json(path).items() if value is not None}
    model_type = str(given.get("model_type"))
    if given.get("architectures") == ["UMT5ForConditionalGeneration"]:
        model_type = given["model_type"] = "umt5"  # Its first releases say "mt5".
    families = {t: f.config for f in FAMILIES.values() for t in f.config.TRANSFORMERS_DEFAULTS}
    if model_type not in families:
        raise CheckpointError(
            f"{path} has model_type {model_type!r}, which is not supported. "
            f"The types that run are {', '.join(map(repr, families))}."
        )
    defaults = families[model_type].TRANSFORMERS_DEFAULTS[model_type]
    settings = defaults | given
    for key, default in defaults.items():
        value = settings[key]
        is_size = type(default) is int and not key.endswith("_id")
        if is_size and (type(value) is not int or value < 1):
            raise CheckpointError(f"{path} has {key}={value!r}; it must be a whole number from 1.")
        if type(default) is float and not (isinstance(value, int | float) and math.isfinite(value)):
            raise CheckpointError(f"{path} has {key}={value!r}; it must be a finite number.")
    return families[model_type], settings


def to_settings(config: ModelConfig, special: SpecialTokens) -> Settings:
    return config.to_transformers() | {"is_encoder_decoder": True} | id_settings(special)
