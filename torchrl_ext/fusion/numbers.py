"""Lets a loop read the numbers that change between its runs, where a trace would freeze them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from typing import Protocol

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.devices.compare import Pair, first_difference, largest_difference
from torchrl_ext.fusion.ir.traces import Trace
from torchrl_ext.fusion.ir.tree_spec import dense_copy, flatten
from torchrl_ext.fusion.state.pins import Code
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.verify import TOLERANCE
from torchrl_ext.fusion.trace.watch import Step


class Numbers(Protocol):
    """Holds such numbers in tensors, and gives a traced step stand-ins for them.

    Attributes:
        paths: Where they lie.
        tensors: They have to be among the roots of every snapshot.
    """

    paths: set[str]
    tensors: list[Tensor]

    def follow(self, old: Snapshot, new: Snapshot, changed: Iterable[str]) -> bool:
        """Follow the numbers among some paths that differ. Says whether there were any."""

    def load(self, snapshot: Snapshot) -> bool:
        """Read the present values. False says that the traces and the snapshot are out of date."""

    def around(self, step: Step, snapshot: Snapshot) -> Step:
        """The step with stand-ins."""

    def withdrawn(self) -> AbstractContextManager[object]:
        """Around a callback of that step, which sees the real numbers."""

    def misused(self, trace: Trace, after: Snapshot, codes: Collection[Code]) -> set[str]:
        """The paths of the numbers for whose other values that step's trace would not hold."""

    def give_up(self, paths: Collection[str]) -> None:
        """Never follow these again."""


class StepValues:
    """Copies of what a step has given and left in some slots, to hold against another's."""

    def __init__(
        self, row: TensorDictBase, carry: TensorDictBase, after: Snapshot, slots: Iterable[int]
    ) -> None:
        (row_spec, stored), (carry_spec, carried) = flatten(row), flatten(carry)
        self._form = row_spec, carry_spec, after.tokens
        self._tensors = [*map(dense_copy, (*stored, *carried, *(after.tensors[i] for i in slots)))]

    def agree_with(self, true: StepValues, exact: bool) -> bool:
        pairs = [Pair("", *each) for each in zip(self._tensors, true._tensors, strict=False)]
        if self._form != true._form or any(
            (p.actual.shape, p.actual.dtype) != (p.expected.shape, p.expected.dtype) for p in pairs
        ):
            return False
        if exact:
            return not any(largest_difference(p.actual, p.expected) for p in pairs)
        return first_difference(pairs, TOLERANCE) is None
