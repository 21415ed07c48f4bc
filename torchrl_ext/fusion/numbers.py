"""Lets a loop read the numbers that change between its runs, where a trace would freeze them."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Protocol

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.devices.compare import Pair, first_difference, largest_difference
from torchrl_ext.fusion.errors import RareStep, Unfusable
from torchrl_ext.fusion.ir.traces import Trace
from torchrl_ext.fusion.ir.tree_spec import dense_copy, flatten
from torchrl_ext.fusion.runtime.interrupts import HeldSignals
from torchrl_ext.fusion.state.pins import Code
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.recorder import Recorder
from torchrl_ext.fusion.trace.tracer import Tracer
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


@dataclass
class Rehearsed:
    """What a step with stand-ins has shown. It has been taken back.

    Attributes:
        misused: The paths of the numbers that cannot be followed.
        trace: None if the step has changed a Python object.
        kept_a_lookup: As `Tracer.kept_a_lookup`.
    """

    misused: set[str]
    trace: Trace | None = None
    kept_a_lookup: bool = False
    slots: list[int] = field(default_factory=list)
    form: object = None
    values: list[Tensor] = field(default_factory=list)

    def agrees_with(
        self, row: TensorDictBase, carry: TensorDictBase, after: Snapshot, exact: bool
    ) -> bool:
        """Whether the real step, which has given these, has done the same."""
        if self.form != _form(row, carry, after):
            return False
        true = _values(row, carry, after, self.slots)
        pairs = [Pair("", *each) for each in zip(self.values, true, strict=True)]
        if [(t.shape, t.dtype) for t in self.values] != [(t.shape, t.dtype) for t in true]:
            return False
        if exact:
            return not any(largest_difference(p.actual, p.expected) for p in pairs)
        return first_difference(pairs, TOLERANCE) is None


def rehearse(
    numbers: Numbers, tracer: Tracer, recorder: Recorder, step: Step, carry: TensorDictBase
) -> Rehearsed:
    """Trace a step with stand-ins, and take it back. Its callbacks answer the next step."""
    recorder.will_be_undone = True
    with HeldSignals(every=True):
        try:
            row, carry = tracer.record(recorder, numbers.around(step, recorder.snapshot), carry)
            after = recorder.snapshot.again()
            tried = Rehearsed(set(), kept_a_lookup=tracer.kept_a_lookup(recorder, after))
            if not tried.kept_a_lookup:
                tried.trace = tracer.conclude(recorder, after, row, carry)
            if tried.trace is not None:
                written = recorder.buffers.written_paths()
                tried.slots = [i for i, slot in enumerate(after.slots) if slot.path in written]
                tried.slots += tried.trace.rebound
                tried.misused = numbers.misused(tried.trace, after, recorder.watch.codes.values())
            tried.form = _form(row, carry, after)
            tried.values = _values(row, carry, after, tried.slots)
        except RareStep:
            tracer.take_back(recorder)
            raise
        except (Exception, Unfusable):  # The step without stand-ins shows whose fault that is.
            if recorder.in_callback:
                raise
            tried = Rehearsed(set(numbers.paths))
        tracer.take_back(recorder)
    return tried


def _form(row: TensorDictBase, carry: TensorDictBase, after: Snapshot) -> object:
    return flatten(row)[0], flatten(carry)[0], after.tokens


def _values(
    row: TensorDictBase, carry: TensorDictBase, after: Snapshot, slots: list[int]
) -> list[Tensor]:
    state = (after.tensors[i] for i in slots)
    return list(map(dense_copy, (*flatten(row)[1], *flatten(carry)[1], *state)))
