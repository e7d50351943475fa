"""Imports the packages of the `translate` extra when they are first needed."""

import importlib
from typing import Any

from t5x_lite.base.errors import MissingExtraError


def require(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'This format needs {error.name}. Install the extra: pip install "t5x-lite[translate]".'
        ) from None
