"""Compares generated code with torch on real data, before any of its results count."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch

from torchrl_ext.devices.compare import agree
from torchrl_ext.fusion.errors import KernelFault, Miscompiled
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.interpreter import Scratch, bind
from torchrl_ext.fusion.passes.instructions import Run
from torchrl_ext.fusion.runtime.memory import Memory

TOLERANCE = 1e-3  # After a whole run of ops.
HALF_PRECISION, HALF_TOLERANCE = (torch.bfloat16, torch.float16), 3e-2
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
        scratch: Scratch | None
        generators.push()
        try:
            scratch = Scratch(run.ops, partial(memory.storage_in, run.block))
            for op in run.ops:
                bind(op, scratch)()
            states = [(copy, each.get_state()) for each, copy in generators.mirrored.values()]
        except RuntimeError:
            # The step counts on these kernels not to fail, and may have no backups to go back to.
            if any(kernel.may_fail for kernel in run.kernels):
                raise
            scratch = None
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
        if scratch is None:  # Memory was short. The next step tries again.
            return
        tensor = memory.resolver(run.block)
        results = [(tensor(view), scratch(view)) for view in run.checked]
        workspaces = {view for op in run.ops for view in schemas.workspaces(op)}
        compared = [(tensor(v), scratch(v)) for v in run.checked if v not in workspaces]
        words = [(actual[:WORDS_END], expected[:WORDS_END]) for actual, expected in states]
        halves = any(v.dtype in HALF_PRECISION for op in run.ops for v in op.outputs)
        tolerance = HALF_TOLERANCE if halves else TOLERANCE
        self.passed = self.failure is None and all(
            agree(*pair, tolerance) for pair in (*compared, *words)
        )
        if not self.passed:
            for actual, expected in (*results, *states):
                actual.copy_(expected)
            self._strikes += 1
            if self._strikes == STRIKES:
                self._fail("disagrees with torch")

    def _fail(self, how: str) -> None:
        message = f"generated code for {self._run.ops[0].where} {how}"
        self.failure = self.failure or Miscompiled(message, self._run.backend.name)
