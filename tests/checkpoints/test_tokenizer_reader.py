import json
import random

import pytest
import transformers

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.formats import tokenizer_reader
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary
from t5x_lite.vocabulary.model_proto import PieceType, parse_model
from tests.checkpoints.helpers import small_sentencepiece

FRAGMENTS = [
    *"ab01.,  \n\t{<=é中ﬁ\xa0_",
    *("</s>", "<pad>", "<unk>", "<extra_id_0>", "<extra_id_99>", "the", "Haus", "<sep>", "<sep2>"),
    *("foo bar", "ＡＢ", "AB", "word", " <="),
]


def assert_same_ids(vocabulary, tokenizer):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices(FRAGMENTS, k=rng.randrange(12)))
        assert vocabulary.encode(text) == tokenizer.encode(text, add_special_tokens=False), text


def test_a_folder_with_only_tokenizer_json_and_added_tokens_gives_the_same_ids(tmp_path):
    stock = open_checkpoint("google/flan-t5-small").vocabulary
    tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-small")
    word = transformers.AddedToken("word", single_word=True)
    tokenizer.add_tokens(["{", "foo bar", "ＡＢ", " <=", "the", word])
    tokenizer.add_tokens(["<sep>", "<sep2>"], special_tokens=True)
    tokenizer.save_pretrained(tmp_path)
    (tmp_path / "spiece.model").unlink(missing_ok=True)
    vocabulary = tokenizer_reader.read(tmp_path, 32128)
    assert_same_ids(vocabulary, tokenizer)
    assert vocabulary.vocab_size == len(tokenizer)
    assert vocabulary.token_bytes[:32100] == stock.token_bytes
    assert vocabulary.special_ids - stock.special_ids == {*vocabulary.encode("<sep><sep2>")}


def test_a_folder_in_the_layout_of_slow_tokenisers_gives_the_same_ids(tmp_path):
    (tmp_path / "spiece.model").write_bytes(small_sentencepiece())
    size = SentencePieceVocabulary(small_sentencepiece(), 100).vocab_size
    (tmp_path / "added_tokens.json").write_text(json.dumps({"{": size, "foo bar": size + 1}))
    vocabulary = tokenizer_reader.read(tmp_path, 192)
    assert vocabulary.encode("{<extra_id_0>foo bar") == [size, size - 1, size + 1]
    assert_same_ids(vocabulary, transformers.T5Tokenizer.from_pretrained(tmp_path))


@pytest.mark.parametrize("resaved", [True, False])
def test_sentinels_inside_the_model_as_in_mt5_are_special_and_not_added_again(tmp_path, resaved):
    model = parse_model(small_sentencepiece())
    size = len(model.pieces)
    for piece in ("▁<extra_id_1>", "▁<extra_id_0>"):
        model.pieces.add(piece=piece, score=0, type=PieceType.USER_DEFINED)
    (tmp_path / "spiece.model").write_bytes(model.SerializeToString())
    (tmp_path / "tokenizer_config.json").write_text('{"extra_ids": 0}')
    if resaved:
        transformers.T5Tokenizer.from_pretrained(tmp_path).save_pretrained(tmp_path)
        (tmp_path / "spiece.model").unlink()
    vocabulary = tokenizer_reader.read(tmp_path, 192)
    assert vocabulary.vocab_size == size + 2
    assert vocabulary.encode("<extra_id_0> <extra_id_1>") == [size + 1, size]
    assert vocabulary.special_ids == {0, 1, 2, size, size + 1}


@pytest.mark.parametrize("resaved", [True, False])
def test_byt5_gets_the_byte_vocabulary(tmp_path, resaved):
    tokenizer = transformers.ByT5Tokenizer()
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "ByT5Tokenizer"}')
    if resaved:
        tokenizer.save_pretrained(tmp_path)
    vocabulary = tokenizer_reader.read(tmp_path, 384)
    assert isinstance(vocabulary, ByteVocabulary)
    assert vocabulary.vocab_size == len(tokenizer)
    assert_same_ids(vocabulary, tokenizer)


@pytest.mark.parametrize("model", [{"type": "BPE"}, {"type": "Other", "vocab": {}}, {}])
def test_a_tokeniser_that_cannot_be_used_is_explained(tmp_path, model):
    (tmp_path / "tokenizer.json").write_text(json.dumps({"model": model}))
    with pytest.raises(CheckpointError, match=r"tokeniser .* damaged"):
        tokenizer_reader.read(tmp_path, 192)


def test_a_control_symbol_that_is_an_added_token_keeps_its_text(tmp_path):
    (tmp_path / "spiece.model").write_bytes(small_sentencepiece(control_symbols="<sep>"))
    added = {"3": {"content": "<sep>", "special": True}}
    settings = {"extra_ids": 0, "added_tokens_decoder": added}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    vocabulary = tokenizer_reader.read(tmp_path, 192)
    assert 3 in (ids := vocabulary.encode("the<sep> house"))
    assert vocabulary.decode([0, *ids, 1]) == "the<sep> house"
