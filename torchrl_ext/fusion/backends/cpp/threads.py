"""torch's pool of threads, which the driver borrows. So it needs no OpenMP of its own."""

from __future__ import annotations

import ctypes
import functools
import os
from pathlib import Path

import torch

from torchrl_ext.devices.cores import usable_cores

PF_FORKNOEXEC = 0x40  # Linux's flag for a process that was forked, and runs no new program.
OMP_PAUSE_SOFT = 1


def thread_count() -> int:
    wanted = torch.get_num_threads()
    return 1 if wanted == 1 or _is_forked(os.getpid()) else min(wanted, usable_cores())


@functools.cache
def pool() -> tuple[int, int]:
    """The addresses of `torch_parallel_for` and of `omp_set_num_threads`.

    The first is part of torch's stable C interface. The second is 0 if torch has no OpenMP.
    """
    library = ctypes.CDLL(torch._C.__file__)  # A search in it covers the libraries that it needs.
    if hasattr(library, "GOMP_parallel") and hasattr(library, "omp_pause_resource_all"):
        # A child would wait for ever for GNU OpenMP's threads, in its first large op of torch's.
        os.register_at_fork(before=lambda: library.omp_pause_resource_all(OMP_PAUSE_SOFT))
    functions = library.torch_parallel_for, getattr(library, "omp_set_num_threads", None)
    run, resize = (ctypes.cast(each or 0, ctypes.c_void_p).value or 0 for each in functions)
    return run, resize


@functools.cache
def _is_forked(pid: int) -> bool:
    """If so, the parent may have started the pool, whose threads are gone. `pid` keys the cache."""
    status = Path("/proc/self/stat")
    if not status.exists():
        return False
    return bool(int(status.read_bytes().rpartition(b")")[2].split()[6]) & PF_FORKNOEXEC)
