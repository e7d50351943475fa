import jax
import pytest


def compile_quickly():
    """Optimising a tiny model's training step takes far longer than running it."""
    before = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", True)
    yield
    jax.config.update("jax_disable_most_optimizations", before)


quick_compilation = pytest.fixture(scope="package", autouse=True)(compile_quickly)
