"""Aliases that every other module shares."""

from collections.abc import Mapping
from typing import Any

Params = Mapping[str, Any]
Batch = Mapping[str, Any]
PyTree = Any
