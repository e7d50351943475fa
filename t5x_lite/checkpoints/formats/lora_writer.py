"""Converts one of our adapters to PEFT's tensors and adapter_config.json."""

from typing import Any

import numpy as np

from t5x_lite.base.errors import CheckpointError
from t5x_lite.checkpoints.checkpoint import Checkpoint
from t5x_lite.checkpoints.formats import huggingface, huggingface_config
from t5x_lite.network.config import EMBEDDING_NAME, OUTPUT_NAME, Parameter, Settings, Ties

WEIGHTS_FILE = "adapter_model.safetensors"


def to_peft(checkpoint: Checkpoint) -> tuple[Settings, dict[str, np.ndarray]]:
    """Returns the content of adapter_config.json, and the tensors by name."""
    adapter = checkpoint.adapter
    if adapter is None:
        raise CheckpointError(
            f"{checkpoint.path} is not a checkpoint that was trained with LORA_RANK, so it has "
            "no adapter to export. Export the whole model instead."
        )
    lora, base = adapter.lora, adapter.base
    base_config = base.path / huggingface.CONFIG_FILE
    if base.is_merged or not base_config.is_file():
        raise CheckpointError(
            f"PEFT needs a whole Hugging Face model as the base, and {base.path} is not one. "
            "Export the merged model instead."
        )
    family, settings = huggingface_config.read_settings(base_config)
    _, output_scale = family.from_transformers(settings, Ties(inputs=True, outputs=False))
    tensors: dict[str, Any] = {}
    table_ranks: dict[str, int] = {}
    tied = all(each.name != OUTPUT_NAME for each in checkpoint.config.parameters())
    for matrix, (a, b) in adapter.factors.items():
        is_table = "vocab" in matrix.axes
        for module in _modules(matrix, tied=tied):
            if module.endswith("embed_tokens"):
                parts = {"lora_embedding_A": b.T, "lora_embedding_B": a.T}
            elif is_table:
                # Our own output matrix has T5's scaling folded in.
                scale = output_scale if matrix.name == OUTPUT_NAME else 1.0
                parts = {"lora_A.weight": a, "lora_B.weight": b / scale}
            else:
                parts = {"lora_A.weight": a, "lora_B.weight": b * (lora.rank / lora.alpha)}
            tensors |= {f"base_model.model.{module}.{part}": each for part, each in parts.items()}
            table_ranks |= {module: len(a)} if is_table else {}
    modules = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in tensors}
    config = {
        "peft_type": "LORA",
        "task_type": "SEQ_2_SEQ_LM",
        "base_model_name_or_path": base.hub_name or str(base.path.resolve()),
        "revision": base.path.name if base.hub_name else None,
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "rank_pattern": table_ranks,
        "alpha_pattern": table_ranks,
        "target_modules": sorted(modules),
        "inference_mode": True,
    }
    return config, {name: np.ascontiguousarray(each, np.float32) for name, each in tensors.items()}


def _modules(matrix: Parameter, *, tied: bool) -> list[str]:
    """The modules that use a matrix in transformers. PEFT adapts each one separately."""
    modules = [matrix.name.removesuffix(".weight")]
    if matrix.name.endswith(EMBEDDING_NAME):
        owner = matrix.name.removesuffix(EMBEDDING_NAME)
        modules = [f"{owner}{stack}.embed_tokens" for stack in ("encoder", "decoder")]
    if tied and matrix.path[0] == "token_embedder":
        modules.append(OUTPUT_NAME.removesuffix(".weight"))
    return modules
