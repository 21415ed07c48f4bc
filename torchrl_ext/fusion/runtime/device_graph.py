"""Runs a step that lies wholly on one accelerator, with no host read until the output is full."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from torchrl_ext.devices import resolve_device
from torchrl_ext.fusion.errors import Miscompiled
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.passes.instructions import MemoryPlan, Run
from torchrl_ext.fusion.passes.predication import PredicatedGraph
from torchrl_ext.fusion.passes.write_back import WrittenBack
from torchrl_ext.fusion.runtime.checking import FirstUseCheck
from torchrl_ext.fusion.runtime.launcher import Launcher
from torchrl_ext.fusion.runtime.memory import NOTHING_LENT, Lent, Memory
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.runtime.program import Stop, load
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.callbacks import RecordedCall

STEPS_PER_REPLAY = 8  # With this many in a graph, the host stays well ahead of the device.
# Rows bound for another device wait here for this many steps, so that the accelerator's memory does
# not grow with a batch. Others wait until the run is over.
STEPS_PER_DOWNLOAD = 16
SPARE_BYTES = 1 << 16  # Room for many small rows, so that a longer run needs no new capture.


class DeviceGraphProgram:
    """A predicated step, captured as a device graph (such as a CUDA graph) and replayed.

    Args:
        graph: The step, from one layout.
        step: The same with its write-back.
        plan: The schedule and memory of that.
        on_failure: Told why, if it cannot be captured. Its kernels are then launched one by one.
    """

    def __init__(
        self,
        graph: PredicatedGraph,
        step: WrittenBack,
        plan: MemoryPlan,
        on_failure: Callable[[str], None],
    ) -> None:
        load(plan.schedule)
        self._step, self._plan, self._on_failure = step, plan, on_failure
        self.memory = Memory(plan, mirror_generators=False, in_place=())
        (block,), (self._layout,) = plan.schedule.bodies, plan.schedule.tree.roots
        tensor, self._can_stop = self.memory.resolver(block), graph.can_stop
        if graph.can_stop:
            self._alive, self._count = tensor(graph.alive), tensor(graph.count)
        self._position, self._packed = tensor(step.position), tensor(step.packed)
        self._rows = self._packed.new_empty(0, len(self._packed))
        self._captures = resolve_device(self._packed.device).can_capture
        self._checks: dict[Run, FirstUseCheck] = {}
        self._launchers: list[Launcher] = []
        self._replay_many: Callable[[], None] | None = None

    def run(
        self,
        layout: Layout,
        carry: list[Tensor],
        snapshot: Snapshot,
        output: OutputBuffer,
        start: int,
        lent: Lent = NOTHING_LENT,
        once: bool = False,
    ) -> Stop:
        """As `Program.run`."""
        memory, stays = self.memory, output.device in (None, self._packed.device)
        self.prepare(snapshot, layout, output, lent)
        memory.binding(layout).copy_in(carry, snapshot)
        self._begin()
        states, at, error = memory.generators.states(), start, None
        end = start + 1 if once else output.steps
        while at < end and error is None:
            count, error = self._advance(min(len(self._rows), end - at))
            rows = self._rows[:count] if stays else self._rows[:count].to(output.device)
            output.write_steps(at, self._columns(rows))
            at += count
        taken = int(self._count) if self._can_stop else at - start
        if taken < at - start:
            # Python has to draw what the step that stopped drew, or rare outcomes would be skipped.
            # Steps now change nothing, so running as many as counted brings the generators there.
            for generator, state in states:
                generator.set_state(state)
            left = taken if states else 0
            while left:
                left -= self._advance(min(len(self._rows), left))[0]
        data = memory.binding(layout).copy_out(snapshot, taken > 0)
        return Stop(start + taken, data, layout, [], error)

    def prepare(
        self, snapshot: Snapshot, layout: Layout, output: OutputBuffer, lent: Lent = NOTHING_LENT
    ) -> None:
        """Bind it to the present state, and make room for an output."""
        stays = output.device in (None, self._packed.device)
        room = output.steps if stays else STEPS_PER_DOWNLOAD
        if self.memory.attach(snapshot, layout, lent) or room > len(self._rows):
            self._bind(max(room, SPARE_BYTES // len(self._packed) if stays else 0))

    def entry(self, layout: Layout) -> int | None:
        return 0 if layout == self._layout else None

    def step_once(self, entry: int) -> Layout | None:
        """As `Program.step_once`. The step's row is in `row`."""
        if not all(launcher.checked for launcher in self._launchers):
            return None
        self._begin()
        states = self.memory.generators.states() if self._can_stop else []
        self._advance(1)
        if not self._can_stop or int(self._count):
            return self._layout
        for generator, state in states:
            generator.set_state(state)
        return None

    def row(self, output: OutputBuffer) -> list[Tensor]:
        """Where `step_once` leaves each entry of its row."""
        return [column[0] for column in self._columns(self._packed.unsqueeze(0))]

    def stop_soon(self) -> bool:
        """Its launches take little time, so the run may as well end as planned."""
        return True

    def last_calls(self) -> list[RecordedCall]:
        return []

    def _begin(self) -> None:
        if self._can_stop:
            self._alive.fill_(True)
            self._count.zero_()

    def _advance(self, steps: int) -> tuple[int, Miscompiled | None]:
        """Run steps into the first rows. It runs fewer only if generated code is found wrong."""
        self._position.fill_(-1)
        done, (first, *others) = 0, self._launchers
        one_graph = self._captures and not others
        while done < steps:
            if one_graph and first.checked and steps - done >= STEPS_PER_REPLAY:
                self._replay_many = self._replay_many or first.repeated(STEPS_PER_REPLAY)
                self._replay_many()
                done += STEPS_PER_REPLAY
                continue
            for launch in self._launchers:
                launch()
            if not self._captures:
                self._rows[done].copy_(self._packed)
            done += 1
            if failure := next(filter(None, (each.failure for each in self._launchers)), None):
                return done, failure
        return done, None

    def _bind(self, rows: int) -> None:
        """One graph for the whole step, unless an op that no graph can hold cuts it in several."""
        self._rows = self._packed.new_empty(rows, len(self._packed))
        # A graph has to find the row's place on the device. Without one, `_advance` copies it,
        # because `index_copy_` runs over all rows on MPS with torch 2.11.
        then = []
        if self._captures:
            # As words, which take a quarter of the work of bytes.
            words, row = self._rows.view(torch.int32), self._packed.view(torch.int32).unsqueeze(0)
            then.append(partial(words.index_copy_, 0, self._position, row))
        grouped = itertools.groupby(self._plan.schedule.runs(), lambda run: run.accelerator)
        groups = [list(runs) for _, runs in grouped]
        options = (self.memory, self._checks, self._on_failure)
        self._launchers = [Launcher(runs, *options) for runs in groups[:-1]]
        self._launchers.append(Launcher(groups[-1], *options, then=then))
        self._replay_many = None

    def _columns(self, rows: Tensor) -> list[Tensor]:
        return [
            rows[:, view.byte_offset : view.byte_offset + view.numel * view.dtype.itemsize]
            .view(view.dtype)
            .view(len(rows), *view.size)
            for view in self._step.columns
        ]
