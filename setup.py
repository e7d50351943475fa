"""Adds the top-level configs/ folder and the CPU kernels; the metadata is in pyproject.toml."""

import logging
import os
import runpy
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import find_packages, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

KERNELS = Path("t5x_lite/backends/cpu")
building = runpy.run_path(str(KERNELS / "building.py"))
instruction_sets = [] if os.getenv("T5X_LITE_CPU_KERNELS") == "off" else building["buildable"]()


class BuildWithKernels(build_py):
    """A kernel library that is not built here is built at its first use."""

    def run(self) -> None:
        super().run()
        shutil.rmtree(self.kernels_folder, ignore_errors=True)
        if not self.editable_mode:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                list(threads.map(self.build_kernels, instruction_sets))

    @property
    def kernels_folder(self) -> Path:
        return Path(self.build_lib, KERNELS, "built")

    def build_kernels(self, instructions: str) -> None:
        try:
            _, problem = building["build"](instructions, self.kernels_folder)
        except (OSError, subprocess.CalledProcessError) as error:
            problem = building["cause"](error)
        if problem:
            logging.warning("The %s kernels: %s", instructions, problem)


class PlatformWheel(bdist_wheel):
    """The kernels depend on the platform, and not on the version of Python."""

    def get_tag(self) -> tuple[str, str, str]:
        platform = self.plat_name.replace("-", "_").replace(".", "_")
        return ("py3", "none", platform) if instruction_sets else super().get_tag()


config_packages = [f"t5x_lite.{name}" for name in find_packages(include=["configs", "configs.*"])]

setup(
    packages=find_packages(include=["t5x_lite", "t5x_lite.*"]) + config_packages,
    package_dir={"t5x_lite": "t5x_lite", "t5x_lite.configs": "configs"},
    package_data={"": ["*.gin", "*.h", "*.cc", "py.typed"]},
    cmdclass={"build_py": BuildWithKernels, "bdist_wheel": PlatformWheel},
)
