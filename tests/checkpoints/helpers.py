"""Small models and vocabularies on disk, for the checkpoint tests."""

import functools
import io
import json
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
import sentencepiece

from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.network.families import network_for

DATA = Path(__file__).parent / "data"
WORDS = "the small house stands near a quiet river and jumps over lazy brown foxes"
ENCODER_TOKENS = np.array([[5, 17, 9, 30, 11, 1]])
DECODER_TOKENS = np.array([[0, 8, 21, 4, 13]])


@functools.cache
def small_sentencepiece(**options):
    """A model of 60 pieces, which lacks every spare character."""
    words = WORDS.split()
    lines = [" ".join(np.random.default_rng(seed).choice(words, 8)) for seed in range(200)]
    model = io.BytesIO()
    defaults = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 60}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([*lines, *['"0123456789": [], .>=ABCD'] * 20]),
        model_writer=model,
        minloglevel=2,
        hard_vocab_limit=False,
        **defaults | options,
    )
    return model.getvalue()


def transformers_model(kind="T5", **settings):
    import torch
    import transformers

    sizes = {"vocab_size": 192, "d_model": 16, "d_kv": 4, "d_ff": 24, "num_heads": 3}
    config = getattr(transformers, f"{kind}Config")(
        **sizes | {"num_layers": 2, "num_decoder_layers": 1, "decoder_start_token_id": 0} | settings
    )
    torch.manual_seed(0)
    model = getattr(transformers, f"{kind}ForConditionalGeneration")(config).eval()
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "layer_norm" in name:  # All ones, they could be swapped unnoticed.
                weight.uniform_(0.5, 1.5)
    return model


def save_model(model, folder, **options):
    model.save_pretrained(folder, **options)
    (folder / "spiece.model").write_bytes(small_sentencepiece())
    return folder


def edit_json(path, **changes):
    """Sets keys of a JSON file; None removes one."""
    content = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: v for key, v in content.items() if v is not None}))


def edit_tensors(folder, changes):
    """Sets tensors of a folder; None removes one."""
    tensors = read_tensors(folder) | changes
    (folder / "model.safetensors").unlink()
    safetensors.numpy.save_file(
        {name: tensor for name, tensor in tensors.items() if tensor is not None},
        folder / "model.safetensors",
        metadata={"format": "pt"},
    )


def read_tensors(folder):
    return safetensors.numpy.load((folder / "model.safetensors").read_bytes())


def read_params(checkpoint):
    return jax.tree.map(np.asarray, checkpoint.params)


def assert_trees_equal(actual, expected):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


@functools.partial(jax.jit, static_argnums=0)
def apply_network(config, params, encoder_tokens, decoder_tokens, targets):
    network = network_for(config, SpecialTokens())
    return network.apply({"params": params}, encoder_tokens, decoder_tokens, targets)


def our_logits(checkpoint):
    targets = np.ones_like(DECODER_TOKENS)
    params = read_params(checkpoint)
    return apply_network(checkpoint.config, params, ENCODER_TOKENS, DECODER_TOKENS, targets)


def transformers_logits(folder):
    import torch
    import transformers

    model, report = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    with torch.no_grad():
        inputs, outputs = torch.tensor(ENCODER_TOKENS), torch.tensor(DECODER_TOKENS)
        return model(input_ids=inputs, decoder_input_ids=outputs).logits.numpy()


def assert_matches_transformers(checkpoint, folder):
    np.testing.assert_allclose(
        our_logits(checkpoint), transformers_logits(folder), rtol=1e-6, atol=1e-4
    )
