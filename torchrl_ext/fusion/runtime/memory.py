"""The memory of a program, and how state moves between it and the user's objects."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.ir.interpreter import Resolver, allocate, as_bytes
from torchrl_ext.fusion.ir.ops import Buffer, Constant, on_cpu
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Block
from torchrl_ext.fusion.ir.tree_spec import unflatten
from torchrl_ext.fusion.passes.instructions import Allocation, Backup, MemoryPlan, state_allocations
from torchrl_ext.fusion.runtime.generators import Generators
from torchrl_ext.fusion.runtime.state_copies import StateCopies, Transfers
from torchrl_ext.fusion.state.snapshot import Snapshot

Lent = Mapping[int, torch.UntypedStorage]  # Memory to read in the place of some slots' own.
NOTHING_LENT: Lent = {}


class Memory:
    """The real storage of each allocation of a plan.

    Args:
        plan: The plan.
        mirror_generators: See `Backend.mirrors_generators`.
        in_place: See `StateCopies`.

    Attributes:
        generator_backups: For the mirrored generators. Every step has to make them.
    """

    def __init__(
        self, plan: MemoryPlan, mirror_generators: bool, in_place: Collection[int]
    ) -> None:
        self.plan, self.tree = plan, plan.schedule.tree
        self.generators = Generators(self.tree.generators, mirror_generators)
        self.generator_backups: list[Backup] = []
        self._storages = {each: allocate(size, each.device) for each, size in plan.sizes.items()}
        for buffer, (_, state) in self.generators.mirrored.items():
            self.generator_backups.append(backup := Backup(Allocation(*buffer), state.nbytes))
            self._storages[backup.original] = state.untyped_storage()
            self._storages[backup.spare] = allocate(state.nbytes, buffer.device)
        self._copies = StateCopies(plan, in_place)
        self._copied: set[Allocation] = set()
        # The user's storages at the last `attach`. They are held so that no address is reused.
        self._originals: list[torch.UntypedStorage] = []
        self._addresses: list[int] | None = None
        self._offsets: list[int] = []
        self._offsets_by_layout: dict[Layout, list[int]] = {}
        self._transfers: dict[Layout, Transfers] = {}
        self._bindings: dict[Layout, StateBinding] = {}

    def storage(self, allocation: Allocation) -> torch.UntypedStorage:
        if isinstance(allocation.name, Constant):
            return allocation.name.tensor.untyped_storage()
        return self._storages[allocation]

    def storage_in(self, block: Block, buffer: Buffer) -> torch.UntypedStorage:
        """Where a buffer lies while this block runs."""
        return self.storage(self.plan.allocations[block].get(buffer) or Allocation(*buffer))

    def pointer(self, allocation: Allocation) -> int:
        return self.storage(allocation).data_ptr()

    def restore(self, backup: Backup) -> None:
        spare = as_bytes(self.storage(backup.spare), backup.nbytes)
        as_bytes(self.storage(backup.original), backup.nbytes).copy_(spare)

    def resolver(self, block: Block) -> Resolver:
        """Gives the tensors for the views of a block."""
        return lambda view: (
            view.over(self.storage_in(block, view.buffer)) if view.numel else view.empty()
        )

    def attach(
        self, snapshot: Snapshot, layout: Layout, lent: Lent = NOTHING_LENT
    ) -> set[torch.device] | None:
        """Take the user's present tensors as the external allocations.

        Returns:
            The devices on which an allocation in use has moved. All that was bound to their memory
            is out of date. None if there are none, except at the first call.
        """
        addresses = list(snapshot.addresses)
        for i in self.tree.rebound:
            addresses[i] = 0
        for i, storage in lent.items():
            addresses[i] = storage.data_ptr()
        offsets, old_offsets = self._offsets_in(layout), self._offsets
        if addresses == self._addresses and offsets == old_offsets:
            return None
        moved, before = set(), self._addresses
        for i, tensor in enumerate(snapshot.tensors):
            if before and before[i] == addresses[i] and old_offsets[i] == offsets[i]:
                continue
            allocation = Allocation("external", i, tensor.device)
            known = allocation in self._storages
            if allocation in self._copied:
                continue
            if self._copies.wants_copy(allocation, replaced=known):
                self._copied.add(allocation)
                self._storages[allocation] = allocate(self._copies.sizes[allocation], tensor.device)
            else:
                self._storages[allocation] = lent[i] if i in lent else tensor.untyped_storage()
            if allocation in self._copies.used:
                moved.add(tensor.device)
        self._addresses, self._offsets, self._transfers = addresses, offsets, {}
        self._originals = [tensor.untyped_storage() for tensor in snapshot.tensors]
        return moved if moved or before is None else None

    def transfers(self, layout: Layout) -> Transfers:
        """What fills the program's copies of the user's tensors, and writes them back."""
        if layout not in self._transfers:
            self._transfers[layout] = self._copies.transfers(
                layout, self._storages, self._originals
            )
        return self._transfers[layout]

    def binding(self, layout: Layout) -> StateBinding:
        if layout not in self._bindings:
            self._bindings[layout] = StateBinding(self, layout)
        return self._bindings[layout]

    def _offsets_in(self, layout: Layout) -> list[int]:
        """With a tensor's address, its offset says where its storage begins."""
        if (offsets := self._offsets_by_layout.get(layout)) is None:
            offsets = [view.byte_offset for view in layout.slots]
            for i in self.tree.rebound:
                offsets[i] = 0
            self._offsets_by_layout[layout] = offsets
        return offsets


class StateBinding:
    """Moves the carry and the rebound slots into a program's memory and out again, for a layout."""

    def __init__(self, memory: Memory, layout: Layout) -> None:
        state = {b: each for b, (each, _) in state_allocations(memory.tree, layout).items()}
        self._memory, self._layout = memory, layout
        self._carry = [
            view.over(memory.storage(state[view.buffer])) if view.numel else view.empty()
            for view in layout.carry.carried
        ]
        self._on_cpu = all(map(on_cpu, state))
        self._rebound = [(i, layout.slots[i]) for i in sorted(memory.tree.rebound)]
        self._slots: dict[Buffer, Any] = {v.buffer: state[v.buffer].name for _, v in self._rebound}
        self._owned = {
            view.buffer: (i, as_bytes(memory.storage(state[view.buffer]), layout.nbytes[i]))
            for i, view in self._rebound
            if state[view.buffer].kind == "owned"
        }

        # A slot that is a whole tensor is copied as one, which saves making views at every run.
        self._whole = {
            view: view.over(memory.storage(state[view.buffer]))
            for i, view in self._rebound
            if view.buffer in self._owned
            and view.memory_order is not None
            and view.numel * view.dtype.itemsize == layout.nbytes[i] > 0
            and all(other == view for _, other in self._rebound if other.buffer == view.buffer)
        }
        whole = {view.buffer for view in self._whole}
        self._parts = {b: inside for b, (_, inside) in self._owned.items() if b not in whole}
        self._sources = [*self._whole.values(), *self._parts.values()]
        order = {view: i for i, view in enumerate(self._whole)}
        self._as_wholes = [(i, order[view]) for i, view in self._rebound if view in order]
        self._as_views = [(i, view) for i, view in self._rebound if view not in order]
        needed = memory.tree.needed(layout)
        self._needed = [each for b, each in self._owned.items() if b in needed and each[1].numel()]

    def copy_in(self, carry: list[Tensor], snapshot: Snapshot) -> None:
        if self._memory.tree.accelerators:
            self._memory.transfers(self._layout).before_run()
        if carry or self._needed:
            slots = [as_bytes(snapshot.tensors[i].untyped_storage()) for i, _ in self._needed]
            self._copy([*self._carry, *(inside for _, inside in self._needed)], [*carry, *slots])

    def copy_out(self, snapshot: Snapshot, stepped: bool) -> TensorDictBase:
        """Return the carry. After any step, each rebound slot gets a new tensor as it would."""
        if self._memory.tree.accelerators:
            self._memory.transfers(self._layout).after_run()
        if stepped:
            self.renew_slots(snapshot)
        return unflatten(self._layout.carry, self._clones(self._carry))

    def renew_slots(self, snapshot: Snapshot) -> None:
        copies = self._clones(self._sources)
        for i, position in self._as_wholes:
            snapshot.rebind(i, copies[position])
        if self._as_views:
            owned = dict(zip(self._parts, copies[len(self._whole) :], strict=True))
            bases = {b: owned.get(b, snapshot.tensors[self._slots[b]]) for b in self._slots}
            views = {view for _, view in self._as_views}
            tensors = {view: view.over(bases[view.buffer].untyped_storage()) for view in views}
            for i, view in self._as_views:
                snapshot.rebind(i, tensors[view])

    def sources(self) -> dict[int, Tensor] | None:
        """The bytes of the new storage of each rebound slot. None unless each gets one."""
        if not all(view.numel and view.buffer in self._owned for _, view in self._rebound):
            return None
        return {i: self._owned[view.buffer][1] for i, view in self._rebound}

    def _clones(self, sources: list[Tensor]) -> list[Tensor]:
        if self._on_cpu:
            return list(map(Tensor.clone, sources))
        self._copy(copies := list(map(torch.empty_like, sources)), sources)
        return copies

    def _copy(self, targets: list[Tensor], sources: list[Tensor]) -> None:
        if not self._on_cpu:  # An accelerator copies many tensors in one launch if all are bytes.
            pairs = [
                tuple(map(_bytes_of, pair)) if pair[1].is_contiguous() else pair
                for pair in zip(targets, sources, strict=True)
            ]
            targets, sources = [pair[0] for pair in pairs], [pair[1] for pair in pairs]
        if targets:
            torch._foreach_copy_(targets, sources)


def _bytes_of(tensor: Tensor) -> Tensor:
    """A contiguous tensor's memory. The stride of a dimension of one may be anything."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)
