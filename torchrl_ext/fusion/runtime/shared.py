"""The state that a graph depends on, and that a host callback might change in mid-run."""

from __future__ import annotations

from collections.abc import Collection
from functools import partial

import torch
from torch import Tensor

from torchrl_ext.fusion.ir.interpreter import as_bytes
from torchrl_ext.fusion.state.records import Edit
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.undo_log import UndoLog


class Shared:
    """Notices two kinds of change, and gives the edits that undo and redo them.

    A graph cannot go on once an object has changed, or a tensor has other memory. It can after a
    write into a tensor, as it reads that where it lies. Such a write has to be undone only if the
    step is taken back, so that the ops before the call get the old values again.

    Args:
        used: The slots whose memory the graph reads or writes where it lies.
        in_reach: The slots that the callbacks are known to be able to get at.

    Attributes:
        glances: How often this run has asked whether all is untouched.
    """

    def __init__(self, used: Collection[int], in_reach: Collection[int]) -> None:
        self._used, self._in_reach = used, in_reach
        self._objects, self.glances = UndoLog(), 0
        self._tensors: list[Tensor] = []
        self._aliases: list[Tensor] = []  # They survive `tensor.data = ...`.
        self._addresses: list[int] = []
        self._writable: list[Tensor] = []

    def watch(self, snapshot: Snapshot, rebound: Collection[int]) -> None:
        """Call this before each run."""
        if snapshot.objects is not self._objects or self._moved():
            addresses = {snapshot.tensors[i].untyped_storage().data_ptr() for i in self._used}
            found = {
                i: tensor
                for i, tensor in enumerate(snapshot.tensors)
                if i not in rebound and tensor.untyped_storage().data_ptr() in addresses
            }
            self._tensors = list({id(tensor): tensor for tensor in found.values()}.values())
            self._aliases = [tensor.detach() for tensor in self._tensors]
            self._addresses = list(map(Tensor.data_ptr, self._tensors))
            writable = (found[i] for i in self._used if i in found and i in self._in_reach)
            self._writable = [as_bytes(tensor.untyped_storage()) for tensor in writable]
        self._objects, self.glances = snapshot.objects, 0

    def untouched(self) -> bool:
        self.glances += 1
        return self._objects.untouched() and not self._moved()

    def edits(self) -> list[Edit]:
        """The changes that `untouched` notices."""
        edits = self._objects.edits()
        for tensor, alias in zip(self._tensors, self._aliases, strict=True):
            if tensor.data_ptr() != alias.data_ptr():
                assign = partial(setattr, tensor, "data")
                edits.append(Edit(partial(assign, alias), partial(assign, tensor.detach())))
        return edits

    def contents(self) -> list[Tensor]:
        """Copies of what a call may write."""
        return [memory.clone() for memory in self._writable]

    def writes(self, before: list[Tensor], after: list[Tensor]) -> list[Edit]:
        """What a call has written, given the `contents` on both sides of it."""
        return [
            Edit(partial(memory.copy_, old), partial(memory.copy_, new))
            for memory, old, new in zip(self._writable, before, after, strict=True)
            if not torch.equal(old, new)
        ]

    def _moved(self) -> bool:
        return list(map(Tensor.data_ptr, self._tensors)) != self._addresses
