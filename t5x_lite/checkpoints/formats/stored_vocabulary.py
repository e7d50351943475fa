"""A vocabulary as the JSON that our checkpoints hold."""

import base64
import dataclasses
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary, Vocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken


def to_json(vocabulary: Vocabulary) -> dict[str, Any]:
    if not isinstance(vocabulary, ByteVocabulary | SentencePieceVocabulary):
        raise InputError(
            f"A {type(vocabulary).__name__} cannot be saved in a checkpoint. Use "
            "SentencePieceVocabulary or ByteVocabulary from t5x_lite.vocabulary."
        )
    added_tokens = [dataclasses.asdict(token) for token in vocabulary.added_tokens]
    if isinstance(vocabulary, ByteVocabulary):
        return {"kind": "bytes", "added_tokens": added_tokens}
    return {
        "kind": "sentencepiece",
        "extra_ids": vocabulary.extra_ids,
        "added_tokens": added_tokens,
        "spare_characters": vocabulary.spare_characters,
        "model_base64": base64.b64encode(vocabulary.sp_model).decode(),
    }


def from_json(content: dict[str, Any]) -> Vocabulary:
    added_tokens = [AddedToken(**token) for token in content["added_tokens"]]
    if content["kind"] == "bytes":
        return ByteVocabulary(added_tokens=added_tokens)
    return SentencePieceVocabulary(
        base64.b64decode(content["model_base64"]),
        content["extra_ids"],
        added_tokens=added_tokens,
        spare_characters=content["spare_characters"],
    )
