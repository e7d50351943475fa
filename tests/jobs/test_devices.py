"""Several devices and several processes give what one device does."""

import socket

import numpy as np
import pytest

from tests.jobs.child import run_jobs
from tests.jobs.forking import finish, fork
from tests.jobs.running import read_lines, run, scalars, weights

# Unpacked, the shards of a batch hold between them the examples of the whole batch.
TRAINING = {"TRAIN_STEPS": 3, "DROPOUT_RATE": 0.0, "DatasetConfig.pack": False}
PREDICTING = {
    "infer.mode": "predict_with_aux",
    "TASK_FEATURE_LENGTHS": {"inputs": 16, "targets": 12},
    "EncoderDecoderModel.predict_batch_with_aux.prompt_with_targets": True,
    "EncoderDecoderModel.predict_batch_with_aux.num_decodes": 2,
}


def train_then_infer(jobs, folder, partitions, *, validate=False):
    split = {"PjitPartitioner.num_partitions": partitions}
    validation = {
        "VALIDATION_FILE": jobs.data if validate else None,
        "TASK_FEATURE_LENGTHS": {"inputs": 16},
    }
    return [
        jobs.train(folder, TRAINING | split | validation),
        jobs.infer(folder / "infer", PREDICTING | split | {"CHECKPOINT_PATH": folder}),
    ]


@pytest.fixture(scope="module")
def on_one_device(jobs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    for job in train_then_infer(jobs, folder, 1, validate=True):
        run(job)
    return folder


def assert_same_losses(folder, expected):
    losses = scalars(expected, "loss")
    assert 3 in losses
    assert scalars(folder, "loss") == pytest.approx(losses, rel=1e-4)


def assert_same_training(folder, expected):
    assert_same_losses(folder / "train", expected / "train")
    np.testing.assert_allclose(weights(folder), weights(expected), atol=1e-3)


def assert_same_validation(folder, expected):
    assert_same_losses(folder / "training_eval/files", expected / "training_eval/files")
    name = "inference_eval/files-000003.jsonl"
    assert read_lines(folder / name) == read_lines(expected / name)


def assert_same_predictions(folder, expected):
    name = "infer/files-predict_with_aux.jsonl-00000-of-00001"
    for line, wanted in zip(read_lines(folder / name), read_lines(expected / name), strict=True):
        assert line["prediction"] == wanted["prediction"]
        assert line["aux"] == pytest.approx(wanted["aux"], rel=1e-3)


@pytest.mark.slow
def test_two_by_two_devices_match_one_and_each_holds_half(jobs, on_one_device, tmp_path):
    ((shares,),) = finish(fork(run_jobs, *train_then_infer(jobs, tmp_path, 2), devices=4))
    assert shares == pytest.approx([0.5, 0.5], abs=0.02)
    assert_same_training(tmp_path, on_one_device)
    assert_same_predictions(tmp_path, on_one_device)


@pytest.mark.slow
def test_two_processes_match_one_device(jobs, on_one_device, tmp_path):
    """They first read a shard of the data each, and then hold half of the model each."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    (job, arguments), infer = train_then_infer(jobs, tmp_path / "data", 1)
    split_model = train_then_infer(jobs, tmp_path / "model", 2, validate=True)[0]
    joining = [f"--coordinator_address={address}", "--process_count=2"]
    children = [
        fork(
            run_jobs, (job, [*arguments, *joining, f"--process_index={index}"]), infer, split_model
        )
        for index in range(2)
    ]
    for shares in finish(*children):
        np.testing.assert_allclose(shares, [[1, 1], [0.5, 0.5]], atol=0.02)
    assert_same_training(tmp_path / "data", on_one_device)
    assert_same_predictions(tmp_path / "data", on_one_device)
    assert_same_training(tmp_path / "model", on_one_device)
    assert_same_validation(tmp_path / "model", on_one_device)
