"""Repeats a step: by replay where a trace holds, and in plain Python where none does yet."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable
from contextlib import nullcontext

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.audit import Audit
from torchrl_ext.fusion.builder import Builder
from torchrl_ext.fusion.dump import Dump
from torchrl_ext.fusion.errors import Miscompiled, OverBudget, RareStep, Unfusable
from torchrl_ext.fusion.ir.traces import Layout, Trace, storage_id
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.ir.tree_spec import TreeSpec, flatten, flatten_like
from torchrl_ext.fusion.ledger import Ledger
from torchrl_ext.fusion.loop_account import LoopAccount
from torchrl_ext.fusion.numbers import Numbers, rehearse
from torchrl_ext.fusion.options import Options
from torchrl_ext.fusion.runtime.interrupts import HeldSignals
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.safety_net import SafetyNet
from torchrl_ext.fusion.state.moving_views import MovingViews
from torchrl_ext.fusion.state.renewal import replaced_holders
from torchrl_ext.fusion.state.saving import SavedState
from torchrl_ext.fusion.state.settings import torch_settings
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.threads import Threads
from torchrl_ext.fusion.state.tracker import Tracker
from torchrl_ext.fusion.trace.callbacks import HostCallback, RecordedCall
from torchrl_ext.fusion.trace.host_kernels import is_kernel
from torchrl_ext.fusion.trace.recorder import Recorder
from torchrl_ext.fusion.trace.tracer import Tracer
from torchrl_ext.fusion.trace.watch import Step
from torchrl_ext.fusion.trace.work import Meter, Work
from torchrl_ext.switches import NO_GARBAGE_COLLECTION

TOO_SHORT = "the run is too short to repay tracing"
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
        options: How to run it.
        ledger: Weighs tracing and replaying against Python.
        sealed: Says which objects belong to the callbacks, and so are no state of the graph.
        numbers: Follows the numbers that change between runs. Without it, each change is retraced.

    Attributes:
        builder: Makes the programs.
        safety_net: Runs a replayed step again in Python now and then.
        carry: The latest carry. After an exception it is the one to go on from.
        callbacks_reach: Gives the tensors that the callbacks could get at, or None for any.
        stops_at: Says of a carry that the run ends there. That has to show in its structure.
        other_ending: If the step's last guard decides only about such a stop, this gives the
            structure of the carry for its other outcome. So one trace serves for both.
        is_simulators: Says whether a path leads into a simulator that the step holds.
        mode: Anything else that the step depends on. A change throws the traces away.
        refusal: Why this step will never be fused; None while it is.
        unstable: Whether the refusal came from tracing again and again.
        changing: If so, the path of what has changed last.
        too_short: Whether it came from the length of the run, and so holds for any path.
    """

    def __init__(
        self,
        name: str,
        step: Step,
        roots: dict[str, object],
        options: Options,
        ledger: Ledger,
        sealed: Callable[[object], bool] = lambda _: False,
        numbers: Numbers | None = None,
    ) -> None:
        self._dump, self._options, self._ledger = Dump(name), options, ledger
        self.builder = Builder(self._dump, options, ledger, self._slots_in_reach)
        self.callbacks_reach: Callable[[], list[Tensor] | None] = list
        self.stops_at: Callable[[TensorDictBase], bool] = lambda _: False
        self.other_ending: Callable[[TreeSpec], TreeSpec] | None = None
        self.is_simulators: Callable[[str], bool] = lambda _: False
        self.mode: Hashable = None
        self.refusal: str | None = None
        self.unstable = self.too_short = False
        self.changing: str | None = None
        self._step, self._numbers = step, numbers
        if numbers is not None:
            roots = {**roots, "followed_numbers": numbers.tensors}
        self._state = Tracker(roots, sealed, followed=() if numbers is None else numbers.paths)
        self._views = MovingViews()
        self._tracer = Tracer(lambda: self.callbacks_reach(), ledger.count_change)
        self._account = LoopAccount(options, ledger, self.builder, self._state)
        self.safety_net = SafetyNet(self._state, self.builder, self._account.audit_times)
        self._settings: Hashable = None
        self._tree = Tree()
        self._last_layout: Layout | None = None
        self._audit: Audit | None = None
        self._meter: Meter | None = None

    def call(self, callback: HostCallback, data: TensorDictBase) -> TensorDictBase:
        """Make a callback from inside the step."""
        if self._audit is not None:
            return self._audit.answer(callback, data)
        if self._meter is not None:
            with self._meter.paused():
                return self._tracer.call(callback, data)
        with nullcontext() if self._numbers is None else self._numbers.withdrawn():
            return self._tracer.call(callback, data)

    def run(
        self, carry: TensorDictBase, output: OutputBuffer, start: int = 0
    ) -> tuple[TensorDictBase, int]:
        """Fill the output from row `start`. Returns the carry, and the first row left unfilled.

        Rows are left only after a refusal, where `stops_at` says so, or while the ledger waits.
        """
        self.carry, self._at = carry, start
        try:
            if self._account.must_weigh and start < output.steps and not self.stops_at(carry):
                self._weigh(output)
            self._notice_changes(output)
            self._hold_views_still()
            while self._at < output.steps and not (self.stops_at(self.carry) or self._ledger.waits):
                if self._tree.traces and not output.takes(self._tree.row_spec):
                    self._run_plainly(output)  # Its first row was unusual.
                elif self._replay(output):
                    continue
                elif self._account.may_trace(self._tree):
                    with NO_GARBAGE_COLLECTION:  # Its snapshots would set off full collections.
                        self._trace(output)
                else:
                    self._run_plainly(output)
            self._account.end_run()
        except Unfusable as refusal:
            self.unstable = isinstance(refusal, OverBudget) and not self._account.is_useful
            self.changing = self._account.last_change if self.unstable else None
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
        numbers = set() if self._numbers is None else self._numbers.paths
        return SavedState(self._state.whole(), self._tracer.rebound, numbers)

    @property
    def recording(self) -> Recorder | None:
        """That of the trace under way, if there is one."""
        return self._tracer.recording

    def refuse(self, reason: str) -> None:
        """Tell the trace under way, if there is one, that its step cannot be replayed."""
        self._tracer.refuse(reason)

    def dry_run(self, carry: TensorDictBase, steps: list[Step]) -> Work | None:
        """Find the refusals that a few steps show, and leave everything as it was.

        Returns:
            The work of the first. None, with nothing tried, if another thread's changes might be
            undone too.
        """
        try:
            snapshot = self._state.look()
            if self._is_shared_with_a_thread(snapshot):
                return None
            with NO_GARBAGE_COLLECTION:
                last, work = self._tracer.dry_run(snapshot, steps, carry, self._options.exact)
        except Unfusable as refusal:
            self._give_up(refusal)
            return Work()
        finally:
            self._ledger.forgive_changes()
        self._state.roots = last.roots
        if self._options.owned and work.ops:  # Its first step that counts may be compiled.
            self.builder.saw(work)
        return work

    def _is_shared_with_a_thread(self, snapshot: Snapshot) -> bool:
        threads = Threads()
        return not self._options.owned and bool(threads.look(snapshot, []) or threads.run_user_code)

    def _weigh(self, output: OutputBuffer) -> None:
        """Count the work of one plain step, and give up if the run would not repay a graph."""
        self._meter = meter = Meter()
        try:
            self._advance(output, *meter.run(lambda: self._step(self.carry)))
        finally:
            self._meter = None
        self.builder.saw(meter.work)
        if not self._ledger.repays_tracing(meter.work, self._account.first_traces):
            self.too_short = True
            raise Unfusable(TOO_SHORT)

    def _run_plainly(self, output: OutputBuffer) -> None:
        self._advance(output, *self._step(self.carry))
        self._notice_changes(output)
        self._account.ran_plainly()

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
        changed = self._state.refresh()
        if changed and old is not None:
            self._deal_with(changed, old, output)
        self._load_numbers()

    def _load_numbers(self) -> None:
        numbers = self._numbers
        while numbers is not None and numbers.paths and not numbers.load(self._snapshot):
            self._state.adopt(self._state.look())
            self._discard("the type of a number")

    def _deal_with(self, changed: list[str], old: Snapshot, output: OutputBuffer) -> None:
        self._ledger.forgive_changes()  # The user may have emptied caches, which fill again.
        if self._state.leave_out(old.unread(changed) | self._snapshot.unread(changed)):
            self._forget()
            return
        may_step = self._at < output.steps and not self.stops_at(self.carry)
        if self._tree.traces and not self._options.repeatable and may_step:
            # The step may overwrite it all, as with a distribution that training left behind.
            tree, self._tree = self._tree, Tree()  # It stays away if the step raises.
            self._advance(output, *self._step(self.carry))
            self._tree = tree
            self._account.ran_plainly()
            lasting = set(old.differences(self._state.adopt(self._state.look())))
            if not lasting:
                return
            changed = [path for path in changed if path in lasting] or sorted(lasting)
        if self._numbers is not None and self._numbers.follow(old, self._snapshot, changed):
            self._state.adopt(self._state.look())
        elif self._tree.traces and self.is_simulators(changed[0]):
            self._account.simulator_changed(changed[0])
        self._discard(changed[0])

    def _hold_views_still(self) -> None:
        last, snapshot = self._last_layout, self._snapshot
        if last is not None and not self._state.lies_as_in(last):
            replaced = self._tree.rebound if self._options.holds_simulator else ()
            self._views.learn(snapshot, last, but=replaced)
        if self._views:
            in_reach = self._slots_in_reach(snapshot) if self._tree.has_callbacks else set()
            self._views.stand_in(snapshot, in_reach | self._tree.shared)
            self._state.set_layout(None)

    def _forget(self) -> None:
        self._tree, self._last_layout = Tree(), None
        self._state.replaced.clear()

    def _discard(self, cause: str) -> None:
        """Start again with an empty tree."""
        if self._tree.traces:
            self._forget()
            self._account.discarded(cause)

    def _replay(self, output: OutputBuffer) -> bool:
        """Run the program for as long as it holds. Says whether Python can be spared this step."""
        snapshot, tree, start = self._snapshot, self._tree, self._at
        if tree.traces < TRACES_BEFORE_TRUST or self._tracer.pending:
            return False
        spec, tensors = self._flat_carry()
        layout = actual = self._state.layout(spec)
        if actual not in tree.roots:
            if not self._options.holds_simulator or (alike := tree.root_like(actual)) is None:
                return False
            layout = alike
        program = self.builder.program(tree, layout, snapshot, output.device, output.steps)
        self._state.renew()
        # An audit needs the layout itself, so one that is due waits for the next step.
        waits = layout is not actual and self.safety_net.is_due(tree, layout)
        audit = self.safety_net.begin(tree, layout, tensors) if layout is actual else None
        rows, first = (OutputBuffer(1, output.device), 0) if audit else (output, start)
        rows.takes(tree.row_spec)
        with HeldSignals(every=False) as signals:
            signals.stop_soon = program.stop_soon
            stop = program.run(layout, tensors, snapshot, rows, first, once=waits)
            if stop.step == first:
                stop = stop._replace(layout=actual)
            elif tree.rebound:
                snapshot.mark_rebound(tree.rebound)
            self._state.set_layout(stop.layout)
            self.carry, self._last_layout, steps = stop.carry, stop.layout, stop.step - first
        self._account.replayed(steps, stop.glances, snapshot)
        if stop.error is not None and not isinstance(stop.error, Miscompiled):
            raise stop.error
        self._tracer.pending.extendleft(reversed(stop.calls))
        if isinstance(stop.error, Miscompiled):
            self.builder.distrust(stop.error)
        if audit and steps:
            self._conclude_audit(audit, rows.rows()[0], program.last_calls(), output)
            return True
        self._at += steps
        is_over = stop.step == rows.steps or self.stops_at(self.carry)
        return is_over or (steps > 0 and (waits or stop.layout != layout))

    def _flat_carry(self) -> tuple[TreeSpec, list[Tensor]]:
        if self._last_layout is None:
            return flatten(self.carry, self._options.exact)
        return flatten_like(self.carry, self._last_layout.carry)

    def _conclude_audit(
        self, audit: Audit, row: TensorDictBase, calls: list[RecordedCall], output: OutputBuffer
    ) -> None:
        tree, self._tree, self._audit = self._tree, Tree(), audit
        try:
            finding = audit.conclude(row, self.carry, calls, self._step)
        finally:
            self._audit = None
        self._tree = tree
        self._account.excuse_walks()
        self._advance(output, finding.row, finding.carry)
        self.safety_net.act_on(finding, audit.interpreted)
        if finding.changed:
            self._discard("an object that the step uses")
        self._load_numbers()

    def _trace(self, output: OutputBuffer) -> None:
        """Run one step for real, and add its trace to the tree."""
        flatten(before := self.carry)
        known, snapshot = len(self._snapshot.slots), self._state.look()
        # A simulator has had no dry run, and the rest of a refused trace of one can take minutes.
        tentative = self._options.holds_simulator
        recorder = self._tracer.recorder(snapshot, self._options.exact, tentative=tentative)
        if snapshot.places:
            if (found := self._trace_with_stand_ins(recorder, output)) is not None:
                self._add(*found, recorder, before, known)
            return
        try:
            row, carry = self._tracer.record(recorder, self._step, before)
        except (Exception, Unfusable) as error:
            # Either the step is at fault, and raises again when run plainly, or tracing is.
            if recorder.in_callback:
                raise
            self._tracer.take_back(recorder)
            if isinstance(error, RareStep):
                return self._run_plainly(output)
            self._advance(output, *self._step(self.carry))
            reason = str(error) if isinstance(error, Unfusable) else f"tracing failed ({error!r})"
            raise Unfusable(reason) from error
        try:
            after = self._state.adopt(recorder.snapshot.again())
        except Unfusable:
            self._advance(output, row, carry)
            raise
        self._account.traced(recorder.watch.work, len(after.tokens))
        if self._told_a_copy(recorder, after):
            return
        self._advance(output, row, carry)
        tree, self._tree = self._tree, Tree()  # It stays away if Ctrl-C interrupts this.
        if (trace := self._tracer.conclude(recorder, after, row, carry)) is None:
            self._forget()
            return
        self._tree = tree
        self._add(trace, after, recorder, before, known)

    def _told_a_copy(self, recorder: Recorder, after: Snapshot) -> bool:
        """Whether the step could tell a copy from its view. If so, it is taken back."""
        kept = self._tracer.kept_a_lookup(recorder, after)
        faithful = self._views.note_writes(recorder.buffers.written_paths())
        if recorder.refusal or (faithful and not kept):
            return False
        self._tracer.take_back(recorder)
        self._state.adopt(after.again())
        self._withdraw_views()
        return True

    def _withdraw_views(self) -> None:
        self._views.withdraw(self._snapshot)
        self._state.adopt(self._state.look())
        self._forget()

    def _trace_with_stand_ins(
        self, recorder: Recorder, output: OutputBuffer
    ) -> tuple[Trace, Snapshot] | None:
        """Trace with stand-ins for the followed numbers, take that back, and run the real step.

        Gives the trace and the state after that step, if the two agree.
        """
        numbers, snapshot = self._numbers, recorder.snapshot
        assert numbers is not None
        # What a simulator writes into a tensor cannot be taken back.
        if self._is_shared_with_a_thread(snapshot) or self._slots_in_reach(snapshot):
            self._stop_following(numbers.paths)
            return None
        try:
            tried = rehearse(numbers, self._tracer, recorder, self._step, self.carry)
        except RareStep:
            self._state.adopt(snapshot.again())
            self._run_plainly(output)
            return None
        self._account.traced(recorder.watch.work, len(snapshot.tokens))
        self._state.adopt(snapshot.again())
        is_faithful = self._views.note_writes(recorder.buffers.written_paths())
        if tried.kept_a_lookup or not is_faithful:
            self._withdraw_views()
            return None
        if tried.misused:
            self._stop_following(tried.misused)
            return None
        row, carry = self._step(self.carry)
        self._advance(output, row, carry)
        after = self._state.adopt(snapshot.again())
        if not tried.agrees_with(row, carry, after, self._options.exact):
            self._stop_following(numbers.paths)
        elif tried.trace is None:  # It has filled a cache.
            self._forget()
            self._load_numbers()
        else:
            return tried.trace, after
        return None

    def _stop_following(self, paths: Collection[str]) -> None:
        assert self._numbers is not None
        self._numbers.give_up(list(paths))
        self._state.adopt(self._state.look())
        self._forget()
        self._load_numbers()

    def _add(
        self, trace: Trace, after: Snapshot, recorder: Recorder, before: TensorDictBase, known: int
    ) -> None:
        """Merge the trace of the last step, which began with this carry and so many slots."""
        self._dump.trace(trace, recorder.snapshot)
        if len(after.slots) != known or self._tree.row_spec not in (None, trace.result.row_spec):
            self._discard("the structure of the data")
        self._state.replaced.update(replaced_holders(recorder.snapshot, after, trace.rebound))
        self._state.pin(recorder.watch.codes.values(), recorder.watch.builtins)
        tree, self._tree = self._tree, Tree()
        trusted, novel = tree.traces >= TRACES_BEFORE_TRUST, tree.add(trace)
        if self.other_ending is not None:
            tree.add_other_ending(trace, self.other_ending(trace.result.layout.carry))
        self._tree, self._last_layout = tree, trace.result.layout
        self.builder.saw(recorder.watch.work)
        undoable = all(is_kernel(call.callback) for call in recorder.calls)
        again = self._options.repeatable and self.builder.compiled and undoable
        if again and (novel or not trusted):
            recorder.undo()
            self.carry, self._at = before, self._at - 1
            self._state.adopt(after.again())
        else:
            self._ledger.steps += 1
        if self._state.leave_out(after.unread()):
            self._forget()
        self._account.added(trace, novel or not trusted, tree.last_fork)

    def _advance(self, output: OutputBuffer, row: TensorDictBase, carry: TensorDictBase) -> None:
        if self._tracer.pending:
            self._tracer.pending.pop().repeat(None, carry)  # Raises: the step left a call out.
        output.write(self._at, row)
        self.carry, self._at = carry, self._at + 1
