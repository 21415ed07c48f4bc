"""Compares generated code with torch on real data, before any of its results count."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from torchrl_ext.devices.compare import agree
from torchrl_ext.fusion.errors import Miscompiled
from torchrl_ext.fusion.ir.interpreter import Scratch, bind
from torchrl_ext.fusion.passes.instructions import Run
from torchrl_ext.fusion.runtime.memory import Memory

TOLERANCE = 1e-3  # After a whole run of ops.
STRIKES = 3  # Rounding can tip a comparison or an argmax, so one difference proves nothing.
WORDS_END = 5016  # Where the words of a CPU generator's state end, and its spare normal follows.


class FirstUseCheck:
    """Runs the ops of a `Run` both ways until the two agree. Till then, torch's results are kept.

    Attributes:
        passed: Whether they have agreed.
    """

    def __init__(self, run: Run, memory: Memory) -> None:
        self.passed = False
        self._run, self._memory, self._strikes = run, memory, 0

    def __call__(self, launch: Callable[[], object]) -> None:
        """Call `launch`, which runs the generated kernels, and check what it does.

        Raises:
            Miscompiled: They have disagreed too often.
        """
        run, memory, generators = self._run, self._memory, self._memory.generators
        scratch = Scratch(run.ops, partial(memory.storage_in, run.block))
        generators.push()
        try:
            for op in run.ops:
                bind(op, scratch)()
            states = [(copy, each.get_state()) for each, copy in generators.mirrored.values()]
        finally:
            for generator, copy in generators.mirrored.values():
                generator.set_state(copy)
            generators.pull()
        launch()
        tensor = memory.resolver(run.block)
        results = [(tensor(view), scratch(view)) for view in run.checked]
        words = [(actual[:WORDS_END], expected[:WORDS_END]) for actual, expected in states]
        self.passed = all(agree(*pair, TOLERANCE) for pair in (*results, *words))
        if not self.passed:
            for actual, expected in (*results, *states):
                actual.copy_(expected)
            self._strikes += 1
            if self._strikes == STRIKES:
                raise Miscompiled(f"native code for {run.ops[0].where} disagrees with torch")
