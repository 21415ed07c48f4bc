"""The loop of a function that the user calls: one step is one call."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection

import torch
from tensordict import TensorDict
from torch import Tensor

from torchrl_ext.fusion.errors import Retry, Unfusable
from torchrl_ext.fusion.ir.ops import Guard, Op
from torchrl_ext.fusion.ir.traces import storage_id
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.loop import TRACES_BEFORE_TRUST, FusedLoop
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.callbacks import RecordedCall
from torchrl_ext.fusion.trace.recorder import Recorder
from torchrl_ext.fusion.trace.watch import Step

# A number that Python reads is not worth a branch for each value once it has had so many.
FLOAT_OUTCOMES, INTEGER_OUTCOMES, SIZE_OUTCOMES = 3, 9, 9


class StateChanged(Retry):
    """A step has changed Python objects.

    Attributes:
        paths: Where `before` and `after` differ.
    """

    def __init__(self, before: Snapshot, after: Snapshot, paths: list[str]) -> None:
        self.before, self.after, self.paths = before, after, paths


class Aliased(Retry):
    """The step writes memory of which it was given a copy."""


class CallLoop(FusedLoop):
    """A `FusedLoop` with no carry, whose state includes gradients.

    A step counts only if its trace is kept. Any other is taken back, and the caller is left to run
    its function plainly. The caller also says when to look for changes, as it may have several
    loops to choose from.

    Args:
        pending: The callbacks made by a step that was taken back. All loops of a function share it.

    Attributes:
        filled: How many rows the last `fill` has filled, even if it raised.
    """

    _with_gradients = _replays_calls = True

    def __init__(
        self,
        name: str,
        step: Step,
        roots: dict[str, object],
        sealed: Callable[[object], bool],
        pending: deque[RecordedCall],
    ) -> None:
        super().__init__(name, step, roots, sealed)
        self._tracer.pending, self.carry = pending, TensorDict()
        self._recorder: Recorder | None = None
        self._waited = False
        self._written: set[str] = set()
        self._stepped: list[Tensor] = []  # The parameters among those.
        self._storages: tuple[object, tuple[set[int], set[int]]] = None, (set(), set())
        self.builder.repeatable = self.safety_net.enabled = True
        self.safety_net.unit = "call"
        self.costs.audit_first_replay()

    @property
    def filled(self) -> int:
        return self._at

    @property
    def snapshot(self) -> Snapshot:
        """The state for which the traces hold. `adopt` the first."""
        return self._snapshot

    @property
    def is_empty(self) -> bool:
        return not self._tree.traces

    def forget(self) -> None:
        self._forget()

    def look(self) -> Snapshot:
        return self._state.look()

    def adopt(self, snapshot: Snapshot, forget: bool) -> None:
        """Go on from this snapshot. Unless it has the old tokens, the traces have to go."""
        self._state.adopt(snapshot)
        if forget:
            self._forget()

    def leave_out(self, names: set[str]) -> bool:
        """As `Tracker.leave_out`."""
        if ignored := self._state.leave_out(names):
            self._forget()
        return ignored

    def inherit(self, other: CallLoop) -> None:
        """Start from what another loop knows of the step's code."""
        self._state.inherit(other._state)

    def has_written(self, tensor: Tensor) -> bool:
        """Whether the trace under way has written a tensor in place."""
        if (recorder := self._recorder) is None:
            return False
        buffer = recorder.buffers.by_storage.get(storage_id(tensor))
        ops = (node for node in recorder.nodes if isinstance(node, Op))
        return any(view.buffer == buffer for op in ops for view in op.writes)

    def fill(self, output: OutputBuffer, copied: Collection[Tensor]) -> None:
        """Fill rows for as long as they have one structure.

        Args:
            output: Where they go.
            copied: Tensors of which the step reads copies.

        Raises:
            Retry: The next step did not count.
            Unfusable: Nor will any later one.
        """
        self._at, self._walked = 0, self._state.walked
        try:
            self._state.follow_gradients()
            while self._at < output.steps:
                self._check_aliasing(copied)
                if output.spec is not None and output.spec != self._tree.row_spec:
                    return
                if not self._replay(output):
                    self._trace(output, copied)
        except Unfusable as refusal:
            self._give_up(refusal)
            raise
        finally:
            if self._at:  # As an op would, so that autograd refuses a graph from before the call.
                torch.autograd.graph.increment_version(self._stepped)

    def storages(self) -> tuple[set[int], set[int]]:
        """Those of all state but gradients, and those of it that some trace writes in place."""
        if self._storages[0] is not (snapshot := self._snapshot):
            slots = enumerate(zip(snapshot.slots, snapshot.tensors, strict=True))
            # What is rebound is new after each step, and its address may come to mean another.
            passing = snapshot.gradients.keys() | self._tree.rebound
            found = [(slot.path, storage_id(t)) for i, (slot, t) in slots if i not in passing]
            written = {storage for path, storage in found if path in self._written}
            self._stepped = [
                leaf for leaf in snapshot.gradients.values() if storage_id(leaf) in written
            ]
            self._storages = snapshot, ({storage for _, storage in found}, written)
        return self._storages[1]

    def _check_aliasing(self, copied: Collection[Tensor]) -> None:
        if not self.storages()[1].isdisjoint(map(storage_id, copied)):
            raise Aliased

    def _trace(self, output: OutputBuffer, copied: Collection[Tensor]) -> None:
        if not self.may_trace():
            raise Unfusable("it keeps needing new traces. Let it branch on fewer values")
        before, known = self._state.look(), len(self._snapshot.slots)
        self._recorder = recorder = self._tracer.recorder(
            before, self.builder.exact, tentative=True
        )
        try:
            row, carry = self._tracer.record(recorder, self._step, self.carry)
            after = before.again()
            if changed := before.differences(after):
                raise StateChanged(before, after, changed)
            if self._tracer.kept_a_lookup(recorder, after):
                raise Retry
            trace = self._tracer.conclude(recorder, after, row, carry)
            assert trace is not None
            self._written |= recorder.buffers.written_paths()
            self._state.adopt(after)
            self._check_aliasing(copied)
            if len(after.slots) != known or self._tree.row_spec != trace.result.row_spec:
                self._forget()
            self._state.note_replaced(before, after, trace)
            tree, self._tree = self._tree, Tree()  # It stays away if this is interrupted.
            trusted, novel = tree.traces >= TRACES_BEFORE_TRUST, tree.add(trace)
            _check_outcomes(tree)
        except BaseException as error:
            if recorder.in_callback:  # What a callback has done cannot be taken back.
                raise
            self._tracer.take_back(recorder)
            self._state.adopt(before.again())
            if len(before.slots) != known:
                self._forget()
            if before.unready and not self._waited and isinstance(error, Unfusable | Exception):
                self._waited = True  # A plain call gives lazy modules their shapes.
                raise StateChanged(before, before, ["a lazy module"]) from error
            if isinstance(error, Exception):
                raise Unfusable(f"tracing failed ({error!r:.300})") from error
            raise
        finally:
            self._recorder = None
        self._tree = tree
        self._dump.trace(trace, before)
        self.costs.traced(trace, recorder.watch.events, len(after.tokens))
        if trusted and not novel:  # The program has failed on it.
            self._advance(output, row, carry)
        else:  # A replay is audited, and rounds as those of the other ranks do.
            self._tracer.take_back(recorder)
            self._state.adopt(self._state.look())
        self.leave_out(after.unread())


def _check_outcomes(tree: Tree) -> None:
    for block in tree.blocks():
        if not isinstance(guard := block.end, Guard):
            continue
        if guard.sizes and len(block.edges) >= SIZE_OUTCOMES:
            raise Unfusable(
                f"{guard.op.where} keeps giving new sizes, and each needs a trace. Weigh by the "
                "mask, or use torch.where, in place of selecting by it"
            )
        if guard.kind == "value" and not block.sized:
            floating = guard.op.reads[0].dtype.is_floating_point
            if len(block.edges) >= (FLOAT_OUTCOMES if floating else INTEGER_OUTCOMES):
                raise Unfusable(
                    f"{guard.op.where} needs the value of a number that keeps changing. Use "
                    "item() in place of float(), and torch's functions in place of math's"
                )
