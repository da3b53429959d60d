"""How many cores this process is meant to use."""

import math
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path


def limits() -> dict[str, int]:
    """Each limit that is in force, by name. Only the quota is read just once."""
    found = {"affinity": len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1}
    if (allowed := quota()) is not None:
        found["container quota"] = allowed
    requested = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    if requested.isdecimal() and int(requested):
        found["OMP_NUM_THREADS"] = int(requested)
    # A DataLoader sets this to 1 in each of its workers, which often call NumPy.
    if (setting := getattr(sys.modules.get("torch"), "get_num_threads", None)) is not None:
        found["PyTorch"] = int(setting())
    return found


def default_threads() -> int:
    return min(limits().values())


@cache
def quota(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int | None:
    """The cores' worth of time, rounded up, that this process's control groups allow, of version 2 or 1."""
    groups = [Path()]  # a container may see its own group as the root, under whatever name
    with suppress(OSError, ValueError):
        for line in membership.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                groups.append(Path(group.lstrip("/")))
    shares = []
    for each in {each for own in groups for each in (own, *own.parents)}:
        for files in (
            [root / each / "cpu.max"],
            [root / "cpu" / each / "cpu.cfs_quota_us", root / "cpu" / each / "cpu.cfs_period_us"],
        ):
            with suppress(OSError, ValueError):  # no such group, or "max"
                allowed, period = map(int, " ".join(file.read_text() for file in files).split())
                if allowed > 0 and period > 0:
                    shares.append(math.ceil(allowed / period))
    return min(shares, default=None)
