"""Launches runs of kernels: checked while they are new, and then as one device graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from torchrl_ext.devices import resolve_device
from torchrl_ext.devices.capture import Captured, Effects
from torchrl_ext.fusion.errors import Miscompiled
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.interpreter import as_bytes, try_out
from torchrl_ext.fusion.passes.instructions import Run
from torchrl_ext.fusion.runtime.checking import FirstUseCheck
from torchrl_ext.fusion.runtime.memory import Memory

MIN_CAPTURED_OPS = 3  # Fewer are launched as quickly as a graph of them is replayed.

Call = Callable[[], object]


class Launcher:
    """Launches the kernels of some runs in a row, whenever it is called.

    Args:
        runs: They belong to one block, and have the same `accelerator`.
        memory: The program's memory.
        checks: The check of each run of generated code. It adds those that are missing.
        on_failure: Told why the kernels could not be captured; None captures nothing.
        then: More work on the same accelerator, to go into the same graph. Doing it again must
            overwrite what it did, as it is not undone after the graph's trial.
    """

    def __init__(
        self,
        runs: Sequence[Run],
        memory: Memory,
        checks: dict[Run, FirstUseCheck],
        on_failure: Callable[[str], None] | None,
        then: Sequence[Call] = (),
    ) -> None:
        self._runs, self._memory, self._on_failure = runs, memory, on_failure
        tensor = memory.resolver(runs[0].block)
        self._parts: list[tuple[FirstUseCheck | None, list[Call]]] = []
        for run in runs:
            if run.backend.generates_code and run not in checks:
                checks[run] = FirstUseCheck(run, memory)
            calls = [run.backend.bind(k, tensor) for k in run.kernels if not k.invariant]
            self._parts.append((checks.get(run), calls))
        self._parts.append((None, list(then)))
        self._checks = [check for check, _ in self._parts if check is not None]
        self._trusted = self.repeated(1)
        self.checked = all(check.passed for check in self._checks)

    @property
    def failure(self) -> Miscompiled | None:
        """Whether some generated code has to be given up. Its results were torch's, so far."""
        return next(filter(None, (check.failure for check in self._checks)), None)

    def __call__(self) -> None:
        if self.checked:
            self._trusted()
            return
        for check, calls in self._parts:
            launch = partial(_call_all, calls)
            if check is None or check.passed:
                launch()
            else:
                check(launch)
        self.checked = all(check.passed for check in self._checks)

    def repeated(self, times: int) -> Callable[[], None]:
        """A function that launches all kernels so many times over, with no check."""
        work = partial(_call_all, [call for _, calls in self._parts for call in calls] * times)
        accelerator, ops = self._runs[0].accelerator, sum(len(run.ops) for run in self._runs)
        if self._on_failure is None or accelerator is None or ops < MIN_CAPTURED_OPS:
            return work
        reference = partial(_call_all, [self._interpret] * times)
        effects = _effects(self._runs, self._memory)._replace(reference=reference)
        return Captured(resolve_device(accelerator), work, effects, self._on_failure)

    def _interpret(self) -> None:
        """Do what one launch does, with torch's own ops in place of generated kernels."""
        block = self._runs[0].block
        tensor = self._memory.resolver(block)
        for run, (_, calls) in zip(self._runs, self._parts, strict=False):
            if not run.backend.generates_code:
                _call_all(calls)
                continue
            scratch = try_out(run.ops, partial(self._memory.storage_in, block), run.checked)
            for view in run.checked:
                tensor(view).copy_(scratch(view))


def _call_all(calls: list[Call]) -> None:
    for call in calls:
        call()


def _effects(runs: Sequence[Run], memory: Memory) -> Effects:
    block, ops = runs[0].block, [op for run in runs for op in run.ops]
    tensor, allocations = memory.resolver(block), memory.plan.allocations[block]
    # Generated code keeps some temporaries in no allocation at all.
    written = {allocations[v.buffer] for op in ops for v in op.outputs if v.buffer in allocations}
    # Random ops come first, so that a difference is blamed on one and not on what follows it.
    makers = {view: op for op in ops if op.rng for view in op.outputs}
    lasting = set(runs[-1].checked)
    for op in ops:
        kept = (view for view in op.outputs if view in lasting or view.buffer.kind != "temp")
        makers.update((view, op) for view in kept if view not in makers)
    for op in ops:
        for view in schemas.workspaces(op):
            makers.pop(view, None)
    drawn_from = {op.rng for op in ops}
    return Effects(
        [as_bytes(memory.storage(allocation)) for allocation in written],
        [(f"the result of {op.target} at {op.where}", tensor(view)) for view, op in makers.items()],
        [generator for buffer, generator in memory.generators.all.items() if buffer in drawn_from],
    )
