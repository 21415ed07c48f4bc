"""Slots that are given another part of some tensor at every batch, as in `env.goal = goals[i]`.

A trace holds only for the offsets that it saw, so each new row would need a trace of its own.
Instead, a dense copy stands in for such a slot while the step runs.
"""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from torch import Tensor

from torchrl_ext.fusion.ir.traces import Layout, storage_id
from torchrl_ext.fusion.ir.tree_spec import dense_copy
from torchrl_ext.fusion.state.refs import ConstantRef
from torchrl_ext.fusion.state.snapshot import Snapshot


class _StandIn(NamedTuple):
    """`neighbours` are the paths of the other slots on the original's storage."""

    original: Tensor
    copy: Tensor
    neighbours: set[str]

    def real(self, tensor: Tensor) -> Tensor:
        """The same part of the original as this is of the copy, if strides can say that."""
        original, copy = self.original, self.copy
        if tensor is copy:
            return original
        if tensor.dtype == copy.dtype and original.is_contiguous():
            offset = original.storage_offset() + tensor.storage_offset()
            return original.as_strided(tensor.shape, tensor.stride(), offset)
        return original[...] if tensor.is_set_to(copy) else tensor


class MovingViews:
    """A copy can stand in if nothing else sees a write to it, nor it a write to anything else."""

    def __init__(self) -> None:
        self._moving: set[str] = set()
        self._written: set[str] = set()
        self._active: dict[str, _StandIn] = {}

    def learn(self, snapshot: Snapshot, before: Layout, but: Collection[int] = ()) -> None:
        """Note the slots that the user has moved since a run left them in this layout."""
        triples = zip(snapshot.slots, before.slots, snapshot.tensors, strict=False)
        for i, (slot, old, new) in enumerate(triples):
            if old.offset != new.storage_offset() and old.size == new.shape and i not in but:
                self._moving.add(slot.path)

    def __bool__(self) -> bool:
        return bool(self._moving)

    def stand_in(self, snapshot: Snapshot, excluded: set[int]) -> None:
        """Put copies into the moving slots, but for the excluded ones."""
        storages = list(map(storage_id, snapshot.tensors))
        paths = [slot.path for slot in snapshot.slots]
        for i, (path, ref) in enumerate(snapshot.slots):
            tensor = snapshot.tensors[i]
            if path not in self._moving or path in self._active or i in excluded:
                continue
            sharing = {p for p, each in zip(paths, storages, strict=True) if each == storages[i]}
            stand_in = _StandIn(tensor, tensor, sharing - {path})
            if (
                _is_ordinary(tensor)
                and not isinstance(ref, ConstantRef)
                and paths.count(path) == 1
                and self._is_faithful(path, stand_in)
            ):
                self._active[path] = stand_in._replace(copy=dense_copy(tensor))
                snapshot.rebind(i, self._active[path].copy)
        snapshot.mark()

    def note_writes(self, paths: set[str]) -> bool:
        """Note what a step wrote in place. Says whether the copies stood in faithfully for that."""
        self._written |= paths
        return all(self._is_faithful(*item) for item in self._active.items())

    def withdraw(self, snapshot: Snapshot) -> None:
        """Give the originals what was written, and their places back."""
        active, self._active = self._active, {}
        by_storage = {storage_id(each.copy): each for each in active.values()}
        for path, (original, copy, _) in active.items():
            if path in self._written:
                original.copy_(copy)
        for i, tensor in enumerate(snapshot.tensors if active else ()):
            stand_in = by_storage.get(storage_id(tensor)) if tensor.numel() else None
            if stand_in is not None and snapshot.slots[i].ref.get() is tensor:
                snapshot.rebind(i, stand_in.real(tensor))

    def _is_faithful(self, path: str, stand_in: _StandIn) -> bool:
        return not stand_in.neighbours or self._written.isdisjoint({path, *stand_in.neighbours})


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether a copy is as good: no other process sees it, and it has no history."""
    storage = tensor.untyped_storage()
    return (
        type(tensor) is Tensor
        and not (tensor.requires_grad or vars(tensor) or (tensor.is_cpu and storage.is_shared()))
        and 0 not in tensor.stride()
    )
