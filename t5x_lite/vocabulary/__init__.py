"""Converts text to token ids and back, with the interface of seqio's vocabularies."""

from t5x_lite.vocabulary.base import Vocabulary
from t5x_lite.vocabulary.pieces import SentencePieceVocabulary
from t5x_lite.vocabulary.utf8 import ByteVocabulary

__all__ = ["ByteVocabulary", "SentencePieceVocabulary", "Vocabulary"]
