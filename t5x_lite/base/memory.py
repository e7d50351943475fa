"""Says how much memory the process may use, and gives freed memory back to the system."""

import ctypes
import platform
from pathlib import Path

import psutil

from t5x_lite.base import cgroups


def usable_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or less if the process's container has a limit."""
    # A process is killed above `max`, and slowed to a crawl above `high`.
    limits = (
        limit
        for name in ("memory.max", "memory.high")
        for (limit,) in cgroups.read_limits(
            "memory", v1=["memory.limit_in_bytes"], v2=[name], root=root
        )
    )
    return min([psutil.virtual_memory().total, *limits])


def trim_heap() -> None:
    """glibc keeps what a thread has freed for that thread: 150 MB after one compilation."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
