"""Tells which tensors other processes may write."""

from __future__ import annotations

import gc
import mmap
from functools import cached_property

import numpy as np
from torch import Tensor


class SharedMemory:
    """torch's own, and Python's memory maps, as under `np.memmap` and `multiprocessing.Array`.

    Finding the maps takes milliseconds. An instance does it once, if it has to.
    """

    def holds(self, tensor: Tensor) -> bool:
        if not tensor.is_cpu:
            return False
        storage = tensor.untyped_storage()
        if storage.is_shared() or storage.resizable():
            return storage.is_shared()
        if self._maps is None:
            return True
        return any(storage.data_ptr() in addresses for addresses in self._maps)

    @cached_property
    def _maps(self) -> list[range] | None:
        """None if `gc.freeze()` hides some, so that any memory but torch's may be one."""
        referrers = gc.get_referrers(mmap.mmap)
        if not any(each is vars(mmap) for each in referrers):  # It is older than any map.
            return None
        maps = (each for each in referrers if type(each) is mmap.mmap)
        arrays = (np.frombuffer(each, np.uint8) for each in maps if not each.closed)
        return [range(a.ctypes.data, a.ctypes.data + a.size) for a in arrays if a.flags.writeable]
