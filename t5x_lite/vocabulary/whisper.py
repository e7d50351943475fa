"""Whisper's vocabulary: byte-level BPE, followed by control tokens and timestamps."""

import dataclasses
import functools
import re

import tokenizers

from t5x_lite.base.errors import InputError
from t5x_lite.vocabulary.files import TokenizerFiles
from t5x_lite.vocabulary.languages import Languages, find_codes
from t5x_lite.vocabulary.pipeline import PipelineVocabulary

_CONTROL = re.compile(r"<\|[^|]+\|>")
_LANGUAGE = re.compile(r"<\|([a-z]{2,3})\|>")
_ENGLISH_ONLY_END = 50256


@dataclasses.dataclass(frozen=True)
class ControlTokens:
    """The ids with which Whisper's decoder is told what to do."""

    start: int
    previous: int
    """Comes before the earlier text."""
    transcribe: int
    translate: int
    no_timestamps: int

    @property
    def no_speech(self) -> int:
        return self.no_timestamps - 1

    @property
    def first_timestamp(self) -> int:
        return self.no_timestamps + 1


class WhisperVocabulary(PipelineVocabulary):
    """Starts every text with a space, as Whisper's transcripts do.

    Control tokens and timestamps add no text, and a text that spells one stays text. Older
    tokenisers do not list the timestamps, so the model's size says where those end.
    """

    def __init__(self, files: TokenizerFiles, model_size: int) -> None:
        super().__init__(files, model_size)
        self.vocab_size = max(self.vocab_size, model_size)
        self.adds_leading_space = True
        names = ("startoftranscript", "startofprev", "transcribe", "translate", "notimestamps")
        if missing := [name for name in names if f"<|{name}|>" not in self._ids]:
            raise InputError(f"It lacks Whisper's token <|{missing[0]}|>. Copy it again, whole.")
        self.controls = ControlTokens(*(self._ids[f"<|{name}|>"] for name in names))
        self.special_tokens = dataclasses.replace(self.special_tokens, start=self.controls.start)
        self._plain_text = tokenizers.Tokenizer(self._tokenizer.model)
        self._plain_text.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=True)
        self._plain_text.add_tokens(
            [token.content for token in self._added if not _CONTROL.fullmatch(token.content)]
        )

    def _encode(self, text: str) -> list[int]:
        return self._plain_text.encode(text.strip(" ")).ids

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        controls = {token.id for token in self._added if _CONTROL.fullmatch(token.content)}
        return tuple(b"" if n in controls else text for n, text in enumerate(super().token_bytes))

    @functools.cached_property
    def languages(self) -> Languages:
        """The `.en` models list the language tokens too, but were trained without them."""
        if self.eos_id == _ENGLISH_ONLY_END:
            return Languages()
        codes = find_codes(_LANGUAGE, ((token.id, token.content) for token in self._added))
        return Languages(codes, target_place="forced_first")
