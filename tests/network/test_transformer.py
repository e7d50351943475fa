import jax
import numpy as np
import pytest
from flax import traverse_util

from t5x_lite import backends
from t5x_lite.backends.xla import XlaBackend
from t5x_lite.base.errors import InputError
from t5x_lite.network import Transformer, layout
from tests import tiny
from tests.checkpoints.helpers import transformers_model
from tests.tiny import param_shapes

GATED = tiny.make_config()
TIED = tiny.make_config(mlp_activations=("relu",), logits_via_embedding=True)
TOKENS = np.random.default_rng(0).integers(2, 192, (2, 150))


def logits(config, params, *features, **options):
    def apply(params):
        return Transformer(config).apply({"params": params}, *features, **options)

    return np.asarray(jax.jit(apply)(params))


@pytest.mark.parametrize("config", [GATED, TIED])
def test_initial_parameters_have_t5x_names_and_shapes(config):
    params = jax.eval_shape(tiny.make_model(config).init_params, jax.random.key(0))
    shapes = {path: leaf.shape for path, leaf in traverse_util.flatten_dict(params).items()}
    assert shapes == param_shapes(config)
    assert shapes["decoder", "layers_1", "encoder_decoder_attention", "out", "kernel"] == (8, 16)


@pytest.mark.parametrize("buckets", [{}, {"relative_attention_num_buckets": 16}])
def test_every_distance_matches_transformers(tmp_path, buckets):
    import torch

    import t5x_lite
    from tests.checkpoints.helpers import save_model

    peer = transformers_model(**buckets)
    model, params = t5x_lite.load(save_model(peer, tmp_path))
    expected = peer(torch.tensor(TOKENS), decoder_input_ids=torch.tensor(TOKENS)).logits.detach()
    actual = logits(model.module.config, params, TOKENS, TOKENS)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("config", [GATED, TIED])
@pytest.mark.parametrize("length", [1, 100])
@pytest.mark.parametrize(
    ("precision", "error"), [("float32", 1e-5), ("bfloat16", 0.02), ("int8", 0.05)]
)
@pytest.mark.parametrize("kernels", [False, True])
def test_the_prediction_layout_stays_close(config, length, precision, error, kernels):
    params, tokens = tiny.random_params(config), TOKENS[:1, :length]
    backend = backends.for_prediction(precision) if kernels else XlaBackend("cpu", precision)
    network, packed = layout.for_prediction(Transformer(config), params, backend)
    size, packed_size = (sum(x.nbytes for x in jax.tree.leaves(each)) for each in (params, packed))
    assert packed_size < size or precision == "float32" or kernels  # They pad so small a model.
    exact = logits(config, params, tokens, tokens)
    difference = jax.jit(network.apply)({"params": packed}, tokens, tokens) - exact
    assert np.linalg.norm(difference) < error * np.linalg.norm(exact)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("dtype", "x"),
        ("num_heads", 0),
        ("layer_norm_epsilon", 0),
        ("emb_dim", "8"),
        ("mlp_activations", "relu"),
    ],
)
def test_a_bad_field_of_the_config_is_named(name, value):
    with pytest.raises(InputError, match=f"{name} is {value!r}"):
        tiny.make_config(**{name: value})


def test_packed_examples_do_not_see_each_other():
    params, segments = tiny.random_params(GATED), np.array([[1] * 5 + [2] * 7 + [0] * 2])
    tokens = TOKENS[:1, :14] * (segments > 0)
    packed = logits(GATED, params, tokens, tokens, tokens, segments, segments)
    alone = logits(GATED, params, tokens[:, 5:12], tokens[:, 5:12])
    np.testing.assert_allclose(packed[:, 5:12], alone, atol=1e-4)


def test_dropout_follows_its_key_with_or_without_rematerialisation():
    params, tokens = tiny.random_params(GATED), TOKENS[:, :6]

    def dropped(config, seed):
        rngs = {"dropout": jax.random.key(seed)}
        return logits(config, params, tokens, tokens, enable_dropout=True, rngs=rngs)

    first = dropped(GATED, 0)
    np.testing.assert_allclose(first, dropped(tiny.make_config(remat=True), 0), atol=1e-4)
    assert np.abs(first - dropped(GATED, 1)).max() > 0.1


def test_a_deeper_stack_lowers_its_layer_only_once():
    def products(depth):
        config = tiny.make_config(num_encoder_layers=depth, num_decoder_layers=depth)
        apply = jax.jit(Transformer(config).apply)
        text = apply.lower({"params": tiny.random_params(config)}, TOKENS, TOKENS).as_text()
        return text.count("dot_general")

    assert products(6) == products(2)
