"""Checkpoints that hold a LoRA adapter: finding the base, merging, and exporting to PEFT."""

import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import traverse_util

from t5x_lite import Predictor
from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.export import export
from t5x_lite.checkpoints.formats import prefix_file
from t5x_lite.checkpoints.formats.own_adapter import Record
from t5x_lite.checkpoints.manager import TrainingCheckpoints
from t5x_lite.cli import main
from t5x_lite.network.families import network_for
from t5x_lite.network.lora import Lora
from t5x_lite.text.translation.languages import for_model
from t5x_lite.vocabulary import ByteVocabulary
from tests.checkpoints.helpers import DATA, assert_trees_equal, edit_json, read_params
from tests.checkpoints.training_state import params_at
from tests.families.table import saved, slow_except

LORA = Lora(rank=2, alpha=6, new_tokens=(7, 30))


def save_adapter(folder, base, lora=LORA):
    """Saves a random adapter, and returns its parameters."""
    generator = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: generator.normal(0, 0.1, x.shape).astype("float32"), lora.init(base.config, 0)
    )
    checkpoints = TrainingCheckpoints(folder, config=base.config, vocabulary=base.vocabulary)
    checkpoints.adapter, checkpoints.prefix = Record.of(lora, base, folder), "say: "
    checkpoints.save(3, params, (), {})
    return params


def logits(checkpoint, params, inputs, targets):
    network = network_for(checkpoint.config, checkpoint.vocabulary.special_tokens)
    return np.asarray(jax.jit(network.apply)({"params": params}, inputs, targets))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", slow_except("bart", "codet5", "umt5"))
def test_peft_loads_the_exported_adapter_and_gives_our_logits(name, tmp_path):
    import peft
    import torch
    import transformers

    base = open_checkpoint(saved(name).folder)
    adapter = save_adapter(tmp_path / "run", base)
    inputs, targets = np.array([[9, 7, 30, 12]]), np.array([[8, 30, 7]])
    attached = LORA.attach(base.config, read_params(base), adapter)
    in_training = logits(base, attached, inputs, targets)
    assert np.abs(in_training - logits(base, read_params(base), inputs, targets)).max() > 0.1

    assert main(["export", str(tmp_path / "run"), str(tmp_path / "peft"), "--adapter"]) == 0
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(saved(name).folder)
    peer = peft.PeftModel.from_pretrained(peer, tmp_path / "peft")
    theirs = peer(input_ids=torch.tensor(inputs), decoder_input_ids=torch.tensor(targets)).logits
    np.testing.assert_allclose(in_training, theirs.detach(), atol=2e-4)

    export(tmp_path / "run", tmp_path / "merged")
    for folder in ("run", "peft", "merged"):
        opened = open_checkpoint(tmp_path / folder)
        found = logits(opened, read_params(opened), inputs, targets)
        np.testing.assert_allclose(found, in_training, atol=2e-4, err_msg=folder)
        assert opened.prefix == "say: "
        assert opened.vocabulary.special_tokens == base.vocabulary.special_tokens


@pytest.fixture
def home(byte_folder, tmp_path):
    """A folder with `base` and an adapter's `run`."""
    shutil.copytree(byte_folder, tmp_path / "home/base")
    base = open_checkpoint(tmp_path / "home/base", vocabulary=ByteVocabulary())
    save_adapter(tmp_path / "home/run", base)
    return tmp_path / "home"


def test_a_base_that_differs_in_one_weight_is_refused(home):
    open_checkpoint(home / "run")
    file = home / "base/model.safetensors"
    tensors = safetensors.numpy.load_file(file)
    tensors["lm_head.weight"][101, 3] += 1e-3
    safetensors.numpy.save_file(tensors, file)
    with pytest.raises(CheckpointError, match="base now has other weights"):
        open_checkpoint(home / "run")


def test_a_base_is_found_after_a_move(home, tmp_path):
    expected = read_params(open_checkpoint(home / "run"))
    moved = home.rename(tmp_path / "moved")
    assert_trees_equal(read_params(open_checkpoint(moved / "run")), expected)
    (moved / "base").rename(tmp_path / "elsewhere")
    with pytest.raises(CheckpointError, match=r'needs its base.*does not exist.*set "base" in'):
        open_checkpoint(moved / "run")
    file = moved / "run/checkpoint_3/t5x_lite/metadata"
    file.write_text(file.read_text().replace(str(home / "base"), str(tmp_path / "elsewhere")))
    assert_trees_equal(read_params(open_checkpoint(moved / "run")), expected)


def test_an_adapter_can_be_saved_inside_its_base_and_be_another_ones_base(home):
    expected = read_params(open_checkpoint(home / "run"))
    save_adapter(home / "base", open_checkpoint(home / "base", vocabulary=ByteVocabulary()))
    assert_trees_equal(read_params(open_checkpoint(home / "base")), expected)
    first = open_checkpoint(home / "run")
    adapter = save_adapter(home / "second", first)
    tokens = np.array([[9, 7]])
    np.testing.assert_allclose(
        logits(first, read_params(open_checkpoint(home / "second")), tokens, tokens),
        logits(first, LORA.attach(first.config, expected, adapter), tokens, tokens),
        atol=1e-4,
    )
    with pytest.raises(CheckpointError, match="PEFT needs a whole Hugging Face model"):
        export(home / "second", home / "out", adapter=True)
    assert not (home / "out").exists()


def test_a_whole_model_has_no_adapter_to_export(tmp_path):
    with pytest.raises(CheckpointError, match="no adapter to export"):
        export(DATA / "format_1", tmp_path / "out", adapter=True)


def test_a_damaged_record_is_named(home):
    edit_json(home / "run/checkpoint_3/t5x_lite/metadata", adapter={"lora": {"rank": 2}})
    with pytest.raises(CheckpointError, match="metadata is damaged"):
        open_checkpoint(home / "run")


def test_format_version_3_stays_readable():
    """Every value of this adapter is 0.5, its rank is 2 and its alpha 6."""
    checkpoint = open_checkpoint(DATA / "format_3")
    assert (checkpoint.step, checkpoint.prefix) == (9, "say: ")
    base = traverse_util.flatten_dict(params_at(7))
    for path, array in traverse_util.flatten_dict(read_params(checkpoint)).items():
        expected = base[path] + (1.5 if path[-2] == "query" else 0)
        if path[0] == "token_embedder":
            expected[161] += 0.5 * np.sqrt(np.mean(base[path][:256] ** 2))
        if path[-2] == "logits_dense":
            expected[:, 161] += 0.5 * np.sqrt(np.mean(base[path][:, :256] ** 2))
        np.testing.assert_allclose(array, expected, rtol=1e-6, err_msg=str(path))


@pytest.mark.parametrize("name", ["format_1", "format_2"])
def test_a_hugging_face_folder_has_the_fingerprint_of_the_same_weights_in_ours(name, tmp_path):
    """The fixture of version 3 pins the digest of our format, and so this pins the other."""
    export(DATA / name, tmp_path / "exported")
    ours, theirs = (open_checkpoint(each) for each in (DATA / name, tmp_path / "exported"))
    assert len({Record.of(LORA, each, tmp_path).base_fingerprint for each in (ours, theirs)}) == 1


def test_the_models_prefix_is_added_once_and_gives_way_to_other_languages(tiny_folder, tmp_path):
    folder = shutil.copytree(tiny_folder, tmp_path / "model")
    prefix = "Přelož, translate English to German: "
    prefix_file.write(prefix, folder)
    predictor = Predictor.from_pretrained(folder)

    bare, whole = predictor.calls.generate(["Hi", prefix + "Hi"], None, {}).requests
    assert bare.input.key == whole.input.key
    codes, config = predictor.vocabulary.languages, open_checkpoint(folder).config
    german, french = (
        for_model({"target_language": x}, codes, config, prefix) for x in ("de", "fr")
    )
    assert (german.get("prefix"), french["prefix"]) == (None, "translate English to French: ")
