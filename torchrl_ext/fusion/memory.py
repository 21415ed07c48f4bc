"""The memory of a program, and how state moves between it and the user's objects."""

from __future__ import annotations

import ctypes
import hashlib
import threading
from collections.abc import Callable
from functools import partial

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.eager import allocate, as_bytes
from torchrl_ext.fusion.forms import unflatten
from torchrl_ext.fusion.ir import Buffer, Constant, Layout, View
from torchrl_ext.fusion.native.primitives import is_host
from torchrl_ext.fusion.schedule import Backup, Cell, Cells, Schedule
from torchrl_ext.fusion.snapshot import Snapshot


class Memory:
    """The storage of each cell of a schedule.

    Args:
        schedule: The schedule.
        hold: Keep the state of the host's generators in cells during a run, for native code.

    Attributes:
        held: Those generators, each with the state in its cell.
        loose: The other generators.
    """

    def __init__(self, schedule: Schedule, hold: bool) -> None:
        self._schedule = schedule
        self.generators = generators = schedule.tree.generators
        self.held = {b: (g, g.get_state()) for b, g in generators.items() if hold and is_host(b)}
        self.loose = [g for buffer, g in generators.items() if buffer not in self.held]
        self.generator_backups: list[Backup] = []
        self._pulled: list[tuple[torch.Generator, Tensor]] = []
        self.storages = {cell: allocate(size, cell.device) for cell, size in schedule.sizes.items()}
        for buffer, (_, state) in self.held.items():
            cell, spare = Cell(*buffer), Cell("backup", buffer, buffer.device)
            self.storages[cell] = state.untyped_storage()
            self.storages[spare] = allocate(state.nbytes, buffer.device)
            self.generator_backups.append(Backup(cell, spare, state.nbytes))
        self._anchors: list[int] | None = None
        self._doors: dict[Layout, _Door] = {}

    def storage(self, cell: Cell) -> torch.UntypedStorage:
        if isinstance(cell.name, Constant):
            return cell.name.tensor.untyped_storage()
        return self.storages[cell]

    def find(self, cells: Cells, buffer: Buffer) -> torch.UntypedStorage:
        return self.storage(cells.get(buffer) or Cell(*buffer))

    def address(self, cell: Cell) -> int:
        return self.storage(cell).data_ptr()

    def copier(self, target: Cell, source: Cell, nbytes: int) -> Callable[[], object]:
        return partial(
            as_bytes(self.storage(target), nbytes).copy_, as_bytes(self.storage(source), nbytes)
        )

    def resolver(self, cells: Cells) -> Callable[[View], Tensor]:
        def tensor(view: View) -> Tensor:
            if not view.numel:
                return torch.empty(view.size, dtype=view.dtype, device=view.buffer.device)
            return view.over(self.find(cells, view.buffer))

        return tensor

    def anchor(self, snapshot: Snapshot) -> bool:
        """Use the storages that the slots have now. Says whether any has moved."""
        addresses = list(snapshot.addresses)
        for i in self._schedule.tree.rebound:
            addresses[i] = 0
        moved, self._anchors = addresses != self._anchors, addresses
        for i, tensor in enumerate(snapshot.tensors if moved else ()):
            self.storages[Cell("anchor", i, tensor.device)] = tensor.untyped_storage()
        return moved

    def door(self, layout: Layout) -> _Door:
        if layout not in self._doors:
            self._doors[layout] = _Door(self, layout, self._schedule)
        return self._doors[layout]

    def pull(self) -> None:
        """Copy the state of the held generators into their cells."""
        self._pulled = [(generator, generator.get_state()) for generator, _ in self.held.values()]
        for (_, state), (_, value) in zip(self.held.values(), self._pulled, strict=True):
            ctypes.memmove(state.data_ptr(), value.data_ptr(), state.nbytes)

    def generator_states(self) -> list[tuple[torch.Generator, Tensor]]:
        """The state of every generator, just after `pull`."""
        return self._pulled + [(generator, generator.get_state()) for generator in self.loose]

    def push(self) -> None:
        """Hand the state in the cells back to the generators."""
        threads = threading.active_count() > 1
        for (generator, state), (_, pulled) in zip(self.held.values(), self._pulled, strict=True):
            if threads and not torch.equal(theirs := generator.get_state(), pulled):
                # Another thread drew meanwhile. Either state would repeat the other's numbers.
                both = hashlib.sha256(torch.cat([theirs, state]).numpy().tobytes()).digest()
                generator.manual_seed(int.from_bytes(both[:7]))
            else:
                generator.set_state(state)


class _Door:
    """Moves the carry and the rebound slots in and out, for one layout."""

    def __init__(self, memory: Memory, layout: Layout, schedule: Schedule) -> None:
        cells = schedule.registers(layout)
        self.layout = layout
        self._memory = memory
        self._carry = list(map(memory.resolver(cells), layout.carry.carried))
        self._rebound = [(i, layout.slots[i]) for i in sorted(schedule.tree.rebound)]
        self._cells = {view.buffer: cells[view.buffer] for _, view in self._rebound}
        self._own = {
            view.buffer: (i, as_bytes(memory.storage(cells[view.buffer]), layout.nbytes[i]))
            for i, view in self._rebound
            if cells[view.buffer].kind == "own"
        }

    def enter(self, carry: list[Tensor], snapshot: Snapshot) -> None:
        if carry:
            torch._foreach_copy_(self._carry, carry)
        for i, inside in self._own.values():
            inside.copy_(as_bytes(snapshot.tensors[i].untyped_storage()))

    def leave(self, snapshot: Snapshot) -> TensorDictBase:
        """Give each rebound slot a new tensor, as the step itself would, and return the carry."""
        storages = {
            buffer: self._own[buffer][1].clone().untyped_storage()
            if buffer in self._own
            else self._memory.storage(cell)
            for buffer, cell in self._cells.items()
        }
        tensors: dict[View, Tensor] = {}
        for i, view in self._rebound:
            if view not in tensors:
                tensors[view] = view.over(storages[view.buffer])
            snapshot.rebind(i, tensors[view])
        return unflatten(self.layout.carry, map(torch.clone, self._carry))
