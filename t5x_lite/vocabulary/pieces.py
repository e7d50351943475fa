"""The SentencePiece vocabulary, with T5's sentinels and spare characters."""

import functools
import os
import re
from collections.abc import Hashable, Iterable, Mapping
from pathlib import Path

import sentencepiece

from t5x_lite.base.errors import FileError, InputError
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.vocabulary.added_tokens import AddedToken, TokenFinder, count_ids
from t5x_lite.vocabulary.base import UNKNOWN_TEXT, WORD_MARKER, Vocabulary
from t5x_lite.vocabulary.languages import MADLAD_CODE, Languages, find_codes
from t5x_lite.vocabulary.model_proto import PieceType, parse_model

SENTINEL_PIECE = re.compile(rf"{WORD_MARKER}?<extra_id_\d+>")


class SentencePieceVocabulary(Vocabulary):
    """A SentencePiece model, from its file or its bytes, giving the ids that transformers gives.

    The ids are the model's pieces, then `extra_ids` sentinels (`<extra_id_0>` last), then
    those of `added_tokens` and of `spare_characters`, which maps a character to its id. Those two
    arguments are internal, for the readers of checkpoints.
    """

    adds_leading_space = True

    def __init__(
        self,
        sentencepiece_model_file: str | os.PathLike[str] | bytes,
        extra_ids: int = 0,
        *,
        added_tokens: Iterable[AddedToken] = (),
        spare_characters: Mapping[str, int] | None = None,
    ) -> None:
        if not isinstance(extra_ids, int) or extra_ids < 0:
            raise InputError(f"extra_ids is {extra_ids!r}; it must be a whole number, 0 or more.")
        self.sp_model, self._pieces = load_model(sentencepiece_model_file)
        self.extra_ids = extra_ids
        self.added_tokens = tuple(sorted(added_tokens, key=lambda token: token.id))
        self.num_pieces: int = self._pieces.get_piece_size()
        self.special_tokens = _special_tokens(self._pieces)
        self.spare_characters = dict(sorted((spare_characters or {}).items(), key=lambda x: x[1]))
        later_ids = [*(token.id for token in self.added_tokens), *self.spare_characters.values()]
        self.vocab_size = count_ids(self.num_pieces + extra_ids, later_ids)

    @functools.cached_property
    def whole_tokens(self) -> tuple[AddedToken, ...]:
        """The tokens that are matched before SentencePiece runs: `</s>`, sentinels, added ones."""
        controls = (self.pad_id, self.eos_id, self.unk_id)
        texts = {index: self._pieces.id_to_piece(index) for index in controls}
        last_sentinel = self.num_pieces + self.extra_ids - 1
        texts |= {last_sentinel - n: f"<extra_id_{n}>" for n in reversed(range(self.extra_ids))}
        built_in = (AddedToken(text, index, special=True) for index, text in texts.items())
        return (*built_in, *self.added_tokens)

    @functools.cached_property
    def languages(self) -> Languages:
        added = ((token.id, token.content) for token in self.added_tokens)
        return Languages(find_codes(MADLAD_CODE, [*enumerate(self._piece_texts), *added]))

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        table = [piece.replace(WORD_MARKER, " ").encode() for piece in self._piece_texts]
        # A control symbol that transformers has as an added token may structure the output.
        shown = {token.id for token in self.added_tokens} - {self._pieces.bos_id(), self.pad_id}
        for index, piece in enumerate(self._piece_texts):
            if piece.startswith("<0x") and self._pieces.is_byte(index):
                table[index] = bytes([int(piece[1:-1], 16)])
            elif self._pieces.is_control(index) and (index not in shown or index == self.eos_id):
                table[index] = b""
        table[self.unk_id] = UNKNOWN_TEXT.encode()
        # A sentinel stands for words, so it brings a space, as seqio's do.
        table += [f" <extra_id_{n}>".encode() for n in reversed(range(self.extra_ids))]
        added = {token.id: token.content.replace(WORD_MARKER, " ") for token in self.added_tokens}
        added |= {index: character for character, index in self.spare_characters.items()}
        table += [added[index].encode() for index in range(len(table), self.vocab_size)]
        for code in self.languages.codes.values():
            table[code.id] = b""
        return tuple(table)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        silent = (index for index, text in enumerate(self.token_bytes) if not text)
        sentinels = (n for n, p in enumerate(self._piece_texts) if SENTINEL_PIECE.fullmatch(p))
        return frozenset([*silent, *sentinels, *(t.id for t in self.whole_tokens if t.special)])

    def _add_spares(self, model_vocab_size: int) -> Vocabulary:
        if not (gained := self._free_ids(model_vocab_size)):
            return self
        return SentencePieceVocabulary(
            self.sp_model,
            self.extra_ids,
            added_tokens=self.added_tokens,
            spare_characters=self.spare_characters | gained,
        )

    def _encode(self, text: str) -> list[int]:
        return self._verbatim_finder.encode(text, self._encode_between_tokens)

    def _encode_between_tokens(self, text: str) -> list[int]:
        if self._normalized_finder is None:
            return self._encode_pieces(text)
        return self._normalized_finder.encode(self._normalize(text), self._encode_pieces)

    def _encode_pieces(self, text: str) -> list[int]:
        # U+0085 is the one character that is a space to transformers and not to SentencePiece.
        # A carriage return is a space to both, and would come back as one before a spare newline.
        return self._encoder.encode(text.replace("\x85", " ").replace("\r\n", "\n"))

    def _normalize(self, text: str) -> str:
        spares = re.escape("".join(self.spare_characters))
        stretches = f"[^{spares}]+" if spares else "(?s).+"
        return re.sub(stretches, lambda match: self._normalizer.normalize(match[0]), text)

    @functools.cached_property
    def _piece_texts(self) -> list[str]:
        return self._pieces.id_to_piece(list(range(self.num_pieces)))

    @functools.cached_property
    def _verbatim_finder(self) -> TokenFinder:
        return TokenFinder({t.content: t for t in self.whole_tokens if not t.normalized})

    @functools.cached_property
    def _normalized_finder(self) -> TokenFinder | None:
        tokens = {self._normalize(t.content): t for t in self.added_tokens if t.normalized}
        return TokenFinder(tokens) if tokens else None

    @functools.cached_property
    def _normalizer(self) -> sentencepiece.SentencePieceNormalizer:
        return sentencepiece.SentencePieceNormalizer(
            model_proto=self.sp_model,
            add_dummy_prefix=False,
            escape_whitespaces=False,
            remove_extra_whitespaces=False,
        )

    @functools.cached_property
    def _encoder(self) -> sentencepiece.SentencePieceProcessor:
        """A processor with the spare characters as user-defined pieces, so they are kept as is."""
        if not self.spare_characters:
            return self._pieces
        model = parse_model(self.sp_model)
        for character, spare_id in self.spare_characters.items():
            for index in range(len(model.pieces), spare_id):
                model.pieces.add(piece=f"<reserved {index}>", type=PieceType.CONTROL)
            model.pieces.add(piece=character, type=PieceType.USER_DEFINED)
        return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())

    def _content(self) -> Hashable:
        spares = tuple(self.spare_characters.items())
        return (self.sp_model, self.extra_ids, self.added_tokens, spares)


def load_model(
    source: str | os.PathLike[str] | bytes,
) -> tuple[bytes, sentencepiece.SentencePieceProcessor]:
    """A SentencePiece model's bytes, and its processor."""
    name = "The vocabulary" if isinstance(source, bytes) else f"The vocabulary {source}"
    try:
        model = source if isinstance(source, bytes) else Path(source).expanduser().read_bytes()
    except OSError as error:
        raise FileError(
            f"{name} cannot be read ({error.strerror}). Give a local SentencePiece file."
        ) from None
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.load_from_serialized_proto(model)
        is_whole = not _ends_with_piece(model, processor.id_to_piece(len(processor) - 1))
    except (RuntimeError, ValueError):
        is_whole = False
    if not is_whole:
        raise InputError(f"{name} is not a SentencePiece model, or is cut off.")
    return model, processor


def _special_tokens(pieces: sentencepiece.SentencePieceProcessor) -> SpecialTokens:
    """Finds the special ids. T5 pads with id 0; MADLAD has no padding piece, and uses `<s>`."""
    end = pieces.eos_id()
    candidates = (0, pieces.pad_id(), pieces.bos_id())
    padding = [n for n in candidates if n >= 0 and n != end and pieces.is_control(n)]
    if end < 0 or not padding:
        raise InputError(
            f"The vocabulary has padding at id {pieces.pad_id()} and EOS at {end}, but T5 needs "
            "both. Train it with pad_id=0, eos_id=1 and unk_id=2."
        )
    return SpecialTokens(end=end, padding=padding[0], unknown=pieces.unk_id())


def _ends_with_piece(model: bytes, piece: str) -> bool:
    """Detects a file that was cut off between two pieces: it parses, but lacks its settings."""
    score_and_type = rb"\x15.{4}(\x18.)?\Z"
    return bool(re.search(re.escape(piece.encode()) + score_and_type, model[-1024:], re.DOTALL))
