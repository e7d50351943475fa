"""The LoRA layer and its training step, against PEFT."""

import copy
import functools

import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

from t5x_lite.base.errors import InputError
from t5x_lite.checkpoints import open_checkpoint
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.network.families import network_for
from t5x_lite.network.lora import Lora
from t5x_lite.training import Trainer
from t5x_lite.training.trainable import AdapterWeights
from tests import tiny
from tests.families.table import saved
from tests.training.test_trainer import BATCH, CONFIG, KEY, make_trainer

LORA = Lora(rank=4, alpha=12)


def random_batch(generator, special):
    inputs, targets = generator.integers(5, 40, (2, 3, 7))
    starts = np.full((3, 1), special.start)
    return {
        "encoder_input_tokens": inputs,
        "decoder_input_tokens": np.concatenate([starts, targets[:, :-1]], axis=1),
        "decoder_target_tokens": targets,
    }


@pytest.mark.parametrize(("family", "targets"), [("madlad", ()), ("bart", ("q_proj", "v_proj"))])
def test_ten_steps_give_pefts_losses(family, targets):
    import peft
    import torch

    checkpoint = open_checkpoint(saved(family).folder)
    config, vocabulary = checkpoint.config.replace(dropout_rate=0.0), checkpoint.vocabulary
    adamw = functools.partial(optax.adamw, weight_decay=0.01)
    network = network_for(config, vocabulary.special_tokens)
    model = EncoderDecoderModel(network, vocabulary, vocabulary, adamw)
    lora = Lora(rank=4, alpha=12, targets=targets)
    trainer = Trainer(model, lambda step: 0.01, trainable=AdapterWeights(config, lora))
    state = trainer.state_from(checkpoint.params)

    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules=list(targets) or "all-linear")
    peer = peft.get_peft_model(copy.deepcopy(saved(family).peer), settings).eval()
    start = traverse_util.flatten_dict(state.params)
    for each in lora.parameters(config):
        module = peer.base_model.model.get_submodule(each.name.removesuffix(".weight"))
        factor = getattr(module, f"lora_{each.path[-1].upper()}").default
        factor.weight.data = torch.tensor(np.array(start[each.path]))
    trained = [each for each in peer.parameters() if each.requires_grad]
    assert len(trained) == len(start)
    optimizer = torch.optim.AdamW(trained, 0.01, weight_decay=0.01)

    generator, ours, theirs = np.random.default_rng(0), [], []
    for batch in [random_batch(generator, vocabulary.special_tokens) for _ in range(2)] * 5:
        state, metrics = trainer.train_step(state, batch, KEY)
        ours.append(float(metrics["loss"] / metrics["weight_sum"]))
        inputs, shifted, labels = map(torch.from_numpy, batch.values())
        loss = peer(input_ids=inputs, decoder_input_ids=shifted, labels=labels).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        theirs.append(loss.item())
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours[-2] < ours[0] - 0.3


def two_steps(config=CONFIG, lora=LORA, **options):
    """The first step moves only `b`, as `a` has no gradient while `b` is zero."""
    options = {"rate": lambda step: 0.01, "trainable": AdapterWeights(config, lora)} | options
    trainer = make_trainer(config, **options)
    state = trainer.state_from(tiny.random_params(config))
    for _ in range(2):
        state, _ = trainer.train_step(state, BATCH, KEY)
    return trainer, state


def flat(tree):
    return np.concatenate([np.asarray(leaf, np.float32).ravel() for leaf in jax.tree.leaves(tree)])


def test_microbatches_do_not_change_the_adapter():
    whole, split = (flat(two_steps(num_microbatches=n)[1].params) for n in (1, 2))
    np.testing.assert_allclose(split, whole, atol=1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_the_merged_model_is_the_one_that_was_trained(tied):
    """With the default optimiser, and with the vectors of two tokens trained too."""
    config = CONFIG.replace(logits_via_embedding=tied)
    trainer, state = two_steps(config, Lora(4, 12, new_tokens=(11, 90)), optimizer=None)
    base = tiny.random_params(config)
    np.testing.assert_array_equal(flat(state.frozen), flat(base))
    merged = jax.tree.map(np.asarray, trainer.trainable.merged(state.params, state.frozen))
    before, after = (tiny.make_model(config).score_batch(p, BATCH).sum() for p in (base, merged))
    assert -after == pytest.approx(float(trainer.eval_step(state, BATCH)["loss"]), rel=1e-5)
    assert after > before + 5
    changed = (merged["token_embedder"]["embedding"] != base["token_embedder"]["embedding"]).any(1)
    assert list(np.flatnonzero(changed)) == [11, 90]


def test_frozen_weights_have_no_optimiser_state_and_are_held_in_the_dtype_of_the_products():
    trainer, state = two_steps(CONFIG.replace(dtype="bfloat16"), optimizer=optax.adam)
    assert flat(state.optimizer_state).size == 2 * flat(state.params).size + 1
    assert {leaf.dtype.name for leaf in jax.tree.leaves(state.params)} == {"float32"}
    frozen = traverse_util.flatten_dict(state.frozen)
    narrow = {path[-1] for path, leaf in frozen.items() if leaf.dtype == "bfloat16"}
    assert narrow == {"kernel", "embedding"}
    start = make_trainer(trainable=AdapterWeights(CONFIG, LORA))
    before = start.eval_step(start.state_from(tiny.random_params(CONFIG)), BATCH)["loss"]
    assert trainer.eval_step(state, BATCH)["loss"] < before - 5


def test_targets_go_by_our_names_or_those_of_transformers():
    def chosen(*targets):
        return {"/".join(each.path[:-1]) for each in Lora(1, 1, targets).matrices(CONFIG)}

    assert chosen("query", "wi") == chosen("q", "wi_0", "DenseReluDense.wi_1")
    assert chosen("EncDecAttention.v") == {
        f"decoder/layers_{n}/encoder_decoder_attention/value" for n in (0, 1)
    }
    with pytest.raises(InputError, match=r"'q_proj'.*Choose from query, key, value, out, wi_0"):
        chosen("q", "q_proj")


def test_a_step_keeps_only_the_products_and_with_remat_not_even_those():
    """Counts the working memory that a layer adds, in arrays the size of its MLP's."""
    batch = {name: np.ones((8, 32), np.int32) for name in BATCH}

    def working_memory(layers, remat):
        depths = {"num_encoder_layers": layers, "num_decoder_layers": 1}
        config = CONFIG.replace(mlp_dim=1024, remat=remat, **depths)
        trainer = make_trainer(config, trainable=AdapterWeights(config, LORA))
        state = trainer.abstract_state
        lowered = trainer.jitted_step.lower(state.replace(frozen={}), state.frozen, batch, KEY)
        return lowered.compile().memory_analysis().temp_size_in_bytes / (8 * 32 * 1024 * 4)

    products = len(CONFIG.mlp_activations)
    assert (working_memory(4, False) - working_memory(2, False)) / 2 < products + 0.75
    assert (working_memory(4, True) - working_memory(2, True)) / 2 < 0.5
