import dataclasses
import shutil
import signal
import socket

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from t5x_lite.base.errors import CheckpointError, FileError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.vocabulary import ByteVocabulary, SentencePieceVocabulary
from t5x_lite.vocabulary.added_tokens import AddedToken
from tests.checkpoints.helpers import (
    DATA,
    assert_trees_equal,
    edit_json,
    read_params,
    small_sentencepiece,
)
from tests.checkpoints.training_state import (
    CONFIG,
    checkpoints_in,
    die_during_save,
    like,
    params_at,
    save_from_two_processes,
    save_step,
    state_at,
)
from tests.jobs.forking import finish, fork


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def assert_restores(checkpoints, step):
    params, state = checkpoints.restore(step, like(params_at(0)), like(state_at(0)))
    assert_trees_equal((params, state), (params_at(step), state_at(step)))
    assert checkpoints.read_description(step).extra == {"examples": 8 * step}


def test_an_optax_state_comes_back_exactly_even_if_donated_after_the_save(tmp_path):
    params = jax.device_put(params_at(3))
    optimizer = optax.adamw(optax.linear_schedule(1, 0, 9), mu_dtype=jnp.bfloat16)
    _, state = jax.jit(lambda p: optimizer.update(p, optimizer.init(p), p))(params)
    state = (state, None, jnp.zeros((0, 3)))
    expected = jax.tree.map(np.array, (params, state))
    checkpoints = checkpoints_in(tmp_path)
    checkpoints.save(3, params, state, {"text": "naïve\n", "seed": 2**63})
    jax.jit(lambda tree: jax.tree.map(jnp.negative, tree), donate_argnums=0)((params, state))
    assert_trees_equal(checkpoints.restore(3, *like(expected)), expected)
    assert checkpoints.read_description(3).extra == {"text": "naïve\n", "seed": 2**63}


def test_a_model_directory_needs_nothing_else_and_forgets_how_the_job_computed(tmp_path):
    plain = SentencePieceVocabulary(small_sentencepiece(), 100)
    added = [AddedToken("<sep>", plain.vocab_size, special=True)]
    vocabulary = SentencePieceVocabulary(plain.sp_model, 100, added_tokens=added)
    vocabulary = vocabulary.with_spare_characters(CONFIG.vocab_size)
    config = dataclasses.replace(CONFIG, dtype="bfloat16", remat=True)
    save_step(checkpoints_in(tmp_path, config=config, vocabulary=vocabulary), 5)
    checkpoint = open_checkpoint(tmp_path)
    assert (checkpoint.step, checkpoint.config, checkpoint.vocabulary) == (5, CONFIG, vocabulary)
    assert_trees_equal(read_params(checkpoint), params_at(5))


def test_training_into_a_hugging_face_folder_gives_the_trained_model(tmp_path, byte_folder):
    shutil.copytree(byte_folder, tmp_path, dirs_exist_ok=True)
    save_step(checkpoints_in(tmp_path), 5)
    assert_trees_equal(read_params(open_checkpoint(tmp_path)), params_at(5))


def test_format_version_1_stays_readable(tmp_path):
    """The fixture is never written again: a new format version gets another beside it."""
    checkpoint = open_checkpoint(DATA / "format_1")
    assert (checkpoint.step, checkpoint.config) == (7, CONFIG)
    assert_trees_equal(read_params(checkpoint), params_at(7))
    assert checkpoint.vocabulary.encode("the{<sep><extra_id_0>") == [11, 161, 160, 159]
    shutil.copytree(DATA / "format_1", tmp_path, dirs_exist_ok=True)
    assert_restores(checkpoints_in(tmp_path, vocabulary=checkpoint.vocabulary), 7)


def test_format_version_2_stays_readable():
    """It adds the family, a tokeniser's own files, special ids and search settings."""
    checkpoint = open_checkpoint(DATA / "format_2")
    config, vocabulary = checkpoint.config, checkpoint.vocabulary
    assert (checkpoint.step, config.model_type, config.activation) == (7, "bart", "silu")
    assert_trees_equal(read_params(checkpoint), params_at(7, config))
    assert checkpoint.generation == {"num_beams": 3, "length_penalty": 2.0}
    assert vocabulary.framing() == ((0,), (2,), 2, (0,))
    assert vocabulary.encode("The house é") == [320, 303, 224, 392]


def test_a_newer_format_is_refused_by_name(tmp_path):
    shutil.copytree(DATA / "format_1", tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "checkpoint_7" / "t5x_lite" / "metadata", format_version=99)
    with pytest.raises(CheckpointError, match=r"format version 99.*Upgrade"):
        open_checkpoint(tmp_path)


def test_only_the_last_of_our_own_checkpoints_are_kept_and_nothing_else_is_touched(tmp_path):
    shutil.copytree(DATA / "t5x" / "orbax", tmp_path, dirs_exist_ok=True)
    (tmp_path / "checkpoint_8.best").mkdir()
    checkpoints = checkpoints_in(tmp_path, keep=2)
    for step in (8, 9, 10):
        save_step(checkpoints, step)
    assert (checkpoints.steps(), checkpoints.latest_step()) == ([1, 9, 10], 10)
    assert names_in(tmp_path) == [f"checkpoint_{n}" for n in ("1", "10", "8.best", "9")]
    with pytest.raises(CheckpointError, match="not written by t5x_lite"):
        assert_restores(checkpoints, 1)


def test_a_checkpoint_is_never_overwritten(tmp_path):
    checkpoints = checkpoints_in(tmp_path)
    save_step(checkpoints, 1)
    with pytest.raises(CheckpointError, match="never overwritten"):
        checkpoints.save(1, params_at(2), state_at(2), {})
    assert_restores(checkpoints, 1)


@pytest.mark.parametrize(("moment", "survivor"), [("writing", 1), ("deleting", 2)])
def test_a_kill_during_a_save_loses_nothing(tmp_path, moment, survivor):
    checkpoints = checkpoints_in(tmp_path, keep=1)
    save_step(checkpoints, 1)
    assert finish(fork(die_during_save, tmp_path, moment)) == [-signal.SIGKILL]
    assert len(names_in(tmp_path)) == 2
    assert checkpoints.steps() == [survivor] == [open_checkpoint(tmp_path).step]
    assert_restores(checkpoints, survivor)
    save_step(checkpoints, survivor + 1)
    assert names_in(tmp_path) == [f"checkpoint_{survivor + 1}"]


def test_two_processes_write_one_checkpoint_that_one_device_can_read(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    children = [fork(save_from_two_processes, tmp_path, port, n, devices=2) for n in range(2)]
    assert finish(*children) == [None, None]
    params, state = checkpoints_in(tmp_path).restore(2, like(params_at(0)), like(state_at(0)))
    assert_trees_equal((params, state), (params_at(2), state_at(2)))


def test_resuming_another_run_names_the_difference(tmp_path):
    checkpoints = checkpoints_in(tmp_path)
    save_step(checkpoints, 1)
    params, state = like(params_at(0)), like(state_at(0))
    with pytest.raises(CheckpointError, match=r"no checkpoint of step 2; its steps are \[1\]"):
        checkpoints.restore(2, params, state)
    with pytest.raises(CheckpointError, match=r"optimizer\.1\.moment"):
        checkpoints.restore(1, params, state[:1])
    wider = params | {"token_embedder": like({"embedding": np.zeros((300, 8), np.float32)})}
    with pytest.raises(CheckpointError, match=r"embedding has shape \(264, 8\), not \(300, 8\)"):
        checkpoints.restore(1, wider, state)
    other = ByteVocabulary(added_tokens=[AddedToken("<sep>", 259)])
    with pytest.raises(CheckpointError, match="another vocabulary"):
        checkpoints_in(tmp_path, vocabulary=other).restore(1, params, state)


def test_a_checkpoint_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FileError, match="checkpoint_1 could not be written"):
        save_step(checkpoints_in(tmp_path / "file"), 1)
