"""Runs a step that was replayed once more, in plain Python, and compares the two.

No list of the ways in which Python can change is complete. If the guards have missed one, the two
differ. Both start from the same state and generators, and a simulator is called only once.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable
from functools import partial
from typing import NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.devices.compare import Pair, first_difference, largest_difference, tolerance_for
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.interpreter import as_bytes
from torchrl_ext.fusion.ir.traces import Layout
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.ir.tree_spec import dense_copy, flatten, unflatten
from torchrl_ext.fusion.runtime.reference import Outcome, run_reference
from torchrl_ext.fusion.state.shared_memory import SharedMemory
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.tracker import Tracker
from torchrl_ext.fusion.trace.callbacks import HostCallback, RecordedCall
from torchrl_ext.fusion.trace.watch import Step

MAX_READ_BYTES = 16 << 20  # A larger tensor that the step only reads is taken to stay as it is.
NEXT_STEPS = "the next step's {}"

Values = dict[str, Tensor]  # All that a step gives, by the names that messages use.


class Finding(NamedTuple):
    """How an audit ended.

    Attributes:
        row: The step that counts, with `carry`. The state is as that step left it.
        difference: How Python differs from the traces, if it does.
        suspect: How it differs from generated code alone. Rounding can do that now and then.
        changed: Whether Python changed an object, so that the traces are out of date.
    """

    row: TensorDictBase
    carry: TensorDictBase
    difference: str | None = None
    suspect: str | None = None
    changed: bool = False


class _OtherCalls(BaseException):
    """Python makes other calls to the simulator than the replay has made."""


class Footprint:
    """The state that steps from a layout use, as slots that stand for their storages."""

    def __init__(self, tree: Tree, layout: Layout, tensors: list[Tensor]) -> None:
        ops = [op for block in tree.blocks() for op in block.all_ops]
        written = {view.buffer for op in ops for view in op.writes}
        slots = list(enumerate(zip(layout.slots, layout.nbytes, strict=True)))
        read = {
            view.buffer
            for _, (view, nbytes) in slots
            if view.buffer in tree.capacity and nbytes <= MAX_READ_BYTES
        }
        # An optimiser skips a parameter without a gradient. So if tracing has lost one, Python
        # writes a parameter that the traces only read.
        parameters = {view.buffer for i, (view, _) in slots if tensors[i].requires_grad}
        if parameters & written:
            written |= parameters & read
        self.written = {i for i, (view, _) in slots if view.buffer in written}
        self.read = {i for i, (view, _) in slots if view.buffer in read} - self.written
        self.nbytes = sum(layout.nbytes[i] for i in self.written | self.read)
        self.tolerance = tolerance_for(view.dtype for op in ops for view in op.outputs)


class _Moment:
    """The tensor in each slot, the contents of some, and the generators."""

    def __init__(self, snapshot: Snapshot, slots: Iterable[int], tree: Tree) -> None:
        self.tensors = list(snapshot.tensors)
        self.contents = {i: self.memory(i).clone() for i in slots}
        self.generators = [(each, each.get_state()) for each in tree.generators.values()]

    def memory(self, slot: int) -> Tensor:
        return as_bytes(self.tensors[slot].untyped_storage())

    def restore(self, snapshot: Snapshot, written: Iterable[int]) -> None:
        for i, tensor in enumerate(self.tensors):
            if snapshot.tensors[i] is not tensor:
                snapshot.rebind(i, tensor)
        for i in written:
            self.memory(i).copy_(self.contents[i])
        self.restore_generators()
        snapshot.mark()

    def restore_generators(self) -> None:
        for generator, state in self.generators:
            generator.set_state(state)

    def drew_like(self, other: _Moment) -> bool:
        pairs = zip(self.generators, other.generators, strict=True)
        return all(torch.equal(mine, theirs) for (_, mine), (_, theirs) in pairs)


class Audit:
    """One audit. Make it before the replay of a step, and `conclude` it afterwards.

    Args:
        tracker: The state.
        tree: The traces.
        layout: The one that the step begins in.
        footprint: That of the tree and the layout.
        carry: The tensors that the step begins with.
        exact: Whether the results have to be bit-equal.

    Attributes:
        interpreted: How often it has run the traces on torch's own kernels.
    """

    def __init__(
        self,
        tracker: Tracker,
        tree: Tree,
        layout: Layout,
        footprint: Footprint,
        carry: list[Tensor],
        exact: bool,
    ) -> None:
        assert tracker.snapshot is not None
        self._tracker, self._snapshot = tracker, tracker.snapshot
        self._tree, self._layout, self._footprint, self._carry = tree, layout, footprint, carry
        self._before = _Moment(self._snapshot, footprint.written | footprint.read, tree)
        self._compared = sorted(footprint.written | tree.rebound)
        self._old = self._old_values()
        self.interpreted = 0
        self._outcomes: dict[Block, Hashable] = {}
        self._bitwise = exact and not tree.accelerators
        self._answers: deque[RecordedCall] = deque()
        self._asked: list[TensorDictBase] = []

    def answer(self, callback: HostCallback, data: TensorDictBase) -> TensorDictBase:
        """Stands in for a callback while Python runs the step."""
        if not self._answers or self._answers[0].callback is not callback:
            raise _OtherCalls
        self._asked.append(data.clone())
        return self._answers.popleft().repeat(callback, data.clone())

    def conclude(
        self,
        row: TensorDictBase,
        carry: TensorDictBase,
        calls: list[RecordedCall],
        step: Step,
    ) -> Finding:
        """Given what the replay did, run `step` from where it began. A sound replay is kept."""
        snapshot, written = self._snapshot, self._footprint.written
        replay = _Moment(snapshot, written, self._tree)
        replayed = self._values(
            Outcome(row, carry, [each.given for each in calls], snapshot.tensors)
        )

        def keep_replay(difference: str | None = None, suspect: str | None = None) -> Finding:
            replay.restore(after, written)
            return Finding(row, carry, difference, suspect)

        self._before.restore(snapshot, written)
        self._answers.extend(calls)
        try:
            result = step(unflatten(self._layout.carry, map(dense_copy, self._carry)))
            if self._answers:
                raise _OtherCalls
        except _OtherCalls:
            snapshot.restore()
            after = self._tracker.adopt(self._tracker.look())
            return keep_replay(difference="Python calls the env otherwise than the graph does")
        after = self._tracker.adopt(self._tracker.look())
        changed = bool(snapshot.differences(after))
        plain = self._values(Outcome(*result, self._asked, None if changed else after.tensors))
        difference = self._difference(plain, replayed)
        if difference is None:
            return Finding(*result, changed=True) if changed else keep_replay()

        # Rounding can tip a comparison, and a device graph also draws for the branches that it
        # does not take. Neither happens when the traces run on torch's own kernels.
        python = _Moment(after, (), self._tree)
        traced = self._interpret(calls)
        excused = self._was_disturbed(python, calls)
        suspect: str | None = difference
        difference = None
        if traced and not excused:
            rerun = partial(self._interpret, calls)
            difference = self._difference(plain, traced, rerun)
            if difference is None:
                is_comparable = not self._tree.accelerators or python.drew_like(replay)
                suspect = self._difference(plain, replayed, rerun) if is_comparable else None
        python.restore_generators()
        if not changed and (excused or (traced and difference is None)):
            return keep_replay(suspect=None if excused else suspect)
        if not changed and self._difference(_inputs(self._asked), replayed) is not None:
            return keep_replay(difference=difference)  # The simulator has acted on the replay's.
        return Finding(*result, difference, changed=changed)

    def _values(self, outcome: Outcome) -> Values:
        row, carry, given, slots = outcome
        values = {**_inputs(given), **_named(row, "{}"), **_named(carry, NEXT_STEPS)}
        if slots is not None:
            values.update(
                (self._snapshot.slots[i].path, dense_copy(slots[i])) for i in self._compared
            )
        return values

    def _old_values(self) -> Values:
        """What the carry and the slots hold before the step."""
        before = self._before
        values = _named(unflatten(self._layout.carry, self._carry), NEXT_STEPS)
        for i in self._compared:
            view, old = self._layout.slots[i], before.tensors[i]
            if i in before.contents and view.numel:
                old = view.over(before.contents[i].untyped_storage())
            values[self._snapshot.slots[i].path] = old
        return values

    def _difference(
        self, expected: Values, actual: Values, rerun: Callable[[], Values] | None = None
    ) -> str | None:
        pairs = []
        for name, value in expected.items():
            other, old = actual.get(name), self._old.get(name)
            if other is None or (other.shape, other.dtype) != (value.shape, value.dtype):
                return f"{name} has another shape or dtype, or is missing"
            comparable = old is not None and _form(old) == _form(value)
            pairs.append(Pair(name, other.to(value.device), value, old if comparable else None))

        def rerun_in_order() -> list[Tensor]:
            values = rerun() if rerun else {}
            return [values[name] for name in expected]

        if self._bitwise:
            pair = next((p for p in pairs if largest_difference(p.actual, p.expected)), None)
        else:
            pair = first_difference(pairs, self._footprint.tolerance, rerun and rerun_in_order)
        if pair is None:
            return None
        return f"{pair.name} differs by {largest_difference(pair.actual, pair.expected):.3g}"

    def _was_disturbed(self, python: _Moment, calls: list[RecordedCall]) -> bool:
        """Whether a simulator, a thread or a process may have changed what the step began with."""
        before, threads, shared = self._before, threading.active_count() > 1, SharedMemory()
        drawn = (not torch.equal(each.get_state(), state) for each, state in python.generators)
        return (threads and any(drawn)) or any(
            (calls or threads or shared.holds(before.tensors[i]))
            and not torch.equal(before.memory(i), before.contents[i])
            for i in self._footprint.read
        )

    def _interpret(self, calls: list[RecordedCall]) -> Values:
        """What the traces give from where the step began. Empty if none holds."""
        before = self._before
        slots = [before.contents.get(i, tensor) for i, tensor in enumerate(before.tensors)]
        for i in self._footprint.written:
            if self._layout.slots[i].buffer.name == i:  # The first slot stands for its storage.
                slots[i] = slots[i].clone()
        self.interpreted += 1
        before.restore_generators()
        outcome = run_reference(self._tree, self._layout, slots, self._carry, calls, self._outcomes)
        return {} if outcome is None else self._values(outcome)


def _form(tensor: Tensor) -> tuple[object, ...]:
    return tensor.shape, tensor.dtype, tensor.device


def _inputs(given: list[TensorDictBase]) -> Values:
    named = (_named(data, f"{{}} in call {i + 1} to the env") for i, data in enumerate(given))
    return {name: value for values in named for name, value in values.items()}


def _named(data: TensorDictBase, form: str) -> Values:
    try:
        spec, tensors = flatten(data)
    except Unfusable as error:
        return {str(error): torch.empty(0, device="cpu")}
    names = (form.format(repr(key if key[1:] else key[0])) for key in spec.leaves)
    return {name: dense_copy(tensor) for name, tensor in zip(names, tensors, strict=True)}
