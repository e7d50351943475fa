"""Text to token ids and back, with the interface of seqio's vocabularies."""

import abc
import dataclasses
import functools
import os
import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from pathlib import Path

import sentencepiece

from t5x_lite.types import FileError, InputError

__all__ = ["AddedToken", "ByteVocabulary", "SentencePieceVocabulary", "Vocabulary"]

WORD_MARKER = "▁"
UNKNOWN_TEXT = "<unk>"
# In the order in which they get free ids: what JSON and SQL need comes first.
SPARE_CHARACTERS = "{}<\\^`~\t\n"
_SENTINEL_PIECE = re.compile(rf"{WORD_MARKER}?<extra_id_\d+>")


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """A string that is always one id. The options are those of transformers' `AddedToken`."""

    content: str
    id: int
    special: bool = False
    normalized: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


class _TokenFinder:
    """Cuts a text at added tokens: the leftmost first, and there the longest."""

    def __init__(self, tokens: Mapping[str, AddedToken]) -> None:
        self._tokens = {text: token for text, token in tokens.items() if text}
        longest_first = sorted(self._tokens, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    def encode(self, text: str, encode_rest: Callable[[str], list[int]]) -> list[int]:
        ids: list[int] = []
        position = 0
        for token, start, end in self._matches(text):
            before = text[position:start]
            ids += encode_rest(before.rstrip() if token.lstrip else before)
            ids.append(token.id)
            position = len(text) - len(text[end:].lstrip()) if token.rstrip else end
        return ids + encode_rest(text[position:])

    def _matches(self, text: str) -> Iterator[tuple[AddedToken, int, int]]:
        for match in self._pattern.finditer(text):
            token, (start, end) = self._tokens[match[0]], match.span()
            neighbours = text[max(start - 1, 0) : start] + text[end : end + 1]
            if not (token.single_word and re.search(r"\w", neighbours)):
                yield token, start, end


class Vocabulary(abc.ABC):
    """Immutable, hashable, and equal to another with the same content."""

    pad_id: int = 0
    eos_id: int = 1
    unk_id: int = 2
    adds_leading_space: bool = False
    vocab_size: int
    """Counts the ids that have text. A model may have a few more."""

    @property
    @abc.abstractmethod
    def token_bytes(self) -> tuple[bytes, ...]:
        """The UTF-8 that each id adds to a text; empty for padding and EOS."""

    @property
    @abc.abstractmethod
    def special_ids(self) -> frozenset[int]:
        """The ids that are not ordinary text: padding, EOS, unknown, sentinels and the like."""

    @abc.abstractmethod
    def _encode(self, text: str) -> list[int]: ...

    @abc.abstractmethod
    def _content(self) -> Hashable: ...

    def encode(self, text: str) -> list[int]:
        """The ids of `text`, with no EOS."""
        if not isinstance(text, str):
            raise InputError(f"Only text can be tokenised, not {type(text).__name__}.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(
                f"Character {error.start} of the text is a lone surrogate "
                f"({text[error.start]!a}), which is not valid Unicode. Check the text's encoding."
            ) from None
        return self._encode(text)

    def decode(self, ids: Iterable[int]) -> str:
        """The text up to the first EOS. An id that has no text reads as the unknown id."""
        table, parts = self.token_bytes, []
        for token in map(int, ids):
            if token == self.eos_id:
                break
            parts.append(table[token if 0 <= token < len(table) else self.unk_id])
        text = b"".join(parts).decode(errors="replace")
        return text.removeprefix(" ") if self.adds_leading_space else text

    def with_spare_characters(self, model_vocab_size: int) -> "Vocabulary":
        """This vocabulary, with the model's free ids given to the ASCII characters it lacks."""
        return self

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Vocabulary) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self._content())

    def __repr__(self) -> str:
        return f"{type(self).__name__}(vocab_size={self.vocab_size})"


class ByteVocabulary(Vocabulary):
    """Each byte of UTF-8 is the id `byte + 3`, as in ByT5."""

    _FIRST_BYTE_ID = 3

    def __init__(self, *, added_tokens: Iterable[AddedToken] = ()) -> None:
        self.added_tokens = tuple(sorted(added_tokens, key=lambda token: token.id))
        self.vocab_size = _size_with(self.added_tokens, self._FIRST_BYTE_ID + 256)
        self._finder = _TokenFinder({token.content: token for token in self.added_tokens})

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        table = [b"", b"", UNKNOWN_TEXT.encode(), *(bytes([byte]) for byte in range(256))]
        added = {token.id: token.content for token in self.added_tokens}
        table += [added.get(index, "").encode() for index in range(len(table), self.vocab_size)]
        return tuple(table)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        silent = (index for index, text in enumerate(self.token_bytes) if not text)
        return frozenset([self.unk_id, *silent, *(t.id for t in self.added_tokens if t.special)])

    def _encode(self, text: str) -> list[int]:
        return self._finder.encode(text, self._encode_bytes)

    def _encode_bytes(self, text: str) -> list[int]:
        return [byte + self._FIRST_BYTE_ID for byte in text.encode()]

    def _content(self) -> Hashable:
        return ("bytes", self.added_tokens)


class SentencePieceVocabulary(Vocabulary):
    """A SentencePiece model, from its file or its bytes, giving the ids that transformers gives.

    The ids are the model's pieces, then `extra_ids` sentinels (`<extra_id_0>` last), then
    `added_tokens`, then one for each of `spare_characters`.
    """

    adds_leading_space = True

    def __init__(
        self,
        sentencepiece_model_file: str | os.PathLike[str] | bytes,
        extra_ids: int = 0,
        *,
        added_tokens: Iterable[AddedToken] = (),
        spare_characters: Iterable[str] = (),
    ) -> None:
        if not isinstance(extra_ids, int) or extra_ids < 0:
            raise InputError(f"extra_ids is {extra_ids!r}; it must be a whole number, 0 or more.")
        self.sp_model, self._pieces = _load_model(sentencepiece_model_file)
        self.extra_ids = extra_ids
        self.added_tokens = tuple(sorted(added_tokens, key=lambda token: token.id))
        self.num_pieces: int = self._pieces.get_piece_size()
        self.eos_id, self.unk_id = self._pieces.eos_id(), self._pieces.unk_id()
        first_spare = _size_with(self.added_tokens, self.num_pieces + extra_ids)
        self.spare_characters = {c: first_spare + n for n, c in enumerate(spare_characters)}
        self.vocab_size = first_spare + len(self.spare_characters)
        self._with_spares: dict[int, Vocabulary] = {}

    @functools.cached_property
    def whole_tokens(self) -> tuple[AddedToken, ...]:
        """What is found in a text before SentencePiece sees it: `</s>`, sentinels, added tokens."""
        controls = (self.pad_id, self.eos_id, self.unk_id)
        texts = {index: self._pieces.id_to_piece(index) for index in controls}
        last_sentinel = self.num_pieces + self.extra_ids - 1
        texts |= {last_sentinel - n: f"<extra_id_{n}>" for n in reversed(range(self.extra_ids))}
        built_in = (AddedToken(text, index, special=True) for index, text in texts.items())
        return (*built_in, *self.added_tokens)

    @functools.cached_property
    def token_bytes(self) -> tuple[bytes, ...]:
        table = [piece.replace(WORD_MARKER, " ").encode() for piece in self._piece_texts]
        for index, piece in enumerate(self._piece_texts):
            if piece.startswith("<0x") and self._pieces.is_byte(index):
                table[index] = bytes([int(piece[1:-1], 16)])
            elif self._pieces.is_control(index):
                table[index] = b""
        table[self.unk_id] = UNKNOWN_TEXT.encode()
        # A sentinel stands for words, so it brings a space, as seqio's do.
        table += [f" <extra_id_{n}>".encode() for n in reversed(range(self.extra_ids))]
        added = {token.id: token.content.replace(WORD_MARKER, " ") for token in self.added_tokens}
        added |= {index: character for character, index in self.spare_characters.items()}
        table += [added.get(index, "").encode() for index in range(len(table), self.vocab_size)]
        return tuple(table)

    @functools.cached_property
    def special_ids(self) -> frozenset[int]:
        silent = (index for index, text in enumerate(self.token_bytes) if not text)
        sentinels = (n for n, p in enumerate(self._piece_texts) if _SENTINEL_PIECE.fullmatch(p))
        return frozenset([*silent, *sentinels, *(t.id for t in self.whole_tokens if t.special)])

    def with_spare_characters(self, model_vocab_size: int) -> Vocabulary:
        if model_vocab_size not in self._with_spares:
            present = {t for n, t in enumerate(self.token_bytes) if n not in self.special_ids}
            missing = [c for c in SPARE_CHARACTERS if c.encode() not in present]
            gained = missing[: max(model_vocab_size - self.vocab_size, 0)]
            self._with_spares[model_vocab_size] = self._extended(gained) if gained else self
        return self._with_spares[model_vocab_size]

    def _extended(self, characters: list[str]) -> Vocabulary:
        return SentencePieceVocabulary(
            self.sp_model,
            self.extra_ids,
            added_tokens=self.added_tokens,
            spare_characters=[*self.spare_characters, *characters],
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
    def _verbatim_finder(self) -> _TokenFinder:
        return _TokenFinder({t.content: t for t in self.whole_tokens if not t.normalized})

    @functools.cached_property
    def _normalized_finder(self) -> _TokenFinder | None:
        tokens = {self._normalize(t.content): t for t in self.added_tokens if t.normalized}
        return _TokenFinder(tokens) if tokens else None

    @functools.cached_property
    def _normalizer(self) -> sentencepiece.SentencePieceNormalizer:
        return sentencepiece.SentencePieceNormalizer(model_proto=self.sp_model)

    @functools.cached_property
    def _encoder(self) -> sentencepiece.SentencePieceProcessor:
        """Has the spare characters as user-defined pieces, which no normalisation touches."""
        if not self.spare_characters:
            return self._pieces
        from sentencepiece import sentencepiece_model_pb2  # Slow to import, and seldom needed.

        model = sentencepiece_model_pb2.ModelProto.FromString(self.sp_model)
        kinds = model.SentencePiece
        for index in range(self.num_pieces, min(self.spare_characters.values())):
            model.pieces.add(piece=f"<reserved {index}>", type=kinds.CONTROL)
        for character in self.spare_characters:
            model.pieces.add(piece=character, type=kinds.USER_DEFINED)
        return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString())

    def _content(self) -> Hashable:
        return (self.sp_model, self.extra_ids, self.added_tokens, tuple(self.spare_characters))


def _size_with(added_tokens: Iterable[AddedToken], size: int) -> int:
    return max([size, *(token.id + 1 for token in added_tokens)])


def _load_model(
    source: str | os.PathLike[str] | bytes,
) -> tuple[bytes, sentencepiece.SentencePieceProcessor]:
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
    except (RuntimeError, ValueError):
        raise InputError(f"{name} is not a SentencePiece model, or is cut off.") from None
    if not processor.is_control(0) or processor.eos_id() <= 0:
        raise InputError(
            f"{name} has padding at id {processor.pad_id()} and EOS at {processor.eos_id()}, but "
            "T5 needs padding at 0 and an EOS. Train it with pad_id=0, eos_id=1 and unk_id=2."
        )
    return model, processor
