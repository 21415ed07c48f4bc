"""The flat form of a step, which scheduling and memory planning produce and the runtime runs."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from torchrl_ext.fusion.backends.base import Backend, Kernel
from torchrl_ext.fusion.ir.ops import Buffer, Guard, Op, View
from torchrl_ext.fusion.ir.traces import Layout, StepResult
from torchrl_ext.fusion.ir.tree import Block, Tree


class Allocation(NamedTuple):
    """A piece of real memory, in which one or more buffers lie.

    | `kind`   | Holds                                                                         |
    |----------|-------------------------------------------------------------------------------|
    | external | a slot that no step rebinds, such as a weight. See `StateCopies`              |
    | owned    | a slot that steps rebind. It is copied in before a run, and out after it      |
    | uploaded | an accelerator's copy of a slot on the CPU. It is made before each run        |
    | backup   | the copy of another allocation from before the step                           |
    | work     | temporaries, one after the other                                              |
    | other    | the one buffer of that kind, such as "carry" or "const"                       |
    """

    kind: str
    name: Hashable
    device: torch.device


Allocations = dict[Buffer, Allocation]


class Backup(NamedTuple):
    """State that a step writes in place is copied first, so that the step can be taken back."""

    original: Allocation
    nbytes: int

    @property
    def spare(self) -> Allocation:
        return Allocation("backup", self.original, self.original.device)


@dataclass(eq=False)
class Begin:
    """Starts a step, by making its backups."""

    backups: list[Backup]


@dataclass(eq=False)
class Run:
    """Launches the kernels of some ops in a row, which have the same back end and devices.

    Attributes:
        checked: What the ops leave for later ones. Generated code and device graphs are compared
            with torch's own kernels by these.
        accelerator: The one that they run on, if a device graph can hold them.
        journaled: The buffers that have no backup, so that writes to them go through a journal.
    """

    block: Block
    ops: list[Op]
    backend: Backend
    kernels: Sequence[Kernel]
    checked: list[View]
    accelerator: torch.device | None
    journaled: set[Buffer] = field(default_factory=set)


@dataclass(eq=False)
class Branch:
    """Evaluates a guard, and jumps to the block for its outcome."""

    block: Block
    guard: Guard


@dataclass(eq=False)
class Store:
    """Copies the step's row to the output buffer."""

    block: Block
    row: list[View]


@dataclass(eq=False)
class Finish:
    """Ends a step. The next begins in this layout."""

    layout: Layout


Instruction = Begin | Run | Branch | Store | Finish


@dataclass(eq=False)
class Schedule:
    """The instructions for a tree.

    Attributes:
        backends: Those that its ops were offered to.
        begins: The first instruction of a step from each layout.
        bodies: The instructions of each block.
        live_in: For each block, the buffers that it or its branches need from earlier blocks.
    """

    tree: Tree
    backends: Sequence[Backend]
    begins: dict[Layout, Begin] = field(default_factory=dict)
    bodies: dict[Block, list[Instruction]] = field(default_factory=dict)
    live_in: dict[Block, set[Buffer]] = field(default_factory=dict)

    def runs(self) -> Iterator[Run]:
        bodies = (self.bodies[block] for block in self.tree.blocks())
        return (each for body in bodies for each in body if isinstance(each, Run))

    def kernels(self, backend: Backend) -> list[Kernel]:
        return [kernel for run in self.runs() if run.backend is backend for kernel in run.kernels]


@dataclass(eq=False)
class MemoryPlan:
    """Where the buffers of a schedule lie.

    Attributes:
        allocations: For each block, the allocation of every buffer that it uses.
        sizes: The bytes of each allocation that a program has to make.
        used: The allocations that some instruction reads or writes.
    """

    schedule: Schedule
    allocations: dict[Block, Allocations] = field(default_factory=dict)
    sizes: dict[Allocation, int] = field(default_factory=dict)
    used: set[Allocation] = field(default_factory=set)


def state_allocations(tree: Tree, layout: Layout) -> dict[Buffer, tuple[Allocation, int]]:
    """The allocation and the bytes of each buffer that holds state between two steps."""
    slots = list(enumerate(zip(layout.slots, layout.nbytes, strict=True)))
    found: dict[Buffer, tuple[Allocation, int]] = {}
    for i, (view, nbytes) in slots:  # A storage is external if any slot always refers to it.
        if i not in tree.rebound:
            found.setdefault(view.buffer, (Allocation("external", i, view.buffer.device), nbytes))
    for _, (view, nbytes) in slots:
        owned = Allocation("owned", view.buffer.name, view.buffer.device)
        found.setdefault(view.buffer, (owned, nbytes))
    for view in layout.carry.carried:
        found[view.buffer] = (Allocation(*view.buffer), view.extent)
    return found


def state_moves(tree: Tree, result: StepResult) -> dict[View, View]:
    """For each place where the next step expects its carry or a rebound slot, the new value."""
    layout, state = result.layout, state_allocations(tree, result.layout)
    moves = dict(zip(layout.carry.carried, result.carry, strict=True))
    for view, source, nbytes in zip(layout.slots, result.sources, layout.nbytes, strict=True):
        if state[view.buffer][0].kind == "owned":
            whole = view.whole(nbytes)
            moves[whole] = whole._replace(buffer=source)
    return moves


def written_state(tree: Tree, layout: Layout) -> dict[Allocation, int]:
    """The state that steps from this layout write in place, with its bytes."""
    state = state_allocations(tree, layout)
    views = (view for block in tree.roots[layout].walk() for op in block.ops for view in op.writes)
    return dict(state[view.buffer] for view in views if view.buffer in state)


def invariant_buffers(tree: Tree, layout: Layout) -> set[Buffer]:
    """The state of this layout that no step rebinds or writes."""
    written = {allocation for each in tree.roots for allocation in written_state(tree, each)}
    return {
        buffer
        for buffer, (allocation, _) in state_allocations(tree, layout).items()
        if allocation.kind == "external" and allocation not in written
    }
