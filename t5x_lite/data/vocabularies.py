"""Converts between our vocabularies and seqio's."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from t5x_lite.base.errors import FileError, InputError
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary, Vocabulary
from t5x_lite.vocabulary.model_proto import parse_model

_ASCII_CHARACTERS = 128


class SeqioVocabulary(seqio.Vocabulary):
    """One of our vocabularies, with the TensorFlow methods that a `seqio.Feature` needs."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        super().__init__()
        self.vocabulary = vocabulary

    @property
    def bos_id(self) -> None:
        return None

    @property
    def eos_id(self) -> int:
        return self.vocabulary.eos_id

    @property
    def unk_id(self) -> int:
        return self.vocabulary.unk_id

    @property
    def _base_vocab_size(self) -> int:
        return self.vocabulary.vocab_size

    def _encode(self, s: str) -> list[int]:
        return self.vocabulary.encode(s)

    def decode(self, ids: Iterable[int]) -> str:
        """Decodes spare characters too, as a constraint makes even a stock model write them."""
        room = self.vocabulary.vocab_size + _ASCII_CHARACTERS
        return self.vocabulary.with_spare_characters(room).decode(ids)

    _decode = decode

    def _encode_tf(self, s: tf.Tensor) -> tf.Tensor:
        def encode(scalar: bytes | np.ndarray) -> np.ndarray:
            text = np.asarray(scalar, object).item().decode(errors="replace")
            return np.array(self.vocabulary.encode(text), np.int32)

        s = tf.convert_to_tensor(s)
        if s.shape.rank:
            rows = tf.RaggedTensorSpec([None] * s.shape.rank, tf.int32, s.shape.rank - 1)
            return tf.map_fn(self._encode_tf, s, fn_output_signature=rows)
        return tf.ensure_shape(tf.numpy_function(encode, [s], tf.int32, stateful=False), [None])

    def _decode_tf(self, ids: tf.Tensor) -> tf.Tensor:
        if ids.shape.rank > 1:
            return tf.map_fn(self._decode_tf, ids, fn_output_signature=tf.string)
        return tf.ensure_shape(tf.numpy_function(self.decode, [ids], tf.string, stateful=False), [])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SeqioVocabulary) and self.vocabulary == other.vocabulary

    def __hash__(self) -> int:
        return hash(self.vocabulary)

    def __repr__(self) -> str:
        return f"SeqioVocabulary({self.vocabulary!r})"


class FramedVocabulary(SeqioVocabulary):
    """Adds a model's special ids around each text. seqio adds the last one, as the EOS."""

    def __init__(self, vocabulary: Vocabulary, before: Sequence[int], after: Sequence[int]) -> None:
        super().__init__(vocabulary)
        self._before, self._after = before, after

    @property
    def eos_id(self) -> int:
        return self._after[-1]

    def _encode(self, s: str) -> list[int]:
        return [*self._before, *self.vocabulary.encode(s), *self._after[:-1]]


def decoding_spare_characters(vocabulary: seqio.SentencePieceVocabulary) -> Any:
    """Copies seqio's vocabulary, so that it decodes the spare ids that a constraint writes."""
    ours, changed = SeqioVocabulary(_from_sentencepiece(vocabulary)), copy.copy(vocabulary)

    def decode(ids: Iterable[int]) -> str:
        has_spares = max(ids := list(ids), default=0) >= vocabulary.vocab_size
        return (ours if has_spares else vocabulary).decode(ids)

    changed.decode = decode
    return changed


def own_vocabulary(vocabulary: Any) -> Vocabulary:
    """Converts a vocabulary to one of ours, which checkpoints and constraints need."""
    own = _converted(vocabulary)
    if own is None:
        raise InputError(
            f"The vocabulary is a {type(vocabulary).__name__}. Give a SentencePiece or byte "
            "vocabulary, of t5x_lite or of seqio."
        )
    return own


def _converted(vocabulary: Any) -> Vocabulary | None:
    if isinstance(vocabulary, Vocabulary):
        return vocabulary
    if isinstance(vocabulary, SeqioVocabulary):
        return vocabulary.vocabulary
    if isinstance(vocabulary, seqio.ByteVocabulary):
        return ByteVocabulary()
    if isinstance(vocabulary, seqio.SentencePieceVocabulary):
        return _from_sentencepiece(vocabulary)
    return None


def _from_sentencepiece(vocabulary: seqio.SentencePieceVocabulary) -> Vocabulary:
    """seqio appends the sentinels to the model as pieces; ours counts them as `extra_ids`."""
    try:
        content = vocabulary.sp_model
    except tf.errors.OpError as error:
        path = vocabulary.sentencepiece_model_file
        raise FileError(f"The vocabulary {path} cannot be read: {error.message}") from None
    model = parse_model(content)
    sentinels = 0
    while model.pieces[-1].piece == f"▁<extra_id_{sentinels}>":
        del model.pieces[-1]
        sentinels += 1
    return SentencePieceVocabulary(model.SerializeToString(), extra_ids=sentinels)


def fitting_vocabulary(name: str, of_task: Any, of_model: Vocabulary, size: int) -> Vocabulary:
    """Returns the model's vocabulary, or the task's if that only adds tokens to it.

    Raises:
        InputError: An id means different things to them, or the model has no weights for it.
    """
    own = _converted(of_task)
    if of_task.vocab_size > size:
        raise InputError(
            f"The vocabulary of {name} has {of_task.vocab_size:,} ids, but the model has only "
            f"{size:,}. Give the task the model's vocabulary."
        )
    if own is None:
        return of_model
    special = own.special_ids & of_model.special_ids
    for index, texts in enumerate(zip(own.token_bytes, of_model.token_bytes, strict=False)):
        if texts[0] != texts[1] and index not in special:
            raise InputError(
                f"The vocabulary of {name} is not the model's: id {index} is {texts[0]!r} to the "
                f"task and {texts[1]!r} to the model. Give the task the model's vocabulary."
            )
    return own if own.vocab_size > of_model.vocab_size else of_model
