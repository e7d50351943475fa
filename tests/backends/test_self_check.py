"""Kernels are used only after they have agreed with XLA on this machine."""

import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

from t5x_lite import backends
from t5x_lite.backends import self_check
from t5x_lite.backends.accelerator import GpuBackend
from t5x_lite.backends.cpu import CpuBackend, building, library, processor
from t5x_lite.backends.xla import XlaBackend
from tests.backends.conftest import needs_triton


@pytest.fixture
def checks(tmp_path, monkeypatch):
    """Empties the verdicts, makes each call like a new process's, and lists the checks that run."""
    ran, compare = [], self_check.compare_with_xla
    monkeypatch.setattr(self_check, "verdicts_folder", lambda: tmp_path / "checked")
    monkeypatch.setattr(self_check, "problem_of", self_check.problem_of.__wrapped__)
    monkeypatch.setattr(self_check, "compare_with_xla", lambda b: ran.append(b) or compare(b))
    return ran


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_every_instruction_set_passes(instructions, precision):
    backend = CpuBackend("cpu", precision, instructions=instructions)
    assert self_check.compare_with_xla(backend) is None


def test_the_check_runs_once_for_each_machine_and_precision(kernels, checks, monkeypatch):
    assert all(type(backends.for_prediction("int8")) is CpuBackend for _ in range(2))
    assert len(checks) == 1
    (verdict,) = self_check.verdicts_folder().iterdir()
    verdict.write_text('{"prob')
    backends.for_prediction("int8")
    backends.for_prediction("float32")
    monkeypatch.setattr(processor, "name", lambda: "Another, with the same home folder")
    backends.for_prediction("int8")
    assert len(checks) == 4


def test_a_cache_that_cannot_be_written_costs_only_time(kernels, checks):
    self_check.verdicts_folder().write_text("A file is in the way.")
    assert type(backends.for_prediction("int8")) is CpuBackend


@pytest.mark.parametrize("handler", sorted(set(library.HANDLERS) - {"empty_entries"}))
def test_one_wrong_row_of_any_kernel_is_found(kernels, checks, handler, monkeypatch, caplog):
    call = CpuBackend._call

    def spoilt(self, name, *arguments, **options):
        results = call(self, name, *arguments, **options)
        if name != handler:
            return results
        return jax.tree.map(lambda x: x.at[(0,) * min(x.ndim - 1, 2)].set(0), results)

    monkeypatch.setattr(CpuBackend, "_call", spoilt)
    assert type(backends.for_prediction("int8")) is XlaBackend
    assert "failed their check" in caplog.text and "differs from XLA's" in caplog.text


WITH_OTHER_SOURCES = """
import pathlib, sys
from t5x_lite import cli
from t5x_lite.backends.cpu import building
building.SOURCES, building.FLAGS = pathlib.Path(sys.argv[1]), (*building.FLAGS, "-O0")
cli.main(["info"])
"""


def test_a_kernel_that_is_wrong_on_purpose_is_left_for_xla(kernels, tmp_path):
    sources = shutil.copytree(building.SOURCES, tmp_path / "sources")
    layers = (sources / "layers.h").read_text()
    (sources / "layers.h").write_text(layers.replace("-1.59576912f", "-1.6f"))
    command = [sys.executable, "-c", WITH_OTHER_SOURCES, sources]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert f"The {kernels} kernels failed their check" in done.stderr
    assert "gated project differs" in done.stderr
    assert ["back", "end", "XLA"] in map(str.split, done.stdout.splitlines())


@pytest.fixture
def interpreted_gpu(monkeypatch):
    def unchecked(_, precision, *__):
        return backends.Choice(GpuBackend("gpu", precision, pallas="interpreted"), "it is known")

    monkeypatch.setattr(backends, "_unchecked", unchecked)


@needs_triton
@pytest.mark.usefixtures("masked_loads", "interpreted_gpu")
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16", "int8"])
def test_the_gpu_kernels_pass(checks, precision):
    assert backends.for_prediction(precision).pallas and len(checks) == 1


@needs_triton
@pytest.mark.usefixtures("masked_loads", "interpreted_gpu")
@pytest.mark.parametrize("kernel", ["fused_attention.attend", "fused_projection.project"])
def test_a_gpu_kernel_that_does_not_compile_is_left_for_xla(checks, kernel, monkeypatch, caplog):
    def refuse(*_):
        raise NotImplementedError("No such instruction.\nA long trace.")

    monkeypatch.setattr(f"t5x_lite.backends.{kernel}", refuse)
    assert [backends.for_prediction("bfloat16").pallas for _ in range(2)] == [None, None]
    assert len(checks) == 1 and caplog.text.count("No such instruction. Please report") == 2


@needs_triton
@pytest.mark.usefixtures("interpreted_gpu")
def test_a_gpu_kernel_that_ignores_the_mask_is_left_for_xla(checks, monkeypatch):
    from t5x_lite.backends.fused_attention import attend

    def unmasked(queries, keys, values, bias, *rest):
        return attend(queries, keys, values, bias.clip(min=np.float32(-1)), *rest)

    monkeypatch.setattr("t5x_lite.backends.fused_attention.attend", unmasked)
    backend, reason = backends.choose("bfloat16")
    assert backend.pallas is None and "attend differs" in reason


def test_running_out_of_memory_is_no_verdict(kernels, checks, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory.")

    monkeypatch.setattr(CpuBackend, "normalise", exhausted)
    with pytest.raises(jax.errors.JaxRuntimeError):
        backends.for_prediction("int8")
    assert not self_check.verdicts_folder().exists()
