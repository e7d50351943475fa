import os
import shutil

import jax
import pytest

from t5x_lite.backends.cpu import library, processor


@pytest.fixture
def kernels():
    """The instruction set that prediction uses."""
    compiler = shutil.which("g++") or shutil.which("clang++")
    wanted = jax.default_backend() == "cpu" and os.getenv(library.ENVIRONMENT_VARIABLE) != "off"
    if not (wanted and compiler and processor.instruction_sets()):
        pytest.skip("The kernels need Linux, AVX2 or NEON, and a compiler.")
    assert library.chosen()
    return library.chosen()


@pytest.fixture(params=processor.instruction_sets())
def instructions(request, kernels):
    """Each that the processor has."""
    return request.param
