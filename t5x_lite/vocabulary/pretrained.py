"""The base class of vocabularies that are read from a Hugging Face tokeniser's files."""

import abc
import functools
import re
from collections.abc import Hashable, Iterable, Mapping

from t5x_lite.base.errors import InputError
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.vocabulary.added_tokens import AddedToken
from t5x_lite.vocabulary.base import UNKNOWN_TEXT, WORD_MARKER, Vocabulary
from t5x_lite.vocabulary.files import TokenizerFiles
from t5x_lite.vocabulary.languages import (
    FAIRSEQ_CODE,
    M2M100_CODE,
    MADLAD_CODE,
    MARIAN_CODE,
    Languages,
    find_codes,
)
from t5x_lite.vocabulary.pieces import SENTINEL_PIECE

_BYTE_PIECE = re.compile("<0x[0-9A-F]{2}>")
_STARTS_WITH_EOS = ("Bart", "Roberta", "MBart", "MBart50", "Nllb", "M2M100")


class PretrainedVocabulary(Vocabulary):
    """A vocabulary that is read from a Hugging Face tokeniser's files.

    It keeps those files, so that a checkpoint or an export can hold them unchanged.

    Args:
        ids: Each token's id, by its text in the files.
        added_tokens: The tokens that are matched in a text before it is split into pieces.
        base_size: The number of ids before the settings add any.
    """

    def __init__(
        self,
        files: TokenizerFiles,
        ids: Mapping[str, int],
        added_tokens: Iterable[AddedToken],
        base_size: int,
    ) -> None:
        self.base_size = base_size
        self.files, self._ids, self._added = files, ids, tuple(added_tokens)
        self.vocab_size = max(ids.values()) + 1
        end = self._id_of("eos", self._id_of("sep", ids.get("</s>", -1)))
        if end < 0:
            raise InputError("It has no end token. Name one as eos_token in its settings.")
        padding = self._id_of("pad", ids.get("<pad>", end))
        self.special_tokens = SpecialTokens(
            start=end if files.kind in _STARTS_WITH_EOS else padding,
            end=end,
            padding=padding,
            unknown=self._id_of("unk", ids.get(UNKNOWN_TEXT, padding)),
        )

    def token_id(self, token: str) -> int | None:
        """Returns the id of a token as the files spell it, or None if there is no such token."""
        return self._ids.get(token)

    def _id_of(self, role: str, default: int) -> int:
        return self._ids.get(self.files.token(role) or "", default)

    @abc.abstractmethod
    def _spell(self, piece: str) -> bytes:
        """The bytes that an ordinary token adds to a text."""

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        table = [b""] * self.vocab_size
        for piece, index in self._ids.items():
            table[index] = self._spell(piece)
        for token in self._added:
            text = token.content.replace(WORD_MARKER, " ")
            if SENTINEL_PIECE.fullmatch(token.content):
                # A sentinel stands for words, so it brings a space where words do.
                text = f" {text.lstrip()}" if self.adds_leading_space else text
            table[token.id] = text.encode()
        table[self.unk_id] = UNKNOWN_TEXT.encode()
        # Other special tokens keep their text, as they may structure the output: `<triplet>`.
        start = self._id_of("bos", self._id_of("cls", self._ids.get("<s>", self.pad_id)))
        codes = (code.id for code in self.languages.codes.values())
        for index in (start, self.pad_id, self.eos_id, *codes):
            table[index] = b""
        return tuple(table)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        silent = (index for index, text in enumerate(self.token_bytes) if not text)
        sentinels = (n for piece, n in self._ids.items() if SENTINEL_PIECE.fullmatch(piece))
        added = (token.id for token in self._added if token.special)
        return frozenset([self.unk_id, *silent, *sentinels, *added])

    @functools.cached_property
    def languages(self) -> Languages:
        kind, settings = self.files.kind, self.files.settings
        pieces = ((index, piece) for piece, index in self._ids.items())
        added = ((token.id, token.content) for token in self._added)
        if kind == "M2M100":
            codes, english = find_codes(M2M100_CODE, pieces), "en"
        elif kind in ("MBart", "MBart50", "Nllb"):
            codes = find_codes(FAIRSEQ_CODE, added)
            english = "eng_Latn" if kind == "Nllb" else "en_XX"
        elif kind == "Marian":
            return Languages.of_opus_mt(find_codes(MARIAN_CODE, pieces), settings)
        else:
            return Languages(find_codes(MADLAD_CODE, pieces))
        if not codes:
            return Languages()
        code_last = kind == "MBart" or (kind == "Nllb" and settings.get("legacy_behaviour"))
        return Languages(
            codes,
            source_place="after_input" if code_last else "before_input",
            target_place="start" if kind == "MBart" else "forced_first",
            default_source=settings.get("src_lang") or english,
            default_target=settings.get("tgt_lang"),
        )

    def _content(self) -> Hashable:
        return (tuple(self.files.items()), self.vocab_size, self.source is self)


def spell_marked(piece: str, *, byte_fallback: bool, marker: str = WORD_MARKER) -> bytes:
    """The bytes of a piece in SentencePiece's notation."""
    if byte_fallback and _BYTE_PIECE.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    return piece.replace(marker, " ").encode()
