import os
import shutil

import jax
import pytest

from t5x_lite import backends
from t5x_lite.backends.cpu import CpuBackend, library, processor
from tests.backends import driver

BUILDS = driver.builds()
needs_triton = pytest.mark.skipif(not backends.has_triton(), reason="This JAX has no Triton.")


@pytest.fixture
def masked_loads():
    if not hasattr(pytest.importorskip("jax.experimental.pallas.triton"), "load"):
        pytest.skip("This JAX is too old.")


@pytest.fixture
def kernels():
    """The instruction set that prediction uses."""
    compiler = shutil.which("g++") or shutil.which("clang++")
    wanted = jax.default_backend() == "cpu" and os.getenv(library.ENVIRONMENT_VARIABLE) != "off"
    if not (wanted and compiler and processor.instruction_sets()):
        pytest.skip("The kernels need Linux or macOS, AVX2 or NEON, and a compiler.")
    assert library.chosen()
    return library.chosen()


@pytest.fixture(scope="session", params=[*processor.instruction_sets(), *BUILDS])
def variant(request, tmp_path_factory):
    """A name, and the driver that runs it unless the processor does."""
    build = BUILDS.get(request.param)
    if build is None:
        yield request.param, None
        return
    if not build.is_possible():
        pytest.skip("It needs Debian's g++, g++-aarch64-linux-gnu, qemu-user and libsimde-dev.")
    running = driver.Driver(build, tmp_path_factory.mktemp("driver"))
    with running.process:
        yield request.param, running
    assert running.process.returncode == 0


@pytest.fixture
def instructions(kernels, variant, monkeypatch):
    """Each instruction set, on the processor or emulated; and one under the sanitisers."""
    name, running = variant
    if running:
        monkeypatch.setattr(library, "load", lambda _: running)
        monkeypatch.setattr(CpuBackend, "_call", running.call)
    return name
