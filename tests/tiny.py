"""Tiny random models, and a plain NumPy T5 with no cache to check them against."""

import dataclasses
import functools
import json
import math

import numpy as np
import safetensors.numpy
import scipy.special
from flax import traverse_util

from t5x_lite.base.special_tokens import SpecialTokens
from t5x_lite.checkpoints.formats import huggingface_config
from t5x_lite.models import EncoderDecoderModel
from t5x_lite.network import T5Config, Transformer
from t5x_lite.vocabulary import ByteVocabulary

EOS, UNKNOWN = 1, 2


def make_config(vocab_size=264, **changes):
    config = T5Config(
        vocab_size,
        emb_dim=16,
        num_heads=2,
        head_dim=4,
        mlp_dim=24,
        num_encoder_layers=1,
        num_decoder_layers=2,
        mlp_activations=("gelu", "linear"),
    )
    return dataclasses.replace(config, **changes)


def param_shapes(config):
    return {each.path: each.shape for each in config.parameters()}


@functools.cache
def random_params(config, seed=0):
    """Confident enough that ties are rare, and ready to end an output now and then."""
    rng = np.random.default_rng(seed)
    flat = {}
    for path, shape in param_shapes(config).items():
        if path[-1] == "scale":
            flat[path] = rng.uniform(0.5, 1.5, shape)
        else:
            flat[path] = rng.normal(size=shape) / (shape[0] ** 0.5 if path[-1] == "kernel" else 1)
    if not config.logits_via_embedding and config.vocab_size > 100:
        flat["decoder", "logits_dense", "kernel"] *= 2
        flat["decoder", "logits_dense", "kernel"][:, EOS] *= 2
    return traverse_util.unflatten_dict({path: x.astype("float32") for path, x in flat.items()})


def make_model(config, module_class=Transformer, **options):
    return EncoderDecoderModel(module_class(config), ByteVocabulary(), ByteVocabulary(), **options)


def write_folder(folder, config):
    """A Hugging Face folder with no tokeniser."""
    flat = traverse_util.flatten_dict(random_params(config))
    tensors = {
        each.name: np.ascontiguousarray(flat[each.path].T if each.transposed else flat[each.path])
        for each in config.parameters()
    }
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    settings = huggingface_config.to_settings(config, SpecialTokens())
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def pad(rows, width):
    return np.array([[*row, *[0] * (width - len(row))] for row in rows], np.int32)


def make_batch(inputs, prompts, width, input_width=12):
    return {
        "encoder_input_tokens": pad(inputs, input_width),
        "decoder_input_tokens": pad([[0, *prompt] for prompt in prompts], width),
    }


def _norm(x, params):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * params["scale"]


def _bucket(distance, bidirectional):
    count = 16 if bidirectional else 32
    reach, exact = abs(distance) if bidirectional else max(-distance, 0), count // 2
    if reach >= exact:
        growth = math.log2(reach / exact) / math.log2(128 / exact)
        reach = min(exact + int(growth * exact + 1e-9), count - 1)
    return reach + count * (bidirectional and distance > 0)


@functools.cache
def _buckets(length, bidirectional):
    return np.array([[_bucket(k - q, bidirectional) for k in range(length)] for q in range(length)])


def _attention(config, params, x, memory, bias=0.0):
    queries, keys, values = (
        (source @ params[name]["kernel"]).reshape(len(source), config.num_heads, -1)
        for name, source in (("query", x), ("key", memory), ("value", memory))
    )
    weights = scipy.special.softmax(np.einsum("qhd,khd->hqk", queries, keys) + bias, axis=-1)
    return np.einsum("hqk,khd->qhd", weights, values).reshape(len(x), -1) @ params["out"]["kernel"]


def _mlp(layer, x):
    x, params = _norm(x, layer["pre_mlp_layer_norm"]), layer["mlp"]
    gate = x @ params["wi_0"]["kernel"]
    gate = 0.5 * gate * (1 + np.tanh(math.sqrt(2 / math.pi) * (gate + 0.044715 * gate**3)))
    return (gate * (x @ params["wi_1"]["kernel"])) @ params["wo"]["kernel"]


def log_probs(config, source, output):
    """Row i is the distribution of the token after `output[:i]`."""
    params = random_params(config)
    encoder, decoder = params["encoder"], params["decoder"]
    embedding = params["token_embedder"]["embedding"].astype("float64")
    x = embedding[list(source)]
    bias = encoder["relpos_bias"]["rel_embedding"][:, _buckets(len(x), True)]
    for index in range(config.num_encoder_layers):
        layer = encoder[f"layers_{index}"]
        y = _norm(x, layer["pre_attention_layer_norm"])
        x = x + _attention(config, layer["attention"], y, y, bias)
        x = x + _mlp(layer, x)
    encoded, x = _norm(x, encoder["encoder_norm"]), embedding[[0, *output]]
    bias = decoder["relpos_bias"]["rel_embedding"][:, _buckets(len(x), False)]
    bias = np.where(np.tri(len(x)), bias, -np.inf)
    for index in range(config.num_decoder_layers):
        layer = decoder[f"layers_{index}"]
        y = _norm(x, layer["pre_self_attention_layer_norm"])
        x = x + _attention(config, layer["self_attention"], y, y, bias)
        y = _norm(x, layer["pre_cross_attention_layer_norm"])
        x = x + _attention(config, layer["encoder_decoder_attention"], y, encoded)
        x = x + _mlp(layer, x)
    logits = _norm(x, decoder["decoder_norm"]) @ decoder["logits_dense"]["kernel"]
    return scipy.special.log_softmax(logits, axis=-1)


def token_log_probs(config, source, prompt, tokens):
    rows = log_probs(config, source, [*prompt, *tokens])[len(prompt) :]
    return rows[np.arange(len(tokens)), list(tokens)]


def penalty(length, alpha=0.6):
    return ((5 + length) / 6) ** alpha


def greedy(config, source, prompt, max_new_tokens, num_ids=None):
    """With `num_ids`, it picks as a `Predictor` does: among so many ids, and never the unknown."""
    tokens = []
    while len(tokens) < max_new_tokens and EOS not in tokens:
        row = log_probs(config, source, [*prompt, *tokens])[-1, :num_ids]
        if num_ids:
            row[UNKNOWN] = -np.inf
        tokens.append(int(row.argmax()))
    return tokens


def beam_search(config, source, prompt, max_new_tokens, num_beams, allowed=None):
    """Never stops early. Returns the finished and the live, as (score, new tokens), best first."""
    live, finished = [(0.0, [])], []
    for _ in range(max_new_tokens):
        candidates = []
        for score, tokens in live:
            row = log_probs(config, source, [*prompt, *tokens])[-1]
            ids = range(len(row)) if allowed is None else allowed(tokens)
            candidates += [(score + row[token], [*tokens, token]) for token in ids]
        candidates = sorted(candidates, reverse=True)[: 2 * num_beams]
        live = [each for each in candidates if each[1][-1] != EOS][:num_beams]
        finished += [(s / penalty(len(prompt) + len(t)), t) for s, t in candidates if t[-1] == EOS]
    return sorted(finished, reverse=True)[:num_beams], live
