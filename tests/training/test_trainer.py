import dataclasses
import subprocess
import sys

import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

from t5x_lite.base.errors import InputError
from t5x_lite.training import Trainer
from tests import tiny

CONFIG = tiny.make_config(dropout_rate=0.0)
KEY = jax.random.key(0)
INPUTS = [[5, 9, 30, 1], [7, 1], [8, 8, 40, 50, 60, 1], [90, 1]]
TARGETS = [[11, 12, 1], [13, 14, 15, 16, 1], [1], [17, 1]]
BATCH = {
    "encoder_input_tokens": tiny.pad(INPUTS, 6),
    "decoder_input_tokens": tiny.pad([[0, *target[:-1]] for target in TARGETS], 5),
    "decoder_target_tokens": tiny.pad(TARGETS, 5),
}


def make_trainer(config=CONFIG, optimizer=optax.sgd, rate=lambda step: 1.0, **options):
    return Trainer(tiny.make_model(config, optimizer_def=optimizer), rate, **options)


def one_step(trainer, step=0):
    """With plain descent at a rate of 1, what a step takes off the weights is their gradient."""
    before = tiny.random_params(CONFIG)
    state, metrics = trainer.train_step(trainer.state_from(before, step), BATCH, KEY)
    return traverse_util.flatten_dict(jax.tree.map(np.subtract, before, state.params)), metrics


@pytest.fixture(scope="module")
def plain():
    return one_step(make_trainer())


def test_loss_and_gradients_equal_those_of_transformers(plain, byte_folder):
    import torch
    import transformers

    model = transformers.T5ForConditionalGeneration.from_pretrained(byte_folder).eval()
    inputs, targets = (
        torch.from_numpy(BATCH[name]).long()
        for name in ("encoder_input_tokens", "decoder_target_tokens")
    )
    labels = targets.masked_fill(targets == 0, -100)
    loss = model(inputs, attention_mask=inputs > 0, labels=labels).loss * (targets > 0).sum()
    loss.backward()
    gradients, metrics = plain
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    table = {each.path: each for each in CONFIG.parameters()}
    for path, gradient in gradients.items():
        theirs = model.get_parameter(table[path].name).grad.numpy()
        theirs = theirs.T if table[path].transposed else theirs
        np.testing.assert_allclose(gradient, theirs, atol=1e-4, rtol=1e-4, err_msg=str(path))


@pytest.mark.parametrize(
    "trainer",
    [
        lambda: make_trainer(num_microbatches=2),
        lambda: make_trainer(dataclasses.replace(CONFIG, remat=True)),
    ],
    ids=["microbatches", "remat"],
)
def test_saving_memory_does_not_change_the_step(plain, trainer):
    jax.tree.map(
        lambda ours, expected: np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=1e-4),
        one_step(trainer()),
        plain,
    )


def test_bfloat16_activations_give_nearly_the_same_gradients(plain):
    gradients, _ = one_step(make_trainer(dataclasses.replace(CONFIG, dtype="bfloat16")))
    ours, exact = (np.concatenate([g.ravel() for g in t.values()]) for t in (gradients, plain[0]))
    assert ours.dtype == np.float32
    assert 1e-4 < np.linalg.norm(ours - exact) / np.linalg.norm(exact) < 0.2


def test_dropout_and_the_learning_rate_follow_the_step(plain):
    trainer = make_trainer(tiny.make_config(dropout_rate=0.3), rate=lambda step: 0.5 * step)
    first, again, later = (one_step(trainer, step)[1] for step in (4, 4, 5))
    assert first["loss"] == again["loss"] != later["loss"]
    assert (first["learning_rate"], later["learning_rate"]) == (2.0, 2.5)
    without_dropout = trainer.eval_step(trainer.state_from(tiny.random_params(CONFIG)), BATCH)
    assert without_dropout["loss"] == pytest.approx(float(plain[1]["loss"]), rel=1e-5)


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_the_step_lowers_for_accelerators(platform):
    config = tiny.make_config(emb_dim=128, mlp_dim=128, dtype="bfloat16", remat=True)
    trainer = make_trainer(config, optimizer=None, num_microbatches=2)
    export = jax.export.export(trainer.jitted_step, platforms=[platform])
    exported = export(trainer.abstract_state, {}, BATCH, KEY)
    assert exported.platforms == (platform,)
    assert "tf.aliasing_output" in exported.mlir_module() or "donor" in exported.mlir_module()


def test_a_batch_must_split_into_its_microbatches():
    with pytest.raises(InputError, match=r"batch size, 8.*num_microbatches \(3\)"):
        make_trainer(num_microbatches=3).check_batch_size(8)


def test_the_step_needs_neither_seqio_nor_gin():
    code = (
        "import sys, t5x_lite.trainer, t5x_lite.adafactor;"
        "print(sorted({'seqio', 'gin', 'tensorflow'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
