"""The train job with LoRA, its prefix, its best checkpoint and its log."""

import io
import logging
import re
import shutil
import signal
import sys

import numpy as np
import pytest

from t5x_lite import Predictor
from t5x_lite.base.errors import InputError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.checkpoints.folders import list_checkpoints
from t5x_lite.jobs import monitor
from tests.jobs.child import die_before, run_jobs
from tests.jobs.forking import finish, fork
from tests.jobs.running import WORDS, read_lines, run, scalars, weights, write_rows

PREFIX = "up: "
LORA = {"LORA_RANK": 2, "INPUT_PREFIX": PREFIX}
TARGETS = [word[:4].upper() for word in WORDS]


def with_validation(jobs):
    return LORA | {"VALIDATION_FILE": jobs.data, "EVAL_PERIOD": 2, "BEST_METRIC": "loss"}


@pytest.fixture(scope="module")
def adapted(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapted")
    run(jobs.train(folder, with_validation(jobs)))
    return folder


def test_the_checkpoint_is_the_trained_model_and_brings_its_prefix(jobs, adapted):
    logged = scalars(adapted / "training_eval" / "files", "cross_entropy")
    assert logged[6] < logged[2] - 0.2
    predictor = Predictor.from_pretrained(adapted)
    log_probs = predictor.score(WORDS, TARGETS)
    tokens = sum(len(target) + 1 for target in TARGETS)
    assert logged[6] == pytest.approx(-sum(log_probs) / tokens, rel=1e-4)
    with_own = [PREFIX + word for word in WORDS]
    assert predictor.score(with_own, TARGETS) == pytest.approx(log_probs)
    assert predictor.score(with_own, TARGETS, prefix="") == pytest.approx(log_probs)
    assert predictor.score(WORDS, TARGETS, prefix="") != pytest.approx(log_probs)


@pytest.mark.parametrize(
    ("bindings", "expected"),
    [({}, ["up: ox", "up: ox"]), ({"INPUT_PREFIX": "''"}, ["ox", "up: ox"])],
)
def test_infer_takes_the_checkpoints_prefix_once(jobs, adapted, tmp_path, bindings, expected):
    data = write_rows(tmp_path / "rows.jsonl", [{"input": "ox"}, {"input": "up: ox"}])
    (path,) = run(jobs.infer(tmp_path, {"CHECKPOINT_PATH": adapted, "TEST_FILE": data} | bindings))
    assert [line["inputs"]["inputs_pretokenized"] for line in read_lines(path)] == expected


def test_eval_repeats_what_validation_predicted(jobs, adapted, tmp_path):
    run(jobs.eval(tmp_path, {"CHECKPOINT_PATH": adapted}))
    name = "inference_eval/files-000006.jsonl"
    assert read_lines(tmp_path / name) == read_lines(adapted / name)


@pytest.mark.slow
def test_a_killed_job_resumes_to_the_same_weights(jobs, adapted, tmp_path):
    job = jobs.train(tmp_path, LORA)
    assert finish(fork(die_before, "checkpoint_4", job)) == [-signal.SIGKILL]
    assert open_checkpoint(tmp_path).step == 2
    run(jobs.train(tmp_path, {"LORA_RANK": 2}))
    assert open_checkpoint(tmp_path).prefix == PREFIX
    np.testing.assert_array_equal(weights(tmp_path), weights(adapted))


@pytest.mark.slow
def test_sharding_and_microbatches_train_the_same_adapter(jobs, tmp_path):
    plain = LORA | {"DROPOUT_RATE": 0.0, "VALIDATION_FILE": jobs.data}
    split = plain | {"PjitPartitioner.num_partitions": 2, "Trainer.num_microbatches": 2}
    run(jobs.train(tmp_path / "one", plain))
    child = fork(run_jobs, jobs.train(tmp_path / "four", split), devices=4)
    (((share, _),),) = finish(child)
    assert share < 0.85
    np.testing.assert_allclose(weights(tmp_path / "four"), weights(tmp_path / "one"), atol=2e-3)


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ({"LORA_RANK": None}, "LORA_RANK=2, .* but this one has no LORA_RANK"),
        ({"LORA_ALPHA": 9}, "LORA_ALPHA=4 .* but this one has .*LORA_ALPHA=9"),
        ({"INPUT_PREFIX": "down: "}, "holds a run with INPUT_PREFIX='up: '"),
        ({"LORA_RANK": 0}, "LORA_RANK is 0"),
        ({"LORA_RANK": None, "LORA_ALPHA": 9}, "need a LORA_RANK"),
        ({"BEST_METRIC": "bleu"}, "best checkpoint by another metric"),
    ],
)
def test_other_settings_are_refused_before_anything_is_written(jobs, adapted, bindings, message):
    with pytest.raises(InputError, match=message):
        run(jobs.train(adapted, with_validation(jobs) | {"TRAIN_STEPS": 8} | bindings))
    assert open_checkpoint(adapted).step == 6


@pytest.mark.parametrize(
    ("bindings", "message"),
    [
        ({"LORA_TARGETS": "q,fc1"}, "LORA_TARGETS has 'fc1'"),
        ({"BEST_METRIC": "blue"}, "'blue'.*Choose from loss, .*exact_match, bleu"),
        ({"VALIDATION_FILE": None}, "BEST_METRIC.*Set VALIDATION_FILE"),
    ],
)
def test_a_wrong_name_is_found_before_training(jobs, tmp_path, bindings, message):
    with pytest.raises(InputError, match=message):
        run(jobs.train(tmp_path, with_validation(jobs) | bindings))
    assert not list(tmp_path.iterdir())


def test_the_best_checkpoint_outlives_later_ones_and_a_resume(jobs, adapted, tmp_path):
    """The loss falls, so by the mode "max" the first validation is the best."""
    assert [path.name for path in list_checkpoints(adapted / "best")] == ["checkpoint_6"]
    # This job was killed after saving step 2, and before validating it.
    shutil.copytree(adapted / "checkpoint_2", tmp_path / "checkpoint_2")
    bindings = {"SaveCheckpointConfig.best_mode": "max", "SaveCheckpointConfig.keep": 1}
    for last in (4, 6):
        run(jobs.train(tmp_path, with_validation(jobs) | bindings | {"TRAIN_STEPS": last}))
    assert [path.name for path in list_checkpoints(tmp_path)] == ["checkpoint_6"]
    np.testing.assert_array_equal(weights(tmp_path / "best"), weights(adapted / "checkpoint_2"))


def test_the_best_checkpoint_of_an_abandoned_run_does_not_win(jobs, adapted, tmp_path):
    shutil.copytree(adapted / "best", tmp_path / "best")
    run(jobs.train(tmp_path, with_validation(jobs) | {"TRAIN_STEPS": 2}))
    assert [open_checkpoint(tmp_path / name).step for name in ("best", "best-earlier-1")] == [2, 6]


def watch(folder, steps):
    sums = dict.fromkeys(("loss", "cross_entropy", "z_loss", "correct", "learning_rate"), 5.0)
    watcher = monitor.Monitor(folder, 0, 10)
    for step in range(1, steps + 1):
        watcher.add(step, sums | {"weight_sum": 2.0})
    watcher.close()


def test_a_log_has_a_line_at_the_first_step_and_is_never_long_silent(tmp_path, caplog, monkeypatch):
    caplog.set_level(logging.INFO, "t5x_lite")
    watch(tmp_path, 1)
    assert caplog.messages == ["train, step 1 of 10: loss 2.500"]
    monkeypatch.setattr(monitor, "SILENT_SECONDS", -1)
    watch(tmp_path, 3)
    assert re.fullmatch(r"train, step 2 of 10: loss 2.500; \d\d:\d\d left", caplog.messages[-1])


def test_a_terminal_has_a_bar_with_the_loss_and_the_time_left(tmp_path, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", Terminal())
    watch(tmp_path, 5)
    assert re.search(r"4/10 \[\d\d:\d\d<\d\d:\d\d, .*loss 2.500\]", sys.stderr.getvalue())
