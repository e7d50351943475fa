"""The least arithmetic and memory traffic that a job needs, from the network's sizes alone."""

import collections
import math
from collections.abc import Sequence
from typing import Any

from benchmarks.protocol import Job
from t5x_lite.network.config import ModelConfig

WIDTHS = {"float32": 4, "bfloat16": 2, "int8": 1}

# "flops", and "values": how many weights and cached numbers are read.
Phase = dict[str, int]


def job_cost(config: ModelConfig, job: Job, new_tokens: Sequence[int]) -> dict[str, Phase]:
    """Counts the products of real tokens, with no padding, as if all inputs were one batch."""
    encoder_layers, decoder_layers = _layers(config, "encoder"), _layers(config, "decoder")
    inner = config.num_heads * config.head_dim
    keys_and_values = 2 * config.emb_dim * inner
    encoder = sum(encoder_layers)
    cross_keys = len(decoder_layers) * keys_and_values
    decoder = sum(decoder_layers) - cross_keys
    # Of the last layer, a prompt position needs only its key and value.
    prefill = decoder - decoder_layers[-1] + 2 * keys_and_values
    step = decoder + config.emb_dim * config.vocab_size
    # The keys and values of one position, in every layer: also one query's products with them.
    encoder_position = 2 * inner * len(encoder_layers)
    decoder_position = 2 * inner * len(decoder_layers)

    reading_products = step_products = cache_reads = 0
    prompts = job.prompts or [[]] * len(job.inputs)
    for tokens, prompt_tokens, new in zip(job.inputs, prompts, new_tokens, strict=True):
        source, prompt = len(tokens), len(prompt_tokens)
        reading_products += source * (encoder + cross_keys + source * encoder_position)
        reading_products += prompt * prefill
        reading_products += (prompt * source + prompt * (prompt + 1) // 2) * decoder_position
        shared = new * (source + prompt)
        own = new * (new + 1) // 2
        step_products += job.num_beams * (new * step + (shared + own) * decoder_position)
        cache_reads += (shared + job.num_beams * own) * decoder_position
    return {
        "encode and prefill": {
            "flops": 2 * reading_products,
            "values": encoder + cross_keys + (prefill if job.prompts else 0),
        },
        "steps": {"flops": 2 * step_products, "values": max(new_tokens) * step + cache_reads},
    }


def _layers(config: ModelConfig, stack: str) -> list[int]:
    """How many weights the products of each layer have."""
    sizes: collections.Counter[str] = collections.Counter()
    for each in config.parameters():
        if each.path[0] == stack and each.path[-1] == "kernel" and "vocab" not in each.axes:
            sizes[each.path[1]] += math.prod(each.shape)
    return list(sizes.values())


def floor(cost: dict[str, Phase], precision: str, ceilings: dict[str, Any]) -> float:
    """The seconds that the machine's bandwidth and its rate of products allow."""
    bandwidth, rate = ceilings["bytes_per_second"], ceilings["flops_per_second"][precision]
    return sum(
        max(phase["values"] * WIDTHS[precision] / bandwidth, phase["flops"] / rate)
        for phase in cost.values()
    )
