"""Writes a call's new state into the objects that the last call made, if nobody could tell."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Collection, Iterator
from itertools import starmap
from operator import attrgetter, is_, methodcaller

import torch
from torch import Tensor

from torchrl_ext.fusion import Snapshot, TupleItemRef, as_bytes, namespace, tensor_guard
from torchrl_ext.jit.arguments import copy_memory

_use_count, _count_of_writes = methodcaller("_use_count"), attrgetter("_version")


class Unseen:
    """Gradients, tensors and objects that a replay has just made, and that only the state holds.

    Whoever takes hold of one later shows in some count: by a variable, by a weak reference, by a
    view or a node of autograd, or by another tensor on its storage. The caller may hold none of
    them when it makes this or asks it, and must ask only while the snapshot is untouched.

    Args:
        snapshot: The state.
        sources: For each of those slots, the bytes in the program's memory that its storage copies.
        holders: The positions of those objects.
    """

    def __init__(
        self, snapshot: Snapshot, sources: dict[int, Tensor], holders: Collection[int]
    ) -> None:
        self._snapshot, self._slots = snapshot, list(sources)
        self._tensors = [snapshot.tensors[i] for i in sources]
        objects = [snapshot.holders[i].value for i in holders]
        objects += [namespace(each) for each in objects if type(each).__dictoffset__]
        refs = [snapshot.slots[i].ref for i in sources] + [snapshot.holders[i].ref for i in holders]
        objects += [each for ref in refs for each in _tuples_around(ref)]
        self._weakly_held = [*self._tensors, *objects]
        self._held = [*self._weakly_held, *map(Tensor.untyped_storage, self._tensors)]
        self._storages = [each.untyped_storage()._cdata for each in self._tensors]
        self._guard = tensor_guard(self._tensors)
        self._attributes = list(map(vars, self._tensors))
        pairs = list(zip(self._tensors, sources.values(), strict=True))
        on_cpu = [(tensor.untyped_storage(), source) for tensor, source in pairs if source.is_cpu]
        self._copies = [
            (each.data_ptr(), source.data_ptr(), source.nbytes) for each, source in on_cpu
        ]
        self._targets = [as_bytes(t.untyped_storage(), s.nbytes) for t, s in pairs if not s.is_cpu]
        self._sources = [source for source in sources.values() if not source.is_cpu]
        self._counted = [each for each in self._tensors if not each.is_inference()]
        del objects, refs, pairs, on_cpu
        self._counts = self._count()

    def is_unseen(self) -> bool:
        return (
            all(map(is_, map(self._snapshot.tensors.__getitem__, self._slots), self._tensors))
            and self._count() == self._counts
            and self._guard(*self._tensors)
            and not any(self._attributes)
        )

    def overwrite(self) -> None:
        for _ in starmap(copy_memory, self._copies):
            pass
        if self._targets:
            torch._foreach_copy_(self._targets, self._sources)

    def _count(self) -> list[int]:
        return [
            *map(Tensor.data_ptr, self._tensors),
            *map(_count_of_writes, self._counted),
            *map(_use_count, self._tensors),
            *map(torch._C._storage_Use_Count, self._storages),
            *map(sys.getrefcount, self._held),
            *map(weakref.getweakrefcount, self._weakly_held),
        ]


def _tuples_around(ref: object) -> Iterator[object]:
    """A replay makes these anew too, to put something else into them."""
    while isinstance(ref, TupleItemRef):
        yield ref.holder.get()
        ref = ref.holder
