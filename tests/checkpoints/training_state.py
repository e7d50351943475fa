"""A training state that can be computed again anywhere, and the jobs that tests run with it."""

import os
import shutil
import signal
import sys

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from t5x_lite.checkpoints.manager import TrainingCheckpoints
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny
from tests.tiny import param_shapes

# That of the fixture of format version 1.
CONFIG = tiny.make_config(
    emb_dim=8,
    num_heads=4,
    head_dim=2,
    mlp_dim=12,
    num_decoder_layers=1,
    mlp_activations=("silu", "linear"),
    relative_attention_max_distance=64,
)


def params_at(step, config=CONFIG):
    """Each value tells its step, its array and its place."""
    return traverse_util.unflatten_dict(
        {
            path: np.arange(np.prod(shape), dtype=np.float32).reshape(shape) / 4096 + number + step
            for number, (path, shape) in enumerate(sorted(param_shapes(config).items()))
        }
    )


def state_at(step):
    return ({"count": np.array(step, np.int32)}, {"moment": params_at(-step)["token_embedder"]})


def like(tree, sharding=None):
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)


def checkpoints_in(folder, **options):
    return TrainingCheckpoints(
        folder, **{"config": CONFIG, "vocabulary": ByteVocabulary()} | options
    )


def save_step(checkpoints, step):
    checkpoints.save(step, params_at(step), state_at(step), {"examples": 8 * step})


def die_during_save(folder, moment):
    """Kills this process when step 2 is written but not renamed, or step 1 is half deleted."""

    def on_event(event, arguments):
        path = str(arguments[0]) if arguments else ""
        if moment == "writing" and event == "os.rename" and "checkpoint_2" in path:
            os.kill(os.getpid(), signal.SIGKILL)
        if moment == "deleting" and event == "shutil.rmtree" and path.endswith("deleting"):
            shutil.rmtree(f"{path}/state")
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(on_event)
    save_step(checkpoints_in(folder, keep=1), 2)


def save_from_two_processes(folder, port, index):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, index, initialization_timeout=120, coordinator_bind_address=address
    )
    rows = NamedSharding(Mesh(np.array(jax.devices()), ("model",)), PartitionSpec("model"))
    checkpoints = checkpoints_in(folder, keep=1)
    for step in (1, 2):
        params = jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, rows, x.__getitem__), params_at(step)
        )
        checkpoints.save(step, params, jax.device_put(state_at(step)), {})
    assert checkpoints.steps() == [2]
    restored, _ = checkpoints.restore(2, like(params, rows), like(state_at(2)))
    for array, whole in zip(*map(jax.tree.leaves, (restored, params_at(2))), strict=True):
        for shard in array.addressable_shards:
            assert 4 * shard.data.size == whole.size
            np.testing.assert_array_equal(shard.data, whole[shard.index])
    checkpoints.close()
