"""Describes the devices and the chosen back end, for `t5x-lite info`."""

import collections

import jax

from t5x_lite import backends
from t5x_lite.backends.cpu import CpuBackend, library, processor


def describe(choice: backends.Choice) -> dict[str, str]:
    """Returns a line of text for each heading."""
    backend = choice.backend
    kinds = collections.Counter(device.device_kind for device in jax.local_devices())
    threads = f"{processor.usable_cores()} usable cores"
    if isinstance(backend, CpuBackend):
        threads = f"{library.load(backend.instructions).threads()} for the kernels, of {threads}"
    return {
        "processor": processor.name(),
        "instruction sets": ", ".join(processor.instruction_sets()) or "none that have kernels",
        "devices": ", ".join(f"{count} x {kind}" for kind, count in kinds.items()),
        "back end": f"{backend.kernels.name} kernels" if backend.kernels else "XLA",
        "why": choice.reason,
        "threads": threads,
    }
