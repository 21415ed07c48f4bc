"""Runs a step that lies wholly on one accelerator, with no host read until the output is full."""

from __future__ import annotations

from collections.abc import Callable

from torch import Tensor

from torchrl_ext.devices import Device
from torchrl_ext.devices.capture import Captured
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.passes.instructions import MemoryPlan, Run, Store
from torchrl_ext.fusion.passes.predication import PredicatedGraph
from torchrl_ext.fusion.runtime.memory import Memory
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.runtime.program import Stop
from torchrl_ext.fusion.state.snapshot import Snapshot

# Rows wait on the device for this many steps, so that its memory does not grow with the output.
RING_STEPS = 16


class DeviceGraphProgram:
    """A predicated step, captured as one device graph (such as a CUDA graph) and replayed.

    Args:
        graph: The step, from one layout.
        plan: Its schedule and memory.
        device: Where it runs.
        on_failure: Told why, if it cannot be captured. Its kernels are then launched one by one.
    """

    def __init__(
        self,
        graph: PredicatedGraph,
        plan: MemoryPlan,
        device: Device,
        on_failure: Callable[[str], None],
    ) -> None:
        self._graph, self._plan, self._device, self._on_failure = graph, plan, device, on_failure
        self._memory = Memory(plan, mirror_generators=False)
        self._step: Callable[[], None] | None = None
        self._ring: list[Tensor] = []

    def run(
        self,
        layout: Layout,
        carry: list[Tensor],
        snapshot: Snapshot,
        output: OutputBuffer,
        start: int,
    ) -> Stop:
        """As `Program.run`."""
        memory = self._memory
        if memory.attach(snapshot) or self._step is None:
            self._step = self._bind()
        memory.binding(layout).copy_in(carry, snapshot)
        self._alive.fill_(True)
        self._count.zero_()
        states = []
        for first in range(start, output.steps, RING_STEPS):
            count = min(RING_STEPS, output.steps - first)
            for _ in range(count):
                states.append(memory.generators.states())
                self._step()
            output.write_steps(first, [ring[:count] for ring in self._ring])
        taken = int(self._count) if self._graph.can_stop else len(states)
        for generator, state in states[taken] if taken < len(states) else ():
            generator.set_state(state)
        return Stop(start + taken, memory.binding(layout).copy_out(snapshot), layout, [], None)

    def _bind(self) -> Callable[[], None]:
        ((block, instructions),) = self._plan.schedule.bodies.items()
        tensor = self._memory.resolver(block)
        calls: list[Callable[[], object]] = []
        for instruction in instructions:
            if isinstance(instruction, Run):
                calls += [instruction.backend.bind(each, tensor) for each in instruction.kernels]
            elif isinstance(instruction, Store):
                calls.append(self._bind_store(*map(tensor, instruction.row)))
        self._alive, self._count = tensor(self._graph.alive), tensor(self._graph.count)

        def work() -> None:
            for call in calls:
                call()

        return Captured(self._device, work, self._memory.generators.unmirrored, self._on_failure)

    def _bind_store(self, *row: Tensor) -> Callable[[], None]:
        *values, position = row
        ring = self._ring = [value.new_empty(RING_STEPS, *value.shape) for value in values]

        def store() -> None:
            index = position.remainder(RING_STEPS).view(1)
            for rows, value in zip(ring, values, strict=True):
                rows.index_copy_(0, index, value.unsqueeze(0))

        return store
