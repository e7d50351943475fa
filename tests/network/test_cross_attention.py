"""Cross-attention weights against those of transformers."""

import jax
import numpy as np
import pytest

import t5x_lite
from t5x_lite import backends
from t5x_lite.backends.xla import XlaBackend
from t5x_lite.network import layout
from t5x_lite.network.cross_attention import cross_attention
from tests.families.table import saved

TEXTS = ["The small house stands near a river.", "good weather"]
HEADS = (1, 0), (0, 1), (1, 1)
LENGTHS = np.array([9, 5])


@pytest.mark.parametrize("name", ["bart", "umt5"])
@pytest.mark.parametrize(
    ("backend", "tolerance"),
    [
        (lambda: XlaBackend("cpu", "float32"), 1e-5),
        (lambda: backends.for_prediction("float32"), 1e-5),
        (lambda: backends.for_prediction("bfloat16"), 0.03),
        (lambda: backends.for_prediction("int8"), 0.1),
    ],
    ids=["xla", "float32", "bfloat16", "int8"],
)
def test_weights_are_those_of_transformers(name, backend, tolerance):
    import torch
    import transformers

    model = saved(name)
    peer = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        model.folder, attn_implementation="eager"
    )
    inputs = model.tokenizer(TEXTS, padding=True, return_tensors="pt")
    tokens = np.array([[model.first_ids[0], *range(20, 28)]] * 2)
    theirs = peer(**inputs, decoder_input_ids=torch.tensor(tokens), output_attentions=True)
    expected = np.stack([theirs.cross_attentions[at][:, head].detach() for at, head in HEADS], 1)

    ours, params = t5x_lite.load(model.folder)
    network, params = layout.for_prediction(ours.module, params, backend())

    @jax.jit
    def weights(params, ids, mask):
        cache = network.apply({"params": params}, ids, mask, method="encode")
        return cross_attention(network, params, cache, tokens, LENGTHS, HEADS).weights

    found = weights(params, inputs.input_ids.numpy(), inputs.attention_mask.numpy() > 0)
    for row, length in enumerate(LENGTHS):
        # The share of a step's attention that lies elsewhere. Another head's would be over half.
        moved = np.abs(found[row, :, :length] - expected[row, :, :length]).sum(-1) / 2
        assert moved.mean() < tolerance
