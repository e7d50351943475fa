"""A model's generation_config.json, as the options that a caller leaves out."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any

from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.base.options import named
from t5x_lite.text.options import GenerateOptions

logger = logging.getLogger(__name__)

_SAME_NAME = ("num_beams", "num_return_sequences", "length_penalty", "early_stopping")
# These shape free text, and could make a constraint's own text impossible.
_FREE_TEXT = ("min_new_tokens", "repetition_penalty", "no_repeat_ngram_size", "sequence_bias")
_SAMPLING = {"temperature": 1.0, "top_k": 50, "top_p": None, "min_p": None}
# These change nothing in the output.
_HARMLESS = """bos_token_id transformers_version use_cache cache_implementation low_memory
remove_invalid_values return_dict_in_generate num_assistant_tokens num_assistant_tokens_schedule
assistant_confidence_threshold assistant_lookbehind target_lookbehind disable_compile"""
# `SpeechModel` reads the first five, and takes the others from the tokeniser.
_SPEECH = """alignment_heads max_initial_timestamp_index is_multilingual language task lang_to_id
task_to_id no_timestamps_token_id prev_sot_token_id forced_decoder_ids return_timestamps"""
_BEAMS_FOR_HINTS = 5
_OFF_AT_ONE = ("typical_p", "encoder_repetition_penalty", "num_beam_groups", "guidance_scale")


@dataclasses.dataclass(frozen=True)
class ModelDefaults:
    """Without arguments, there are none. Lengths count the prompt, but not the start token."""

    search: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    sampling: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    min_length: int = 0
    max_length: int | None = None
    max_new_tokens: int | None = None
    """It comes before `max_length`, as in transformers."""
    forces_end: bool = False
    """The last token that the limit allows is EOS."""
    renormalises: bool = False
    """Beams are ranked by their probabilities among the ids that are allowed."""
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    """These ids may not be the first new token."""
    bad_words: tuple[tuple[int, ...], ...] = ()
    """Runs of several ids that may not come."""
    speech: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """The settings that only Whisper has."""

    @classmethod
    def read(
        cls, generation: Mapping[str, Any], eos_id: int, *, reads_audio: bool = False
    ) -> "ModelDefaults":
        left = dict(generation)
        speech = {name: left.pop(name) for name in _SPEECH.split() if reads_audio and name in left}
        try:
            return dataclasses.replace(cls._read(left, eos_id), speech=speech)
        except (InputError, TypeError, ValueError) as error:
            raise CheckpointError(
                f"The model's generation settings are not valid: {error} Correct its "
                f"generation_config.json, or pass {named('defaults', 't5x')}."
            ) from None

    @classmethod
    def _read(cls, left: dict[str, Any], eos_id: int) -> "ModelDefaults":
        search = {name: left.pop(name) for name in _SAME_NAME + _FREE_TEXT if name in left}
        sampling = {name: left.pop(name, default) for name, default in _SAMPLING.items()}
        samples = search.get("num_beams", 1) == 1 and left.pop("do_sample", False)
        if "stop_strings" in left:
            search["stop"] = left.pop("stop_strings")
        words = [tuple(map(int, word)) for word in left.pop("bad_words_ids", ())]
        single = [word[0] for word in words if len(word) == 1 and word[0] != eos_id]
        forced_end = left.get("forced_eos_token_id")
        defaults = cls(
            {"length_penalty": 1.0} | search,
            sampling if samples else {},
            min_length=max(left.pop("min_length", 0) - 1, 0),
            max_length=left.pop("max_length") - 1 if "max_length" in left else None,
            max_new_tokens=left.pop("max_new_tokens", None),
            forces_end=forced_end in (eos_id, [eos_id]),
            renormalises=bool(left.pop("renormalize_logits", False)),
            suppressed=(*map(int, left.pop("suppress_tokens", ())), *single),
            suppressed_first=tuple(map(int, left.pop("begin_suppress_tokens", ()))),
            bad_words=tuple(word for word in words if len(word) > 1),
        )
        if defaults.forces_end:
            del left["forced_eos_token_id"]
        GenerateOptions(**defaults.fill_in({}), max_new_tokens=defaults.max_new_tokens)
        _warn_of(left)
        return defaults

    def fill_in(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The caller's options, and those of the model's that do not contradict them."""
        beams, temperature = given.get("num_beams", 1), given.get("temperature")
        filled = dict(self.search)
        if beams == 1 and temperature != 0:
            filled |= self.sampling
        # Only another beam can take over when a hint that was begun turns out to be wrong.
        is_greedy = filled.get("num_beams", 1) == 1 and not filled.get("temperature")
        if given.get("hints") and is_greedy and not given.get("draft"):
            filled["num_beams"] = _BEAMS_FOR_HINTS
        dropped = {
            "length_penalty": "alpha" in given,
            "num_beams": bool(temperature),
            "num_return_sequences": "num_beams" in given
            or temperature is not None
            or given.get("split_sentences"),
            "min_new_tokens": filled.get("min_new_tokens", 0) > given.get("max_new_tokens", 2**31),
        }
        if "constraint" in given:
            dropped |= dict.fromkeys([*_FREE_TEXT, "stop"], True)
        if any(given.get(name) for name in ("glossary", "placeholders")) or _requires(given):
            dropped |= dict.fromkeys([*_SAMPLING, "stop"], True)
        kept = {name: value for name, value in filled.items() if not dropped.get(name)}
        return {**kept, **given}

    def for_options(self, options: GenerateOptions, given: Collection[str]) -> "ModelDefaults":
        """Those that hold beside one input's options. `given` names those that the caller set."""
        if options.constraint is not None:
            return ModelDefaults()
        return dataclasses.replace(self, min_length=0) if "min_new_tokens" in given else self


def _requires(given: Mapping[str, Any]) -> bool:
    return bool(getattr(given.get("terms"), "required", ()))


def _warn_of(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        harmless = name.startswith(("_", "output_")) or name in _HARMLESS.split()
        off = value == 1 if name in _OFF_AT_ONE else not value and name != "forced_eos_token_id"
        if not (harmless or off):
            logger.warning("The model's setting %s=%.60r is not honoured.", name, value)
