"""What the sdist and the wheel hold. `scripts/check-install` installs and runs them."""

import email
import os
import re
import shutil
import subprocess
import sys
import tarfile
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import t5x_lite
from t5x_lite.backends.cpu import building, processor

ROOT = Path(__file__).parents[1]
FOLDERS = ("t5x_lite", "configs", ".ci", "benchmarks", "docs", "notebooks", "scripts", "tests")
FILES = ("CHANGELOG.md", "LICENSE", "MANIFEST.in", "README.md", "pyproject.toml", "setup.py")
WANTED = shutil.which("g++") and os.getenv("T5X_LITE_CPU_KERNELS") != "off"
COMPILED = building.buildable() if WANTED else []
# From Colab's images of 2026: github.com/googlecolab/backend-info.
COLAB = {
    "flax": "0.11.2",
    "gin-config": "0.5.0",
    "huggingface-hub": "1.27.0",
    "ipywidgets": "7.7.1",
    "jax": "0.7.2",
    "jsonschema": "4.26.0",
    "matplotlib": "3.10.0",
    "numpy": "2.1.3",
    "optax": "0.2.7",
    "orbax-checkpoint": "0.11.33",
    "platformdirs": "4.9.2",
    "protobuf": "5.29.6",
    "psutil": "5.9.5",
    "referencing": "0.37.0",
    "regex": "2025.11.3",
    "safetensors": "0.7.0",
    "sentencepiece": "0.2.1",
    "tensorboard": "2.19.0",
    "tensorstore": "0.1.81",
    "tokenizers": "0.22.2",
    "tqdm": "4.67.3",
    "webencodings": "0.6.1",
}


def files_under(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the project, since what an earlier build left in the checkout can hide a gap."""
    folder = tmp_path_factory.mktemp("source")
    leftovers = shutil.ignore_patterns("__pycache__", ".ipynb_checkpoints", ".DS_Store")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, folder / name, ignore=leftovers)
    for name in FILES:
        shutil.copy(ROOT / name, folder)
    return folder


@pytest.fixture(scope="module")
def dist(source, tmp_path_factory):
    """The sdist, and the wheel that is built from it."""
    folder = tmp_path_factory.mktemp("dist")
    command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, source]
    run = subprocess.run(command, capture_output=True, text=True, cwd=folder)
    assert run.returncode == 0, run.stdout + run.stderr
    assert " kernels: " not in run.stdout + run.stderr or not COMPILED, run.stdout + run.stderr
    return folder


@pytest.fixture(scope="module")
def wheel(dist):
    with zipfile.ZipFile(
        next(dist.glob(f"*-py3-none-{'linux_*' if COMPILED else '*'}.whl"))
    ) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def test_the_wheel_has_the_package_and_the_configs_and_nothing_else(source, wheel):
    expected = {f"t5x_lite/{name}" for name in files_under(source / "t5x_lite")}
    expected |= {f"t5x_lite/configs/{name}" for name in files_under(source / "configs")}
    assert {Path(name).suffix for name in expected} >= {".py", ".gin", ".cc", ".h", ".typed"}
    assert {name for name in wheel if not re.search(r"\.dist-info/|\.so$", name)} == expected


def test_the_wheel_has_every_kernel_library_and_needs_no_compiler(wheel, tmp_path):
    if not (COMPILED and processor.instruction_sets()):
        pytest.skip("The kernels need Linux, AVX2 or NEON, and a compiler.")
    shipped = [Path(name).name.partition("-")[0] for name in wheel if name.endswith(".so")]
    assert sorted(shipped) == sorted(COMPILED)
    for name, content in wheel.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    code = "from t5x_lite.backends.cpu import library; print(library.chosen())"
    bare = {"PATH": "", "XDG_CACHE_HOME": str(tmp_path)}
    chosen = subprocess.check_output(
        [sys.executable, "-c", code], cwd=tmp_path, env=bare, text=True
    )
    assert chosen.strip() == processor.instruction_sets()[0]


def test_the_wheel_declares_its_licence_command_and_extras(wheel):
    info = f"t5x_lite-{t5x_lite.__version__}.dist-info"
    metadata = email.message_from_bytes(wheel[f"{info}/METADATA"])
    assert metadata["License-Expression"] == "Apache-2.0"
    assert wheel[f"{info}/licenses/LICENSE"] == (ROOT / "LICENSE").read_bytes()
    assert b"t5x-lite = t5x_lite.cli:main" in wheel[f"{info}/entry_points.txt"]
    extras = set(metadata.get_all("Provides-Extra"))
    assert extras >= {"cuda", "cuda12", "notebooks", "seqio", "tpu"}


def test_every_range_admits_colabs_release(wheel):
    text = wheel[f"t5x_lite-{t5x_lite.__version__}.dist-info/METADATA"]
    for requirement in map(Requirement, email.message_from_bytes(text).get_all("Requires-Dist")):
        if version := COLAB.get(canonicalize_name(requirement.name)):
            assert version in requirement.specifier, requirement


def test_the_sdist_has_the_whole_project(source, dist):
    with tarfile.open(next(dist.glob("*.tar.gz"))) as archive:
        held = {name.partition("/")[2] for name in archive.getnames()}
    expected = {f"{folder}/{name}" for folder in FOLDERS for name in files_under(source / folder)}
    assert (expected | set(FILES)) - held == set()
