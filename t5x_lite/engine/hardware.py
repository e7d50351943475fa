"""Settings that follow from the devices at hand."""

import dataclasses

import jax
import jax.numpy as jnp
import psutil
from jax.sharding import Mesh

from t5x_lite.backends import cpu as kernels
from t5x_lite.backends import meshes
from t5x_lite.engine.limits import ACCELERATOR, CPU, Limits
from t5x_lite.network import T5Config
from t5x_lite.network.shapes import check_partitions

# The cache is briefly held twice while it moves to another shape.
_CACHE_SHARE_OF_MEMORY = 0.2


def config_for(config: T5Config, precision: str) -> T5Config:
    """Reduced weights bring a bfloat16 cache, unless XLA on a CPU would only widen it again."""
    reduced = precision != "float32" and (
        jax.default_backend() != "cpu" or kernels.take_attention(config.head_dim)
    )
    return dataclasses.replace(config, dtype="bfloat16" if reduced else "float32", remat=False)


def local_mesh(config: T5Config, num_partitions: int | None) -> Mesh | None:
    """Each process schedules its own requests, so it uses only its own devices."""
    if num_partitions is None:
        return None
    mesh = meshes.make_mesh(num_partitions, jax.local_devices())
    check_partitions(config, num_partitions)
    return mesh if mesh.size > 1 else None


def tuned(limits: Limits, config: T5Config) -> Limits:
    device = jax.local_devices()[0]
    memory = (device.memory_stats() or {}).get("bytes_limit") or psutil.virtual_memory().total
    entry_size = 2 * config.num_decoder_layers * config.num_heads * config.head_dim
    entry_bytes = entry_size * jnp.dtype(config.dtype).itemsize
    return dataclasses.replace(
        limits,
        max_entries=int(memory * _CACHE_SHARE_OF_MEMORY) // entry_bytes,
        tuning=CPU if device.platform == "cpu" else ACCELERATOR,
    )
