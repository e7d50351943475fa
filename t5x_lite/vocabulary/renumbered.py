"""SentencePiece tokenisers whose ids differ from the pieces' own, as in Marian and mBART."""

import dataclasses
from collections.abc import Mapping, Sequence

import sentencepiece

from t5x_lite.vocabulary import files as names
from t5x_lite.vocabulary.added_tokens import TokenFinder, assign_ids
from t5x_lite.vocabulary.base import WORD_MARKER, Vocabulary
from t5x_lite.vocabulary.fairseq_codes import CODES
from t5x_lite.vocabulary.files import TokenizerFiles
from t5x_lite.vocabulary.pieces import load_model
from t5x_lite.vocabulary.pretrained import PretrainedVocabulary, spell_marked

KINDS = ("Marian", "M2M100", "MBart", "MBart50", "Nllb", "Pegasus")
_PEGASUS_OFFSET = 103


class RenumberedVocabulary(PretrainedVocabulary):
    """SentencePiece cuts a text into pieces, and a table gives their ids.

    Args:
        ids: The table, without the added tokens.
        implied: Special tokens that the settings need not list, with their usual ids.
        source: The vocabulary of inputs, if it differs from this one.
    """

    adds_leading_space = True

    def __init__(
        self,
        files: TokenizerFiles,
        pieces: sentencepiece.SentencePieceProcessor,
        ids: Mapping[str, int],
        implied: Mapping[str, int] | None = None,
        source: Vocabulary | None = None,
    ) -> None:
        implied = implied or {}
        tokens = files.added_tokens(list(implied))
        if source is not None and files.settings.get("separate_vocabs"):
            # The stated ids are those of the source's table.
            tokens = [dataclasses.replace(token, id=-1) for token in tokens]
        table = assign_ids(ids, implied, tokens)
        added = [dataclasses.replace(token, id=table[token.content]) for token in tokens]
        super().__init__(files, table, added, base_size=max(ids.values()) + 1)
        self._pieces, self._source = pieces, source
        self._finder = TokenFinder({token.content: token for token in added})
        self._byte_fallback = pieces.is_byte(pieces.piece_to_id("<0x00>"))

    @property
    def source(self) -> Vocabulary:
        return self._source or self

    def _spell(self, piece: str) -> bytes:
        return spell_marked(piece, byte_fallback=self._byte_fallback)

    def _encode(self, text: str) -> list[int]:
        return self._finder.encode(text, self._encode_pieces)

    def _encode_pieces(self, text: str) -> list[int]:
        kind, code = self.files.kind, []
        if kind == "Marian" and text.startswith(">>") and "<<" in text:
            name, end, text = text.partition("<<")
            code = [name + end]
        pieces = code + self._pieces.encode(text, out_type=str)
        if kind in ("Nllb", "Pegasus") and text[-1:].isspace():  # transformers keeps it.
            pieces.append(WORD_MARKER)
        unknown = self.unk_id
        return [self._ids.get(piece, unknown) for piece in pieces]


def read(files: TokenizerFiles) -> RenumberedVocabulary:
    """The vocabulary of a tokeniser of one of `KINDS`."""
    if files.kind == "Marian":
        return _marian(files)
    if files.kind == "M2M100":
        ids = files.ids(names.IDS_FILE)
        stated = files.numbered_tokens()
        listed = {token.content for token in stated.values()}
        usual = _numbered([f"__{code}__" for code in _codes(files)], first=len(ids))
        ids |= {code: n for code, n in usual.items() if code not in listed and n not in stated}
        return RenumberedVocabulary(files, _model(files, names.FAIRSEQ_FILE), ids)
    model = _model(files, names.MODEL_FILE if files.kind == "Pegasus" else names.FAIRSEQ_FILE)
    pieces = model.id_to_piece(list(range(len(model))))
    if files.kind == "Pegasus":
        offset = files.settings.get("offset", _PEGASUS_OFFSET)
        reserved = ["<mask_1>", "<mask_2>", *(f"<unk_{n}>" for n in range(2, offset))][:offset]
        pieces[2:2] = reserved
        return RenumberedVocabulary(files, model, _numbered(pieces), _numbered(reserved, first=2))
    pieces[:3] = ["<s>", "<pad>", "</s>", "<unk>"]
    return RenumberedVocabulary(files, model, _numbered(pieces), _fairseq_ids(files, len(pieces)))


def first_id_after_codes(files: TokenizerFiles, base_size: int) -> int:
    """Returns the id after the language codes that an mBART or an M2M100 always has."""
    if files.kind == "M2M100":
        return len(files.ids(names.IDS_FILE)) + len(_codes(files))
    return base_size + len(_codes(files)) if files.kind in ("MBart", "MBart50") else base_size


def _codes(files: TokenizerFiles) -> list[str]:
    is_m2m100 = files.kind == "M2M100"
    return CODES[
        files.settings.get("language_codes", "m2m100") if is_m2m100 else files.kind
    ].split()


def _fairseq_ids(files: TokenizerFiles, first: int) -> dict[str, int]:
    """The ids after the pieces of mBART and NLLB: all the language codes, and then `<mask>`."""
    mask = files.token("mask")
    usual = _numbered([*_codes(files), *([mask] if mask else [])], first)
    stated = {token.content: n for n, token in files.numbered_tokens().items()}
    if any(first <= n < first + len(usual) and usual.get(text) != n for text, n in stated.items()):
        # Another layout. The files list all of an NLLB's codes, but need not list an mBART's.
        return {} if files.kind == "Nllb" else usual
    return usual


def _numbered(tokens: Sequence[str], first: int = 0) -> dict[str, int]:
    return {token: index for index, token in enumerate(tokens, start=first)}


def _marian(files: TokenizerFiles) -> RenumberedVocabulary:
    target_ids = names.TARGET_IDS_FILE if files.settings.get("separate_vocabs") else names.IDS_FILE
    source_model, target_model = _model(files, names.SOURCE_FILE), _model(files, names.TARGET_FILE)
    source = RenumberedVocabulary(files, source_model, files.ids(names.IDS_FILE))
    return RenumberedVocabulary(files, target_model, files.ids(target_ids), source=source)


def _model(files: TokenizerFiles, name: str) -> sentencepiece.SentencePieceProcessor:
    with files.reading(name) as model:
        return load_model(model)[1]
