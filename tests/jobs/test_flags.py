"""The flags of T5X's commands, and the values that mean "off" there."""

import jax
import pytest

from t5x_lite.base.errors import InputError
from t5x_lite.jobs import flags, launch
from t5x_lite.jobs.configs import PjitPartitioner, SaveCheckpointConfig
from tests.jobs.running import run

ADDRESS = "--coordinator_address=localhost:1"


@pytest.fixture
def joined(monkeypatch):
    """The arguments with which a command line would join other processes."""

    def join(line):
        calls = []
        monkeypatch.setattr(jax.distributed, "initialize", lambda *a, **k: calls.append((a, k)))
        launch._join_processes(flags.parse("train", line.split()))
        return calls

    return join


@pytest.mark.parametrize(
    "line",
    [
        "--alsologtostderr --logtostderr=True --nologtostderr",
        "-v 1 --verbosity=0 --stderrthreshold=info --log_dir logs",
        "--multiprocess_gpu=false --initialization_timeout=60",
        "--nomultiprocess_gpu",
    ],
)
def test_flags_that_change_nothing_are_accepted(joined, line):
    assert joined(line) == []


def test_the_process_flags_reach_jax(joined):
    given = f"--multiprocess_gpu {ADDRESS} --process_count=2 --process_index=1"
    ((place, options),) = joined(f"{given} --initialization_timeout=60")
    assert (place, options["initialization_timeout"]) == (("localhost:1", 2, 1), 60)
    assert joined("--multiprocess_gpu=true") == [((None, None, None), {})]
    ((place, options),) = joined(f"--multiprocess_gpu {ADDRESS}")
    assert place == ("localhost:1", None, None)
    assert "cluster_detection_method" not in options


def test_no_cluster_is_one_message(monkeypatch, capsys):
    def fail(*arguments):
        raise ValueError("coordinator_address should be defined.")

    monkeypatch.setattr(jax.distributed, "initialize", fail)
    assert launch.main("train", ["--multiprocess_gpu"]) == 1
    assert "--process_count=N" in capsys.readouterr().err


def test_jaxs_options_are_flags(capsys):
    line = "--jax_debug_nans --nojax_log_compiles --jax_platforms=cpu --jax_a=true --jax_b=2"
    assert list(flags.parse("eval", line.split()).jax_options.values()) == [
        True,
        False,
        "cpu",
        True,
        2,
    ]
    assert launch.main("eval", ["--jax_absent=1"]) == 1
    assert "--jax_absent" in capsys.readouterr().err


def test_the_shard_flag_comes_before_the_binding(jobs, tmp_path):
    bindings = {"infer.mode": "score", "infer.num_shards": 2, "infer.shard_id": 0}
    job, arguments = jobs.infer(tmp_path, bindings)
    (path,) = run((job, ["--shard_id=1", *arguments]))
    assert path.name.endswith("00001-of-00002")


def test_a_period_of_0_turns_validation_off_and_keep_0_keeps_all(jobs, tmp_path):
    bindings = {"VALIDATION_FILE": jobs.data, "EVAL_PERIOD": 0, "SaveCheckpointConfig.keep": 0}
    run(jobs.train(tmp_path, bindings | {"TRAIN_STEPS": 3}))
    assert not list(tmp_path.glob("*_eval"))
    assert {path.name for path in tmp_path.glob("checkpoint_*")} == {"checkpoint_2", "checkpoint_3"}


def test_a_binding_that_would_change_something_is_honoured_or_refused():
    assert PjitPartitioner(model_parallel_submesh=(2, 1, 1, 2)).num_partitions == 4
    with pytest.raises(InputError, match="logical_axis_rules"):
        PjitPartitioner(logical_axis_rules=[("embed", "model")])
    with pytest.raises(InputError, match="float32"):
        SaveCheckpointConfig(dtype="bfloat16")
