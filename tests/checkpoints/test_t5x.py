import dataclasses
import json
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization, traverse_util

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.folders import list_checkpoints
from t5x_lite.network import T5Config
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny
from tests.checkpoints.helpers import DATA, apply_network, assert_trees_equal, read_params
from tests.tiny import param_shapes

EXPECTED = json.loads((DATA / "t5x" / "expected.json").read_text())
NATIVE = DATA / "t5x" / "native_float32" / "checkpoint_1"
ORBAX = DATA / "t5x" / "orbax" / "checkpoint_1"
EMBEDDING = "target.token_embedder.embedding"


def open_bytes(path, **options):
    return open_checkpoint(path, vocabulary=ByteVocabulary(), **options)


@pytest.fixture(scope="module")
def params():
    return read_params(open_bytes(NATIVE))


@pytest.fixture
def native(tmp_path):
    return shutil.copytree(NATIVE, tmp_path / "checkpoint_1")


def write_inline(path, params, version=3):
    optimizer = {"target": params, "state": {"step": np.int32(7)}}
    path.write_bytes(serialization.msgpack_serialize({"version": version, "optimizer": optimizer}))
    return path


def rewrite_pointers(folder, rewrite):
    tree = serialization.msgpack_restore((folder / "checkpoint").read_bytes())
    optimizer = tree["optimizer"]
    optimizer["target"] = jax.tree.map(
        rewrite, optimizer["target"], is_leaf=lambda node: "kvstore" in node
    )
    return tree


@pytest.mark.parametrize("name", EXPECTED["checkpoints"])
def test_checkpoints_written_by_t5x_give_its_scores_and_logits(name):
    expected = EXPECTED["checkpoints"][name]
    checkpoint = open_bytes(DATA / "t5x" / expected["path"])
    assert checkpoint.step == EXPECTED["step"]
    assert dataclasses.replace(checkpoint.config, dropout_rate=0) == T5Config(**EXPECTED["config"])
    batch = {key: np.array(value) for key, value in EXPECTED["batch"].items()}
    inputs, targets = batch["encoder_input_tokens"], batch["decoder_target_tokens"]
    logits = apply_network(
        checkpoint.config, read_params(checkpoint), inputs, batch["decoder_input_tokens"], targets
    )
    log_probs = np.take_along_axis(jax.nn.log_softmax(logits), targets[..., None], -1)[..., 0]
    scores = (log_probs * batch["decoder_loss_weights"]).sum(-1)
    np.testing.assert_allclose(logits[:, 0, :8], expected["first_logits"], atol=1e-4)
    np.testing.assert_allclose(scores, expected["scores"], rtol=1e-4)


@pytest.mark.parametrize("path", [NATIVE, ORBAX])
def test_a_slice_may_cross_chunks(path, params):
    leaf = open_bytes(path).params["token_embedder"]["embedding"]
    expected = params["token_embedder"]["embedding"][40:200, 5:20]
    np.testing.assert_array_equal(leaf[40:200, 5:20], expected, strict=True)


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda spec: spec | {"kvstore": spec["kvstore"] | {"driver": "gfile"}},
        lambda spec: spec | {"kvstore": spec["kvstore"] | {"driver": "gcs", "bucket": "dummy"}},
        lambda spec: spec | {"kvstore": {"driver": "file"}, "path": spec["kvstore"]["path"]},
    ],
    ids=["gfile", "gcs", "top-level path"],
)
def test_every_kind_of_pointer_is_read_from_the_checkpoints_own_folder(native, params, rewrite):
    tree = rewrite_pointers(native, rewrite)
    (native / "checkpoint").write_bytes(serialization.msgpack_serialize(tree))
    assert_trees_equal(read_params(open_bytes(native)), params)


def test_an_older_orbax_checkpoint_with_placeholders_is_read(native, params):
    tree = rewrite_pointers(native, lambda spec: f"PLACEHOLDER://{spec['kvstore']['path'][:-1]}")
    (native / "checkpoint").write_bytes(serialization.msgpack_serialize(tree["optimizer"]))
    assert_trees_equal(read_params(open_bytes(native)), params)


@pytest.mark.parametrize(("ocdbt", "zarr3"), [(False, False), (True, True), (False, True)])
def test_orbax_storage_variants_are_read(tmp_path, params, ocdbt, zarr3):
    handler = ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3)
    ocp.Checkpointer(handler).save(tmp_path / "checkpoint_9" / "state", {"target": params})
    checkpoint = open_bytes(tmp_path)
    assert checkpoint.step == 9
    assert_trees_equal(read_params(checkpoint), params)


def test_a_single_file_of_inline_chunked_bfloat16_arrays_is_read(tmp_path, params, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 1000)
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16), params)
    file = write_inline(tmp_path / "checkpoint_7", rounded)
    assert b"__msgpack_chunked_array__" in file.read_bytes()
    checkpoint = open_bytes(tmp_path)
    assert checkpoint.step == 7
    assert_trees_equal(read_params(checkpoint), jax.tree.map(np.float32, rounded))


def test_t5_1_0_is_inferred_from_its_shapes(tmp_path):
    config = tiny.make_config(
        num_heads=3,
        head_dim=5,
        num_encoder_layers=11,
        mlp_activations=("relu",),
        logits_via_embedding=True,
        relative_attention_num_buckets=6,
    )
    zeros = {path: np.zeros(shape, np.float32) for path, shape in param_shapes(config).items()}
    file = write_inline(tmp_path / "model", traverse_util.unflatten_dict(zeros))
    assert open_bytes(file).config == config


@pytest.mark.parametrize(
    "gin",
    [
        "network.T5Config.mlp_activations = ('silu', 'linear')\n",
        "ACT = \\\n    ('silu',\n     'linear')\nnetwork.T5Config.mlp_activations = %ACT\n",
        'network.T5Config:\r\n  mlp_activations = ["silu", "linear"]',
    ],
)
def test_the_activations_come_from_the_runs_gin_config(native, gin):
    assert open_bytes(native).config.mlp_activations == ("gelu", "linear")
    (native.parent / "config.gin").write_text(gin)
    for source in (native, native.parent):
        assert open_bytes(source).config.mlp_activations == ("silu", "linear")


def test_a_model_directory_stands_for_its_latest_finished_checkpoint(tmp_path, params):
    for name in ("checkpoint_10", "checkpoint_9"):
        write_inline(tmp_path / name, jax.tree.map(lambda x, n=name: x + len(n), params))
    (tmp_path / "checkpoint_11.tmp-1700000000").mkdir()
    (tmp_path / "checkpoint_12.orbax-checkpoint-tmp").mkdir()
    assert [path.name for path in list_checkpoints(tmp_path)] == ["checkpoint_9", "checkpoint_10"]
    expected = read_params(open_bytes(tmp_path / "checkpoint_10"))
    assert_trees_equal(read_params(open_bytes(tmp_path)), expected)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("decoder/layers_1/mlp/wo/kernel", None, "lacks decoder/layers_1/mlp/wo/kernel"),
        ("decoder/logits_dense/kernel", None, "lacks decoder/logits_dense/kernel"),
        ("encoder/relpos_bias/rel_embedding", None, "UMT5"),
        ("encoder/layers_1/relpos_bias/rel_embedding", np.zeros((2, 32)), "layers_1.relpos_bias"),
        ("encoder/encoder_norm/scale", np.zeros(5), r"encoder_norm/scale the shape \(5,\)"),
    ],
)
def test_a_missing_extra_or_misshapen_array_is_named(tmp_path, params, path, value, message):
    flat = traverse_util.flatten_dict(params, sep="/") | {path: value}
    tree = traverse_util.unflatten_dict({k: v for k, v in flat.items() if v is not None}, sep="/")
    with pytest.raises(CheckpointError, match=message):
        open_bytes(write_inline(tmp_path / "model", tree))


def test_a_lost_chunk_or_array_is_an_error_and_never_zeros(native):
    (native / EMBEDDING / "1.0").unlink()
    with pytest.raises(CheckpointError, match=f"{EMBEDDING} cannot be read"):
        read_params(open_bytes(native))
    shutil.rmtree(native / EMBEDDING)
    with pytest.raises(CheckpointError, match=f"{EMBEDDING} cannot be read"):
        open_bytes(native)


def test_cut_off_files_are_errors(native, tmp_path):
    (native / "checkpoint").write_bytes((NATIVE / "checkpoint").read_bytes()[:1000])
    with pytest.raises(CheckpointError, match="cut off"):
        open_bytes(native)
    orbax = shutil.copytree(ORBAX, tmp_path / "orbax")
    data = max(orbax.glob("state/ocdbt.process_0/d/*"), key=lambda file: file.stat().st_size)
    data.write_bytes(data.read_bytes()[:1000])
    with pytest.raises(CheckpointError, match="is damaged"):
        read_params(open_bytes(orbax))


def test_unsupported_versions_of_the_format_are_named(native, tmp_path, params):
    with pytest.raises(CheckpointError, match="version 4"):
        open_bytes(write_inline(tmp_path / "model", params, version=4))
    header = native / EMBEDDING / ".zarray"
    header.write_text(header.read_text().replace("<f4", "<u2"))
    with pytest.raises(CheckpointError, match="uint16"):
        open_bytes(native)


def test_a_t5x_checkpoint_needs_a_vocabulary_and_a_config_that_fit():
    with pytest.raises(CheckpointError, match="holds no vocabulary"):
        open_checkpoint(NATIVE)
    with pytest.raises(CheckpointError, match="32,100 ids, and the model has 384"):
        open_checkpoint(NATIVE, vocabulary=open_checkpoint("google/flan-t5-small").vocabulary)
    with pytest.raises(CheckpointError, match="layers_1"):
        open_bytes(NATIVE, config=T5Config(**EXPECTED["config"] | {"num_decoder_layers": 1}))
