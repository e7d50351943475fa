"""Reads the limits that Linux's control groups set, as for a container."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path


def read_limits(
    controller: str, *, v1: Sequence[str], v2: Sequence[str], root: Path = Path("/")
) -> Iterator[list[int]]:
    """Yields the numbers in the named files, for the process's group and each group above it.

    `v1` and `v2` are the files' names in each version. A group that sets no limit is left out.
    """
    with contextlib.suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers and controller not in controllers.split(","):
                continue
            mount, names = (controller, v1) if controllers else ("", v2)
            group = Path(path.lstrip("/"))
            for each in (group, *group.parents):
                folder = root / "sys/fs/cgroup" / mount / each
                with contextlib.suppress(OSError, ValueError):  # With no limit, it says "max".
                    text = " ".join((folder / name).read_text() for name in names)
                    if min(numbers := list(map(int, text.split()))) > 0:
                        yield numbers
