"""Remembers which files a commit of a hub repository has.

The hub's cache cannot tell a file that a model lacks from one whose download failed. These lists
can, with no request. They are kept in our own cache folder, as the hub's library owns its cache.
"""

import contextlib
import json
from pathlib import Path

import platformdirs


def read(repository: str, commit: str) -> set[str] | None:
    """Returns the commit's paths, or None if they were not recorded whole."""
    try:
        return set(json.loads(_path(repository, commit).read_bytes()))
    except (OSError, TypeError, ValueError):
        return None


def write(repository: str, commit: str, listing: set[str]) -> None:
    path = _path(repository, commit)
    with contextlib.suppress(OSError):  # With a read-only home, the hub is asked again next time.
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(sorted(listing)))


def _path(repository: str, commit: str) -> Path:
    return platformdirs.user_cache_path("t5x_lite") / "hub" / repository / f"{commit}.json"
