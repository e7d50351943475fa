"""Fills a new or empty folder with all of its files, or with none."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path

from t5x_lite.base.errors import FileError

_SCRATCH = ".t5x-lite-partial-"


def check_unused(target: Path) -> None:
    """Refuses a folder that is not empty, but for lost+found and a killed export's scratch."""
    if target.exists() and (
        not target.is_dir()
        or any(not path.name.startswith((_SCRATCH, "lost+found")) for path in target.iterdir())
    ):
        raise FileError(f"{target} exists and is not an empty folder. Export to a new one.")


@contextlib.contextmanager
def filled_whole(target: Path, *, last: str) -> Iterator[Path]:
    """Yields a scratch folder, and then moves its files to `target`, with `last` at the end.

    A `target` that exists is kept, as it may be a mount point or a shell's current folder.
    """
    exists = target.exists()
    home = target if exists else target.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=home) as scratch:
        staged = Path(scratch) / "model"  # Unlike `scratch`, it has the usual permissions.
        staged.mkdir()
        yield staged
        check_unused(target)
        if not exists:
            staged.rename(target)
            return
        with contextlib.ExitStack() as undo:
            for path in sorted(staged.iterdir(), key=lambda path: path.name == last):
                undo.callback((target / path.name).unlink, missing_ok=True)
                path.rename(target / path.name)
            undo.pop_all()
