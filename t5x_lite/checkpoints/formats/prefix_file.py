"""The file in which an exported folder keeps its model's prefix. transformers has no such field."""

from pathlib import Path

from t5x_lite.checkpoints.folders import damaged, read_optional_json, write_json

FILE = "t5x_lite.json"


def read(folder: Path, default: str = "") -> str:
    prefix = read_optional_json(folder / FILE).get("prefix", default)
    if not isinstance(prefix, str):
        raise damaged(folder / FILE, "its prefix is not a string")
    return prefix


def write(prefix: str, folder: Path) -> None:
    write_json(folder / FILE, {"prefix": prefix})
