"""Gives freed memory back to the system."""

import ctypes
import platform


def trim_heap() -> None:
    """glibc keeps what a thread has freed for that thread: 150 MB after one compilation."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
