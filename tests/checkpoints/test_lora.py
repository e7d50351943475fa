import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.formats.weight_files import open_tensors
from t5x_lite.vocabulary import SentencePieceVocabulary
from tests.checkpoints.helpers import (
    DECODER_TOKENS,
    ENCODER_TOKENS,
    edit_json,
    our_logits,
    save_model,
    small_sentencepiece,
    transformers_model,
)
from tests.tokenisers import write_tokeniser

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
QUERY = "base_model.model.encoder.block.0.layer.0.SelfAttention.q"


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_model(transformers_model(), tmp_path_factory.mktemp("base"))


def torch_logits(model):
    import torch

    with torch.no_grad():
        inputs, outputs = torch.tensor(ENCODER_TOKENS), torch.tensor(DECODER_TOKENS)
        return model.eval()(input_ids=inputs, decoder_input_ids=outputs).logits.numpy()


def train(base, folder, *, rows=None, saving=None, **settings):
    """Saves an adapter with random weights, and returns PEFT's model."""
    import peft
    import torch
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(base)
    torch.manual_seed(1)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    defaults = {"r": 2, "lora_alpha": 3, "target_modules": ["q", "v"], "task_type": "SEQ_2_SEQ_LM"}
    model = peft.get_peft_model(model, peft.LoraConfig(**defaults | settings))
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad:
                weight += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder, **saving or {})
    return model


@pytest.fixture(scope="module")
def original(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    train(base, folder)
    return folder


@pytest.fixture
def adapter(original, tmp_path):
    return shutil.copytree(original, tmp_path / "adapter")


@pytest.mark.parametrize(
    "settings",
    [
        {"saving": {"safe_serialization": False}},
        {"target_modules": "all-linear", "use_rslora": True},
        {"rank_pattern": {"v": 3, r"^decoder.*\.q": 1}, "alpha_pattern": {"EncDecAttention.v": 9}},
        {"target_modules": ["q", "lm_head", "relative_attention_bias"]},
        {"target_modules": ["q", "shared"]},
        {"modules_to_save": ["lm_head", "final_layer_norm", "DenseReluDense"]},
        {"modules_to_save": ["shared"], "saving": {"save_embedding_layers": True}},
        {"modules_to_save": ["shared"], "ensure_weight_tying": True},
        {"target_modules": ["k", "wo", "relative_attention_bias"], "use_dora": True},
        {"rows": 200},
    ],
    ids=str,
)
def test_an_adapter_gives_pefts_logits(base, tmp_path, settings):
    expected = torch_logits(train(base, tmp_path, **settings))
    np.testing.assert_allclose(our_logits(open_checkpoint(tmp_path)), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("has_prefix", "settings"),
    [
        (False, {"target_modules": ["q_proj", "fc1", "lm_head"], "bias": "all"}),
        (True, {"target_modules": "all-linear", "use_dora": True}),
        (True, {"target_modules": ["embed_tokens"], "modules_to_save": ["layernorm_embedding"]}),
        (True, {"target_modules": ["v_proj"], "rows": 420}),
    ],
    ids=str,
)
def test_an_adapter_of_bart_gives_pefts_logits(tmp_path, has_prefix, settings):
    import torch
    import transformers

    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for key, n in sizes.items() for side in ("encoder", "decoder")}
    config = transformers.BartConfig(vocab_size=410, d_model=16, init_std=0.3, **sizes)
    torch.manual_seed(0)
    model = transformers.BartForConditionalGeneration(config)
    model.final_logits_bias.normal_()
    (model if has_prefix else model.model).save_pretrained(tmp_path / "base")
    write_tokeniser("bart", tmp_path / "base")
    expected = torch_logits(train(tmp_path / "base", tmp_path, **settings))
    np.testing.assert_allclose(our_logits(open_checkpoint(tmp_path)), expected, atol=1e-4)


def test_an_output_matrix_trained_in_one_row_is_not_taken_for_the_embedding(base, adapter):
    edit_json(adapter / "adapter_config.json", modules_to_save=["lm_head"])
    matrix = np.array(open_tensors(base)["shared.weight"])
    matrix[190] += 1
    edit_adapter(adapter, {"base_model.model.lm_head.weight": matrix})
    kernel = open_checkpoint(adapter).params["decoder"]["logits_dense"]["kernel"]
    np.testing.assert_array_equal(kernel, matrix.T / 4)


def test_a_slice_of_a_merged_leaf_is_that_part_of_the_whole(base, tmp_path):
    train(base, tmp_path, target_modules=["q", "lm_head"], use_dora=True)
    for leaf in jax.tree.leaves(open_checkpoint(tmp_path).params):
        for index in [np.s_[4:8], np.s_[1], np.s_[..., 2:], np.s_[2:5, 1::2][: leaf.ndim]]:
            np.testing.assert_allclose(leaf[index], np.asarray(leaf)[index], atol=1e-6, strict=True)


def test_the_adapters_tokeniser_wins_over_the_bases(base, adapter):
    assert open_checkpoint(adapter).vocabulary == open_checkpoint(base).vocabulary
    pieces = small_sentencepiece(vocab_size=55)
    (adapter / "spiece.model").write_bytes(pieces)
    assert open_checkpoint(adapter).vocabulary == SentencePieceVocabulary(pieces, extra_ids=100)


def test_separate_updates_of_the_two_embeddings_are_refused(base, tmp_path):
    train(base, tmp_path, target_modules=["embed_tokens"])
    with pytest.raises(CheckpointError, match=r"embed_tokens.weight differs.*ensure_weight_tying"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"lora_bias": True}, "lora_bias=True"),
        ({"layer_replication": [[0, 2]]}, "layer_replication"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"a_later_variant": {"size": 1}}, "a_later_variant"),
        ({"r": 4}, r"\(2, 16\) .*lora_A.* need \(4, 16\)"),
        ({"r": 0}, "the rank 0"),
        ({"lora_alpha": "8"}, "lora_alpha='8'"),
        ({"alpha_pattern": {"q(": 1}}, "not a regular expression"),
        ({"use_dora": True}, "nothing .*lora_magnitude_vector"),
        ({"base_model_name_or_path": None}, "names no base model"),
        ({"base_model_name_or_path": "./gone"}, "gone.* does not exist.*base_model_name_or_path"),
    ],
)
def test_a_setting_that_is_not_honoured_is_named(adapter, changes, message):
    edit_json(adapter / "adapter_config.json", **changes)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(adapter)


def edit_adapter(folder, changes):
    file = folder / "adapter_model.safetensors"
    tensors = safetensors.numpy.load(file.read_bytes()) | changes
    safetensors.numpy.save_file({k: v for k, v in tensors.items() if v is not None}, file)


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        (f"{QUERY}.lora_B.weight", None, r"nothing .*q\.lora_B"),
        (f"{QUERY}.lora_E", (2, 1), r"q\.lora_E"),
        (f"{QUERY}x.lora_A.weight", (2, 16), r"qx\.weight, which .* lacks"),
        ("base_model.model.classification_head.dense.weight", (2, 16), "classification_head"),
    ],
)
def test_a_tensor_that_is_missing_or_has_no_place_is_named(adapter, name, shape, message):
    edit_adapter(adapter, {name: shape and np.ones(shape, np.float32)})
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(adapter)


def test_a_folders_own_weights_are_its_adapters_base_as_in_transformers(base, adapter):
    import transformers

    model = transformers_model()
    model.encoder.final_layer_norm.weight.data *= 2
    save_model(model, adapter)
    expected = torch_logits(transformers.AutoModelForSeq2SeqLM.from_pretrained(adapter))
    assert not np.allclose(expected, torch_logits(model), atol=1e-3)
    np.testing.assert_allclose(our_logits(open_checkpoint(adapter)), expected, atol=1e-4)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    np.testing.assert_allclose(our_logits(open_checkpoint(adapter)), expected, atol=1e-4)
    (adapter / "adapter_model.safetensors").unlink()
    np.testing.assert_allclose(our_logits(open_checkpoint(adapter)), torch_logits(model), atol=1e-4)
