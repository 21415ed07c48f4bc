"""The traces of a function for one state of its objects, and the programs that replay them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.devices.compare import tolerance_for
from torchrl_ext.fusion import costs
from torchrl_ext.fusion.audit_times import AuditTimes
from torchrl_ext.fusion.builder import Builder
from torchrl_ext.fusion.dump import Dump
from torchrl_ext.fusion.errors import Miscompiled, Retry, Unfusable
from torchrl_ext.fusion.ir import schemas
from torchrl_ext.fusion.ir.ops import Buffer, Guard, Op
from torchrl_ext.fusion.ir.traces import Layout, Trace, storage_id
from torchrl_ext.fusion.ir.tree import Block, Tree
from torchrl_ext.fusion.ir.tree_spec import flatten
from torchrl_ext.fusion.ledger import Ledger
from torchrl_ext.fusion.runtime.device_graph import DeviceGraphProgram
from torchrl_ext.fusion.runtime.interrupts import HeldSignals
from torchrl_ext.fusion.runtime.memory import Lent
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.runtime.program import Program
from torchrl_ext.fusion.runtime.reference import run_reference
from torchrl_ext.fusion.runtime.single import SingleSteps
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.tracker import Tracker
from torchrl_ext.fusion.trace.callbacks import HostCallback, RecordedCall
from torchrl_ext.fusion.trace.recorder import Recorder
from torchrl_ext.fusion.trace.tracer import Tracer
from torchrl_ext.fusion.trace.work import Work

# A number that Python reads is not worth a branch for each value once it has had so many.
FLOAT_OUTCOMES, INTEGER_OUTCOMES, SIZE_OUTCOMES = 3, 9, 9

# An audit of a call describes all of its state twice, so they are rarer than those of a loop.
AUDIT_WALKS, AUDIT_GROWTH = 12, 4

_NO_CARRY = {exact: flatten(TensorDict(), exact)[0] for exact in (False, True)}


class CallGraph:
    """One step is one call. It has no carry, and its state includes gradients.

    It never decides anything: the caller says when to look for changes, to trace and to replay.

    Args:
        name: For dumps.
        ledger: That of the function, with its options.
        roots: See `Tracker`.
        sealed: Likewise.
        followed: Likewise.

    Attributes:
        state: `adopt` a first snapshot.
        written: The paths of the slots that some trace has written in place.
        missed_calls: The callbacks made by the step at which the last replay stopped.
        ended_in: The layout that it left, if that is known.
    """

    def __init__(
        self,
        name: str,
        ledger: Ledger,
        roots: dict[str, object],
        sealed: Callable[[object], bool],
        followed: Collection[str],
    ) -> None:
        self.dump = Dump(name)
        self.state = Tracker(roots, sealed, True, followed)
        self.builder = Builder(
            self.dump, ledger.options, ledger, lambda _: set(), spare_draws=False
        )
        self.audit_times, self.exact = AuditTimes(AUDIT_WALKS, AUDIT_GROWTH), ledger.options.exact
        self._callbacks = 0
        self.tree = Tree()
        self.written: set[str] = set()
        self.missed_calls: list[RecordedCall] = []
        self._tracer = Tracer(list, ledger.count_change)
        self._recorder: Recorder | None = None
        self._results: list[Tensor] = []  # Of the trace under way.
        self.ended_in: Layout | None = None
        self._program: Program | DeviceGraphProgram | None = None
        self._single: SingleSteps | None = None
        self._error: BaseException | None = None

    @property
    def snapshot(self) -> Snapshot:
        """The state for which the traces hold."""
        assert self.state.snapshot is not None
        return self.state.snapshot

    @property
    def tolerance(self) -> float:
        ops = (op for block in self.tree.blocks() for op in block.all_ops)
        return tolerance_for(view.dtype for op in ops for view in op.outputs)

    @property
    def step_cost(self) -> float:
        """Of one replayed call, with the tensors that it leaves."""
        rebound = self.tree.rebound
        renewed = len(rebound) + 12 * len(rebound - self.snapshot.gradients.keys())
        return self.builder.step_cost + costs.TENSOR * renewed + costs.CALLBACK * self._callbacks

    @property
    def watching_cost(self) -> float:
        """Of one look at its objects."""
        return costs.GLANCE * (len(self.snapshot.objects) + 3 * len(self.snapshot.tensors))

    @property
    def build_cost(self) -> float:
        return costs.building(self.tree)

    def other_shape(self) -> str | None:
        """The path of a tensor, no gradient, whose present layout no trace has begun with."""
        layout, gradients = self.layout(), self.snapshot.gradients
        for i, view in enumerate(layout.slots if self.tree.traces else ()):
            if i not in gradients and all(view != root.slots[i] for root in self.tree.roots):
                return self.snapshot.slots[i].path
        return None

    def forget(self) -> None:
        self.tree = Tree()

    def trace(
        self,
        before: Snapshot,
        step: Callable[[], tuple[TensorDictBase, Snapshot]],
        busy: Collection[torch.Generator],
        on_work: Callable[[Work], None],
        changing: Callable[[], Collection[Tensor] | None],
    ) -> None:
        """Add a trace to the tree. Whatever happens, the step's writes and draws are undone.

        Args:
            before: The present state.
            step: Gives its row, and the state that it has left.
            busy: Generators that another thread draws from, and so cannot be wound back.
            on_work: Is shown the work so far after each op, and may raise `Unfusable`.
            changing: Gives the tensors whose values differ from call to call, to have a float that
                Python reads from them refused at once. With None, that takes a few traces.

        Raises:
            Retry: Another try will go further.
        """
        afterwards: list[Snapshot] = []

        def run(carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
            row, after = step()
            afterwards.append(after)
            return row, carry

        self._recorder = recorder = self._tracer.recorder(before, self.exact, tentative=True)
        recorder.buffers.set_busy(busy)
        recorder.on_work = on_work
        try:
            row, carry = self._tracer.record(recorder, run, TensorDict())
            if self._tracer.kept_a_lookup(recorder, afterwards[0], *self._results):
                raise Retry
            trace = self._tracer.conclude(recorder, afterwards[0], row, carry)
            assert trace is not None
        finally:
            self._recorder, self._results = None, []
            self.written |= recorder.buffers.written_paths()
            recorder.buffers.undo(own_draws_only=True)
        has_guards = any(isinstance(node, Guard) and node.kind == "value" for node in trace.nodes)
        if has_guards and (tensors := changing()) is not None:
            buffers = recorder.buffers
            _check_floats(
                trace, {*map(buffers.by_storage.get, map(storage_id, tensors)), *buffers.written}
            )
        self.dump.trace(trace, before)
        self.builder.saw(work := recorder.watch.work)
        self.audit_times.traced(costs.plain(work), work.ops, len(before.tokens))
        self._callbacks = len(recorder.calls)
        tree, self.tree = self.tree, Tree()  # It stays away if this is interrupted.
        if tree.row_spec != trace.result.row_spec:
            tree = self.tree
        tree.add(trace)
        _check_outcomes(tree)
        self.tree = tree

    def call(self, callback: HostCallback, data: TensorDictBase) -> TensorDictBase:
        """Make a callback from inside the step that is being traced."""
        return self._tracer.call(callback, data)

    def check_kept(self, tensor: Tensor, name: str) -> None:
        """In the trace under way, refuse a tensor that leaves the step in an array's memory."""
        assert self._recorder is not None
        self._recorder.buffers.check_kept(tensor, name)
        self._results.append(tensor)

    @contextmanager
    def unrecorded(self) -> Iterator[set[int]]:
        """A pause in the trace under way. Gives the ids of the storages that it has written."""
        recorder = self._recorder
        assert recorder is not None
        recorder.settle_selections()
        ops = (node for node in recorder.nodes if isinstance(node, Op))
        with recorder.paused():
            written = {view.buffer for op in ops for view in op.writes}
            yield {key for key, each in recorder.buffers.by_storage.items() if each in written}

    def replay(self, output: OutputBuffer, signals: HeldSignals, lent: Lent) -> int:
        """Fill rows for as long as the traces hold, and say how many. Call `settle` after any.

        Rebound slots have their new tensors. A step that does not end leaves nothing but its calls.
        """
        self.missed_calls = []
        if (layout := self.layout()) not in self.tree.roots:
            return 0
        self._program = program = self.builder.program(self.tree, layout, self.snapshot, None)
        output.takes(self.tree.row_spec)
        signals.stop_soon = program.stop_soon
        stop = program.run(layout, [], self.snapshot, output, 0, lent)
        signals.stop_soon = lambda: True
        self.ended_in, self.missed_calls = stop.layout, stop.calls
        if isinstance(stop.error, Miscompiled):
            self.builder.distrust(stop.error)
        else:
            self._error = stop.error
        return stop.step

    def raise_any_error(self) -> None:
        """What has cut the last replay short, once the steps before that are settled."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def interpret(self, output: OutputBuffer, outcomes: dict[Block, Hashable]) -> int:
        """As `replay`, for one step as it was traced, on torch's own kernels."""
        snapshot = self.snapshot
        if (layout := self.layout()) not in self.tree.roots:
            return 0
        with torch.no_grad():
            outcome = run_reference(self.tree, layout, snapshot.tensors, [], None, outcomes)
        if outcome is None or outcome.slots is None:
            return 0
        output.write(0, outcome.row)
        for i in self.tree.rebound:
            snapshot.rebind(i, outcome.slots[i])
        self.ended_in = None
        return 1

    def settle(self, ended_in: Layout | None) -> None:
        """Take the objects as a replay has left them."""
        self.snapshot.mark_rebound(self.tree.rebound)
        self.state.set_layout(ended_in)

    def layout(self) -> Layout:
        return self.state.layout(_NO_CARRY[self.exact])

    def single_steps(self) -> SingleSteps | None:
        """The last replay's program, if it can be made ready for single steps."""
        program, tree = self._program, self.tree
        if program is None or tree.has_callbacks:
            return None
        if self._single is None or self._single.program is not program:
            self._single = SingleSteps(program, tree)
        return self._single


def _check_outcomes(tree: Tree) -> None:
    for block in tree.blocks():
        if not isinstance(guard := block.end, Guard):
            continue
        if guard.sizes and len(block.edges) >= SIZE_OUTCOMES:
            raise Unfusable(
                f"{guard.op.where} keeps giving new sizes, and each needs a trace. Weigh by the "
                "mask, or use torch.where, in place of selecting by it",
                [guard.stack],
            )
        if guard.kind == "value" and not block.sized:
            floating = guard.op.reads[0].dtype.is_floating_point
            if len(block.edges) >= (FLOAT_OUTCOMES if floating else INTEGER_OUTCOMES):
                raise Unfusable(_needs_the_value(guard), [guard.stack])


def _check_floats(trace: Trace, changing: set[Buffer | None]) -> None:
    """A whole number is left out, as it may well be a flag or a count."""
    changing |= {trace.layout.slots[i].buffer for i in trace.rebound}
    guards = []
    for node in trace.nodes:
        op = node.op if isinstance(node, Guard) else node
        is_new = op.rng is not None or op.target is schemas.RECEIVE
        if is_new or any(view.buffer in changing for view in op.reads):
            changing.update(view.buffer for view in op.outputs)
            if isinstance(node, Guard) and node.kind == "value" and node.reads_a_fraction:
                guards.append(node)
    if guards:
        refusal = Unfusable(_needs_the_value(guards[0]))
        refusal.obstacles = [(guard.stack, _needs_the_value(guard)) for guard in guards]
        raise refusal


def _needs_the_value(guard: Guard) -> str:
    return (
        f"{guard.op.where} needs the value of a number that keeps changing. Use item() in place of "
        "float(), torch's functions in place of math's, and an f-string in the logger's own call "
        "in place of other formatting"
    )
