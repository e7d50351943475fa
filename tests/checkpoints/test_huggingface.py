import dataclasses
import shutil
import tracemalloc

import jax
import numpy as np
import pytest

from t5x_lite import Predictor
from t5x_lite.base.errors import CheckpointError, InputError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary
from tests.checkpoints.helpers import (
    ENCODER_TOKENS,
    assert_matches_transformers,
    edit_json,
    edit_tensors,
    read_tensors,
    save_model,
    small_sentencepiece,
    transformers_model,
)

QUERY = "decoder.block.0.layer.1.EncDecAttention.q.weight"
RUNNING = "'t5', 'mt5', 'umt5', 'bart', 'mbart', 'marian', 'm2m_100', 'pegasus'"
OTHER_MATRIX = np.random.default_rng(0).normal(size=(192, 16)).astype(np.float32)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_model(transformers_model(), tmp_path_factory.mktemp("t5"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
        {"feed_forward_proj": "gelu", "relative_attention_num_buckets": 4},
        {"feed_forward_proj": "gated-silu", "layer_norm_epsilon": 0.1},
        {"kind": "MT5"},
    ],
    ids=str,
)
def test_architectures_match_transformers(settings, tmp_path):
    save_model(transformers_model(**settings), tmp_path)
    assert_matches_transformers(open_checkpoint(tmp_path), tmp_path)


@pytest.mark.parametrize(
    ("tie", "scale"), [(False, None), (True, False), (True, True), (None, None)]
)
def test_an_output_matrix_of_its_own_is_used_and_scaled_as_in_transformers(folder, tie, scale):
    edit_tensors(folder, {"lm_head.weight": OTHER_MATRIX})
    edit_json(folder / "config.json", tie_word_embeddings=tie, scale_decoder_outputs=scale)
    assert_matches_transformers(open_checkpoint(folder), folder)


@pytest.mark.parametrize("name", ["lm_head.weight", "encoder.embed_tokens.weight"])
@pytest.mark.parametrize("keep_shared", [True, False])
def test_a_tied_embedding_is_found_under_any_of_its_names(folder, name, keep_shared):
    embedding = read_tensors(folder)["shared.weight"]
    edit_tensors(folder, {name: embedding, "shared.weight": embedding if keep_shared else None})
    checkpoint = open_checkpoint(folder)
    assert checkpoint.config.logits_via_embedding
    np.testing.assert_array_equal(checkpoint.params["token_embedder"]["embedding"], embedding)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sharded_half_precision_files_match_transformers(dtype, tmp_path):
    import torch

    save_model(transformers_model().to(getattr(torch, dtype)), tmp_path, max_shard_size="4KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    checkpoint = open_checkpoint(tmp_path)
    assert {np.asarray(leaf).dtype.name for leaf in jax.tree.leaves(checkpoint.params)} == {
        "float32"
    }
    assert_matches_transformers(checkpoint, tmp_path)


def test_a_slice_of_a_leaf_is_that_part_of_the_tensor(original):
    layer = open_checkpoint(original).params["decoder"]["layers_0"]
    leaf, kernel = layer["encoder_decoder_attention"]["query"]["kernel"], read_tensors(original)
    for index in [np.s_[:, :], np.s_[4:8], np.s_[:, 6:], np.s_[2:5, 3:9]]:
        np.testing.assert_array_equal(leaf[index], kernel[QUERY].T[index], strict=True)


def test_reading_a_leaf_takes_its_own_memory_and_a_shard_only_the_shards():
    leaf = open_checkpoint("google/flan-t5-small").params["decoder"]["logits_dense"]["kernel"]
    for index in (..., np.s_[:, :8032]):
        tracemalloc.start()
        array = leaf[index]
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert array.nbytes <= peak < 1.1 * array.nbytes


def test_a_relative_folder_stays_readable_from_another_directory(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    leaf = open_checkpoint("model").params["token_embedder"]["embedding"]
    monkeypatch.chdir(folder)
    np.testing.assert_array_equal(leaf, read_tensors(folder)["shared.weight"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({QUERY: None}, f"lacks {QUERY}"),
        ({"shared.weight": None}, "lacks shared.weight"),
        ({QUERY: np.zeros((16, 12), np.float32)}, rf"{QUERY} .* \(12, 16\), .* \(16, 12\)"),
        ({QUERY: np.zeros((12, 16), np.int8)}, f"{QUERY} .* stored as int8"),
        ({"decoder.embed_tokens.weight": OTHER_MATRIX}, "decoder.embed_tokens.weight differs"),
        ({"encoder.adapter.weight": OTHER_MATRIX}, "encoder.adapter.weight"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "bart"}, "lacks encoder.embed_positions"),
        ({"model_type": "longt5"}, f"model_type 'longt5'.* run are {RUNNING}"),
        ({"num_layers": 1}, "encoder.block.1"),
        ({"num_layers": 3}, "lacks encoder.block.2"),
        ({"d_model": "16"}, "d_model='16'"),
        ({"layer_norm_epsilon": float("nan")}, "layer_norm_epsilon=nan"),
        ({"eos_token_id": 170}, "ends texts with the id 170, .* only 160"),
        ({"dense_act_fn": "mish"}, "'mish'"),
        ({"decoder_start_token_id": -5}, "decoder_start_token_id=-5"),
        ({"tie_word_embeddings": False, "scale_decoder_outputs": None}, "lacks lm_head.weight"),
    ],
)
def test_a_config_that_is_unsupported_or_another_models_is_named(folder, changes, message):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


def test_generation_ends_at_the_eos_that_either_config_file_names(tmp_path):
    import torch

    model = transformers_model(vocab_size=160)  # Every id has a text.
    folder = save_model(model, tmp_path)

    def expected(eos):
        options = {"max_new_tokens": 12, "no_repeat_ngram_size": 1, "eos_token_id": eos}
        return model.generate(torch.tensor(ENCODER_TOKENS), **options)[0, 1:].tolist()

    eos = expected(1)[3]
    edit_json(folder / "generation_config.json", eos_token_id=eos)
    assert open_checkpoint(folder).vocabulary.eos_id == eos
    edit_json(folder / "generation_config.json", eos_token_id=1)
    edit_json(folder / "config.json", eos_token_id=eos)
    result = Predictor.from_pretrained(folder).generate(
        ENCODER_TOKENS[0].tolist(), max_new_tokens=12, no_repeat_ngram_size=1, allow_unknown=True
    )
    assert (list(result.tokens), result.finish_reason) == (expected(eos), "eos")


def test_generation_settings_in_config_json_are_read_as_transformers_reads_them(tmp_path):
    import transformers

    folder = save_model(transformers_model(), tmp_path)
    settings = {"max_new_tokens": 6, "min_new_tokens": 2, "min_p": 0.1, "stop_strings": ["."]}
    edit_json(folder / "config.json", renormalize_logits=True, **settings)
    for _ in ("beside generation_config.json", "alone"):
        expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).generation_config
        generation = open_checkpoint(folder).generation
        for key in (*settings, "renormalize_logits"):
            assert generation.get(key) == getattr(expected, key)
        (folder / "generation_config.json").unlink(missing_ok=True)
    assert generation["max_new_tokens"] == 6


def test_a_second_end_token_is_refused_and_not_written_past(tmp_path):
    folder = save_model(transformers_model(), tmp_path)
    edit_json(folder / "generation_config.json", eos_token_id=[5, 5])
    assert open_checkpoint(folder).vocabulary.eos_id == 5
    edit_json(folder / "generation_config.json", eos_token_id=[1, 5])
    with pytest.raises(CheckpointError, match=r"eos_token_id=\[1, 5\], and only one"):
        open_checkpoint(folder)


def test_umt5_is_known_even_when_it_claims_to_be_mt5(tmp_path):
    save_model(transformers_model("UMT5"), tmp_path)
    edit_json(tmp_path / "config.json", model_type="mt5")
    assert open_checkpoint(tmp_path).config.model_type == "umt5"


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "spiece.model"])
@pytest.mark.parametrize("length", [0, 5, 100, -10])
def test_a_cut_off_file_is_named(folder, name, length):
    (folder / name).write_bytes((folder / name).read_bytes()[:length])
    with pytest.raises((CheckpointError, InputError), match=f"{name}.*(cut off|not valid JSON)"):
        open_checkpoint(folder)


def test_a_file_cut_after_opening_is_not_read_as_weights(folder):
    leaf = open_checkpoint(folder).params["token_embedder"]["embedding"]
    (folder / "model.safetensors").write_bytes(b"")
    for index in (..., np.s_[:2]):
        with pytest.raises(CheckpointError, match=r"shared\.weight cannot be read"):
            leaf[index]


def test_a_missing_shard_is_named(tmp_path):
    save_model(transformers_model(), tmp_path, max_shard_size="10KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"lacks {shard.name}"):
        open_checkpoint(tmp_path)


def test_lfs_pointers_and_absent_weights_are_explained(folder):
    (folder / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        open_checkpoint(folder)
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(CheckpointError, match="git lfs pull"):
        open_checkpoint(folder)
    (folder / "pytorch_model.bin").rename(folder / "flax_model.msgpack")
    with pytest.raises(CheckpointError, match="has no weights"):
        open_checkpoint(folder)


def test_what_is_not_a_model_is_explained(folder, tmp_path):
    for source, message in [
        (tmp_path / "absent", "does not exist"),
        ("./absent", "does not exist"),
        (tmp_path, "holds no model"),
        (folder / "model.safetensors", "Give its folder"),
        (folder / "spiece.model", "not a T5X checkpoint"),
        ("gs://bucket/checkpoint_1", "is a URL"),
        ("", "give a hub name or a path"),
        (None, "give a hub name or a path"),
    ]:
        with pytest.raises((CheckpointError, InputError), match=message):
            open_checkpoint(source)


def test_a_folder_with_no_tokeniser_takes_a_sentencepiece_file(folder, tmp_path):
    file = (folder / "spiece.model").rename(tmp_path / "pieces.model")
    with pytest.raises(CheckpointError, match="holds no vocabulary"):
        open_checkpoint(folder)
    expected = SentencePieceVocabulary(small_sentencepiece(), extra_ids=100)
    assert open_checkpoint(folder, vocabulary=str(file)).vocabulary == expected


def test_a_vocabulary_that_does_not_fit_is_refused(original):
    with pytest.raises(CheckpointError, match="259 ids, and the model has 192"):
        open_checkpoint(original, vocabulary=ByteVocabulary())
    with pytest.raises(CheckpointError, match="259 ids, and the model has 32,128"):
        open_checkpoint("google/flan-t5-small", vocabulary=ByteVocabulary())


def test_a_given_config_wins_and_is_checked_against_the_shapes(original, caplog):
    own = open_checkpoint(original).config
    config = dataclasses.replace(own, dropout_rate=0.3, mlp_activations=("silu",))
    assert open_checkpoint(original, config=config).config == config
    assert "mlp_activations=('relu',)" in caplog.text
    with pytest.raises(CheckpointError, match=r"\(16, 24\), but the config needs \(16, 32\)"):
        open_checkpoint(original, config=dataclasses.replace(own, mlp_dim=32))
