import pickle
import random

import numpy as np
import pytest
import sentencepiece
import transformers

from t5x_lite.base.errors import FileError, InputError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken
from tests.checkpoints.helpers import small_sentencepiece

SPARES = "{}<\\^`~\t\n"
FRAGMENTS = [
    *"abZ17,?'\"   \n\r\t{}<>éß中😀ﬁ½▁\xa0\u200b\u3000\x00\x01\x85",
    *("</s>", "<pad>", "<unk>", "<extra_id_0>", "<extra_id_10>", "<extra_id_100>", "<extra_id_"),
    *("the", " house", "Straße", "e\u0301", "3.14", "https://example.org/a?b=c"),
]


@pytest.fixture(scope="module")
def t5():
    return open_checkpoint("google/flan-t5-small").vocabulary


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_ids_equal_those_of_transformers(name):
    rng = random.Random(0)
    texts = ["The <extra_id_0> walks in <extra_id_1> park", "", " ", "a</s>b"]
    texts += ["".join(rng.choices(FRAGMENTS, k=rng.randrange(25))) for _ in range(1000)]
    vocabulary = open_checkpoint(name).vocabulary
    expected = transformers.AutoTokenizer.from_pretrained(name)(texts, add_special_tokens=False)
    for text, ids in zip(texts, expected.input_ids, strict=True):
        assert vocabulary.encode(text) == ids, text


def test_ordinary_ids_decode_as_in_sentencepiece(t5):
    processor = sentencepiece.SentencePieceProcessor(model_proto=t5.sp_model)
    for ids in np.random.default_rng(0).integers(4, 32000, (300, 12)):
        assert t5.decode(ids) == processor.decode(ids.tolist())


def test_decoding_keeps_sentinels_stops_at_eos_and_shows_ids_with_no_text(t5):
    text = "The <extra_id_0> walks in <extra_id_1> park"
    assert t5.decode([0, *t5.encode(text), t5.eos_id, 37, 0]) == text
    assert t5.decode([37, 2, 32127]) == "The<unk><unk>"


def test_t5_has_its_known_layout(t5):
    assert (t5.pad_id, t5.eos_id, t5.unk_id, t5.vocab_size) == (0, 1, 2, 32100)
    assert t5.special_ids == {0, 1, 2, *range(32000, 32100)}
    assert len(t5.token_bytes) == 32100
    assert t5.token_bytes[:4] == (b"", b"", b"<unk>", b" ")


def test_spare_characters_come_back_exactly(t5):
    spare = t5.with_spare_characters(32128)
    assert [spare.decode([n]) for n in range(32100, spare.vocab_size)] == list(SPARES)
    assert spare.special_ids == t5.special_ids
    rng = random.Random(0)
    for _ in range(500):
        words = ["".join(rng.choices([*SPARES, *'a":,1', "name"], k=4)) for _ in range(3)]
        assert spare.decode(spare.encode(" ".join(words))) == " ".join(words)
    assert spare.decode(spare.encode("a\r\nb")) == "a\nb"


def test_spare_characters_leave_other_text_alone(t5):
    text = "The <extra_id_0> is  small.</s>"
    assert t5.with_spare_characters(32128).encode(text) == t5.encode(text)


def test_spare_characters_take_only_the_room_there_is_and_only_once(t5):
    assert t5.with_spare_characters(32100) is t5
    assert t5.with_spare_characters(32102).spare_characters == {"{": 32100, "}": 32101}
    spare = t5.with_spare_characters(32128)
    assert spare is t5.with_spare_characters(32128) is spare.with_spare_characters(32128)
    assert t5.with_spare_characters(32102).with_spare_characters(32128) == spare


def test_a_vocabulary_with_added_tokens_uses_its_own(t5):
    added = [AddedToken("{", 32100, normalized=True)]
    spare = SentencePieceVocabulary(t5.sp_model, 100, added_tokens=added)
    spare = spare.with_spare_characters(32128)
    assert "".join(spare.spare_characters) == SPARES[1:]
    assert spare.encode("{") == [32100]
    assert spare.decode(spare.encode("a\n}{")) == "a\n}{"


def test_byte_fallback_pieces_are_their_bytes():
    vocabulary = SentencePieceVocabulary(small_sentencepiece(byte_fallback=True, vocab_size=320))
    assert vocabulary.decode(vocabulary.encode("the 中 {😀}")) == "the 中 {😀}"
    assert vocabulary.with_spare_characters(1000) is vocabulary


def test_bytes_are_ids_from_three_up():
    vocabulary = ByteVocabulary()
    assert vocabulary.encode("good") == [106, 114, 114, 103]
    text = " {naïve}\n</s>😀"
    assert vocabulary.decode([*vocabulary.encode(text), 1, 100]) == text
    assert vocabulary.decode(vocabulary.encode("aé")[:-1]) == "a\ufffd"
    assert (vocabulary.vocab_size, vocabulary.special_ids) == (259, {0, 1, 2})


def test_vocabularies_are_equal_by_content(t5, tmp_path):
    (tmp_path / "spiece.model").write_bytes(t5.sp_model)
    same = [t5, SentencePieceVocabulary(tmp_path / "spiece.model", extra_ids=100)]
    same.append(pickle.loads(pickle.dumps(same[1])))
    others = [SentencePieceVocabulary(t5.sp_model), t5.with_spare_characters(32128)]
    assert len({*same, *others, ByteVocabulary(), ByteVocabulary()}) == 4


def test_bad_files_and_text_are_explained(t5, tmp_path):
    with pytest.raises(FileError, match=r"absent\.model cannot be read"):
        SentencePieceVocabulary(tmp_path / "absent.model")
    for length in range(990, 1020):  # Some of these cuts fall between two pieces.
        with pytest.raises(InputError, match="not a SentencePiece model, or is cut off"):
            SentencePieceVocabulary(t5.sp_model[:length])
    with pytest.raises(InputError, match="id 32105, but the next free id is 32100"):
        SentencePieceVocabulary(t5.sp_model, 100, added_tokens=[AddedToken("<sep>", 32105)])
    with pytest.raises(InputError, match="T5 needs both"):
        SentencePieceVocabulary(small_sentencepiece(pad_id=-1, unk_id=0))
    with pytest.raises(InputError, match="extra_ids is -1"):
        SentencePieceVocabulary(t5.sp_model, -1)
    with pytest.raises(InputError, match=r"Character 1 .* lone surrogate"):
        t5.encode("a\udce9")
    with pytest.raises(InputError, match="not bytes"):
        t5.encode(b"text")
