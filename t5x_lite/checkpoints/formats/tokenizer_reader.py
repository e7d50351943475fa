"""The vocabulary that a Hugging Face folder's tokeniser files describe."""

import base64
import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Any

from t5x_lite.base.errors import CheckpointError, Error, InputError
from t5x_lite.checkpoints.folders import damaged, read_optional_json
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary, Vocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken
from t5x_lite.vocabulary.pieces import SPARE_CHARACTERS, WORD_MARKER, parse_model

MODEL_FILE = "spiece.model"
PIPELINE_FILE = "tokenizer.json"
SETTINGS_FILE = "tokenizer_config.json"
_ADDED_FILE = "added_tokens.json"
FILES = (MODEL_FILE, PIPELINE_FILE, SETTINGS_FILE, _ADDED_FILE)
BYTE_TOKENIZER = "ByT5Tokenizer"
_T5_SENTINELS = 100
_BYT5_SENTINELS = 125
_TOKEN_OPTIONS = ("special", "normalized", "lstrip", "rstrip", "single_word")

Json = dict[str, Any]


def has_tokenizer(folder: Path) -> bool:
    return (
        (folder / MODEL_FILE).is_file()
        or (folder / PIPELINE_FILE).is_file()
        or read_optional_json(folder / SETTINGS_FILE).get("tokenizer_class") == BYTE_TOKENIZER
    )


def read(folder: Path, model_size: int) -> Vocabulary | None:
    if not has_tokenizer(folder):
        return None
    settings = read_optional_json(folder / SETTINGS_FILE)
    try:
        if settings.get("tokenizer_class") == BYTE_TOKENIZER:
            return _read_bytes(settings, _listed_tokens(folder, settings))
        if pipeline := read_optional_json(folder / PIPELINE_FILE):
            return _read_pipeline(folder, pipeline)
        return _read_model(folder, settings, model_size)
    except Error:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(f"The tokeniser in {folder}", repr(error)) from None


def with_default_sentinels(plain: SentencePieceVocabulary, model_size: int) -> Vocabulary:
    """Adds T5's sentinels, unless the file has its own or the model has no ids for them."""
    has_own = plain.token_bytes[-1].strip().startswith(b"<extra_id_")
    if has_own or plain.vocab_size + _T5_SENTINELS > model_size:
        return plain
    return SentencePieceVocabulary(plain.sp_model, _T5_SENTINELS)


def _token(index: int | str, entry: Json) -> AddedToken:
    options = {name: bool(entry.get(name)) for name in _TOKEN_OPTIONS}
    return AddedToken(entry["content"], int(index), **options)


def _listed_tokens(folder: Path, settings: Json) -> dict[int, AddedToken]:
    """The added tokens of a folder with no tokenizer.json."""
    if "added_tokens_decoder" in settings:
        return {int(n): _token(n, entry) for n, entry in settings["added_tokens_decoder"].items()}
    special = settings.get("additional_special_tokens") or ()
    return {
        index: AddedToken(text, index, special=text in special, normalized=text not in special)
        for text, index in read_optional_json(folder / _ADDED_FILE).items()
    }


def _read_bytes(settings: Json, tokens: dict[int, AddedToken]) -> Vocabulary:
    first = ByteVocabulary().vocab_size
    for n in range(settings.get("extra_ids", _BYT5_SENTINELS)):
        tokens.setdefault(first + n, AddedToken(f"<extra_id_{n}>", first + n, special=True))
    if max(tokens, default=0) < first:
        return ByteVocabulary()
    for index, text in enumerate(("<pad>", "</s>", "<unk>")):
        tokens.setdefault(index, AddedToken(text, index, special=True, lstrip=True, rstrip=True))
    return ByteVocabulary(added_tokens=tokens.values())


def _read_model(folder: Path, settings: Json, model_size: int) -> Vocabulary:
    plain = SentencePieceVocabulary(folder / MODEL_FILE)
    tokens = _listed_tokens(folder, settings)
    if "extra_ids" not in settings and not tokens:
        return with_default_sentinels(plain, model_size)
    count = settings.get("extra_ids", _T5_SENTINELS)
    listed = {token.content for token in tokens.values()}
    for n in range(count):
        index, text = plain.num_pieces + count - 1 - n, f"<extra_id_{n}>"
        if text not in listed:
            tokens.setdefault(index, AddedToken(text, index, special=True))
    return _assemble(plain.sp_model, plain.num_pieces, tokens, spares={})


def _read_pipeline(folder: Path, pipeline: Json) -> Vocabulary:
    """tokenizer.json lists pieces, sentinels and spare characters as one vocabulary."""
    kind = pipeline["model"].get("type", "Unigram")
    if kind != "Unigram":
        raise CheckpointError(
            f"{folder / PIPELINE_FILE} is a {kind} tokeniser, which is not supported. "
            "Only SentencePiece (Unigram) and byte vocabularies are."
        )
    tokens = {entry["id"]: _token(entry["id"], entry) for entry in pipeline["added_tokens"]}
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
    if (folder / MODEL_FILE).is_file():
        # The usual case, and the quick one. A file that disagrees with tokenizer.json loses to it.
        with contextlib.suppress(InputError):
            vocabulary = _assemble((folder / MODEL_FILE).read_bytes(), len(texts), tokens, spares)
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
    added = [
        dataclasses.replace(token, special=True) if "<extra_id_" in token.content else token
        for token in tokens.values()
        if token.id not in sentinels and token.content not in ("<pad>", "</s>", "<unk>")
    ]
    return SentencePieceVocabulary(
        model, len(sentinels), added_tokens=added, spare_characters=spares
    )


def _build_model(pipeline: Json, num_pieces: int) -> bytes:
    """A SentencePiece model with tokenizer.json's pieces and normalisation table."""
    model = parse_model()
    kinds, unigram = model.SentencePiece, pipeline["model"]
    model.trainer_spec.byte_fallback = bool(unigram.get("byte_fallback"))
    for index, (text, score) in enumerate(unigram["vocab"][:num_pieces]):
        piece = model.pieces.add(piece=text, score=score)
        if index == unigram["unk_id"]:
            piece.type = kinds.UNKNOWN
            model.trainer_spec.unk_piece = text
        elif text in ("<pad>", "</s>", "<s>"):
            piece.type = kinds.CONTROL
        elif model.trainer_spec.byte_fallback and re.fullmatch("<0x[0-9A-F]{2}>", text):
            piece.type = kinds.BYTE
    normalizer = pipeline.get("normalizer") or {}
    for stage in normalizer.get("normalizers", [normalizer]):
        if table := stage.get("precompiled_charsmap"):
            model.normalizer_spec.precompiled_charsmap = base64.b64decode(table)
    return model.SerializeToString()
