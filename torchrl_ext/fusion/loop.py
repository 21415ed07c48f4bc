"""Repeats a step: by replay where a trace holds, and in plain Python where none does yet."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.audit import Audit
from torchrl_ext.fusion.builder import Builder
from torchrl_ext.fusion.costs import Costs
from torchrl_ext.fusion.dump import Dump
from torchrl_ext.fusion.errors import Miscompiled, Unfusable
from torchrl_ext.fusion.ir.traces import Layout, storage_id
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.ir.tree_spec import TreeSpec, flatten, flatten_like
from torchrl_ext.fusion.runtime.interrupts import HeldSignals
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.safety_net import SafetyNet
from torchrl_ext.fusion.state.moving_views import MovingViews
from torchrl_ext.fusion.state.saving import SavedState
from torchrl_ext.fusion.state.settings import torch_settings
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.threads import Threads
from torchrl_ext.fusion.state.tracker import Tracker
from torchrl_ext.fusion.trace.callbacks import HostCallback, RecordedCall
from torchrl_ext.fusion.trace.host_kernels import is_kernel
from torchrl_ext.fusion.trace.tracer import Tracer
from torchrl_ext.fusion.trace.watch import Step

# Traces may be thrown away this many times in a row, and once more for each STEPS_PER_RETRACE.
RETRACES = 8
STEPS_PER_RETRACE = 512
# If two traces differ although their guards agree, something that we cannot see steers the step.
TRACES_BEFORE_TRUST = 2


class FusedLoop:
    """Runs `step(carry) -> (row, next carry)` many times over.

    The *row* is the data to be stored, and the *carry* is what one step hands to the next.

    Every trace is taken from a real step, whose results count. So a step that cannot be fused
    costs nothing but time, and `refusal` says why.

    Args:
        name: What the step is, such as "collector", for dumps.
        step: The function. It makes its host callbacks through `call`.
        roots: The objects whose state it may use, by the names that messages give them.
        sealed: Says which objects belong to the callbacks, and so are no state of the graph.

    Attributes:
        builder: Makes the programs. Its `compile` may be switched on at any time.
        costs: Weighs tracing and replaying against Python.
        safety_net: Runs a replayed step again in Python now and then, once it is enabled.
        carry: The latest carry. After an exception it is the one to go on from.
        may_trace: Asked before each trace. If it says no, that is a refusal.
        callbacks_reach: Gives the tensors that the callbacks could get at, or None for any.
        stops_at: Says of a carry that the run ends there. That has to show in its structure.
        weighs_stops: Whether a run that ends so counts for `costs` as a full one does.
        mode: Anything else that the step depends on. A change throws the traces away.
        refusal: Why this step will never be fused; None while it is.
        unstable: Whether the refusal came from tracing again and again.
    """

    def __init__(
        self,
        name: str,
        step: Step,
        roots: dict[str, object],
        sealed: Callable[[object], bool] = lambda _: False,
    ) -> None:
        self._dump = Dump(name)
        self.builder = Builder(self._dump, self._slots_in_reach)
        self.costs = Costs()
        self.may_trace: Callable[[], bool] = lambda: True
        self.callbacks_reach: Callable[[], list[Tensor] | None] = list
        self.stops_at: Callable[[TensorDictBase], bool] = lambda _: False
        self.weighs_stops = False
        self.mode: Hashable = None
        self.refusal: str | None = None
        self.unstable = False
        self._step = step
        self._state, self._views = Tracker(roots, sealed), MovingViews()
        self._tracer = Tracer(lambda: self.callbacks_reach())
        self.safety_net = SafetyNet(self._state, self.builder, self.costs)
        self._settings: Hashable = None
        self._tree = Tree()
        self._last_layout: Layout | None = None
        self._audit: Audit | None = None
        self._walked = 0
        self._retrace_budget = float(RETRACES)
        self._idle_traces = 0  # Recent ones that held nothing new: the program should have run.

    def call(self, callback: HostCallback, data: TensorDictBase) -> TensorDictBase:
        """Make a callback from inside the step."""
        if self._audit is not None:
            return self._audit.answer(callback, data)
        return self._tracer.call(callback, data)

    def run(
        self, carry: TensorDictBase, output: OutputBuffer, start: int = 0
    ) -> tuple[TensorDictBase, int]:
        """Fill the output from row `start`. Returns the carry, and the first row left unfilled.

        Rows are left only after a refusal, or where `stops_at` says so.
        """
        self.carry, self._at, self._walked = carry, start, self._state.walked
        try:
            self._notice_changes(output)
            self._hold_views_still()
            while self._at < output.steps and not self.stops_at(self.carry):
                if self._tree.traces and not output.takes(self._tree.row_spec):
                    self._advance(output, *self._step(self.carry))  # Its first row was unusual.
                    self._notice_changes(output)
                elif not self._replay(output):
                    self._run_in_python(output)
        except Unfusable as refusal:
            self._give_up(refusal)
            self._forget()
            if self._tracer.pending:
                self._advance(output, *self._step(self.carry))
        finally:
            self._tracer.pending.clear()
            if self._views:
                self._views.withdraw(self._snapshot)
        return self.carry, self._at

    def state(self) -> SavedState:
        """The step's state as it is now, to save or to restore."""
        return SavedState(self._state.whole(), self._tracer.rebound)

    def refuse(self, reason: str) -> None:
        """Tell the trace under way, if there is one, that its step cannot be replayed."""
        self._tracer.refuse(reason)

    def dry_run(self, carry: TensorDictBase, steps: list[Step], owned: bool) -> bool:
        """Find the refusals that a few steps show, and leave everything as it was.

        Returns False, with nothing tried, if another thread's changes might be undone too. `owned`
        says that there can be none.
        """
        try:
            snapshot, threads = self._state.look(), Threads()
            if not owned and (threads.look(snapshot, []) or threads.run_user_code):
                return False
            last = self._tracer.dry_run(snapshot, steps, carry, self.builder.exact)
            self._state.roots = last.roots
        except Unfusable as refusal:
            self._give_up(refusal)
        return True

    @property
    def _snapshot(self) -> Snapshot:
        assert self._state.snapshot is not None
        return self._state.snapshot

    def _slots_in_reach(self, snapshot: Snapshot) -> set[int]:
        reached = self.callbacks_reach()
        storages = set(map(storage_id, snapshot.tensors if reached is None else reached))
        return {i for i, tensor in enumerate(snapshot.tensors) if storage_id(tensor) in storages}

    def _give_up(self, refusal: Unfusable) -> None:
        self.refusal = str(refusal)
        self._dump.refusal(self.refusal)

    def _notice_changes(self, output: OutputBuffer) -> None:
        """Throw the traces away if anything that they depend on has changed."""
        settings = (self.mode, torch_settings())
        if settings != self._settings:
            self._settings = settings
            self._discard("a setting of torch or of the collector")
        old = self._state.snapshot
        if patched := self._state.patched():
            self._discard(patched)
        if not (changed := self._state.refresh()) or old is None:
            return
        self._tracer.forgive_mutations()  # The user may have emptied caches, which fill again.
        if self._state.leave_out(old.unread(changed) | self._snapshot.unread(changed)):
            self._forget()
            return
        may_step = self._at < output.steps and not self.stops_at(self.carry)
        if self._tree.traces and not self.builder.repeatable and may_step:
            # The step may overwrite it all, as with a distribution that training left behind.
            tree, self._tree = self._tree, Tree()  # It stays away if the step raises.
            self._advance(output, *self._step(self.carry))
            self._tree = tree
            if not old.differences(self._state.adopt(self._state.look())):
                return
        self._discard(changed[0])

    def _hold_views_still(self) -> None:
        last, snapshot = self._last_layout, self._snapshot
        if last is not None and not self._state.has_layout:  # Some slot has another tensor.
            self._views.learn(snapshot, last)
        if self._views:
            in_reach = self._slots_in_reach(snapshot) if self._tree.has_callbacks else set()
            self._views.stand_in(snapshot, in_reach | self._tree.shared)
            self._state.set_layout(None)

    def _forget(self) -> None:
        self._tree, self._last_layout = Tree(), None
        self._state.replaced.clear()

    def _discard(self, cause: str) -> None:
        """Start again with an empty tree, unless that has happened too often."""
        if self._tree.traces:
            self._forget()
            self._retrace_budget -= 1
            if self._retrace_budget < 0:
                self.unstable = True
                raise Unfusable(f"{cause} keeps changing, and each change needs a new trace")

    def _replay(self, output: OutputBuffer) -> bool:
        """Run the program for as long as it holds. Says whether Python can be spared this step."""
        snapshot, tree, start = self._snapshot, self._tree, self._at
        if tree.traces < TRACES_BEFORE_TRUST or self._tracer.pending:
            return False
        spec, tensors = self._flat_carry()
        if (layout := self._state.layout(spec)) not in tree.roots:
            return False
        program = self.builder.program(tree, layout, snapshot, output.device)
        self._state.renew()
        audit = self.safety_net.begin(tree, layout, tensors)
        rows, first = (OutputBuffer(1, output.device), 0) if audit else (output, start)
        rows.takes(tree.row_spec)
        with HeldSignals(every=False) as signals:
            signals.stop_soon = program.stop_soon
            stop = program.run(layout, tensors, snapshot, rows, first)
            if tree.rebound and stop.step > first:
                snapshot.mark_rebound(tree.rebound)
            self._state.set_layout(stop.layout)
            self.carry, self._last_layout, steps = stop.carry, stop.layout, stop.step - first
        self._retrace_budget = min(RETRACES, self._retrace_budget + steps / STEPS_PER_RETRACE)
        self._idle_traces = max(0, self._idle_traces - steps // 32)
        if stop.error is not None and not isinstance(stop.error, Miscompiled):
            raise stop.error
        self._tracer.pending.extendleft(reversed(stop.calls))
        if isinstance(stop.error, Miscompiled):
            self.builder.distrust(stop.error)
        if audit and steps:
            self._conclude_audit(audit, rows.rows()[0], program.last_calls(), output)
            return True
        self._at += steps
        if stop.step == rows.steps or (self.weighs_stops and self.stops_at(self.carry)):
            walked, self._walked = self._state.walked - self._walked, self._state.walked
            self.costs.replayed(steps, self.builder.compiled, walked, len(snapshot.objects))
            return True
        self.costs.replayed_part(steps, self.builder.compiled)
        return steps > 0 and stop.layout != layout

    def _flat_carry(self) -> tuple[TreeSpec, list[Tensor]]:
        if self._last_layout is None:
            return flatten(self.carry, self.builder.exact)
        return flatten_like(self.carry, self._last_layout.carry)

    def _conclude_audit(
        self, audit: Audit, row: TensorDictBase, calls: list[RecordedCall], output: OutputBuffer
    ) -> None:
        tree, self._tree, self._audit = self._tree, Tree(), audit
        try:
            finding = audit.conclude(row, self.carry, calls, self._step)
        finally:
            self._audit = None
        self._tree, self._walked = tree, self._state.walked
        self._advance(output, finding.row, finding.carry)
        self.safety_net.act_on(finding, tree, audit.interpreted)
        if finding.changed:
            self._discard("an object that the step uses")

    def _run_in_python(self, output: OutputBuffer) -> None:
        """Run one step for real, and add its trace to the tree."""
        if not self.may_trace():
            raise Unfusable("the run is too short to repay more tracing")
        flatten(before := self.carry)
        known = len(self._snapshot.slots)
        recorder = self._tracer.recorder(self._state.look(), self.builder.exact)
        try:
            row, carry = self._tracer.record(recorder, self._step, before)
        except (Exception, Unfusable) as error:
            # Either the step is at fault, and raises again when run plainly, or tracing is.
            if recorder.in_callback:
                raise
            self._tracer.take_back(recorder)
            self._advance(output, *self._step(self.carry))
            reason = str(error) if isinstance(error, Unfusable) else f"tracing failed ({error!r})"
            raise Unfusable(reason) from error
        try:
            after = self._state.adopt(recorder.snapshot.again())
        except Unfusable:
            self._advance(output, row, carry)
            raise
        kept = self._tracer.kept_a_lookup(recorder, after)
        faithful = self._views.note_writes(recorder.buffers.written_paths())
        if (kept or not faithful) and not recorder.refusal:  # It could tell a copy from its view.
            self._tracer.take_back(recorder)
            self._views.withdraw(self._state.adopt(after.again()))
            self._state.adopt(self._state.look())
            self._forget()
            return
        self._advance(output, row, carry)
        tree, self._tree = self._tree, Tree()  # It stays away if Ctrl-C interrupts this.
        if (trace := self._tracer.conclude(recorder, after, row, carry)) is None:
            self._forget()
            return
        self._tree = tree
        self._dump.trace(trace, recorder.snapshot)
        if len(after.slots) != known or tree.row_spec not in (None, trace.result.row_spec):
            self._discard("the structure of the data")
        self._state.note_replaced(recorder.snapshot, after, trace)
        self._state.pin(recorder.watch.codes.values(), recorder.watch.builtins)
        tree, self._tree = self._tree, Tree()
        trusted, novel = tree.traces >= TRACES_BEFORE_TRUST, tree.add(trace)
        self._tree, self._last_layout = tree, trace.result.layout
        undoable = all(is_kernel(call.callback) for call in recorder.calls)
        again = self.builder.repeatable and self.builder.compiled and undoable
        if again and (novel or not trusted):
            recorder.undo()
            self.carry, self._at = before, self._at - 1
            self._state.adopt(after.again())
        if self._state.leave_out(after.unread()):
            self._forget()
        self._walked = self._state.walked
        self.costs.traced(trace, recorder.watch.events, len(after.tokens))
        self._idle_traces += not novel
        if self._idle_traces > 4 * RETRACES:
            self.unstable = True
            failure = self.builder.last_failure
            raise Unfusable(f"its graph keeps failing with {failure or 'values out of range'}")

    def _advance(self, output: OutputBuffer, row: TensorDictBase, carry: TensorDictBase) -> None:
        if self._tracer.pending:
            self._tracer.pending.pop().repeat(None, carry)  # Raises: the step left a call out.
        output.write(self._at, row)
        self.carry, self._at = carry, self._at + 1
