"""Reads a Hugging Face folder's special ids and generation settings."""

from pathlib import Path
from typing import Any

from t5x_lite.base.errors import CheckpointError
from t5x_lite.base.options import named
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.checkpoints.folders import read_json
from t5x_lite.network.config import Settings

FILE = "generation_config.json"
_ID_KEYS = {"start": "decoder_start_token_id", "end": "eos_token_id", "padding": "pad_token_id"}
_FORCED_KEY = "forced_bos_token_id"
# A folder with no generation_config.json keeps these in config.json. They are the settings of
# transformers' GenerationConfig that can change an output.
_IN_CONFIG = f"""{_FORCED_KEY} forced_eos_token_id max_length min_length do_sample early_stopping
num_beams num_beam_groups diversity_penalty temperature top_k top_p typical_p repetition_penalty
length_penalty no_repeat_ngram_size encoder_no_repeat_ngram_size bad_words_ids num_return_sequences
exponential_decay_length_penalty suppress_tokens begin_suppress_tokens max_new_tokens min_new_tokens
max_time stop_strings min_p top_h epsilon_cutoff eta_cutoff encoder_repetition_penalty sequence_bias
renormalize_logits token_healing guidance_scale watermarking_config penalty_alpha dola_layers
constraints force_words_ids forced_decoder_ids"""


def read(folder: Path, settings: Settings, defaults: Settings) -> tuple[SpecialTokens, Settings]:
    """Returns the special ids, and the other generation settings.

    Args:
        settings: The content of config.json, with `defaults` filled in.
        defaults: transformers' defaults for this model type.
    """
    if (folder / FILE).is_file():
        generation = {k: v for k, v in read_json(folder / FILE).items() if v is not None}
    else:
        generation = {key: settings[key] for key in _IN_CONFIG.split() if key in settings}
        if settings.get("force_bos_token_to_be_generated"):  # Its name in the first BART folders.
            generation[_FORCED_KEY] = settings.get("bos_token_id", 0)
    ids = {}
    for field, key in _ID_KEYS.items():
        # People change an id in only one of the files, so the one that is not the default wins.
        default = defaults.get(key, getattr(SpecialTokens, field))
        given = generation.pop(key, default), settings.get(key, default)
        ids[field] = _id(folder, key, next((each for each in given if each != default), default))
    forced = (
        [_id(folder, _FORCED_KEY, generation.pop(_FORCED_KEY))] if _FORCED_KEY in generation else []
    )
    return SpecialTokens(**ids, forced_first=tuple(forced)), generation


def _id(folder: Path, key: str, value: Any) -> int:
    first, *others = value if isinstance(value, list) and value else [value]
    if type(first) is not int or first < 0:
        raise CheckpointError(f"{folder} has {key}={value!r}; it must be a token's id.")
    if any(other != first for other in others):
        # With only the first, an output would run on past the others.
        raise CheckpointError(
            f"{folder} has {key}={value!r}, and only one id is supported. Set it to the one that "
            f"the model uses, and pass the text of any other end token as {named('stop')}."
        )
    return first


def id_settings(special: SpecialTokens) -> Settings:
    return {key: getattr(special, field) for field, key in _ID_KEYS.items()}


def to_settings(special: SpecialTokens, generation: Settings) -> Settings:
    # With this key, transformers would prefer config.json's settings to the file's.
    kept = {key: value for key, value in generation.items() if key != "_from_model_config"}
    forced = {_FORCED_KEY: special.forced_first[0]} if special.forced_first else {}
    return kept | id_settings(special) | forced
