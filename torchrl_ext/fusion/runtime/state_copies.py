"""Keeps an accelerator's state at fixed addresses, as a device graph needs."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

import torch
from torch import Tensor

from torchrl_ext.fusion.ir.interpreter import as_bytes
from torchrl_ext.fusion.ir.ops import on_cpu
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.passes.instructions import (
    Allocation,
    MemoryPlan,
    state_allocations,
    written_state,
)

SMALL_BYTES = 16 << 20

Storages = dict[Allocation, torch.UntypedStorage]


class StateCopies:
    """Decides which of the user's tensors a program uses through a copy of its own.

    A graph reads fixed addresses. If it used the user's memory, `env.gain = env.gain * 2` between
    two batches would need a new capture. So it gets a copy, which is filled before each run and, if
    the step writes it, copied back afterwards. A tensor above `SMALL_BYTES` is used where it lies
    until it is first replaced, to save the memory.

    Args:
        plan: The program's plan.
        in_place: The slots that are never copied, as a host callback may use them during a run.

    Attributes:
        used: The external allocations that some op reads or writes.
        sizes: The bytes of a copy, for those that may have one.
    """

    def __init__(self, plan: MemoryPlan, in_place: Collection[int]) -> None:
        self._plan, self._tree = plan, plan.schedule.tree
        self.used = {allocation for allocation in plan.used if allocation.kind == "external"}
        self.sizes: dict[Allocation, int] = {}
        for layout in self._tree.roots:
            for allocation, nbytes in state_allocations(self._tree, layout).values():
                if allocation in self.used and not (
                    on_cpu(allocation) or allocation.name in in_place
                ):
                    self.sizes[allocation] = max(nbytes, self.sizes.get(allocation, 0))

    def wants_copy(self, allocation: Allocation, replaced: bool) -> bool:
        return allocation in self.sizes and (replaced or self.sizes[allocation] <= SMALL_BYTES)

    def transfers(
        self, layout: Layout, storages: Storages, originals: list[torch.UntypedStorage]
    ) -> Transfers:
        """The copies for a run from this layout. `originals` are the storages of the slots."""
        result = Transfers([], [], [])
        written = {each for at in self._tree.roots for each in written_state(self._tree, at)}
        state = state_allocations(self._tree, layout).values()
        uploaded = (each for each in self._plan.used if each.kind == "uploaded")
        for allocation in (*(each for each, _ in state if each in self.sizes), *uploaded):
            assert isinstance(allocation.name, int)
            theirs, ours = originals[allocation.name], storages[allocation]
            if ours.data_ptr() != theirs.data_ptr():
                nbytes = min(ours.nbytes(), theirs.nbytes())
                pair = as_bytes(ours, nbytes), as_bytes(theirs, nbytes)
                (result.uploads if allocation.kind == "uploaded" else result.inward).append(pair)
                if allocation in written:
                    result.outward.append(pair[::-1])
        return result


class Transfers(NamedTuple):
    """Pairs of a target and a source."""

    uploads: list[tuple[Tensor, Tensor]]
    inward: list[tuple[Tensor, Tensor]]
    outward: list[tuple[Tensor, Tensor]]

    def before_run(self) -> None:
        for target, source in self.uploads:
            target.copy_(source)
        _copy_all(self.inward)

    def after_run(self) -> None:
        _copy_all(self.outward)


def _copy_all(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if pairs:  # All are bytes, so they go in one launch.
        torch._foreach_copy_([target for target, _ in pairs], [source for _, source in pairs])
