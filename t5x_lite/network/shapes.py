"""The parameter tree of a config: each array's path, logical axes and shape."""

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import named
from t5x_lite.network.config import T5Config

Path = tuple[str, ...]

_BLOCKS = {
    "encoder": {"attention": "pre_attention_layer_norm"},
    "decoder": {
        "self_attention": "pre_self_attention_layer_norm",
        "encoder_decoder_attention": "pre_cross_attention_layer_norm",
    },
}


def param_axes(config: T5Config) -> dict[Path, tuple[str, ...]]:
    """T5X's logical axis names for each parameter, by its path in the tree."""
    axes: dict[Path, tuple[str, ...]] = {("token_embedder", "embedding"): ("vocab", "embed")}
    depths = {"encoder": config.num_encoder_layers, "decoder": config.num_decoder_layers}
    for stack, depth in depths.items():
        axes[stack, "relpos_bias", "rel_embedding"] = ("heads", "relpos_buckets")
        axes[stack, f"{stack}_norm", "scale"] = ("embed",)
        for index in range(depth):
            layer = (stack, f"layers_{index}")
            for block, norm in _BLOCKS[stack].items():
                axes[*layer, norm, "scale"] = ("embed",)
                for name in ("query", "key", "value"):
                    axes[*layer, block, name, "kernel"] = ("embed", "joined_kv")
                axes[*layer, block, "out", "kernel"] = ("joined_kv", "embed")
            axes[*layer, "pre_mlp_layer_norm", "scale"] = ("embed",)
            for name in config.mlp_input_names:
                axes[*layer, "mlp", name, "kernel"] = ("embed", "mlp")
            axes[*layer, "mlp", "wo", "kernel"] = ("mlp", "embed")
    if not config.logits_via_embedding:
        axes["decoder", "logits_dense", "kernel"] = ("embed", "vocab")
    return axes


def param_shapes(config: T5Config) -> dict[Path, tuple[int, ...]]:
    sizes = {
        "vocab": config.vocab_size,
        "embed": config.emb_dim,
        "heads": config.num_heads,
        "joined_kv": config.num_heads * config.head_dim,
        "mlp": config.mlp_dim,
        "relpos_buckets": config.relative_attention_num_buckets,
    }
    return {path: tuple(sizes[axis] for axis in axes) for path, axes in param_axes(config).items()}


def check_partitions(config: T5Config, num_partitions: int) -> None:
    for name in ("num_heads", "mlp_dim", "vocab_size"):
        if getattr(config, name) % num_partitions:
            raise InputError(
                f"{named('num_partitions')} is {num_partitions}, which does not divide the "
                f"model's {name} ({getattr(config, name)}). Choose a number that does."
            )
