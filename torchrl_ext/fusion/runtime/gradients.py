"""Writes new gradients into the last step's tensors, if nobody could tell those from new ones."""

from __future__ import annotations

import ctypes
import sys
import weakref
from operator import is_, methodcaller

import torch
from torch import Tensor

from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.tensor_marks import tensor_guard

# It keeps the GIL, which halves the cost of a small copy.
copy_memory = ctypes.PYFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t)(
    ctypes.cast(ctypes.memmove, ctypes.c_void_p).value or 0
)
_use_count = methodcaller("_use_count")


class UnseenGradients:
    """Tensors that a replay has just made, and that only their parameters and the snapshot hold.

    Whoever takes hold of one later shows in some count: by a variable, by a weak reference, by a
    view or a node of autograd, or by another tensor on its storage.

    Args:
        snapshot: The state.
        sources: For each of those slots, the program's own tensor with the same strides.
    """

    def __init__(self, snapshot: Snapshot, sources: dict[int, Tensor]) -> None:
        self._snapshot, self._slots = snapshot, list(sources)
        self._tensors = [snapshot.tensors[i] for i in sources]
        self._storages = [each.untyped_storage() for each in self._tensors]
        self._handles = [each._cdata for each in self._storages]
        self._guard = tensor_guard(self._tensors)
        self._copies = (
            list(map(Tensor.data_ptr, self._tensors)),
            list(map(Tensor.data_ptr, sources.values())),
            [each.nbytes for each in self._tensors],
        )
        self._counts = self._count()

    def are_unseen(self) -> bool:
        tensors = self._tensors
        return (
            all(map(is_, map(self._snapshot.tensors.__getitem__, self._slots), tensors))
            and self._count() == self._counts
            and self._guard(*tensors)
            and not any(map(vars, tensors))
        )

    def overwrite(self) -> None:
        for _ in map(copy_memory, *self._copies):
            pass

    def _count(self) -> list[int]:
        tensors = self._tensors
        return [
            *map(Tensor.data_ptr, tensors),
            *map(sys.getrefcount, tensors),
            *map(weakref.getweakrefcount, tensors),
            *map(_use_count, tensors),
            *map(sys.getrefcount, self._storages),
            *map(torch._C._storage_Use_Count, self._handles),
        ]
