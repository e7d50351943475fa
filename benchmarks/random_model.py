"""Random weights in the shapes of published models: `python -m benchmarks.random_model NAME DIR`.

transformers writes the folder, so every tool loads it as it would the real one.
"""

import sys
from pathlib import Path
from typing import Any

Settings = dict[str, Any]


def _flan(width: int, heads: int, layers: int, mlp: int) -> Settings:
    return {
        "model_type": "t5",
        "vocab_size": 32128,
        "d_model": width,
        "num_heads": heads,
        "num_layers": layers,
        "d_ff": mlp,
        "feed_forward_proj": "gated-gelu",
        "tie_word_embeddings": False,
        **_ids(start=0, end=1, padding=0),
    }


def _translator(width: int, heads: int, layers: int, **more: Any) -> Settings:
    sizes = {"attention_heads": heads, "layers": layers, "ffn_dim": 4 * width}
    stacks = {f"{stack}_{key}": n for stack in ("encoder", "decoder") for key, n in sizes.items()}
    return {"d_model": width, "scale_embedding": True, **stacks, **more}


def _ids(start: int, end: int, padding: int) -> Settings:
    return {"decoder_start_token_id": start, "eos_token_id": end, "pad_token_id": padding}


# Each is the content of a config.json.
SHAPES = {
    "tiny": _flan(64, 2, 2, 128),
    "small": _flan(512, 6, 8, 1024),
    "base": _flan(768, 12, 12, 2048),
    "large": _flan(1024, 16, 24, 2816),
    "xl": _flan(2048, 32, 24, 5120),
    "bart-large": _translator(
        *(1024, 16, 12),
        model_type="bart",
        vocab_size=50265,
        scale_embedding=False,
        forced_eos_token_id=None,
        **_ids(start=2, end=2, padding=1),
    ),
    "opus-mt": _translator(
        *(512, 8, 6),
        model_type="marian",
        vocab_size=58101,
        activation_function="swish",
        max_position_embeddings=512,
        forced_eos_token_id=None,
        **_ids(start=58100, end=0, padding=58100),
    ),
    "nllb-600m": _translator(
        *(1024, 16, 12),
        model_type="m2m_100",
        vocab_size=256206,
        activation_function="relu",
        max_position_embeddings=1024,
        **_ids(start=2, end=2, padding=1),
    ),
}


def write_random_model(settings: Settings, folder: Path) -> None:
    """Writes the weights, and a tokeniser of numbers, which CTranslate2's converter needs."""
    import tokenizers
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    names = {settings["eos_token_id"]: "</s>", settings["pad_token_id"]: "<pad>", 3: "<unk>"}
    ids = {names.get(token, str(token)): token for token in range(settings["vocab_size"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, unk_token="<unk>"))
    roles = {"bos_token": "</s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, **roles).save_pretrained(folder)


if __name__ == "__main__":
    write_random_model(SHAPES[sys.argv[1]], Path(sys.argv[2]))
