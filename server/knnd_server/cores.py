"""How many cores this process can keep busy."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def _cgroups(process: Path) -> Iterator[Path]:
    """The folders of the process's CPU cgroup and of those above it, in versions 1 and 2."""
    memberships = (line.split(":", 2) for line in (process / "cgroup").read_text().splitlines())
    paths = {name: Path(path) for _, names, path in memberships for name in names.split(",")}
    for line in (process / "mountinfo").read_text().splitlines():
        fields, (kind, *_, options) = line.split(), line.partition(" - ")[2].split()
        if kind == "cgroup2" or (kind == "cgroup" and "cpu" in options.split(",")):
            root, mount = fields[3:5]
            own = paths.get("" if kind == "cgroup2" else "cpu", Path(root))
            below = own.relative_to(root) if own.is_relative_to(root) else Path()
            yield from (mount / each for each in (below, *below.parents))


def _quota(cgroup: Path) -> float:
    """In cores."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with contextlib.suppress(OSError):
            quota, period = " ".join((cgroup / name).read_text() for name in names).split()
            if quota.isdecimal():  # or else "max" or -1, for none
                return int(quota) / int(period)
    return math.inf


def usable_cores(process: Path = Path("/proc/self")) -> int:
    """Those that it may run on, or its container's CPU quota if that is less, rounded up."""
    pinned = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None
    cores: float = len(pinned) if pinned else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):  # not Linux
        cores = min([cores, *map(_quota, _cgroups(process))])
    return max(math.ceil(cores), 1)
