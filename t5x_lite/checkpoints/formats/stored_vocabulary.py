"""Converts between a vocabulary and the JSON that our checkpoints hold."""

import base64
import dataclasses
import itertools
import zlib
from typing import Any, cast

from t5x_lite.base.errors import InputError
from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.checkpoints.formats import tokenizer_reader
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary, Vocabulary, renumbered
from t5x_lite.vocabulary.added_tokens import AddedToken
from t5x_lite.vocabulary.files import SETTINGS_FILE, TokenizerFiles
from t5x_lite.vocabulary.pretrained import PretrainedVocabulary

# Checkpoints without this key were trained with their added tokens numbered in a row.
_STATED_IDS = "stated_ids"

Json = dict[str, Any]


def to_json(vocabulary: Vocabulary) -> Json:
    content = _plain_to_json(vocabulary.plain)
    if vocabulary is not vocabulary.plain:
        content["special_tokens"] = dataclasses.asdict(vocabulary.special_tokens)
    return content


def from_json(content: Json) -> Vocabulary:
    plain = _plain_from_json(content)
    if (special := content.get("special_tokens")) is None:
        return plain
    forced = {"forced_first": tuple(special["forced_first"])}
    return plain.with_special_tokens(SpecialTokens(**special | forced))


def _plain_to_json(vocabulary: Vocabulary) -> Json:
    if isinstance(vocabulary, PretrainedVocabulary):
        packed = {name: _pack(content) for name, content in vocabulary.files.items()}
        return {
            "kind": "files",
            "vocab_size": vocabulary.vocab_size,
            "zlib_base64": packed,
            _STATED_IDS: True,
        }
    if not isinstance(vocabulary, ByteVocabulary | SentencePieceVocabulary):
        raise InputError(
            f"A {type(vocabulary).__name__} cannot be saved in a checkpoint. Use a model's own "
            "vocabulary, or SentencePieceVocabulary or ByteVocabulary from t5x_lite.vocabulary."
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


def _plain_from_json(content: Json) -> Vocabulary:
    if content["kind"] == "files":
        files = {name: _unpack(text) for name, text in content["zlib_base64"].items()}
        if unknown := files.keys() - set(tokenizer_reader.FILES):  # An export would write them.
            raise ValueError(f"{min(unknown)!r} is not a tokeniser's file")
        vocabulary = tokenizer_reader.from_files(TokenizerFiles(files), content["vocab_size"])
        return vocabulary if _STATED_IDS in content else _numbered_in_a_row(vocabulary)
    added_tokens = [AddedToken(**token) for token in content["added_tokens"]]
    if content["kind"] == "bytes":
        return ByteVocabulary(added_tokens=added_tokens)
    return SentencePieceVocabulary(
        base64.b64decode(content["model_base64"]),
        content["extra_ids"],
        added_tokens=added_tokens,
        spare_characters=content["spare_characters"],
    )


def _numbered_in_a_row(vocabulary: PretrainedVocabulary) -> Vocabulary:
    """Writes the ids that an older checkpoint was trained with into its tokeniser's settings."""
    source = cast(PretrainedVocabulary, vocabulary.source)
    files, first = source.files, source.base_size
    if isinstance(vocabulary, renumbered.RenumberedVocabulary):
        first = renumbered.first_id_after_codes(files, first)
    free_ids, entries, moved = itertools.count(first), {}, False
    for token in files.added_tokens():
        if (index := source.token_id(token.content)) is not None:
            trained = index if index < first else next(free_ids)
            moved |= trained != index
            entries[trained] = {key: value for key, value in vars(token).items() if key != "id"}
    if not moved:
        return vocabulary
    files = files.with_json(SETTINGS_FILE, files.settings | {"added_tokens_decoder": entries})
    return tokenizer_reader.from_files(files, next(free_ids))


def _pack(content: bytes) -> str:
    return base64.b64encode(zlib.compress(content, level=1)).decode()


def _unpack(text: str) -> bytes:
    try:
        return zlib.decompress(base64.b64decode(text))
    except zlib.error as error:
        raise ValueError(str(error)) from None
