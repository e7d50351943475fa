"""Keeps the folder of compiled programs bounded, and free of entries that were cut off.

JAX writes an entry in place and never replaces one, so a kill or a full disk leaves it damaged.
JAX's own size limit cannot be used: it fails on entries that were written without that limit.
"""

import contextlib
import os
import re
import zlib
from pathlib import Path

MAX_BYTES = 2**30

_ENTRY = re.compile(r".+-[0-9a-f]{64}-cache")
_ZSTANDARD_MARK = b"\x28\xb5\x2f\xfd"


def tidy(folder: Path) -> None:
    """Removes the damaged entries, and the least recently used beyond `MAX_BYTES`.

    An entry is read once: the time of the file `.checked` says which are new since the last call.
    """
    checked, started = folder / ".checked", folder / ".checking"
    with contextlib.suppress(OSError):  # Another process may be doing the same.
        last_check = checked.stat().st_mtime_ns if checked.exists() else 0
        started.touch()
        room = MAX_BYTES
        for status, path in _latest_first(folder):
            is_new = max(status.st_mtime_ns, status.st_ctime_ns) >= last_check
            with contextlib.suppress(OSError):
                if status.st_size > room or (is_new and not _is_whole(path.read_bytes())):
                    path.unlink()
                else:
                    room -= status.st_size
        started.replace(checked)


def _latest_first(folder: Path) -> list[tuple[os.stat_result, Path]]:
    entries = [(path.stat(), path) for path in folder.iterdir() if _ENTRY.fullmatch(path.name)]
    return sorted(entries, key=lambda entry: -max(entry[0].st_atime, entry[0].st_mtime))


def _is_whole(entry: bytes) -> bool:
    """Says whether an entry decompresses. JAX uses Zstandard if that is installed, else zlib."""
    try:
        if entry.startswith(_ZSTANDARD_MARK):
            import zstandard

            zstandard.ZstdDecompressor().decompress(entry)
        else:
            zlib.decompress(entry)
    except ImportError:  # Another environment's entry.
        return True
    except Exception:
        return False
    return True
