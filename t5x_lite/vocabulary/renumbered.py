"""SentencePiece models whose pieces have other ids in the network: Marian's and its like."""

import dataclasses
from collections.abc import Mapping, Sequence

import sentencepiece

from t5x_lite.vocabulary import files as names
from t5x_lite.vocabulary.added_tokens import TokenFinder
from t5x_lite.vocabulary.base import WORD_MARKER, Vocabulary
from t5x_lite.vocabulary.files import TokenizerFiles
from t5x_lite.vocabulary.pieces import load_model
from t5x_lite.vocabulary.pretrained import PretrainedVocabulary, spell_marked

KINDS = ("Marian", "M2M100", "MBart", "MBart50", "Nllb", "Pegasus")
# These models' files do not hold their codes, which take the ids after the pieces in this order.
_MBART = (
    "ar_AR cs_CZ de_DE en_XX es_XX et_EE fi_FI fr_XX gu_IN hi_IN it_IT ja_XX kk_KZ ko_KR lt_LT "
    "lv_LV my_MM ne_NP nl_XX ro_RO ru_RU si_LK tr_TR vi_VN zh_CN"
)
_CODES = {
    "MBart": _MBART,
    "MBart50": (
        f"{_MBART} af_ZA az_AZ bn_IN fa_IR he_IL hr_HR id_ID ka_GE km_KH mk_MK ml_IN mn_MN mr_IN "
        "pl_PL ps_AF pt_XX sv_SE sw_KE ta_IN te_IN th_TH tl_XX uk_UA ur_PK xh_ZA gl_ES sl_SI"
    ),
    "m2m100": (
        "af am ar ast az ba be bg bn br bs ca ceb cs cy da de el en es et fa ff fi fr fy ga gd gl "
        "gu ha he hi hr ht hu hy id ig ilo is it ja jv ka kk km kn ko lb lg ln lo lt lv mg mk ml "
        "mn mr ms my ne nl no ns oc or pa pl ps pt ro ru sd si sk sl so sq sr ss su sv sw ta th "
        "tl tn tr uk ur uz vi wo xh yi yo zh zu"
    ),
    "wmt21": "en ha is ja cs ru zh de",
}
_PEGASUS_OFFSET = 103


class RenumberedVocabulary(PretrainedVocabulary):
    """SentencePiece cuts a text into pieces, and a table gives their ids.

    Args:
        ids: The table. Added tokens that it lacks are put after it.
        implied: Special tokens that the settings need not list.
        source: The vocabulary of inputs, if that is another.
    """

    adds_leading_space = True

    def __init__(
        self,
        files: TokenizerFiles,
        pieces: sentencepiece.SentencePieceProcessor,
        ids: Mapping[str, int],
        implied: Sequence[str] = (),
        source: Vocabulary | None = None,
    ) -> None:
        table, added = dict(ids), []
        size = max(table.values()) + 1
        for token in files.added_tokens(implied):
            index = table.setdefault(token.content, size)
            size = max(size, index + 1)
            added.append(dataclasses.replace(token, id=index))
        super().__init__(files, table, added)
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
        codes = _CODES[files.settings.get("language_codes", "m2m100")].split()
        ids |= {f"__{code}__": index for index, code in enumerate(codes, start=len(ids))}
        return RenumberedVocabulary(files, _model(files, names.FAIRSEQ_FILE), ids)
    model = _model(files, names.MODEL_FILE if files.kind == "Pegasus" else names.FAIRSEQ_FILE)
    pieces = model.id_to_piece(list(range(len(model))))
    if files.kind == "Pegasus":
        offset = files.settings.get("offset", _PEGASUS_OFFSET)
        implied = ["<mask_1>", "<mask_2>", *(f"<unk_{n}>" for n in range(2, offset))][:offset]
        pieces[2:2] = implied
    else:
        pieces[:3] = ["<s>", "<pad>", "</s>", "<unk>"]
        implied = _CODES.get(files.kind, "").split()
        pieces += implied
    return RenumberedVocabulary(files, model, {text: n for n, text in enumerate(pieces)}, implied)


def _marian(files: TokenizerFiles) -> RenumberedVocabulary:
    target_ids = names.TARGET_IDS_FILE if files.settings.get("separate_vocabs") else names.IDS_FILE
    source_model, target_model = _model(files, names.SOURCE_FILE), _model(files, names.TARGET_FILE)
    source = RenumberedVocabulary(files, source_model, files.ids(names.IDS_FILE))
    return RenumberedVocabulary(files, target_model, files.ids(target_ids), source=source)


def _model(files: TokenizerFiles, name: str) -> sentencepiece.SentencePieceProcessor:
    with files.reading(name) as model:
        return load_model(model)[1]
