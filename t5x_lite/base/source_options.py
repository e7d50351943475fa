"""The options that pick a model out of its source."""

import dataclasses
import os
from pathlib import PurePath
from typing import Any

from t5x_lite.base.errors import InputError
from t5x_lite.base.options import Kind, Options, option


def _check_revision(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise InputError(f"{name} is {value!r}; give a branch, a tag or a commit.")
    return value


def _check_subfolder(name: str, value: Any) -> str:
    """Returns it as the hub spells it."""
    path = PurePath(value) if isinstance(value, str | os.PathLike) else None
    if path is None or path.anchor or ".." in path.parts:
        raise InputError(f"{name} is {value!r}; give a relative path inside the model's folder.")
    return "/".join(path.parts)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceOptions(Options):
    revision: str | None = option(
        None, Kind(_check_revision, str, "NAME"), "A branch, tag or commit of a hub model."
    )
    subfolder: str | None = option(
        None, Kind(_check_subfolder, str, "FOLDER"), "The folder inside the source with the model."
    )
