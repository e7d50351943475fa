"""Each family's tokeniser against transformers', from its makers' files and from saved ones."""

import json
import random
import sys

import pytest
import sentencepiece
import tokenizers

from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.checkpoints.folders import read_optional_json
from t5x_lite.checkpoints.formats import stored_vocabulary, tokenizer_reader, tokenizer_writer
from t5x_lite.constraints import Choices
from t5x_lite.constraints.base import Start
from t5x_lite.vocabulary import SentencePieceVocabulary
from t5x_lite.vocabulary.detokeniser import Detokeniser
from t5x_lite.vocabulary.model_proto import parse_model
from tests import tokenisers
from tests.checkpoints.helpers import edit_json, small_sentencepiece

ROOM = 2000
FRAGMENTS = [
    *tokenisers.BOTH.split(),
    *"ab01.,{<=é中😀ﬁ",
    *" " * 40,
    "\n",
    "</s>",
    "<unk>",
    "<pad>",
]
LANGUAGES = {
    "mbart": ("de_DE", "ro_RO"),
    "mbart50": ("de_DE", "sl_SI"),
    "m2m_100": ("de", "zu"),
    "nllb": ("deu_Latn", "zho_Hant"),
}


def texts(fragments):
    rng = random.Random(0)
    return ["".join(rng.choices(fragments, k=rng.randrange(1, 12))) for _ in range(200)]


def read(name, folder):
    tokenizer = tokenisers.write_tokeniser(name, folder)
    (folder / "config.json").write_text(json.dumps({"model_type": tokenisers.MODEL_TYPES[name]}))
    return tokenizer_reader.read(folder, ROOM), tokenizer


def framed(vocabulary, text, *languages):
    framing = vocabulary.framing(*languages)
    return [*framing.before_input, *vocabulary.source.encode(text), *framing.after_input]


def assert_same_ids(vocabulary, tokenizer, name):
    target = LANGUAGES.get(name, (None, None))[1]
    # transformers 5 gives every T5 the unknown id 2, which is MADLAD's EOS.
    known = [each for each in FRAGMENTS if name != "madlad" or each not in "中😀"]
    for text in texts(known):
        assert framed(vocabulary, text, None, target) == tokenizer(text).input_ids, text
        if name.startswith("marian"):
            expected = tokenizer(text_target=text, add_special_tokens=False).input_ids
            assert vocabulary.encode(text) == expected, text


@pytest.mark.parametrize("name", tokenisers.NAMES)
def test_the_makers_files_give_transformers_ids(name, tmp_path):
    tokenizer = tokenisers.write_original(name, tmp_path)
    assert_same_ids(tokenizer_reader.read(tmp_path, ROOM), tokenizer, name)


@pytest.mark.parametrize("name", tokenisers.NAMES)
def test_saved_files_give_transformers_ids_after_a_checkpoint_and_an_export(name, tmp_path):
    vocabulary, tokenizer = read(name, tmp_path / "saved")
    stored = json.loads(json.dumps(stored_vocabulary.to_json(vocabulary)))
    restored = stored_vocabulary.from_json(stored)
    assert restored == vocabulary
    assert_same_ids(restored, tokenizer, name)
    tokenizer_writer.write(restored, tmp_path)
    (tmp_path / "saved" / "config.json").rename(tmp_path / "config.json")
    assert_same_ids(restored, tokenisers.load(tmp_path), name)
    assert tokenizer_reader.read(tmp_path, ROOM).token_bytes == vocabulary.token_bytes


@pytest.mark.parametrize("name", tokenisers.NAMES)
def test_the_bytes_of_ids_spell_the_text_one_id_at_a_time(name, tmp_path):
    vocabulary, _ = read(name, tmp_path)
    words = tokenisers.GERMAN.split()
    if name in ("bart", "codet5", "umt5"):  # Their tokens may end inside a character.
        words += ["中文", "😀", "Ж"]
    for text in texts([f"{word} " for word in words]):
        ids = vocabulary.encode(text := text.strip())
        spelt = b"".join(vocabulary.token_bytes[index] for index in ids).decode()
        assert spelt == " " * vocabulary.adds_leading_space + text
        stream = Detokeniser(vocabulary.token_bytes, drops_space=vocabulary.adds_leading_space)
        assert "".join(piece for index in ids for piece in stream.add([index], final=False)) == text
        framing = vocabulary.framing(*LANGUAGES.get(name, ()))
        output = [framing.start, *framing.forced_first, *ids, vocabulary.eos_id, ids[0]]
        assert vocabulary.decode(output) == text


@pytest.mark.parametrize("name", ["bart", "marian", "nllb", "umt5"])
@pytest.mark.parametrize("prompt", ["", "Das Haus"])
def test_a_choice_has_the_tokens_that_it_has_in_the_whole_text(name, prompt, tmp_path):
    vocabulary, _ = read(name, tmp_path)
    start = Start(vocabulary, vocabulary.vocab_size, prompt, False, max_new_tokens=20)
    *choice, _ = Choices(["steht am Fluss"]).start(start).edge_token.tolist()
    whole = f"{prompt} steht am Fluss".strip()
    assert vocabulary.encode(prompt) + choice == vocabulary.encode(whole)


@pytest.mark.parametrize("name", LANGUAGES)
def test_language_codes_go_where_transformers_puts_them(name, tmp_path):
    vocabulary, _ = read(name, tmp_path)
    tokenizer = tokenisers.load(tmp_path)
    tokenizer.src_lang, tokenizer.tgt_lang = source, target = LANGUAGES[name]
    expected = tokenizer("Das Haus", text_target="")
    assert framed(vocabulary, "Das Haus", source, target) == expected.input_ids
    (code,) = set(expected.labels) - {tokenizer.eos_token_id}
    framing = vocabulary.framing(source, target)
    first = [code] if name == "mbart" else [tokenizer.eos_token_id, code]
    assert [framing.start, *framing.forced_first] == first
    with pytest.raises(InputError, match=f"source_language is 'De'.* nearest are {source}"):
        vocabulary.framing("De", target)
    with pytest.raises(InputError, match="Set target_language"):
        vocabulary.framing(source)


@pytest.mark.parametrize(
    ("name", "language", "code"), [("marian", "nld", ">>nld<<"), ("madlad", "de", "<2de>")]
)
def test_a_target_code_that_belongs_in_the_input_is_put_there(name, language, code, tmp_path):
    vocabulary, tokenizer = read(name, tmp_path)
    assert framed(vocabulary, "a house", None, language) == tokenizer(f"{code} a house").input_ids
    with pytest.raises(InputError, match="codes only for the target"):
        vocabulary.framing("en", language)


def test_the_normaliser_of_a_t5_tokenizer_json_is_run(tmp_path):
    tokenisers.write_tokeniser("madlad", tmp_path)
    pipeline = tokenizers.Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    pipeline.normalizer = tokenizers.normalizers.Lowercase()
    pipeline.save(str(tmp_path / "tokenizer.json"))
    vocabulary = tokenizer_reader.read(tmp_path, ROOM)
    assert vocabulary.encode("The HOUSE") == pipeline.encode("the house").ids[:-1]


def test_a_mask_token_for_which_the_model_has_no_row_is_read_as_text(tmp_path):
    size = len(tokenisers.write_tokeniser("bart", tmp_path)) - 1
    vocabulary = tokenizer_reader.read(tmp_path, size)
    assert vocabulary.vocab_size == size
    assert vocabulary.decode(vocabulary.encode("a <mask>")) == "a <mask>"


def test_files_that_a_windows_editor_saved_are_read_the_same(tmp_path):
    tokenizer = tokenisers.write_original("codet5", tmp_path)
    for file in tmp_path.iterdir():
        file.write_text(file.read_text("utf-8").replace("\n", " \r\n"), "utf-8-sig", newline="")
    assert_same_ids(tokenizer_reader.read(tmp_path, ROOM), tokenizer, "codet5")


@pytest.mark.parametrize(
    ("name", "file", "content", "message"),
    [
        ("marian-separate", "target_vocab.json", None, "needs target_vocab.json"),
        ("marian", "vocab.json", '{"</s>": 0.0}', "vocab.json gives '</s>' the id 0.0"),
        ("m2m_100", "vocab.json", "{,}", "vocab.json is not valid JSON"),
        ("bart", "merges.txt", "", "merges.txt is empty"),
    ],
)
def test_a_file_that_is_missing_or_wrong_is_named(tmp_path, name, file, content, message):
    tokenisers.write_original(name, tmp_path)
    (tmp_path / file).unlink()
    if content is not None:
        (tmp_path / file).write_text(content)
    with pytest.raises(CheckpointError, match=message):
        tokenizer_reader.read(tmp_path, ROOM)


def opus_mt(folder, source, target, *, codes=False):
    tokenisers.write_original("marian", folder)
    edit_json(folder / "tokenizer_config.json", source_lang=source, target_lang=target)
    if not codes:
        (folder / "vocab.json").write_text((folder / "vocab.json").read_text().replace(">>", "}}"))
    return tokenizer_reader.read(folder, ROOM)


@pytest.mark.parametrize("stated", ["de", "deu"])
def test_an_opus_mt_takes_the_languages_that_its_settings_state_and_no_others(tmp_path, stated):
    vocabulary = opus_mt(tmp_path, stated, "no")
    assert (vocabulary.languages.default_source, vocabulary.languages.default_target) == (
        "de",
        "no",
    )
    for pair in (("de", "no"), ("deu_Latn", "nb"), ("de-AT", None)):
        assert vocabulary.framing(*pair) == vocabulary.framing()
    with pytest.raises(InputError, match=r"source_language is 'nl'.* only from 'de'"):
        vocabulary.framing("nl")
    with pytest.raises(InputError, match=r"target_language is 'da'.* only into 'no'"):
        vocabulary.framing("de", "da")


@pytest.mark.parametrize("stated", ["mul", "gmw", "GERMANIC", "de+nl+en"])
def test_an_opus_mt_of_many_languages_has_no_default_and_picks_a_target_by_code(tmp_path, stated):
    vocabulary = opus_mt(tmp_path, stated, stated, codes=True)
    assert vocabulary.languages.default_source is vocabulary.languages.default_target is None
    assert vocabulary.framing("en", "nld").before_input == (*vocabulary.source.encode(">>nld<<"),)
    with pytest.raises(InputError, match="not one of this model's 2 codes"):
        vocabulary.framing("en", "en")


def nllb_without_ids(folder, **settings):
    """Returns the number of ids before the codes, which is 256,001 in the real model."""
    tokenisers.write_original("nllb", folder)
    edit_json(folder / "tokenizer_config.json", added_tokens_decoder=None, **settings)
    model = sentencepiece.SentencePieceProcessor(str(folder / "sentencepiece.bpe.model"))
    return len(model) + 1


@pytest.mark.parametrize(
    "settings",
    [{}, {"extra_special_tokens": None}, {"extra_special_tokens": ["tyv_Cyrl", "eng_Latn"]}],
    ids=["all listed", "none listed", "one added"],
)
def test_nllbs_codes_come_before_its_mask_as_in_the_real_model(tmp_path, settings):
    shift = 256_001 - nllb_without_ids(tmp_path, **settings)
    vocabulary = tokenizer_reader.read(tmp_path, ROOM)
    real = {"ace_Arab": 256_001, "eng_Latn": 256_047, "zul_Latn": 256_202, "<mask>": 256_203}
    if "tyv_Cyrl" in str(settings):
        real["tyv_Cyrl"] = 256_204
    assert {text: vocabulary.encode(text)[0] + shift for text in real} == real
    framing = vocabulary.framing("eng_Latn", "deu_Latn")
    assert (framing.before_input, framing.forced_first) == ((256_047 - shift,), (256_042 - shift,))


def test_a_checkpoint_that_was_trained_with_the_mask_first_keeps_its_ids(tmp_path):
    first = nllb_without_ids(tmp_path)
    stored = stored_vocabulary.to_json(tokenizer_reader.read(tmp_path, ROOM))
    del stored["stated_ids"]
    for _ in ("as released", "saved again"):
        vocabulary = stored_vocabulary.from_json(stored)
        assert vocabulary.encode("<mask>ace_Arabzul_Latn") == [first, first + 1, first + 202]
        stored = stored_vocabulary.to_json(vocabulary)


@pytest.mark.parametrize("name", ["m2m_100", "mbart50", "marian", "pegasus", "bart"])
@pytest.mark.parametrize("file", ["added_tokens.json", "tokenizer_config.json"])
def test_an_id_that_a_file_states_is_the_id(tmp_path, name, file):
    tokenisers.write_original(name, tmp_path)
    plain = tokenizer_reader.read(tmp_path, ROOM)
    index = plain.vocab_size + 8  # After M2M100's made-up words.
    entry = {"added_tokens_decoder": {index: {"content": "<new>"}}}
    if file == "added_tokens.json":
        entry = {"<new>": index}
    (tmp_path / file).write_text(json.dumps(read_optional_json(tmp_path / file) | entry))
    vocabulary = tokenizer_reader.read(tmp_path, ROOM)
    assert vocabulary.source.encode("<new>") == [index]
    assert vocabulary.decode([index]) == "<new>"
    assert vocabulary.languages == plain.languages
    stored = stored_vocabulary.to_json(vocabulary)
    assert stored_vocabulary.from_json(stored).encode("<new>") == [index]


def test_an_older_opus_mt_checkpoint_with_two_vocabularies_keeps_both_numberings(tmp_path):
    tokenisers.write_original("marian-separate", tmp_path)
    plain = tokenizer_reader.read(tmp_path, ROOM)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<new>": plain.source.vocab_size + 8}))
    stored = stored_vocabulary.to_json(tokenizer_reader.read(tmp_path, ROOM))
    del stored["stated_ids"]
    vocabulary = stored_vocabulary.from_json(stored)
    assert vocabulary.source.encode("<new>") == [plain.source.vocab_size]
    assert vocabulary.encode("<new>") == [plain.vocab_size]


def test_an_id_that_is_stated_for_two_tokens_is_refused(tmp_path):
    tokenisers.write_original("m2m_100", tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<new>": 3}')
    with pytest.raises(CheckpointError, match="id 3 to both '<unk>' and '<new>'"):
        tokenizer_reader.read(tmp_path, ROOM)


@pytest.mark.parametrize("name", ["bart", "mbart50", "marian", "m2m_100", "umt5", "madlad"])
def test_special_tokens_that_structure_an_output_keep_their_text(tmp_path, name):
    read(name, tmp_path)
    tokenizer = tokenisers.load(tmp_path)
    tokenizer.add_tokens(["<triplet>", "<subj>"], special_tokens=True)
    tokenizer.add_special_tokens({"sep_token": "<obj>"})
    tokenizer.save_pretrained(tmp_path)
    vocabulary = tokenizer_reader.read(tmp_path, ROOM)
    text = "<triplet> Haus<subj> Stadt<obj> steht"
    framing = vocabulary.framing(*LANGUAGES.get(name, ()))
    ids = [framing.start, *framing.before_input, *vocabulary.encode(text), vocabulary.pad_id]
    assert tokenizer.convert_tokens_to_ids("<subj>") in ids
    assert vocabulary.decode([*ids, vocabulary.eos_id]) == text


def test_a_sentencepiece_model_is_edited_without_the_generated_module(tmp_path, monkeypatch):
    """That module cannot be imported beside an older protobuf, such as Colab's."""
    tokenizer = tokenisers.write_original("madlad", tmp_path)
    vocabulary = SentencePieceVocabulary(small_sentencepiece())
    monkeypatch.delattr(sentencepiece, "sentencepiece_model_pb2", raising=False)
    monkeypatch.setitem(sys.modules, "sentencepiece.sentencepiece_model_pb2", None)
    assert parse_model(vocabulary.sp_model).SerializeToString() == vocabulary.sp_model
    spare = vocabulary.with_spare_characters(ROOM)
    assert spare.decode(spare.encode("{the}")) == "{the}"
    tokenizer_writer.write(tokenizer_reader.read(tmp_path, ROOM), tmp_path)
    (tmp_path / "spiece.model").unlink()
    assert (
        framed(tokenizer_reader.read(tmp_path, ROOM), "a house") == tokenizer("a house").input_ids
    )
