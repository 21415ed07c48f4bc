"""How many of the machine's cores this process may use."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores() -> int:
    """Those of its affinity, or fewer if a cgroup grants less time than they have."""
    # With OMP_PROC_BIND, OpenMP has narrowed the affinity of each thread to one core.
    bound = os.environ.get("OMP_PROC_BIND", "false").lower() != "false"
    if hasattr(os, "sched_getaffinity") and not bound:
        cores = len(os.sched_getaffinity(0))
    else:
        cores = os.cpu_count() or 1
    return max(1, int(min(cores, cpu_quota())))


@functools.cache
def cpu_quota(root: Path = Path("/")) -> float:
    """The cores' worth of time that the strictest cgroup grants, in either version of cgroups."""
    quota = math.inf
    for folder in cgroups(root, "cpu"):
        files = (folder / name for name in ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"))
        words = [
            word for file in files if os.access(file, os.R_OK) for word in file.read_text().split()
        ]
        if len(words) == 2 and words[0].isdigit():
            quota = min(quota, int(words[0]) / int(words[1]))
    return quota


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's cgroup and of those above. A container sees only the top."""
    listing = root / "proc/self/cgroup"
    for line in listing.read_text().splitlines() if listing.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / up for up in (path, *path.parents))
