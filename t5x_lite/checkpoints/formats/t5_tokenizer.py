"""Reads T5's own tokenisers, as SentencePiece models or as bytes.

A tokenizer.json that only restates a SentencePiece model is read as that model. It loads sooner,
and it can keep a spare tab or newline apart from a space, which that pipeline cannot.
"""

import base64
import contextlib
import dataclasses
import re
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary, Vocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken
from t5x_lite.vocabulary.base import SPARE_CHARACTERS, WORD_MARKER
from t5x_lite.vocabulary.files import MODEL_FILE, TokenizerFiles, stages
from t5x_lite.vocabulary.model_proto import (
    PieceType,
    parse_model,
    parse_normalizer_spec,
    parse_trainer_spec,
)

_T5_SENTINELS = 100
_BYT5_SENTINELS = 125

Json = dict[str, Any]


def restates_sentencepiece(pipeline: Json, *, has_model: bool) -> bool:
    """Whether a tokenizer.json does nothing but what SentencePiece does."""
    steps = [*stages(pipeline.get("normalizer")), *stages(pipeline.get("pre_tokenizer"))]
    kinds = {step["type"] for step in steps if step.get("pattern") != {"Regex": " {2,}"}}
    return (
        pipeline["model"].get("type", "Unigram") == "Unigram"
        and "Metaspace" in kinds
        and kinds <= {"Precompiled", "Strip", "WhitespaceSplit", "Metaspace"}
        and (has_model or "Precompiled" in kinds)
    )


def with_default_sentinels(plain: SentencePieceVocabulary, model_size: int) -> Vocabulary:
    """Adds T5's sentinels, unless the file has its own or the model has no ids for them."""
    if _has_own_sentinels(plain) or plain.vocab_size + _T5_SENTINELS > model_size:
        return plain
    return SentencePieceVocabulary(plain.sp_model, _T5_SENTINELS)


def _has_own_sentinels(plain: SentencePieceVocabulary) -> bool:
    return plain.token_bytes[-1].strip().startswith(b"<extra_id_")


def read_bytes(files: TokenizerFiles) -> Vocabulary:
    settings, tokens = files.settings, files.numbered_tokens()
    first = ByteVocabulary().vocab_size
    for n in range(settings.get("extra_ids", _BYT5_SENTINELS)):
        tokens.setdefault(first + n, AddedToken(f"<extra_id_{n}>", first + n, special=True))
    if max(tokens, default=0) < first:
        return ByteVocabulary()
    for index, text in enumerate(("<pad>", "</s>", "<unk>")):
        tokens.setdefault(index, AddedToken(text, index, special=True, lstrip=True, rstrip=True))
    return ByteVocabulary(added_tokens=tokens.values())


def read_model(files: TokenizerFiles, model_size: int) -> Vocabulary:
    with files.reading(MODEL_FILE) as model:
        plain = SentencePieceVocabulary(model)
    settings, tokens = files.settings, files.numbered_tokens()
    if "extra_ids" not in settings and not tokens:
        return with_default_sentinels(plain, model_size)
    count = settings.get("extra_ids", _T5_SENTINELS)
    listed = {token.content for token in tokens.values()}
    if _has_own_sentinels(plain):
        count = 0
    for n in range(count):
        index, text = plain.num_pieces + count - 1 - n, f"<extra_id_{n}>"
        if text not in listed:
            tokens.setdefault(index, AddedToken(text, index, special=True))
    return _assemble(plain.sp_model, plain.num_pieces, tokens, spares={})


def read_pipeline(files: TokenizerFiles, pipeline: Json) -> Vocabulary:
    """Reads a tokenizer.json, whose one list holds pieces, sentinels and spare characters."""
    tokens = {
        each["id"]: AddedToken.from_json(each["id"], each) for each in pipeline["added_tokens"]
    }
    texts = [text for text, _ in pipeline["model"]["vocab"]]
    scores = [score for _, score in pipeline["model"]["vocab"]]
    spares: dict[str, int] = {}
    # A learned piece has a negative score; what was appended to the model has zero.
    while scores[last := len(texts) - 1] == 0:
        if texts[last] in set(SPARE_CHARACTERS) and (last not in tokens or texts[last].isspace()):
            spares[texts[last]] = last
            tokens.pop(last, None)
        elif last not in tokens or texts[last].startswith(WORD_MARKER):
            break  # The model's own, as mT5's sentinels are.
        texts.pop()
    if MODEL_FILE in files:
        # Use spiece.model, which is quicker, unless it disagrees with tokenizer.json.
        with contextlib.suppress(InputError):
            vocabulary = _assemble(files[MODEL_FILE], len(texts), tokens, spares)
            if vocabulary.num_pieces == len(texts):
                return vocabulary
    return _assemble(_build_model(pipeline, len(texts)), len(texts), tokens, spares)


def _assemble(
    model: bytes, num_pieces: int, tokens: dict[int, AddedToken], spares: dict[str, int]
) -> SentencePieceVocabulary:
    """Sorts the listed tokens into those that every vocabulary has, sentinels, and the rest."""
    first = tokens[num_pieces].content if num_pieces in tokens else ""
    match = re.fullmatch(r"<extra_id_([0-9]+)>", first)
    count = int(match[1]) + 1 if match else 0
    sentinels = {num_pieces + count - 1 - n: f"<extra_id_{n}>" for n in range(count)}
    if any(n not in tokens or tokens[n].content != text for n, text in sentinels.items()):
        sentinels = {}
    padding = "<pad>" if any(token.content == "<pad>" for token in tokens.values()) else "<s>"
    added = [
        dataclasses.replace(token, special=True) if "<extra_id_" in token.content else token
        for token in tokens.values()
        if token.id not in sentinels and token.content not in (padding, "</s>", "<unk>")
    ]
    return SentencePieceVocabulary(
        model, len(sentinels), added_tokens=added, spare_characters=spares
    )


def _build_model(pipeline: Json, num_pieces: int) -> bytes:
    """A SentencePiece model with tokenizer.json's pieces and normalisation table."""
    model, trainer, normalizer = parse_model(), parse_trainer_spec(), parse_normalizer_spec()
    unigram = pipeline["model"]
    trainer.byte_fallback = bool(unigram.get("byte_fallback"))
    # transformers saves unk_id 2 for every T5, though in MADLAD that is the EOS.
    texts = [text for text, _ in unigram["vocab"]]
    unknown = "<unk>" if "<unk>" in texts else texts[unigram["unk_id"]]
    for text, score in unigram["vocab"][:num_pieces]:
        piece = model.pieces.add(piece=text, score=score)
        if text == unknown:
            piece.type = PieceType.UNKNOWN
            trainer.unk_piece = text
        elif text in ("<pad>", "</s>", "<s>"):
            piece.type = PieceType.CONTROL
        elif trainer.byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", text):
            piece.type = PieceType.BYTE
    for stage in stages(pipeline.get("normalizer")):
        if table := stage.get("precompiled_charsmap"):
            normalizer.precompiled_charsmap = base64.b64decode(table)
            model.normalizer_spec = normalizer.SerializeToString()
    model.trainer_spec = trainer.SerializeToString()
    return model.SerializeToString()
