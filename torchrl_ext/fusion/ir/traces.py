"""One recorded step: how its state lay before, what it did, and what it left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from torchrl_ext.fusion.ir.ops import Buffer, Guard, Op, View, on_cpu
from torchrl_ext.fusion.ir.tree_spec import TreeSpec


@dataclass(frozen=True, eq=False)
class Layout:
    """The sizes, strides and aliasing of all state between two steps.

    Views are recorded with absolute strides, so a trace holds only for the layout it began in.

    Attributes:
        carry: The structure of the TensorDict that one step hands to the next.
        slots: The view of each tensor that the step can reach in Python objects.
        nbytes: The size of the storage of each of those.
        overlapping: The slots whose memory lies in another storage too, as by way of NumPy.
    """

    carry: TreeSpec
    slots: tuple[View, ...]
    nbytes: tuple[int, ...]
    overlapping: frozenset[int] = frozenset()

    @classmethod
    def of(cls, carry: TreeSpec, tensors: list[Tensor]) -> Layout:
        """That of a snapshot's slots."""
        first: dict[int, int] = {}
        views = tuple(
            View.of(Buffer("state", first.setdefault(storage_id(tensor), i), tensor.device), tensor)
            for i, tensor in enumerate(tensors)
        )
        storages = [tensor.untyped_storage() for tensor in tensors]
        overlapping = _overlapping({i: storages[i] for i in first.values() if tensors[i].is_cpu})
        return cls(carry, views, tuple(each.nbytes() for each in storages), overlapping)

    def holds_for(self, tensors: list[Tensor], replaced: list[int]) -> bool:
        """Whether it is surely still that of these slots, of which some have other tensors."""
        storages = list(map(storage_id, tensors))
        uses = Counter(storages)
        for i in replaced:
            storage, tensor = tensors[i].untyped_storage(), tensors[i]
            is_alone = uses[storages[i]] == self._uses[self.slots[i].buffer.name] == 1
            if not (is_alone and storage.resizable()) or i in self.overlapping:
                return False
            view = View.of(Buffer("state", i, tensor.device), tensor)
            if view != self.slots[i] or storage.nbytes() != self.nbytes[i]:
                return False
        return True

    @cached_property
    def _uses(self) -> Counter[Hashable]:
        return Counter(view.buffer.name for view in self.slots)

    def agrees_with(self, other: Layout, buffers: set[Buffer]) -> bool:
        """Whether both lie alike in these buffers, and have tensors of one form in all others."""
        if (self.carry, self.overlapping) != (other.carry, other.overlapping):
            return False
        if len(self.slots) != len(other.slots):
            return False
        for i, (mine, theirs) in enumerate(zip(self.slots, other.slots, strict=True)):
            if mine.buffer in buffers or theirs.buffer in buffers:
                if (mine, self.nbytes[i]) != (theirs, other.nbytes[i]):
                    return False
            elif (mine.buffer.device, *mine[1:3]) != (theirs.buffer.device, *theirs[1:3]):
                return False
        return True

    @cached_property
    def _identity(self) -> _Identity:
        """One object for all equal layouts, as each run compares several."""
        fields = self.carry, self.slots, self.nbytes, self.overlapping
        return _identities.setdefault(fields, _Identity())

    def __hash__(self) -> int:
        return id(self._identity)

    def __eq__(self, other: object) -> bool:
        return type(other) is Layout and self._identity is other._identity


class _Identity:
    pass


_identities: WeakValueDictionary[object, _Identity] = WeakValueDictionary()


class StepResult(NamedTuple):
    """What a step leaves behind.

    Attributes:
        row_spec: The structure of the data that it gives to be stored.
        row: The tensors of those data.
        carry: The tensors that it hands to the next step.
        layout: The layout that the next step begins in.
        sources: For each slot, the buffer that holds its value now.
    """

    row_spec: TreeSpec
    row: tuple[View, ...]
    carry: tuple[View, ...]
    layout: Layout
    sources: tuple[Buffer, ...]


@dataclass(eq=False)
class Trace:
    """One step, as it ran once.

    Attributes:
        rebound: The slots that were given another tensor, as by `self.x = self.x + 1`.
        generators: Those that its ops drew from.
        shared: The slots whose memory a host callback used.
    """

    layout: Layout
    nodes: list[Op | Guard]
    result: StepResult
    rebound: set[int]
    generators: dict[Buffer, torch.Generator]
    shared: frozenset[int] = frozenset()

    def slots_read_by_host(self, slots: Iterable[int]) -> set[int]:
        """Those of these slots whose values Python reads, with no other state mixed in.

        A comparison does not count on the CPU, where it is only a branch.
        """
        origins = {self.layout.slots[i].buffer: {i} for i in slots}
        mixed = {view.buffer for view in (*self.layout.slots, *self.layout.carry.carried)}
        branches_are_free = all(on_cpu(view.buffer) for view in self.layout.slots)
        mixed -= origins.keys()
        found: set[int] = set()
        for node in self.nodes:
            op = node.op if isinstance(node, Guard) else node
            if op.rng is not None or any(view.buffer in mixed for view in op.reads):
                mixed.update(view.buffer for view in op.outputs)
                continue
            sources = {i for view in op.reads for i in origins.get(view.buffer, ())}
            origins.update((view.buffer, sources) for view in op.outputs)
            is_branch = all(view.dtype is torch.bool for view in op.reads) and branches_are_free
            if isinstance(node, Guard) and node.kind != "callback" and not is_branch:
                found |= sources
        return found


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _overlapping(storages: dict[int, torch.UntypedStorage]) -> frozenset[int]:
    found: set[int] = set()
    end = furthest = 0
    for start, nbytes, i in sorted((s.data_ptr(), s.nbytes(), i) for i, s in storages.items()):
        if nbytes and start < end:
            found |= {i, furthest}
        if start + nbytes > end:
            end, furthest = start + nbytes, i
    return frozenset(found)
