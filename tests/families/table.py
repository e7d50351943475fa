"""One row for each kind of model that runs: a small random one, saved by transformers."""

import dataclasses
import functools
import tempfile
from pathlib import Path

import pytest

from tests import tokenisers

POSITIONS = 40
_ROOT = tempfile.TemporaryDirectory(prefix="families")
_BART_SIZES = {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 64,
    "max_position_embeddings": POSITIONS,
    "attention_dropout": 0.0,
}
_T5_SIZES = {"d_model": 32, "d_kv": 32, "num_heads": 2, "d_ff": 32, "num_layers": 1}


@dataclasses.dataclass(frozen=True)
class Row:
    """`start` and `forced` are tokens, and `languages` are our options that stand for them."""

    start: str
    forced: str | None = None
    config: dict = dataclasses.field(default_factory=dict)
    generation: dict = dataclasses.field(default_factory=dict)
    languages: dict = dataclasses.field(default_factory=dict)


def _languages(source, target):
    return {"source_language": source, "target_language": target}


_SCALED = {"scale_embedding": True}
_OPUS = _SCALED | {"activation_function": "swish"}
FAMILIES = {
    "bart": Row(
        "</s>", "<s>", {"decoder_layers": 2}, {"no_repeat_ngram_size": 3, "early_stopping": True}
    ),
    "mbart": Row("de_DE", None, _SCALED, languages=_languages("en_XX", "de_DE")),
    "mbart50": Row("</s>", "de_DE", _SCALED, languages=_languages("fr_XX", "de_DE")),
    "marian": Row("<pad>", None, _OPUS, {"renormalize_logits": True}),
    "marian-separate": Row("<pad>", None, {"share_encoder_decoder_embeddings": False}),
    "m2m_100": Row("</s>", "__de__", languages=_languages("en", "de")),
    "nllb": Row("</s>", "deu_Latn", languages=_languages("fra_Latn", "deu_Latn")),
    "pegasus": Row(
        "<pad>", None, _SCALED | {"activation_function": "relu"}, {"length_penalty": 0.8}
    ),
    "umt5": Row(
        "<pad>", None, {"tie_word_embeddings": False, "num_layers": 2, "num_decoder_layers": 2}
    ),
    "madlad": Row("<unk>", None, {"feed_forward_proj": "gated-gelu"}),
    "codet5": Row("<pad>"),
}


@dataclasses.dataclass(frozen=True)
class Saved:
    folder: Path
    peer: object
    tokenizer: object
    languages: dict
    first_ids: list
    """The decoder's start, and any forced token."""
    options: dict
    """What a `Predictor`'s methods need to frame a text as the tokeniser does."""


@functools.cache
def saved(name):
    import torch
    import transformers

    row, folder = FAMILIES[name], Path(_ROOT.name) / name
    tokenisers.write_tokeniser(name, folder)
    tokenizer = tokenisers.load(folder)
    if row.languages:
        tokenizer.src_lang, tokenizer.tgt_lang = row.languages.values()
    model_type = tokenisers.MODEL_TYPES[name]
    outputs = getattr(tokenizer, "target_encoder", None) or tokenizer.get_vocab()
    first_ids = [outputs[token] for token in (row.start, row.forced) if token]
    ids = {
        "decoder_start_token_id": first_ids[0],
        "pad_token_id": tokenizer.pad_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    sizes = dict(_T5_SIZES if "t5" in model_type else _BART_SIZES, vocab_size=len(tokenizer))
    if name == "marian-separate":
        sizes["decoder_vocab_size"] = len(outputs)
    if model_type == "marian":
        ids["forced_eos_token_id"] = tokenizer.eos_token_id
    config = transformers.AutoConfig.for_model(model_type, **sizes | ids | row.config)
    torch.manual_seed(0)
    peer = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    randomise(peer, tokenizer.eos_token_id)
    peer.generation_config.update(**row.generation)
    if row.forced and not row.languages:
        peer.generation_config.forced_bos_token_id = first_ids[1]
    if model_type == "marian":
        peer.generation_config.bad_words_ids = [[tokenizer.pad_token_id]]
    peer.generation_config.num_beams = 3
    peer.save_pretrained(folder)
    # These have codes, which transformers' tokenisers leave to the caller.
    no_code = {"target_language": ""} if model_type == "marian" or name == "madlad" else {}
    return Saved(folder, peer, tokenizer, row.languages, first_ids, row.languages or no_code)


def slow_except(*quick, among=FAMILIES):
    """The families as a test's parameters, of which a quick run takes only those named."""
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in among]


def randomise(peer, eos_id):
    """Biases start at zero, where a port that forgot them would pass."""
    import torch

    with torch.no_grad():
        for name, array in peer.named_parameters():
            if array.ndim == 1:
                array.normal_(float("norm" in name and name.endswith("weight")), 0.2)
            elif array.requires_grad:
                is_table = any(word in name for word in ("shared", "embed_", "lm_head"))
                array.normal_(0, 0.25 if is_table else array.shape[1] ** -0.5)
        if hasattr(peer, "final_logits_bias"):
            peer.final_logits_bias.normal_(0, 0.5)
            peer.final_logits_bias[0, eos_id] += 2
