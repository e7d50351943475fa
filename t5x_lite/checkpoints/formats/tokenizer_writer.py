"""Writes a vocabulary as the tokeniser files of a Hugging Face folder."""

import base64
import dataclasses
from pathlib import Path
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.checkpoints.folders import write_json
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary, Vocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken
from t5x_lite.vocabulary.base import WORD_MARKER
from t5x_lite.vocabulary.files import MODEL_FILE, PIPELINE_FILE, SETTINGS_FILE
from t5x_lite.vocabulary.model_proto import (
    UNIGRAM,
    parse_model,
    parse_normalizer_spec,
    parse_trainer_spec,
)
from t5x_lite.vocabulary.pretrained import PretrainedVocabulary

Json = dict[str, Any]


def write(vocabulary: Vocabulary, folder: Path) -> None:
    vocabulary = vocabulary.plain  # The model's own special tokens go in its config.
    if isinstance(vocabulary, PretrainedVocabulary):
        for name, content in vocabulary.files.items():
            (folder / name).write_bytes(content)
        return
    if isinstance(vocabulary, SentencePieceVocabulary):
        settings = _write_sentencepiece(vocabulary, folder)
    elif isinstance(vocabulary, ByteVocabulary):
        settings = {
            "tokenizer_class": "ByT5Tokenizer",
            "extra_ids": 0,
            "added_tokens_decoder": _by_id(vocabulary.added_tokens),
        }
    else:
        raise InputError(f"A {type(vocabulary).__name__} cannot be exported to transformers.")
    write_json(folder / SETTINGS_FILE, settings)


def _by_id(tokens: tuple[AddedToken, ...]) -> dict[str, Json]:
    entries = (dataclasses.asdict(token) for token in tokens)
    return {str(entry.pop("id")): entry for entry in entries}


def _write_sentencepiece(vocabulary: SentencePieceVocabulary, folder: Path) -> Json:
    model = parse_model(vocabulary.sp_model)
    if parse_trainer_spec(model.trainer_spec).model_type != UNIGRAM:
        raise InputError("transformers' T5 tokeniser takes only Unigram SentencePiece models.")
    # transformers splits at whitespace before it looks up pieces, so these must be found earlier.
    blanks = (AddedToken(c, n) for c, n in vocabulary.spare_characters.items() if c.isspace())
    tokens = (*vocabulary.whole_tokens, *blanks)
    (folder / MODEL_FILE).write_bytes(vocabulary.sp_model)
    write_json(folder / PIPELINE_FILE, _pipeline(vocabulary, model, tokens))
    return {
        "tokenizer_class": "T5Tokenizer",
        "pad_token": model.pieces[vocabulary.pad_id].piece,
        "eos_token": model.pieces[vocabulary.eos_id].piece,
        "unk_token": model.pieces[vocabulary.unk_id].piece,
        "extra_ids": vocabulary.extra_ids,
        "clean_up_tokenization_spaces": False,
        "added_tokens_decoder": _by_id(tokens),
    }


def _scored_pieces(vocabulary: SentencePieceVocabulary, model: Any) -> list[tuple[str, float]]:
    """Returns the pieces of tokenizer.json, with their scores.

    Spare characters are written as pieces, as transformers starts a new word after an added token.
    """
    appended = {token.id: token.content for token in vocabulary.whole_tokens}
    appended |= {index: character for character, index in vocabulary.spare_characters.items()}
    last_sentinel = vocabulary.num_pieces + vocabulary.extra_ids - 1
    last = max(vocabulary.spare_characters.values(), default=last_sentinel)
    rest = [(appended[index], 0.0) for index in range(vocabulary.num_pieces, last + 1)]
    return [(piece.piece, piece.score) for piece in model.pieces] + rest


def _pipeline(
    vocabulary: SentencePieceVocabulary, model: Any, tokens: tuple[AddedToken, ...]
) -> Json:
    normalizer = parse_normalizer_spec(model.normalizer_spec)
    table = base64.b64encode(normalizer.precompiled_charsmap).decode()
    marker = {"type": "Metaspace", "replacement": WORD_MARKER, "prepend_scheme": "always"}
    eos = model.pieces[vocabulary.eos_id].piece
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    end = {"SpecialToken": {"id": eos, "type_id": 0}}
    return {
        "version": "1.0",
        "added_tokens": [dataclasses.asdict(token) for token in tokens],
        "normalizer": {"type": "Precompiled", "precompiled_charsmap": table} if table else None,
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [{"type": "WhitespaceSplit"}, marker],
        },
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [first, end],
            "pair": [first, end, second, end],
            "special_tokens": {eos: {"id": eos, "ids": [vocabulary.eos_id], "tokens": [eos]}},
        },
        "decoder": marker,
        "model": {
            "type": "Unigram",
            "unk_id": vocabulary.unk_id,
            "byte_fallback": parse_trainer_spec(model.trainer_spec).byte_fallback,
            "vocab": _scored_pieces(vocabulary, model),
        },
    }
