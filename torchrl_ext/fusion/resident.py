"""Runs a step that lies wholly on one accelerator, with no host read until the table is full."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_ext.devices import Device
from torchrl_ext.devices.capture import Captured
from torchrl_ext.fusion.eager import Scratch, bind
from torchrl_ext.fusion.ir import Buffer, Constant, Layout, Op, View, map_views
from torchrl_ext.fusion.memory import Memory
from torchrl_ext.fusion.predication import NeedsHost, Straightened
from torchrl_ext.fusion.program import Stop
from torchrl_ext.fusion.schedule import Run, Schedule, Store
from torchrl_ext.fusion.snapshot import Snapshot
from torchrl_ext.fusion.table import Table
from torchrl_ext.fusion.tree import Tree

RING_STEPS = 16  # Rows wait on the device for this long, so its memory does not grow with a table.


class ResidentProgram:
    """The steps from one layout, as one device graph that is replayed.

    Raises:
        NeedsHost: The step cannot run this way.
    """

    def __init__(
        self, tree: Tree, layout: Layout, device: Device, on_failure: Callable[[str], None]
    ) -> None:
        self._device, self._layout, self._on_failure = device, layout, on_failure
        self._straight = Straightened(tree, layout, device.torch)
        root = self._straight.tree.roots[layout]
        root.ops = _fold_host_ops(root.ops, device.torch)
        self._schedule = Schedule(self._straight.tree, None, steady=False)
        self._memory = Memory(self._schedule, hold=False)
        self._step: Callable[[], None] | None = None
        self._ring: list[Tensor] = []

    def run(
        self, layout: Layout, carry: list[Tensor], snapshot: Snapshot, table: Table, start: int
    ) -> Stop:
        """As `Program.run`."""
        memory = self._memory
        if memory.anchor(snapshot) or self._step is None:
            self._step = self._bind()
        memory.door(layout).enter(carry, snapshot)
        self._alive.fill_(True)
        self._count.zero_()
        states = []
        for first in range(start, table.steps, RING_STEPS):
            count = min(RING_STEPS, table.steps - first)
            for _ in range(count):
                states.append(memory.generator_states())
                self._step()
            table.write_steps(first, [ring[:count] for ring in self._ring])
        taken = int(self._count) if self._straight.can_stop else len(states)
        for generator, state in states[taken] if taken < len(states) else ():
            generator.set_state(state)
        return Stop(start + taken, memory.door(layout).leave(snapshot), layout, [], None)

    def _bind(self) -> Callable[[], None]:
        calls: list[Callable[[], object]] = []
        for instruction in self._schedule.instructions:
            if isinstance(instruction, Run | Store):
                tensor = self._memory.resolver(instruction.cells)
            if isinstance(instruction, Run):
                calls += [bind(op, tensor) for op in instruction.ops]
            elif isinstance(instruction, Store):
                calls.append(self._bind_store(*map(tensor, instruction.row)))
        self._alive, self._count = tensor(self._straight.alive), tensor(self._straight.count)

        def work() -> None:
            for call in calls:
                call()

        return Captured(self._device, work, self._memory.loose, self._on_failure)

    def _bind_store(self, *row: Tensor) -> Callable[[], None]:
        *values, position = row
        ring = self._ring = [value.new_empty(RING_STEPS, *value.shape) for value in values]

        def store() -> None:
            index = position.remainder(RING_STEPS).view(1)
            for rows, value in zip(ring, values, strict=True):
                rows.index_copy_(0, index, value.unsqueeze(0))

        return store


def _fold_host_ops(ops: list[Op], device: torch.device) -> list[Op]:
    """Work out once what the step computes on the host from constants. A graph cannot hold it."""
    folded: list[Op] = []
    known: set[Buffer] = set()
    remaining = []
    for op in ops:
        local = all(view.buffer.device == device for view in (*op.reads, *op.outputs))
        if (
            local
            or not all(v.buffer.kind == "const" or v.buffer in known for v in op.reads)
            or op.rng
        ):
            remaining.append(op)
        else:
            folded.append(op)
            known.update(view.buffer for view in op.outputs)
    scratch = Scratch(folded, lambda buffer: buffer.name.tensor.untyped_storage())  # type: ignore[attr-defined]
    for op in folded:
        bind(op, scratch)()

    def constant(view: View) -> View:
        if view.buffer not in known:
            return view
        value = Constant(scratch(view))
        return View.of(Buffer("const", value, view.buffer.device), value.tensor)

    result = [
        Op(torch.ops.aten.clone.default, (constant(view),), results=(view,))
        for op in folded
        for view in op.outputs
        if view.buffer.device == device
    ]
    known = {buffer for buffer in known if buffer.device != device}
    for op in remaining:
        args = tuple(map_views(constant, argument, tuple) for argument in op.args)
        op = Op(op.target, args, op.kwargs, op.results, op.writes, op.rng, op.where)
        if any(
            v.buffer.device != device and v.buffer.kind != "const" for v in (*op.reads, *op.outputs)
        ):
            raise NeedsHost(f"{op.where} uses a tensor on another device")
        result.append(op)
    return result
