"""Choosing, building and keeping the kernels."""

import os
import platform
import shutil
import subprocess
import sys

import platformdirs
import pytest

import t5x_lite
from t5x_lite import backends
from t5x_lite.backends.cpu import building, library, processor
from t5x_lite.backends.xla import XlaBackend


@pytest.fixture
def builds(kernels, tmp_path, monkeypatch):
    """An empty cache, and a compiler that only copies the real library. It lists its builds."""
    real, run, outputs = library.cached(kernels), building._run, []

    def compile_quickly(*command):
        if "-o" in command:
            outputs.append(shutil.copy(real, command[-1]))
        return run(command[0], "--version")

    monkeypatch.setattr(platformdirs, "user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setattr(building, "_run", compile_quickly)
    return outputs


def test_a_library_that_was_cut_short_is_built_again(kernels, builds):
    path = library.cached(kernels)
    whole = path.read_bytes()
    assert library.cached(kernels) == path and len(builds) == 1
    path.write_bytes(whole[: len(whole) // 2])
    assert library.cached(kernels).read_bytes() == whole and len(builds) == 2


def test_another_compiler_or_c_library_gets_its_own_build(kernels, builds, monkeypatch):
    paths, run = {library.cached(kernels)}, building._run
    monkeypatch.setattr(platform, "libc_ver", lambda: ("glibc", "1.0"))
    paths.add(library.cached(kernels))
    monkeypatch.setattr(building, "_run", lambda *args: run(*args) and run("echo", "version 99"))
    paths.add(library.cached(kernels))
    assert len(paths) == len(builds) == 3


def test_a_shipped_library_that_does_not_load_is_built_here(kernels, builds, tmp_path, monkeypatch):
    monkeypatch.setattr(library, "SHIPPED", tmp_path)
    name = f"{building.name_of(kernels)}-{building._digest(b'foreign')}.so"
    (tmp_path / name).write_bytes(b"foreign")
    assert building.find(kernels, tmp_path) and library.opened(kernels).panel_width()
    assert len(builds) == 1


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about GNU's libraries.")
def test_the_kernels_need_nothing_new_of_the_cpp_library(kernels):
    """An older one may have been loaded first, as under conda."""
    content = library.cached(kernels).read_bytes()
    assert b"GLIBC_" in content and b"GLIBCXX_" not in content


@pytest.mark.parametrize("instructions", processor.instruction_sets())
def test_the_environment_chooses_an_instruction_set(kernels, instructions, monkeypatch):
    monkeypatch.setenv(library.ENVIRONMENT_VARIABLE, instructions)
    assert backends.for_prediction("int8").instructions == instructions
    monkeypatch.setenv(library.ENVIRONMENT_VARIABLE, "sse2")
    with pytest.raises(t5x_lite.Error, match=f"T5X_LITE_CPU_KERNELS.*{instructions}"):
        backends.for_prediction("int8")


def test_with_no_compiler_xla_does_the_work(kernels, monkeypatch, caplog):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(library, "load", library.load.__wrapped__)
    monkeypatch.setattr(library, "_problem_loading", library._problem_loading.__wrapped__)
    assert type(backends.for_prediction("int8")) is XlaBackend
    assert "g++ or clang++" in caplog.text


def test_a_failed_build_is_reported_by_its_error():
    stderr = "In file included from a.cc:1:\nb.h:2: error: no such thing\n"
    error = subprocess.CalledProcessError(1, "g++", stderr=stderr)
    assert building.cause(error) == "b.h:2: error: no such thing"


@pytest.mark.parametrize(("performance_cores", "threads"), [("6", 6), ("", 10)])
def test_apple_silicon_gets_neon_on_its_performance_cores(monkeypatch, performance_cores, threads):
    settings = {"hw.perflevel0.physicalcpu": performance_cores, "machdep.cpu.brand_string": "M2"}
    monkeypatch.setattr(platform, "system", lambda: "Darwin")
    monkeypatch.setattr(platform, "machine", lambda: "arm64")
    monkeypatch.setattr(processor, "_sysctl", settings.get)
    monkeypatch.setattr(os, "cpu_count", lambda: 10)
    monkeypatch.delattr(os, "sched_getaffinity", raising=False)
    assert processor.instruction_sets() == building.buildable() == ["neon"]
    assert (processor.usable_cores(), processor.name()) == (threads, "M2")


@pytest.mark.slow
def test_the_kernels_compile_and_link_for_macos(tmp_path):
    pytest.importorskip("ziglang")
    zig = [sys.executable, "-m", "ziglang", "c++", "-target", "aarch64-macos", "-mcpu=apple_m1"]
    flags = [*building.FLAGS, "-Werror", "-shared", "-fPIC"]
    output = tmp_path / "kernels.so"
    subprocess.run([*zig, *flags, building.SOURCES / "handlers.cc", "-o", output], check=True)
    content = output.read_bytes()
    assert content.startswith(b"\xcf\xfa\xed\xfe")  # Mach-O
    assert all(f"_{name}\0".encode() in content for name in library.HANDLERS)


V1 = "cpu/cpu.cfs_"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/", {"cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"cpu.max": "max 100000\n"}, 8),
        ("0::/", {"cpu.max": "2000000 100000\n"}, 8),
        ("0::/pod/job", {"pod/cpu.max": "50000 100000", "pod/job/cpu.max": "max 100000"}, 1),
        ("3:cpuacct,cpu:/docker/a", {f"{V1}quota_us": "200\n", f"{V1}period_us": "100\n"}, 2),
        ("3:cpu,cpuacct:/", {f"{V1}quota_us": "-1\n", f"{V1}period_us": "100\n"}, 8),
    ],
)
def test_threads_are_counted_by_affinity_and_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(platform, "system", lambda: "Linux")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert processor.usable_cores(tmp_path) == cores
