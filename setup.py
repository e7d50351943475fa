"""Maps the top-level configs/ folder into the package; the metadata is in pyproject.toml."""

from setuptools import find_packages, setup

config_packages = [f"t5x_lite.{name}" for name in find_packages(include=["configs", "configs.*"])]

setup(
    packages=find_packages(include=["t5x_lite", "t5x_lite.*"]) + config_packages,
    package_dir={"t5x_lite": "t5x_lite", "t5x_lite.configs": "configs"},
    package_data={"": ["*.gin", "*.h", "*.cc", "py.typed"]},
)
