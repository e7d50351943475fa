"""The vocabulary that the `tokenizers` library runs: a tokenizer.json, or BART's two files."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any

import tokenizers

from t5x_lite.base.errors import InputError
from t5x_lite.vocabulary.added_tokens import AddedToken, assign_ids
from t5x_lite.vocabulary.base import WORD_MARKER, Vocabulary
from t5x_lite.vocabulary.files import (
    IDS_FILE,
    MERGES_FILE,
    PIPELINE_FILE,
    TokenizerFiles,
    stages,
)
from t5x_lite.vocabulary.pretrained import PretrainedVocabulary, spell_marked

_BYTE_LEVEL_KINDS = ("Bart", "Roberta")
# These only append EOS. Their saved post-processors may hold a stale language code.
_EOS_ONLY_KINDS = ("MBart", "MBart50", "Nllb", "Pegasus", "T5")
# Byte-level BPE writes each byte that has no visible Latin-1 character as one from U+0100 up.
_INVISIBLE_BYTES = (*range(0x21), *range(0x7F, 0xA1), 0xAD)
_TO_LATIN_1 = dict(enumerate(_INVISIBLE_BYTES, start=0x100))

Json = dict[str, Any]


class PipelineVocabulary(PretrainedVocabulary):
    """Runs a `tokenizers` pipeline as its files describe it, without truncation or padding.

    Special tokens from `model_size` up are left out, and read as ordinary text: the tokeniser of
    bart-large-cnn has a `<mask>` for which the model has no row.
    """

    def __init__(self, files: TokenizerFiles, model_size: int) -> None:
        pipeline = files.json(PIPELINE_FILE) or _byte_level_pipeline(files)
        if files.kind in _BYTE_LEVEL_KINDS:
            for stage in stages(pipeline.get("pre_tokenizer")):
                if stage["type"] == "ByteLevel":
                    stage["add_prefix_space"] = bool(files.settings.get("add_prefix_space"))
        self._tokenizer = _load(pipeline, files, model_size)
        self._spelling = _spelling(pipeline)
        self._is_unigram = isinstance(self._tokenizer.model, tokenizers.models.Unigram)
        library_ids = self._tokenizer.get_vocab()
        saved = {entry["content"] for entry in pipeline.get("added_tokens", ())}
        later = [
            token
            for token in files.added_tokens()
            if token.content in library_ids
            and token.content not in saved
            and self._tokenizer.model.token_to_id(token.content) is None
        ]
        base = dict(library_ids)
        for token in later:
            del base[token.content]
        # The library numbers added tokens in a row, whatever ids the settings state.
        ids = assign_ids(base, {}, later)
        moves = ((library_ids[token.content], ids[token.content]) for token in later)
        self._stated_ids = {old: new for old, new in moves if old != new}
        added = [
            AddedToken(token.content, ids[token.content], special=token.special)
            for token in self._tokenizer.get_added_tokens_decoder().values()
        ]
        super().__init__(files, ids, added, base_size=max(base.values()) + 1)
        first = self._tokenizer.encode("a", add_special_tokens=False).tokens[0]
        self.adds_leading_space = self._spell(first).startswith(b" ")

    def _spell(self, piece: str) -> bytes:
        return self._spelling(piece)

    def _encode(self, text: str) -> list[int]:
        ids = self._tokenizer.encode(text, add_special_tokens=False).ids
        return [self._stated_ids.get(index, index) for index in ids] if self._stated_ids else ids

    def _around_input(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        if self.files.kind in _EOS_ONLY_KINDS:
            return (), (self.eos_id,)
        if self.files.kind in _BYTE_LEVEL_KINDS:
            return (self._id_of("cls", 0),), (self._id_of("sep", self.eos_id),)
        framed = self._tokenizer.encode("a")
        first, length = framed.sequence_ids.index(0), framed.sequence_ids.count(0)
        return tuple(framed.ids[:first]), tuple(framed.ids[first + length :])

    def _add_spares(self, model_vocab_size: int) -> Vocabulary:
        can_append = self._is_unigram and not self._stated_ids
        if not can_append or not (gained := self._free_ids(model_vocab_size)):
            return self
        pipeline = self.files.json(PIPELINE_FILE)
        pieces = pipeline["model"]["vocab"]
        added = map(self._tokenizer.id_to_token, range(len(pieces), self.vocab_size))
        pieces += [[text, 0.0] for text in (*added, *gained)]
        # White space is gone by the time that pieces are looked up.
        blanks = (AddedToken(text, index) for text, index in gained.items() if text.isspace())
        pipeline["added_tokens"] += map(dataclasses.asdict, blanks)
        return PipelineVocabulary(self.files.with_json(PIPELINE_FILE, pipeline), model_vocab_size)


def _byte_level_pipeline(files: TokenizerFiles) -> Json:
    files.require(MERGES_FILE)
    lines = files[MERGES_FILE].decode("utf-8-sig").splitlines()
    merges = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    if not merges:
        raise InputError(f"{MERGES_FILE} is empty. Download or copy it again.")
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    return {
        "added_tokens": [],
        "pre_tokenizer": byte_level,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": files.ids(IDS_FILE), "merges": merges},
    }


def _load(pipeline: Json, files: TokenizerFiles, model_size: int) -> tokenizers.Tokenizer:
    """Builds the tokeniser with its added tokens, less the special ones beyond `model_size`."""
    tokenizer = _build(pipeline, files, without=set())
    added = tokenizer.get_added_tokens_decoder()
    surplus = range(model_size, tokenizer.get_vocab_size())
    if not surplus or not all(index in added and added[index].special for index in surplus):
        return tokenizer
    return _build(pipeline, files, without={added[index].content for index in surplus})


def _build(pipeline: Json, files: TokenizerFiles, without: set[str]) -> tokenizers.Tokenizer:
    pieces = pipeline["model"]["vocab"]
    if isinstance(pieces, dict):
        pieces = {text: index for text, index in pieces.items() if text not in without}
    else:
        pieces = [piece for piece in pieces if piece[0] not in without]
    saved = [entry for entry in pipeline.get("added_tokens", ()) if entry["content"] not in without]
    changes = {"model": pipeline["model"] | {"vocab": pieces}, "added_tokens": saved}
    changes |= {"truncation": None, "padding": None}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(pipeline | changes))
    except Exception as error:  # The library raises nothing narrower.
        raise ValueError(str(error)) from None
    known = {entry["content"] for entry in saved}
    for token in files.added_tokens():
        if token.content not in without and (token.id >= 0 or token.content not in known):
            options = {name: value for name, value in vars(token).items() if name != "id"}
            tokenizer.add_tokens([tokenizers.AddedToken(**options)])
    return tokenizer


def _spelling(pipeline: Json) -> Callable[[str], bytes]:
    """Returns a function from token to bytes, as the library decodes only whole characters."""
    steps = [*stages(pipeline.get("pre_tokenizer")), *stages(pipeline.get("decoder"))]
    by_type = {step["type"]: step for step in steps}
    model = pipeline["model"]
    if "ByteLevel" in by_type:
        return _spell_bytes
    if "Metaspace" in by_type or "Replace" in by_type:
        marker = by_type.get("Metaspace", {}).get("replacement", WORD_MARKER)
        fallback = "ByteFallback" in by_type or bool(model.get("byte_fallback"))
        return functools.partial(spell_marked, byte_fallback=fallback, marker=marker)
    if model.get("end_of_word_suffix"):
        raise InputError(
            f"It marks the ends of words ({model['end_of_word_suffix']}), and only tokenisers "
            "that mark their starts are supported."
        )
    if "Fuse" in by_type:
        return str.encode
    return functools.partial(_spell_word, joiner=model.get("continuing_subword_prefix"))


def _spell_bytes(piece: str) -> bytes:
    try:
        return piece.translate(_TO_LATIN_1).encode("latin-1")
    except UnicodeEncodeError:  # An added token, which is plain text.
        return piece.encode()


def _spell_word(piece: str, joiner: str | None) -> bytes:
    continues = joiner and piece.startswith(joiner)
    return (piece.removeprefix(joiner or "") if continues else f" {piece}").encode()
