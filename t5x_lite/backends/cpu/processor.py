"""What this machine offers the kernels: instruction sets and cores."""

import contextlib
import math
import os
from pathlib import Path

from t5x_lite.backends.cpu.building import FEATURES
from t5x_lite.base import cgroups


def instruction_sets() -> list[str]:
    """Those that the processor has, the fastest first. There are none outside Linux."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
        return [name for name, needed in FEATURES.items() if set(needed) <= set(listed.split())]
    return []


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that the process may run on, or fewer if its container has a CPU quota."""
    v1 = ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
    quotas = cgroups.read_limits("cpu", v1=v1, v2=["cpu.max"], root=root)
    return min([len(os.sched_getaffinity(0)), *(math.ceil(used / per) for used, per in quotas)])
