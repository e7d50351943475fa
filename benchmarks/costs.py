"""The least arithmetic and memory traffic that a job needs, from the network's sizes alone."""

from collections.abc import Sequence
from typing import Any

from benchmarks.protocol import Job
from t5x_lite.network import T5Config

WIDTHS = {"float32": 4, "bfloat16": 2, "int8": 1}

# "flops", and "values": how many weights and cached numbers are read.
Phase = dict[str, int]


def job_cost(config: T5Config, job: Job, new_tokens: Sequence[int]) -> dict[str, Phase]:
    """Counts the products of real tokens, with no padding, as if all inputs were one batch."""
    inner = config.num_heads * config.head_dim
    projection = config.emb_dim * inner
    mlp = config.emb_dim * config.mlp_dim * (len(config.mlp_activations) + 1)
    encoder = config.num_encoder_layers * (4 * projection + mlp)
    cross_keys = config.num_decoder_layers * 2 * projection
    decoder = config.num_decoder_layers * (6 * projection + mlp)
    # Of the last layer, a prompt position needs only its key and value.
    prefill = decoder - 4 * projection - mlp
    step = decoder + config.emb_dim * config.vocab_size
    # The keys and values of one position, in every layer: also one query's products with them.
    encoder_position = 2 * inner * config.num_encoder_layers
    decoder_position = 2 * inner * config.num_decoder_layers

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


def floor(cost: dict[str, Phase], precision: str, ceilings: dict[str, Any]) -> tuple[float, str]:
    """The seconds that the ceilings allow, and the ceiling that accounts for most of them."""
    seconds = {"memory": 0.0, "arithmetic": 0.0}
    for phase in cost.values():
        memory = phase["values"] * WIDTHS[precision] / ceilings["bytes_per_second"]
        arithmetic = phase["flops"] / ceilings["flops_per_second"][precision]
        seconds["memory" if memory > arithmetic else "arithmetic"] += max(memory, arithmetic)
    return sum(seconds.values()), max(seconds, key=lambda name: seconds[name])
