"""Turns on JAX's persistent compilation cache, unless the user has set it up or turned it off."""

import logging
import os
from pathlib import Path

import jax
import platformdirs
from jax.experimental.compilation_cache import compilation_cache

from t5x_lite.backends.cache_upkeep import tidy
from t5x_lite.base.errors import FileError

ENVIRONMENT_VARIABLE = "T5X_LITE_COMPILATION_CACHE"
_FOLDER = "jax_compilation_cache_dir"
_MIN_SECONDS = "jax_persistent_cache_min_compile_time_secs"
_JAX_MIN_SECONDS = 1.0

_logger = logging.getLogger(__name__)
_our_folder: str | None = None


def configure(setting: bool | str | os.PathLike[str]) -> None:
    """Points JAX's compilation cache at a folder, or turns it off.

    `setting` is a folder, False, or True for the environment's choice or the default folder.
    JAX has one cache for the whole process, so the last call decides.
    """
    global _our_folder
    values = jax.config.values
    if values[_FOLDER] != _our_folder or not values["jax_enable_compilation_cache"]:
        return
    folder = _usable_folder(setting)
    if folder == _our_folder:
        return
    if folder is not None:
        tidy(Path(folder))
    jax.config.update(_FOLDER, folder)
    _our_folder = folder
    compilation_cache.reset_cache()
    if values[_MIN_SECONDS] == _JAX_MIN_SECONDS and _MIN_SECONDS.upper() not in os.environ:
        # Our small programs add up to more start-up time than loading them does.
        jax.config.update(_MIN_SECONDS, 0.05)


def _usable_folder(setting: bool | str | os.PathLike[str]) -> str | None:
    if setting is True:
        setting = os.environ.get(ENVIRONMENT_VARIABLE) or True
    if not setting or setting == "off":
        return None
    default = platformdirs.user_cache_path("t5x_lite") / "compiled"
    folder = default if setting is True else Path(setting).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not os.access(folder, os.W_OK):
            raise PermissionError("it is read-only")
    except OSError as error:
        problem = f"The compilation cache {folder} cannot be used ({error})."
        if setting is not True:
            raise FileError(f"{problem} Choose another folder, or turn it off.") from None
        _logger.warning("%s Set %s to another folder.", problem, ENVIRONMENT_VARIABLE)
        return None
    return str(folder)
