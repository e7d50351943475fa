"""Finds what this machine offers the kernels: instruction sets and cores."""

import contextlib
import math
import os
import platform
import subprocess
from pathlib import Path

from t5x_lite.backends.cpu import building
from t5x_lite.base import cgroups


def instruction_sets() -> list[str]:
    """Lists those that the processor has and that there are kernels for, the fastest first."""
    if platform.system() == "Darwin":  # All of Apple's processors have NEON's dot products.
        return building.buildable()
    fields = _cpuinfo()
    features = set(fields.get("flags", fields.get("Features", "")).split())
    return [name for name, needed in building.FEATURES.items() if set(needed) <= features]


def name() -> str:
    """Returns the processor's name, with the numbers that tell its generations apart."""
    if platform.system() == "Darwin":
        return _sysctl("machdep.cpu.brand_string") or platform.machine()
    fields = _cpuinfo()
    keys = "cpu family", "model", "CPU implementer", "CPU part"
    numbers = [f"{key} {fields[key]}" for key in keys if key in fields]
    return ", ".join([fields.get("model name", platform.machine()), *numbers])


def usable_cores(root: Path = Path("/")) -> int:
    """Counts the cores that the process may run on, or fewer if its container has a CPU quota.

    `PJRT_NPROC`, which sets the size of XLA's thread pool, overrides the count.
    """
    if (given := os.environ.get("PJRT_NPROC", "")).isdecimal():
        return max(int(given), 1)
    if platform.system() == "Darwin":
        # Every kernel waits for its slowest thread, so the efficiency cores are left out.
        return int(_sysctl("hw.perflevel0.physicalcpu") or os.cpu_count() or 1)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    v1 = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    quotas = cgroups.read_limits("cpu", v1=v1, v2=["cpu.max"], root=root)
    return min([cores or 1, *(math.ceil(used / per) for used, per in quotas)])


def _cpuinfo() -> dict[str, str]:
    """Returns Linux's description of the first core, or nothing on another system."""
    fields = {}
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            key, colon, value = line.partition(":")
            if not colon:
                break
            fields[key.strip()] = value.strip()
    return fields


def _sysctl(key: str) -> str:
    """Returns one of macOS's settings, or "" if it has none of that name."""
    with contextlib.suppress(OSError):
        command = ["/usr/sbin/sysctl", "-n", key]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    return ""
