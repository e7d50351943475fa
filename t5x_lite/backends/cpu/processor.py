"""What this machine offers the kernels: instruction sets and cores."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

from t5x_lite.backends.cpu.building import FEATURES


def instruction_sets() -> list[str]:
    """Those that the processor has, the fastest first. There are none outside Linux."""
    with contextlib.suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        listed = next((line for line in lines if line.startswith(("flags", "Features"))), "")
        return [name for name, needed in FEATURES.items() if set(needed) <= set(listed.split())]
    return []


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that the process may run on, or fewer if its container has a CPU quota."""
    return min([len(os.sched_getaffinity(0)), *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """In cores, for the process's control groups and those above them, in version 1 or 2."""
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
            # In version 1, "cpu" links to the folder, whose own name differs between systems.
            mount = "cpu" if "cpu" in controllers.split(",") else controllers
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / mount / each
                with contextlib.suppress(OSError, ValueError):  # With no quota, it says "max".
                    text = " ".join((folder / name).read_text() for name in names)
                    quota, period = map(int, text.split())
                    if quota > 0:
                        yield quota / period
