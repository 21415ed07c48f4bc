"""Runs a step that lies wholly on one accelerator, with no host read until the output is full."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from torch import Tensor

from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.passes.instructions import MemoryPlan
from torchrl_ext.fusion.passes.predication import RING_STEPS, PredicatedGraph
from torchrl_ext.fusion.runtime.capturing import launcher
from torchrl_ext.fusion.runtime.memory import Memory
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.runtime.program import Stop
from torchrl_ext.fusion.state.snapshot import Snapshot


class DeviceGraphProgram:
    """A predicated step, captured as one device graph (such as a CUDA graph) and replayed.

    Args:
        graph: The step, from one layout.
        plan: Its schedule and memory.
        on_failure: Told why, if it cannot be captured. Its kernels are then launched one by one.
    """

    def __init__(
        self,
        graph: PredicatedGraph,
        plan: MemoryPlan,
        on_failure: Callable[[str], None],
    ) -> None:
        self._graph, self._plan, self._on_failure = graph, plan, on_failure
        self._memory = Memory(plan, mirror_generators=False, in_place=())
        self._launches: list[Callable[[], None]] = []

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
        if memory.attach(snapshot) or not self._launches:
            self._bind()
        memory.binding(layout).copy_in(carry, snapshot)
        self._alive.fill_(True)
        self._count.zero_()
        states = []
        for first in range(start, output.steps, RING_STEPS):
            count = min(RING_STEPS, output.steps - first)
            for _ in range(count):
                states.append(memory.generators.states())
                for launch in self._launches:
                    launch()
            output.write_steps(first, [ring[:count] for ring in self._rings])
        taken = int(self._count) if self._graph.can_stop else len(states)
        for generator, state in states[taken] if taken < len(states) else ():
            generator.set_state(state)
        return Stop(start + taken, memory.binding(layout).copy_out(snapshot), layout, [], None)

    def _bind(self) -> None:
        """One graph for the whole step, unless an op that no graph can hold cuts it in several."""
        (block,) = self._plan.schedule.bodies
        graph, memory, tensor = self._graph, self._memory, self._memory.resolver(block)
        groups = itertools.groupby(self._plan.schedule.runs(), lambda run: run.accelerator)
        self._launches = [launcher(list(runs), memory, self._on_failure) for _, runs in groups]
        self._alive, self._count = tensor(graph.alive), tensor(graph.count)
        self._rings = list(map(tensor, graph.rings))
