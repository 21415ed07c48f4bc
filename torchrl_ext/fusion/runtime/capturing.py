"""Launches runs of kernels, as one device graph where that is possible."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from torchrl_ext.devices import resolve_device
from torchrl_ext.devices.capture import Captured, Effects
from torchrl_ext.fusion.ir.interpreter import as_bytes
from torchrl_ext.fusion.passes.instructions import Run
from torchrl_ext.fusion.runtime.memory import Memory

MIN_CAPTURED_KERNELS = 3  # Fewer are launched as quickly as a graph of them is replayed.


def launcher(
    runs: Sequence[Run], memory: Memory, on_failure: Callable[[str], None] | None
) -> Callable[[], None]:
    """A function that launches the kernels of some runs in a row.

    Args:
        runs: They belong to one block, and have the same `accelerator`.
        memory: The program's memory.
        on_failure: Told why they could not be captured; None captures nothing.
    """
    tensor, accelerator = memory.resolver(runs[0].block), runs[0].accelerator
    calls = [run.backend.bind(kernel, tensor) for run in runs for kernel in run.kernels]

    def work() -> None:
        for call in calls:
            call()

    if on_failure is None or accelerator is None or len(calls) < MIN_CAPTURED_KERNELS:
        return work
    return Captured(resolve_device(accelerator), work, _effects(runs, memory), on_failure)


def _effects(runs: Sequence[Run], memory: Memory) -> Effects:
    block, ops = runs[0].block, [op for run in runs for op in run.ops]
    tensor, allocations = memory.resolver(block), memory.plan.allocations[block]
    written = {allocations[view.buffer] for op in ops for view in op.outputs}
    # Random ops come first, so that a difference is blamed on one and not on what follows it.
    makers = {view: op for op in ops if op.rng for view in op.outputs}
    lasting = set(runs[-1].checked)
    for op in ops:
        kept = (view for view in op.outputs if view in lasting or view.buffer.kind != "temp")
        makers.update((view, op) for view in kept if view not in makers)
    drawn_from = {op.rng for op in ops}
    return Effects(
        [as_bytes(memory.storage(allocation)) for allocation in written],
        [(f"the result of {op.target} at {op.where}", tensor(view)) for view, op in makers.items()],
        [generator for buffer, generator in memory.generators.all.items() if buffer in drawn_from],
    )
