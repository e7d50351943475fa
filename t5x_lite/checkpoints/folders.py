"""Finds checkpoints in folders, and reads their JSON files."""

import json
import os
import re
from pathlib import Path
from typing import Any

from t5x_lite.base.errors import CheckpointError

# Every writer, ours or T5X's, works under a longer name and renames when it has finished.
_FINISHED = re.compile(r"checkpoint_([0-9]+)")


def step_in_name(path: Path) -> int | None:
    match = _FINISHED.fullmatch(path.name)
    return int(match[1]) if match else None


def checkpoints_by_step(model_dir: Path) -> dict[int, Path]:
    found = ((step_in_name(path), path) for path in model_dir.glob("checkpoint_*"))
    return dict(sorted((step, path) for step, path in found if step is not None))


def list_checkpoints(model_dir: str | os.PathLike[str]) -> list[Path]:
    """The finished checkpoints in a model directory, by step; none if it does not exist."""
    return list(checkpoints_by_step(Path(model_dir).expanduser()).values())


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise CheckpointError(f"{path} cannot be read ({error.strerror}).") from None
    except ValueError as error:
        raise CheckpointError(
            f"{path} is not valid JSON ({error}). Correct it, or download or copy it again."
        ) from None
    if not isinstance(content, dict):
        raise damaged(path, "it is not a JSON object")
    return content


def read_optional_json(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def damaged(what: object, reason: str) -> CheckpointError:
    return CheckpointError(f"{what} is damaged ({reason}). Download or copy it again.")


def name_some(names: list[str]) -> str:
    """Lists the first few names, for an error message."""
    return ", ".join(names[:3]) + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
