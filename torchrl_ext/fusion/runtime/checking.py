"""Compares generated code with torch on real data, before any of its results count."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from torchrl_ext.devices.base import rewinding
from torchrl_ext.devices.compare import Pair, first_difference, tolerance_for
from torchrl_ext.fusion.errors import KernelFault, Miscompiled
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.interpreter import Scratch, as_bytes, try_out
from torchrl_ext.fusion.ir.ops import Buffer, View
from torchrl_ext.fusion.passes.instructions import Run
from torchrl_ext.fusion.runtime.memory import Memory

STRIKES = 3  # Rounding can tip a comparison or an argmax, so one difference proves nothing.
WORDS_END = 5016  # Where the words of a CPU generator's state end, and its spare normal follows.


class FirstUseCheck:
    """Runs the ops of a `Run` both ways until the two agree. Till then, torch's results are kept.

    Attributes:
        passed: Whether they have agreed.
        failure: Set once they have disagreed too often, or the kernels could not be launched.
    """

    def __init__(self, run: Run, memory: Memory) -> None:
        self.passed = False
        self.failure: Miscompiled | None = None
        self._run, self._memory, self._strikes = run, memory, 0

    def __call__(self, launch: Callable[[], object]) -> None:
        """Call `launch`, which runs the generated kernels, and check what it does."""
        run, memory, generators = self._run, self._memory, self._memory.generators
        reference: _Reference | None
        generators.push()
        try:
            reference = _Reference(run, memory)
            expected = reference.compute()
            states = [(copy, each.get_state()) for each, copy in generators.mirrored.values()]
        except RuntimeError:
            # The step counts on these kernels not to fail, and may have no backups to go back to.
            if any(kernel.may_fail for kernel in run.kernels):
                raise
            reference = None
        finally:
            for generator, copy in generators.mirrored.values():
                generator.set_state(copy)
            generators.pull()
        try:
            launch()
        except (KernelFault, torch.OutOfMemoryError):
            raise
        except Exception as error:  # Triton compiles some kernels only at their first launch.
            self._fail(f"cannot be launched ({error!r:.300})")
        if reference is None:  # Memory was short. The next step tries again.
            return
        try:
            self.passed = self.failure is None and self._agrees(reference, expected, states)
            self._strikes += not self.passed
        except torch.OutOfMemoryError:
            pass  # Likewise.
        if not self.passed:
            tensor = memory.resolver(run.block)
            for view in run.checked:
                tensor(view).copy_(expected(view))
            for copy, state in states:
                copy.copy_(state)
            if self._strikes == STRIKES:
                self._fail("disagrees with torch")

    def _agrees(
        self, reference: _Reference, expected: Scratch, states: list[tuple[Tensor, Tensor]]
    ) -> bool:
        run, tensor = self._run, self._memory.resolver(self._run.block)
        workspaces = {view for op in run.ops for view in schemas.workspaces(op)}
        views = [view for view in dict.fromkeys(run.checked) if view not in workspaces]
        pairs = [Pair("", tensor(view), expected(view), reference.before(view)) for view in views]
        words = [Pair("", actual[:WORDS_END], state[:WORDS_END]) for actual, state in states]
        tolerance = tolerance_for(view.dtype for op in run.ops for view in op.outputs)
        return first_difference(words) is None and (
            first_difference(pairs, tolerance, lambda: reference.compute_again(views)) is None
        )

    def _fail(self, how: str) -> None:
        message = f"generated code for {self._run.ops[0].where} {how}"
        self.failure = self.failure or Miscompiled(message, self._run.backend.name)


class _Reference:
    """A run's ops on torch's own kernels. It keeps the inputs that a launch may overwrite."""

    def __init__(self, run: Run, memory: Memory) -> None:
        self._run, self._memory = run, memory
        self._states = [(each, each.get_state()) for each, _ in memory.generators.mirrored.values()]
        made = {view.buffer for op in run.ops for view in op.results if view is not None}
        # A temporary's memory goes to another once it has been read for the last time.
        passing = {view.buffer for op in run.ops for view in op.reads if view.buffer.kind == "temp"}
        passing.update(view.buffer for op in run.ops for view in op.writes)
        used = {view.buffer for op in run.ops for view in op.reads if view.numel}
        self._kept = {
            buffer: as_bytes(memory.storage_in(run.block, buffer)).clone().untyped_storage()
            for buffer in (passing & used) - made
        }
        # The input that each output is an update of, as `w` for both `w -= step` and `w - step`.
        self._origins: dict[Buffer, View] = {}
        for op in run.ops:
            if op.reads and op.outputs and not op.writes and torch.Tag.pointwise in op.target.tags:
                first = op.reads[0]
                origin = self._origins.get(first.buffer, first)
                if origin.buffer.kind in ("state", "carry"):
                    self._origins[op.outputs[0].buffer] = origin

    def compute(self) -> Scratch:
        return try_out(self._run.ops, self._input, self._run.checked)

    def compute_again(self, views: list[View]) -> list[Tensor]:
        """After a launch, with the same random numbers."""
        with rewinding(generator for generator, _ in self._states):
            for generator, state in self._states:
                generator.set_state(state)
            return list(map(self.compute(), views))

    def before(self, view: View) -> Tensor | None:
        old = view if view.buffer in self._kept else self._origins.get(view.buffer)
        if old is None or not old.numel or (old.dtype, old.size) != (view.dtype, view.size):
            return None
        return old.over(self._input(old.buffer)).to(view.buffer.device)

    def _input(self, buffer: Buffer) -> torch.UntypedStorage:
        kept = self._kept.get(buffer)
        return self._memory.storage_in(self._run.block, buffer) if kept is None else kept
