import shutil
import signal

import numpy as np
import pytest

from t5x_lite import Predictor
from t5x_lite.base.errors import InputError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.folders import list_checkpoints
from t5x_lite.jobs import launch
from t5x_lite.jobs.monitor import DivergenceError
from tests.jobs.child import die_before
from tests.jobs.forking import finish, fork
from tests.jobs.running import WORDS, flags, read_lines, run, scalars, weights, write_rows


def saved(folder):
    return [path.name for path in list_checkpoints(folder)]


def test_training_lowers_the_loss_and_writes_t5xs_files(trained):
    assert saved(trained) == ["checkpoint_2", "checkpoint_4", "checkpoint_6"]
    assert list(scalars(trained / "train", "loss")) == [1, 2, 3, 4, 5, 6]
    validation = scalars(trained / "training_eval" / "files", "loss")
    assert validation[6] < validation[4]
    metrics = read_lines(trained / "inference_eval" / "files-metrics.jsonl")
    assert [line["step"] for line in metrics] == [4, 6]
    assert len(read_lines(trained / "inference_eval" / "files-000006.jsonl")) == len(WORDS)
    total = f"Total number of parameters: {weights(trained).size}"
    assert total in (trained / "model-info.txt").read_text()


def test_the_validation_loss_is_that_of_the_saved_model(trained):
    targets = [word[:4].upper() for word in WORDS]
    log_probs = Predictor.from_pretrained(trained).score(WORDS, targets)
    expected = -sum(log_probs) / sum(len(target) + 1 for target in targets)
    logged = scalars(trained / "training_eval" / "files", "cross_entropy")
    assert logged[6] == pytest.approx(expected, rel=1e-4)


def test_the_written_config_repeats_the_run(trained, tmp_path):
    changes = [f"--gin.MODEL_DIR={tmp_path}", "--gin.VALIDATION_FILE=None"]
    launch.run("train", [f"--gin_file={trained / 'config.gin'}", *changes])
    np.testing.assert_array_equal(weights(tmp_path), weights(trained))


def test_a_job_killed_during_a_save_resumes_to_the_same_weights(jobs, trained, tmp_path):
    assert finish(fork(die_before, "checkpoint_4", jobs.train(tmp_path))) == [-signal.SIGKILL]
    assert saved(tmp_path) == ["checkpoint_2"]
    assert list(tmp_path.glob("checkpoint_4.*"))
    gone = {"INITIAL_CHECKPOINT_PATH": tmp_path / "no longer needed", "VOCABULARY": ...}
    run(jobs.train(tmp_path, gone | {"SaveCheckpointConfig.keep": 2}))
    assert sorted(path.name for path in tmp_path.glob("check*")) == ["checkpoint_4", "checkpoint_6"]
    np.testing.assert_array_equal(weights(tmp_path), weights(trained))


def test_steps_count_from_the_initial_checkpoint(jobs, trained, tmp_path):
    from_six = {"INITIAL_CHECKPOINT_PATH": trained}
    with pytest.raises(InputError, match=r"TRAIN_STEPS is 6.*initial checkpoint's 6"):
        run(jobs.train(tmp_path, from_six))
    from_six["Adafactor.step_offset"] = 6
    relative = jobs.train(tmp_path, from_six | {"TRAIN_STEPS": ..., "TRAIN_STEPS_RELATIVE": 1})
    assert [int(run(relative).step) for _ in range(2)] == [7, 7]
    assert saved(tmp_path) == ["checkpoint_7"]


@pytest.mark.parametrize(
    ("period", "message"), [(100, "loss of step 4 is nan"), (1, "weights after step 3")]
)
def test_divergence_keeps_the_last_good_checkpoint(jobs, trained, tmp_path, period, message):
    shutil.copytree(trained / "checkpoint_2", tmp_path / "checkpoint_2")
    bindings = {
        "create_learning_rate_scheduler.base_learning_rate": 3e38,
        "SaveCheckpointConfig.period": period,
        "SaveCheckpointConfig.keep": 1,
    }
    with pytest.raises(DivergenceError, match=f"{message}.*last good checkpoint is .*checkpoint_2"):
        run(jobs.train(tmp_path, bindings))
    assert saved(tmp_path) == ["checkpoint_2"]
    np.testing.assert_array_equal(weights(tmp_path), weights(trained / "checkpoint_2"))


@pytest.mark.slow
def test_a_model_trained_from_nothing_with_adamw_learns_its_data(jobs, tmp_path):
    bindings = {
        "TRAIN_FILE": jobs.data,
        "MODEL_DIR": tmp_path,
        "TRAIN_STEPS": 150,
        "DROPOUT_RATE": 0.0,
        "OPTIMIZER": "@optax.adamw",
        "create_learning_rate_scheduler.base_learning_rate": 0.5,
        "T5Config.num_encoder_layers": 1,
        "T5Config.num_decoder_layers": 1,
        "TASK_FEATURE_LENGTHS": ...,
    }
    model_file = "--gin_file=t5x_lite/configs/examples/tiny.gin"
    launch.run("train", [*flags("pretrain", bindings), model_file])
    bindings = {"CHECKPOINT_PATH": tmp_path, "VOCABULARY": ..., "TASK_FEATURE_LENGTHS": ...}
    assert run(jobs.eval(tmp_path / "eval", bindings))[150]["files"]["exact_match"] == 100


@pytest.mark.slow
def test_a_checkpoint_keeps_the_spare_characters_it_was_taught(jobs, tiny_folder, tmp_path):
    data = write_rows(tmp_path / "json.jsonl", [{"input": "a", "target": '{"a": 1}'}])
    bindings = {"INITIAL_CHECKPOINT_PATH": tiny_folder, "VOCABULARY": ..., "TRAIN_FILE": data}
    run(jobs.train(tmp_path, bindings | {"TRAIN_STEPS": 1, "DROPOUT_RATE": 0.0}))
    vocabulary = open_checkpoint(tmp_path).vocabulary
    assert vocabulary.decode(vocabulary.encode('{"a": 1}')) == '{"a": 1}'
