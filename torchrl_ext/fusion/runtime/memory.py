"""The memory of a program, and how state moves between it and the user's objects."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.ir.interpreter import Resolver, allocate, as_bytes
from torchrl_ext.fusion.ir.ops import Buffer, Constant, View, on_cpu
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Block
from torchrl_ext.fusion.ir.tree_spec import unflatten
from torchrl_ext.fusion.passes.instructions import Allocation, Backup, MemoryPlan, state_allocations
from torchrl_ext.fusion.runtime.generators import Generators
from torchrl_ext.fusion.runtime.state_copies import StateCopies, Transfers
from torchrl_ext.fusion.state.snapshot import Snapshot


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

    def copier(self, target: Allocation, source: Allocation, nbytes: int) -> Callable[[], object]:
        return partial(
            as_bytes(self.storage(target), nbytes).copy_, as_bytes(self.storage(source), nbytes)
        )

    def resolver(self, block: Block) -> Resolver:
        """Gives the tensors for the views of a block."""
        return lambda view: (
            view.over(self.storage_in(block, view.buffer)) if view.numel else view.empty()
        )

    def attach(self, snapshot: Snapshot) -> set[torch.device] | None:
        """Take the user's present tensors as the external allocations.

        Returns:
            The devices on which an allocation in use has moved. All that was bound to their memory
            is out of date. None if there are none, except at the first call.
        """
        addresses = list(snapshot.addresses)
        for i in self.tree.rebound:
            addresses[i] = 0
        if addresses == self._addresses:
            return None
        moved, before = set(), self._addresses
        for i, tensor in enumerate(snapshot.tensors):
            allocation = Allocation("external", i, tensor.device)
            known = allocation in self._storages
            if allocation in self._copied or (known and before and before[i] == addresses[i]):
                continue
            if self._copies.wants_copy(allocation, replaced=known):
                self._copied.add(allocation)
                self._storages[allocation] = allocate(self._copies.sizes[allocation], tensor.device)
            else:
                self._storages[allocation] = tensor.untyped_storage()
            if allocation in self._copies.used:
                moved.add(tensor.device)
        self._addresses, self._transfers = addresses, {}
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

    def copy_in(self, carry: list[Tensor], snapshot: Snapshot) -> None:
        self._memory.transfers(self._layout).before_run()
        owned = [
            (inside, snapshot.tensors[i].untyped_storage()) for i, inside in self._owned.values()
        ]
        self._copy(
            [*self._carry, *(inside for inside, _ in owned)],
            [*carry, *(as_bytes(s) for _, s in owned)],
        )

    def copy_out(self, snapshot: Snapshot) -> TensorDictBase:
        """Give each rebound slot a new tensor, as the step itself would, and return the carry."""
        self._memory.transfers(self._layout).after_run()
        carry = list(map(torch.empty_like, self._carry))
        owned = {buffer: torch.empty_like(inside) for buffer, (_, inside) in self._owned.items()}
        self._copy([*carry, *owned.values()], [*self._carry, *(v for _, v in self._owned.values())])
        storages = {
            buffer: (owned[buffer] if buffer in owned else snapshot.tensors[slot]).untyped_storage()
            for buffer, slot in self._slots.items()
        }
        tensors: dict[View, Tensor] = {}
        for i, view in self._rebound:
            if view not in tensors:
                tensors[view] = view.over(storages[view.buffer])
            snapshot.rebind(i, tensors[view])
        return unflatten(self._layout.carry, carry)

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
