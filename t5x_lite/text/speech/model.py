"""`SpeechModel`: what Whisper's files say of how to prompt it."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.base.options import named
from t5x_lite.engine.trees import Ids
from t5x_lite.network.config import ModelConfig
from t5x_lite.speech.features import SAMPLES_PER_POSITION, WINDOW
from t5x_lite.text.options import GenerateOptions
from t5x_lite.vocabulary import Vocabulary, iso_codes
from t5x_lite.vocabulary.languages import Framing
from t5x_lite.vocabulary.whisper import ControlTokens, WhisperVocabulary

ENGLISH = "en"
_TURBO = {"mels": 128, "encoder layers": 32, "decoder layers": 4}


@dataclasses.dataclass(frozen=True)
class SpeechModel:
    """`settings` are the ones in generation_config.json that only Whisper has."""

    vocabulary: Vocabulary
    config: ModelConfig
    settings: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.vocabulary.plain, WhisperVocabulary):
            raise CheckpointError("Whisper needs its own tokeniser. Leave the vocabulary out.")
        if (positions := self.config.max_encoder_positions) != WINDOW // SAMPLES_PER_POSITION:
            raise CheckpointError(
                f"This Whisper has max_source_positions={positions}, and only 1500, which is 30 s, "
                "can transcribe. t5x_lite.load runs it on features of your own."
            )

    @property
    def controls(self) -> ControlTokens:
        return self.vocabulary.plain.controls  # type: ignore[attr-defined]

    @property
    def num_mels(self) -> int:
        return self.config.input_shape(1).shape[0]

    @property
    def latest_first_timestamp(self) -> int:
        return int(self.settings.get("max_initial_timestamp_index", 50))

    @functools.cached_property
    def languages(self) -> dict[str, int]:
        """The id of each language's token. A model that knows only English has none."""
        codes = self.vocabulary.languages.codes if self.settings.get("is_multilingual", 1) else {}
        return {name: code.id for name, code in codes.items()}

    @functools.cached_property
    def alignment_heads(self) -> tuple[tuple[int, int], ...]:
        """The heads whose attention follows the speech: the model's list, or the later layers'."""
        layers, count = self.config.num_decoder_layers, self.config.num_heads
        listed = [(layer, head) for layer, head in self.settings.get("alignment_heads", ())]
        # Distilled models often keep their teacher's list, with layers that they lack.
        if listed and all(0 <= layer < layers and 0 <= head < count for layer, head in listed):
            return tuple(listed)
        return tuple(itertools.product(range(layers // 2, layers), range(count)))

    def not_in(self, texts: Iterable[str], suppressed: Ids) -> Ids:
        """Leaves out the ids that the texts may need, such as the "#" of a hint for "C#"."""
        marked = (text for text in texts if not text.replace(" ", "").isalnum())
        allowed = {token for text in marked for token in self.vocabulary.encode(text)}
        return tuple(token for token in suppressed if token not in allowed)

    def source_language(self, options: GenerateOptions) -> str | None:
        """Returns the model's code for the speech, or None if that has to be detected."""
        if options.source_language is not None:
            return self._code("source_language", options.source_language)
        if not self.languages:
            return ENGLISH
        trained = str(self.settings.get("language")).strip("<|>")
        return trained if trained in self.languages else None

    def translates(self, options: GenerateOptions) -> bool:
        if options.target_language is None:
            return bool(self.languages) and self.settings.get("task") == "translate"
        target = self._code("target_language", options.target_language)
        if target == self.source_language(options):
            return False
        if target != ENGLISH:
            raise InputError(
                f"{named('target_language')} is {options.target_language!r}, but Whisper "
                f"translates only into English. To say what is spoken, use "
                f"{named('source_language')}."
            )
        sizes = self.num_mels, self.config.num_encoder_layers, self.config.num_decoder_layers
        if sizes == tuple(_TURBO.values()):
            raise InputError("Whisper's turbo model was not trained to translate. Use large-v3.")
        return True

    def framing(
        self, language: str, *, translates: bool, timestamps: bool = False, context: Ids = ()
    ) -> Framing:
        """Puts the earlier text and the task before the decoder's output."""
        controls, task = self.controls, []
        if self.languages:
            is_foreign = translates and language != ENGLISH
            task = [
                self.languages[language],
                controls.translate if is_foreign else controls.transcribe,
            ]
        earlier = (controls.previous, *context) if context else ()
        ids = (*earlier, controls.start, *task, *[controls.no_timestamps] * (not timestamps))
        return Framing(before_input=(), after_input=(), start=ids[0], forced_first=ids[1:])

    def _code(self, option: str, language: str) -> str:
        known = list(self.languages) or [ENGLISH]
        if (plain := language.strip("<|>").lower()) in known:
            return plain
        for code in known:
            if iso_codes.is_among(language, iso_codes.languages_in(code)):
                return code
        raise InputError(
            f"{named(option)} is {language!r}, which this model does not know. "
            f"Its codes are {', '.join(sorted(known))}."
        )
