"""How much memory this process has, and may use."""

from __future__ import annotations

import ctypes
import math
import os
import re
import resource
from pathlib import Path

from torchrl_ext.devices.cores import cgroups
from torchrl_ext.devices.cpu import CPU


def memory_quota(root: Path = Path("/")) -> float:
    """The bytes that the strictest cgroup grants to all of its processes together."""
    names = ("memory.max", "memory.limit_in_bytes")
    files = (folder / name for folder in cgroups(root, "memory") for name in names)
    words = (file.read_text().strip() for file in files if os.access(file, os.R_OK))
    return min((int(word) for word in words if word.isdigit()), default=math.inf)


def memory_of_a_rank() -> tuple[float, int]:
    """Each rank's share of this machine's memory, and how many ranks share it."""
    sharers = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    return min(CPU.total_memory(), memory_quota()) / sharers, sharers


def memory_held(field: str = "RssAnon") -> int:
    """The bytes that this process has, by a field of Linux's account. 0 on other systems."""
    status = Path("/proc/self/status")
    found = re.search(rf"{field}:\s+(\d+)", status.read_text()) if status.exists() else None
    return 1024 * int(found[1]) if found else 0


def release_free_memory() -> None:
    """Give the system the pages of freed blocks, which glibc keeps."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(ctypes.c_size_t(0))


def memory_left_by_ulimit() -> float:
    """The bytes that this process may still allocate."""
    kinds = {resource.RLIMIT_DATA: "VmData", resource.RLIMIT_AS: "VmSize"}
    limits = {field: resource.getrlimit(kind)[0] for kind, field in kinds.items()}
    left = (n - memory_held(field) for field, n in limits.items() if n != resource.RLIM_INFINITY)
    return min(left, default=math.inf)
