"""`t5x-lite info`."""

import argparse
import contextlib
import os
import platform
from importlib import metadata

from t5x_lite.cli import option_flags

SUMMARY = "Show the versions, the device and the back end, for a bug report."
USAGE = ""

_PACKAGES = (
    *("jax", "jaxlib", "jax-cuda12-plugin", "jax-cuda13-plugin", "libtpu", "flax", "numpy"),
    *("llguidance", "sentencepiece", "tokenizers", "huggingface_hub", "protobuf"),
)
# Only these are shown, since other variables may hold secrets.
_VARIABLES = (
    *("T5X_LITE_CPU_KERNELS", "T5X_LITE_GPU_KERNELS", "T5X_LITE_COMPILATION_CACHE"),
    *("JAX_PLATFORMS", "XLA_FLAGS", "CUDA_VISIBLE_DEVICES"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    option_flags.add_flags(
        parser.add_argument_group("model"), [option_flags.ENGINE_OPTIONS["precision"]]
    )


def run(args: argparse.Namespace) -> None:
    import t5x_lite
    from t5x_lite import backends
    from t5x_lite.backends import report
    from t5x_lite.base.tuning import CACHE_SHARE_OF_MEMORY
    from t5x_lite.text.options import EngineOptions

    precision = EngineOptions(**option_flags.given(args, ["precision"])).precision
    choice = backends.choose(precision)
    settings = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    lines = {
        "t5x_lite": t5x_lite.__version__,
        "python": platform.python_version(),
        "packages": ", ".join(_installed_versions()),
        "system": platform.platform(),
        "precision": precision,
        **report.describe(choice),
        "memory": f"{choice.backend.memory_bytes() / 1e9:.1f} GB; the attention caches get "
        f"{CACHE_SHARE_OF_MEMORY:.0%} of what the weights leave",
        "environment": " ".join(settings) or "nothing set",
    }
    for heading, text in lines.items():
        print(f"{heading:<17} {text}")


def _installed_versions() -> list[str]:
    versions = []
    for name in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError):
            versions.append(f"{name} {metadata.version(name)}")
    return versions
