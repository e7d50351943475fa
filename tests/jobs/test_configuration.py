"""Gin files, flags, users' own seqio tasks, and the errors of a job that is set up wrongly."""

import json
import math
import os
import re
import subprocess
import sys

import gin
import jax
import pytest
from t5x_lite.configs.examples import orders

from t5x_lite.data import survey
from t5x_lite.jobs import bindings, launch
from t5x_lite.jobs.requests import BoundSearch
from t5x_lite.network import T5Config
from tests.jobs.running import CHECKOUT, read_lines, run
from tests.tiny import param_shapes

TASKS = """
import seqio
import tensorflow as tf
from t5x_lite.vocabulary import ByteVocabulary

def mean_score(targets, scores):
    return {"mean_score": sum(scores) / len(scores)}

def best_score(targets, predictions, aux_values):
    return {"best_score": max(aux_values["scores"])}

def add(name, vocabulary):
    def examples(split, shuffle_files, seed=None):
        return tf.data.Dataset.from_tensor_slices({"inputs": ["ab", "c"], "targets": ["x", "yz"]})

    seqio.TaskRegistry.add(
        name,
        seqio.FunctionDataSource(examples, ["train", "test"]),
        {feature: seqio.Feature(vocabulary) for feature in ("inputs", "targets")},
        [seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
        metric_fns=[mean_score, best_score],
    )

add("theirs", seqio.ByteVocabulary())
add("ours", ByteVocabulary())
add("ours_too", ByteVocabulary())
seqio.MixtureRegistry.add("both", ["theirs", "ours"], default_rate=1.0)
seqio.MixtureRegistry.add("ours_twice", ["ours", "ours_too"], default_rate=1.0)
"""
T5X_STYLE = """
from __gin__ import dynamic_registration
import __main__ as train_script
import seqio
import tasks
from t5x_lite import adafactor
from t5x_lite import gin_utils
from t5x_lite import models
from t5x_lite import network
from t5x_lite import partitioning
from t5x_lite import trainer
from t5x_lite import utils

include 't5x_lite/configs/runs/finetune.gin'
include 'model.gin'

MIXTURE_OR_TASK_NAME = 'theirs'
TASK_FEATURE_LENGTHS = {'inputs': 8, 'targets': 8}
TRAIN_STEPS = 2
DROPOUT_RATE = 0.0
VOCABULARY = @seqio.ByteVocabulary()
MODEL_DIR = %gin.REQUIRED
OPTIMIZER = @adafactor.Adafactor()
adafactor.Adafactor:
  decay_rate = 0.8
  step_offset = 0
  logical_factor_rules = @adafactor.standard_logical_factor_rules()
  global_norm_clip_threshold = 0
USE_HARDWARE_RNG = True
EVALUATOR_USE_MEMORY_CACHE = True
train_script.train:
  use_hardware_rng = %USE_HARDWARE_RNG
  summarize_config_fn = @gin_utils.summarize_gin_config
partitioning.PjitPartitioner:
  model_parallel_submesh = None
  logical_axis_rules = @partitioning.standard_logical_axis_rules()
partitioning.standard_logical_axis_rules.parameter_partitioning_dims = 2
utils.SaveCheckpointConfig:
  dtype = 'float32'
  keep = 0
  save_dataset = False
train_script.train.eval_period = 1
infer_eval/utils.DatasetConfig.split = 'test'
models.EncoderDecoderModel.predict_batch_with_aux.num_decodes = 2
partitioning.PjitPartitioner.num_partitions = 1
trainer.Trainer.num_microbatches = 2
utils.SaveCheckpointConfig.period = 5000
"""
MODEL = """
include 't5x_lite/configs/t5_1_1/small.gin'
T5Config:
  vocab_size = 264
  emb_dim = 16
  num_heads = 2
  head_dim = 4
  mlp_dim = 24
  num_encoder_layers = 1
  num_decoder_layers = 1
"""


@pytest.mark.slow
def test_a_t5x_style_file_runs_with_its_tasks_beside_it(jobs, tmp_path):
    (tmp_path / "project").mkdir()
    for name, text in {"tasks.py": TASKS, "run.gin": T5X_STYLE, "model.gin": MODEL}.items():
        (tmp_path / "project" / name).write_text(text)
    command = [sys.executable, "-m", "t5x_lite.train", "--gin_file=project/run.gin"]
    command += ["--alsologtostderr"]
    command += ["--gin.MODEL_DIR='relative'", f"--gin.INITIAL_CHECKPOINT_PATH='{jobs.model}'"]
    quick = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=quick, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "nothing uses it" not in done.stderr
    metrics = read_lines(tmp_path / "relative" / "inference_eval" / "theirs-metrics.jsonl")
    assert [line["step"] for line in metrics] == [1, 2]
    assert metrics[0]["mean_score"] < metrics[1]["mean_score"]


@pytest.mark.slow
def test_mixtures_run_with_seqios_vocabulary_and_with_ours(jobs, tmp_path):
    (tmp_path / "mixed_tasks.py").write_text(TASKS)
    module = {"MIXTURE_OR_TASK_MODULE": "mixed_tasks"}
    beside = f"--gin_search_paths={tmp_path}"
    job, arguments = jobs.eval(tmp_path, module | {"MIXTURE_OR_TASK_NAME": "both"})
    metrics = launch.run(job, [*arguments, beside])[0]
    assert set(metrics["ours"]) == {"mean_score", "best_score"}
    assert metrics["ours"] == metrics["theirs"]
    job, arguments = jobs.train(
        tmp_path, module | {"MIXTURE_OR_TASK_NAME": "ours_twice", "TRAIN_STEPS": 2}
    )
    assert launch.run(job, [*arguments, beside]).step == 2


@pytest.fixture(scope="module")
def compilations():
    seen = []

    def listener(event, seconds, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            seen.append(details)

    jax.monitoring.register_event_duration_secs_listener(listener)
    jax.jit(lambda x: x + 1)(1)
    assert seen.pop()
    yield seen
    jax.monitoring.unregister_event_duration_listener(listener)


@pytest.fixture
def refusal(jobs, tmp_path, capsys, caplog, compilations, monkeypatch):
    """The message of a job that must fail before it surveys data, compiles or writes."""
    make_requests = BoundSearch.requests

    def uncounted(*arguments):
        """The check of a search makes one request, with a few operations on one row of ids."""
        count = len(compilations)
        try:
            return make_requests(*arguments)
        finally:
            del compilations[count:]

    monkeypatch.setattr(BoundSearch, "requests", uncounted)

    def message(job, changes):
        compilations.clear()
        assert launch.main(*getattr(jobs, job)(tmp_path / "output", changes)) == 1
        # JAX may have cached a program, but the weights are read only after a survey.
        assert survey.logger.name not in {record.name for record in caplog.records}
        assert not compilations
        assert not (tmp_path / "output").exists()
        error = capsys.readouterr().err.splitlines()[-1]
        assert error.startswith("error: ")
        return error

    return message


def test_every_macro_refuses_a_value_of_the_wrong_kind(jobs, refusal):
    texts = (path.read_text() for path in (CHECKOUT / "configs").rglob("*.gin"))
    macros = {macro for text in texts for macro in re.findall(r"%([A-Z_]+)\b", text)}
    assert "EVALUATOR_NUM_EXAMPLES" in macros
    job_of = {"CHECKPOINT_PATH": "eval", "EVAL_OUTPUT_DIR": "eval", "INFER_OUTPUT_DIR": "infer"}
    for macro in sorted(macros):
        error = refusal(job_of.get(macro, "train"), {"VALIDATION_FILE": jobs.data, macro: [-1.5]})
        assert macro.lower() in error.lower()


@pytest.mark.parametrize(
    ("job", "changes", "message"),
    [
        ("train", {"MODEL_DIR": ...}, "No value is set for MODEL_DIR"),
        ("train", {"MODEL_DIR": "%gin.REQUIRED"}, "No value is set for MODEL_DIR"),
        ("train", {"TRAIN_STEPS": ...}, "No value is set for TRAIN_STEPS"),
        ("train", {"TRAIN_FILE": ...}, "Set TRAIN_FILE"),
        ("train", {"TRAIN_FILE": "absent.csv"}, "absent.csv"),
        ("train", {"VALIDATION_FILE": "absent.csv"}, "absent.csv"),
        ("train", {"TARGET_COLUMN": "label"}, "label"),
        ("train", {"INPUT_PREFIX": None}, "INPUT_PREFIX is None"),
        ("train", {"train.eval_perod": 3}, "parameter named 'eval_perod'"),
        ("train", {"Traner.num_microbatches": 3}, "No configurable matching 'Traner'"),
        ("train", {"Trainer.num_microbatches": 3}, "num_microbatches (3)"),
        ("train", {"PjitPartitioner.num_partitions": 3}, "num_partitions is 3"),
        ("train", {"INITIAL_CHECKPOINT_PATH": "./absent"}, "absent"),
        ("train", {"INITIAL_CHECKPOINT_PATH": None}, "Add a model file"),
        ("train", {"T5Config.emb_dim": 32}, "shape"),
        ("train", {"TASK_FEATURE_LENGTHS": "{'inputs': 8"}, "never closed"),
        ("train", {"TASK_FEATURE_LENGTHS": {"input": 8}}, "TASK_FEATURE_LENGTHS has 'input'"),
        ("train", {"LOSS_NORMALIZING_FACTOR": "NUM_REAL_TARGET_TOKENS"}, "give a number or None"),
        ("train", {"DROPOUT_RATE": 1.5}, "is 1.5"),
        ("train", {"Adafactor.step_offset": 1000}, "1,000, but this run starts at step 0"),
        ("train", {"Adafactor.beta1": "high"}, "Adafactor.beta1 is 'high'"),
        ("eval", {"CHECKPOINT_PATH": ...}, "No value is set for CHECKPOINT_PATH"),
        ("eval", {"MIXTURE_OR_TASK_NAME": "wmt"}, "No seqio task or mixture is named 'wmt'"),
        ("eval", {"MIXTURE_OR_TASK_NAME": "x", "MIXTURE_OR_TASK_MODULE": "nil"}, "is 'nil'"),
        ("eval", {"DatasetConfig.split": "validation"}, "Set VALIDATION_FILE"),
        ("eval", {"RestoreCheckpointConfig.mode": "latest"}, "no checkpoint_<step>"),
        ("eval", {"FileTask.metric_fns": []}, "has no metrics"),
        ("eval", {"PRECISION": "int4"}, "precision is 'int4'"),
        ("eval", {"CHOICES_FILE": "absent.txt"}, "absent.txt"),
        ("eval", {"MIXTURE_OR_TASK_NAME": "x", "MIXTURE_OR_TASK_MODULE": "./t.py"}, "without .py"),
        ("eval", {"CONSTRAINT": "@constraints.Regex()"}, "No value is bound for Regex.pattern"),
        ("eval", {"Transformer.config": "@network.T5Config()"}, "--gin.T5Config.vocab_size=VALUE"),
        ("eval", {"EncoderDecoderModel.decode_fn": "greedy"}, "decode_fn is 'greedy'"),
        ("eval", {"FileTask.files": "a.csv"}, "FileTask.files is 'a.csv'"),
        ("eval", {"EVALUATOR_NUM_EXAMPLES": "all"}, "EVALUATOR_NUM_EXAMPLES is 'all'"),
        ("eval", {"EVAL_OUTPUT_DIR": f"{__file__}/a"}, "not a folder that can be written"),
        ("eval", {"USE_CACHED_TASKS": "false"}, "give True or False"),
        ("eval", {"FileTask.name": "a b"}, "FileTask.name is 'a b'"),
        ("infer", {"beam_search.alpha": "high"}, "alpha is high"),
        ("infer", {"CONSTRAINT": "@constraints.Regex()", "Regex.pattern": "'('"}, "malformed"),
        ("infer", {"infer.mode": "guess"}, "infer.mode is 'guess'"),
        ("infer", {"infer.shard_id": 1}, "shard_id is 1"),
        ("infer", {"BATCH_SIZE": 0}, "BATCH_SIZE is 0"),
        ("infer", {"VOCABULARY": "spiece.model"}, "The vocabulary is a str"),
    ],
)
def test_a_mistake_is_one_message_before_compiling(refusal, job, changes, message):
    assert message in refusal(job, changes)


def test_a_vocabulary_too_large_for_the_model_is_named(jobs, tiny_folder, tmp_path, capsys):
    large = {
        "VOCABULARY": "@vocabulary.SentencePieceVocabulary()",
        "SentencePieceVocabulary.sentencepiece_model_file": tiny_folder / "spiece.model",
    }
    assert launch.main(*jobs.infer(tmp_path, large)) == 1
    assert "32,000" in capsys.readouterr().err


def test_mistakes_in_files_and_flags_are_named(tmp_path, capsys):
    (tmp_path / "old.gin").write_text("from t5x import utils\n")
    for arguments, message in [
        ([], "--gin_file=t5x_lite/configs/runs/eval.gin"),
        (["--gin_file=absent.gin"], "absent.gin was not found"),
        ([f"--gin_file={tmp_path / 'old.gin'}"], "Import from t5x_lite instead"),
        (["--gin.BATCH_SIZE", "4"], "--gin.BATCH_SIZE=VALUE"),
        (["--process_count=2"], "--coordinator_address"),
    ]:
        assert launch.main("eval", arguments) == 1
        assert message in capsys.readouterr().err


def test_a_flags_value_is_a_number_only_if_it_has_digits():
    values = {".": ".", "e5": "e5", "-": "-", "1e-3": 1e-3, ".5": 0.5, "-2.": -2.0, "1_000": 1000}
    for written, meant in values.items():
        with bindings.parsed([], [f"INPUT_PREFIX={written}"], []):
            assert gin.query_parameter("%INPUT_PREFIX") == meant


def test_running_out_of_memory_is_one_message(monkeypatch, capsys):
    def exhaust(*arguments):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(launch, "run", exhaust)
    assert launch.main("train", []) == 1
    assert "Lower BATCH_SIZE" in capsys.readouterr().err


def test_only_a_misspelt_macro_is_warned_of(jobs, tmp_path, caplog):
    run(jobs.infer(tmp_path, {"infer.mode": "score", "BATCH_SIZ": 2}))
    warnings = [message for message in caplog.messages if "macro" in message]
    assert warnings == ["The macro BATCH_SIZ is set, but nothing uses it. Did you mean BATCH_SIZE?"]


def test_a_missing_extra_gives_the_install_command():
    code = "import runpy, sys; sys.modules['seqio'] = None; runpy.run_module('t5x_lite.infer', run_name='__main__')"  # noqa: E501
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr.startswith("error: ")
    assert 'pip install ".[seqio]"' in done.stderr
    assert re.search(r'any folder: pip install .*"seqio==[\d.]+"', done.stderr)


@pytest.mark.parametrize(
    ("name", "millions"),
    {
        "t5_1_0/small": 61,
        "t5_1_0/base": 223,
        "t5_1_0/large": 738,
        "t5_1_0/3B": 2852,
        "t5_1_0/11B": 11307,
        "t5_1_1/small": 77,
        "t5_1_1/base": 248,
        "t5_1_1/large": 783,
        "t5_1_1/xl": 2850,
        "t5_1_1/xxl": 11135,
    }.items(),
)
def test_model_files_have_the_published_sizes(name, millions):
    with bindings.parsed([f"t5x_lite/configs/{name}.gin"], [], []):
        shapes = param_shapes(gin.get_configurable(T5Config)())
    assert round(sum(map(math.prod, shapes.values())) / 1e6) == millions


@pytest.mark.parametrize("example", ["banking77", "orders"])
@pytest.mark.parametrize("job", ["train", "eval"])
def test_an_example_needs_only_its_files_and_folders(example, job, caplog):
    needed = {
        "train": ["TRAIN_FILE=a", "MODEL_DIR=b"],
        "eval": ["TEST_FILE=a", "CHECKPOINT_PATH=b", "EVAL_OUTPUT_DIR=c"],
    }
    path = CHECKOUT / "configs" / "examples" / f"{example}_{job}.gin"
    with bindings.parsed([str(path)], needed[job], []):
        assert "dataset_cfg = @" in bindings.config_text()
    assert "nothing uses it" not in caplog.text


def test_the_orders_to_test_on_are_unseen_and_scored_by_field():
    train, test = (list(orders.orders(split, 500)) for split in ("train", "test"))
    seen = " ".join(row["target"] for row in train)
    assert not any(f'"{row["target"].split(chr(34))[3]}"' in seen for row in test)
    targets = ['{"item": "maps", "quantity": 2}'] * 2
    metrics = orders.field_accuracy(targets, ['{"item": "maps", "quantity": 3}', "maps"])
    assert metrics == {"field_accuracy": 25, "valid_json": 50}


def test_an_order_in_yaml_has_the_same_values_each_after_a_space():
    pairs = zip(orders.orders("test", 50), orders.orders("test", 50, yaml=True), strict=True)
    for quoted, plain in pairs:
        item, quantity, city = json.loads(quoted["target"]).values()
        target = f"{{item: {item}, quantity: {quantity}, city: {city}}}"
        assert plain == {"input": quoted["input"], "target": target}
