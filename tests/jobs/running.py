"""Runs jobs on the tiny byte model, and reads what they write."""

import json
from pathlib import Path

import jax
import numpy as np

from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.jobs import launch
from t5x_lite.vocabulary import ByteVocabulary
from tests import tiny

CHECKOUT = Path(__file__).parents[2]
CONFIG = tiny.make_config(num_decoder_layers=1)
WORDS = ["a", "horse", "by", "the long way round it", "cat", "in", "orchard", "up", "seven", "ox"]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def flags(run, bindings):
    """The flags for a run file; a binding of `...` is left out."""
    bindings = {
        "VOCABULARY": "@vocabulary.ByteVocabulary()",
        "TASK_FEATURE_LENGTHS": {"inputs": 32, "targets": 12},
        "BATCH_SIZE": 4,
    } | bindings
    given = (f"--gin.{name}={value}" for name, value in bindings.items() if value is not ...)
    return [f"--gin_file=t5x_lite/configs/runs/{run}.gin", *given]


class Jobs:
    """The arguments of each job, for one model and one file."""

    def __init__(self, model, data):
        self.model, self.data = model, data

    def train(self, folder, bindings=()):
        usual = {
            "INITIAL_CHECKPOINT_PATH": self.model,
            "TRAIN_FILE": self.data,
            "MODEL_DIR": folder,
            "TRAIN_STEPS": 6,
            "train.stats_period": 1,
            "SaveCheckpointConfig.period": 2,
            "create_learning_rate_scheduler.base_learning_rate": 0.05,
        }
        return "train", flags("finetune", usual | dict(bindings))

    def eval(self, folder, bindings=()):
        usual = {"CHECKPOINT_PATH": self.model, "TEST_FILE": self.data, "EVAL_OUTPUT_DIR": folder}
        return "eval", flags("eval", usual | dict(bindings))

    def infer(self, folder, bindings=()):
        usual = {"CHECKPOINT_PATH": self.model, "TEST_FILE": self.data, "INFER_OUTPUT_DIR": folder}
        return "infer", flags("infer", usual | dict(bindings))


def run(job):
    return launch.run(*job)


def weights(source):
    params = open_checkpoint(source, vocabulary=ByteVocabulary()).params
    return np.concatenate([np.asarray(leaf).ravel() for leaf in jax.tree.leaves(params)])


def scalars(folder, name):
    """A TensorBoard curve, by step."""
    import tensorflow as tf

    return {
        event.step: float(tf.make_ndarray(value.tensor))
        for path in sorted(Path(folder).glob("events.*"))
        for event in tf.compat.v1.train.summary_iterator(str(path))
        for value in event.summary.value
        if value.tag == name
    }
