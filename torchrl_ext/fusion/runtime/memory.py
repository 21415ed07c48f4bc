"""The memory of a program, and how state moves between it and the user's objects."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.ir.interpreter import Resolver, allocate, as_bytes
from torchrl_ext.fusion.ir.ops import Buffer, Constant, View
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Block
from torchrl_ext.fusion.ir.tree_spec import unflatten
from torchrl_ext.fusion.passes.instructions import Allocation, Backup, MemoryPlan, state_allocations
from torchrl_ext.fusion.runtime.generators import Generators
from torchrl_ext.fusion.state.snapshot import Snapshot


class Memory:
    """The real storage of each allocation of a plan.

    Args:
        plan: The plan.
        mirror_generators: See `Backend.mirrors_generators`.

    Attributes:
        generator_backups: For the mirrored generators. Every step has to make them.
    """

    def __init__(self, plan: MemoryPlan, mirror_generators: bool) -> None:
        self.plan, self.tree = plan, plan.schedule.tree
        self.generators = Generators(self.tree.generators, mirror_generators)
        self.generator_backups: list[Backup] = []
        self._storages = {each: allocate(size, each.device) for each, size in plan.sizes.items()}
        for buffer, (_, state) in self.generators.mirrored.items():
            self.generator_backups.append(backup := Backup(Allocation(*buffer), state.nbytes))
            self._storages[backup.original] = state.untyped_storage()
            self._storages[backup.spare] = allocate(state.nbytes, buffer.device)
        self._addresses: list[int] | None = None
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

    def attach(self, snapshot: Snapshot) -> bool:
        """Take the user's present storages as the external allocations.

        Returns whether any has moved, in which case all that was bound to memory is out of date.
        """
        addresses = list(snapshot.addresses)
        for i in self.tree.rebound:
            addresses[i] = 0
        moved, self._addresses = addresses != self._addresses, addresses
        for i, tensor in enumerate(snapshot.tensors if moved else ()):
            self._storages[Allocation("external", i, tensor.device)] = tensor.untyped_storage()
        return moved

    def binding(self, layout: Layout) -> StateBinding:
        if layout not in self._bindings:
            self._bindings[layout] = StateBinding(self, layout)
        return self._bindings[layout]


class StateBinding:
    """Moves the carry and the rebound slots into a program's memory and out again, for a layout."""

    def __init__(self, memory: Memory, layout: Layout) -> None:
        state = {b: each for b, (each, _) in state_allocations(memory.tree, layout).items()}
        self._memory, self._spec = memory, layout.carry
        self._carry = [
            view.over(memory.storage(state[view.buffer])) if view.numel else view.empty()
            for view in layout.carry.carried
        ]
        self._rebound = [(i, layout.slots[i]) for i in sorted(memory.tree.rebound)]
        self._allocations = {view.buffer: state[view.buffer] for _, view in self._rebound}
        self._owned = {
            view.buffer: (i, as_bytes(memory.storage(state[view.buffer]), layout.nbytes[i]))
            for i, view in self._rebound
            if state[view.buffer].kind == "owned"
        }

    def copy_in(self, carry: list[Tensor], snapshot: Snapshot) -> None:
        if carry:
            torch._foreach_copy_(self._carry, carry)
        for i, inside in self._owned.values():
            inside.copy_(as_bytes(snapshot.tensors[i].untyped_storage()))

    def copy_out(self, snapshot: Snapshot) -> TensorDictBase:
        """Give each rebound slot a new tensor, as the step itself would, and return the carry."""
        storages = {
            buffer: self._owned[buffer][1].clone().untyped_storage()
            if buffer in self._owned
            else self._memory.storage(allocation)
            for buffer, allocation in self._allocations.items()
        }
        tensors: dict[View, Tensor] = {}
        for i, view in self._rebound:
            if view not in tensors:
                tensors[view] = view.over(storages[view.buffer])
            snapshot.rebind(i, tensors[view])
        return unflatten(self._spec, map(torch.clone, self._carry))
