"""Repeats a step: by replay where a trace holds, and in plain Python where none does yet."""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Callable, Hashable

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.builder import Builder
from torchrl_ext.fusion.dump import Dump
from torchrl_ext.fusion.errors import Miscompiled, Unfusable
from torchrl_ext.fusion.ir.traces import Layout, Trace
from torchrl_ext.fusion.ir.tree import Tree
from torchrl_ext.fusion.ir.tree_spec import flatten
from torchrl_ext.fusion.runtime.outputs import OutputBuffer
from torchrl_ext.fusion.state.refs import ConstantRef
from torchrl_ext.fusion.state.saving import SavedState
from torchrl_ext.fusion.state.settings import torch_settings
from torchrl_ext.fusion.state.snapshot import Root, Snapshot
from torchrl_ext.fusion.trace.callbacks import HostCallback, RecordedCall
from torchrl_ext.fusion.trace.recorder import Recorder, slot_views, storage_id
from torchrl_ext.fusion.trace.verify import verify
from torchrl_ext.fusion.trace.watch import Step

# A step may change a Python object a few times, as when it fills a cache. What it changes this
# often is state, which a replay would freeze.
MUTATIONS = 3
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
        may_trace: Asked before each trace. If it says no, that is a refusal.
        callbacks_reach: Gives the tensors that the callbacks could get at, or None for any.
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
        self.may_trace: Callable[[], bool] = lambda: True
        self.callbacks_reach: Callable[[], list[Tensor] | None] = list
        self.mode: Hashable = None
        self.refusal: str | None = None
        self.unstable = False
        self._step = step
        self._roots = [Root(path, ConstantRef(value)) for path, value in roots.items()]
        self._sealed = sealed
        self._snapshot: Snapshot | None = None
        self._settings: Hashable = None
        self._layout: Layout | None = None
        self._tree = Tree()
        self._recorder: Recorder | None = None
        self._pending_calls: deque[RecordedCall] = deque()
        self._mutations: Counter[str] = Counter()
        self._retrace_budget = float(RETRACES)
        self._idle_traces = 0  # Recent ones that held nothing new: the program should have run.
        self._rebound: set[str] = set()

    def call(self, callback: HostCallback, data: TensorDictBase) -> TensorDictBase:
        """Make a callback from inside the step."""
        known = self._pending_calls.popleft() if self._pending_calls else None
        if self._recorder is not None:
            return self._recorder.call(callback, data, known)
        return callback(data) if known is None else known.repeat(callback, data)

    def run(
        self, carry: TensorDictBase, output: OutputBuffer, start: int = 0
    ) -> tuple[TensorDictBase, int]:
        """Fill the output from row `start`. Returns the carry, and the first row left unfilled.

        Rows are left only after a refusal.
        """
        self._carry, self._at = carry, start
        try:
            self._notice_changes()
            while self._at < output.steps:
                if self._tree.traces and not output.takes(self._tree.row_spec):
                    self._advance(output, *self._step(self._carry))  # Its first row was unusual.
                    self._notice_changes()
                elif not self._replay(output):
                    self._run_in_python(output)
        except Unfusable as refusal:
            self._give_up(refusal)
            self._tree, self._snapshot = Tree(), None
            if self._pending_calls:
                self._advance(output, *self._step(self._carry))
        carry, self._carry = self._carry, None
        return carry, self._at

    def state(self) -> SavedState:
        """The step's state as it is now, to save or to restore."""
        roots = self._roots if self._snapshot is None else self._snapshot.roots
        return SavedState(Snapshot(roots, self._sealed), self._rebound)

    def refuse(self, reason: str) -> None:
        """Tell the trace under way, if there is one, that its step cannot be replayed."""
        if self._recorder is not None:
            self._recorder.refuse_unless_paused(reason)

    def dry_run(self, carry: TensorDictBase, steps: list[Step]) -> None:
        """Find the refusals that a few steps show, and leave everything as it was."""
        recorders: list[Recorder] = []
        try:
            snapshot = Snapshot(self._roots, self._sealed)
            for step in steps if not snapshot.unready else ():
                recorders.append(recorder := Recorder(snapshot, dry_run=True))
                row, carry = self._record(recorder, step, carry)
                snapshot = snapshot.again()
                self._conclude(recorder, snapshot, row, carry)
                self._roots = snapshot.roots
        except Unfusable as refusal:
            self._give_up(refusal)
        except Exception:  # Made-up data may be at fault. The real steps will tell.
            pass
        finally:
            self._mutations.clear()
            for recorder in reversed(recorders):
                recorder.undo()

    def _slots_in_reach(self, snapshot: Snapshot) -> set[int]:
        reached = self.callbacks_reach()
        storages = set(map(storage_id, snapshot.tensors if reached is None else reached))
        return {i for i, tensor in enumerate(snapshot.tensors) if storage_id(tensor) in storages}

    def _give_up(self, refusal: Unfusable) -> None:
        self.refusal = str(refusal)
        self._dump.refusal(self.refusal)

    def _notice_changes(self) -> None:
        """Throw the traces away if anything that they depend on has changed."""
        settings = (self.mode, torch_settings())
        if settings != self._settings:
            self._settings = settings
            self._discard("a setting of torch or of the collector")
        old = self._snapshot
        if old is None or not old.untouched():
            new = Snapshot(self._roots, self._sealed) if old is None else old.again()
            self._adopt(new)
            if old is not None and (changed := old.differences(new)):
                self._mutations.clear()  # The user may have emptied caches, which fill again.
                self._discard(changed[0])

    def _adopt(self, snapshot: Snapshot) -> None:
        self._snapshot, self._layout = snapshot, None
        snapshot.mark()

    def _discard(self, cause: str) -> None:
        """Start again with an empty tree, unless that has happened too often."""
        if self._tree.traces:
            self._tree = Tree()
            self._retrace_budget -= 1
            if self._retrace_budget < 0:
                self.unstable = True
                raise Unfusable(f"{cause} keeps changing, and each change needs a new trace")

    def _replay(self, output: OutputBuffer) -> bool:
        """Run the program for as long as it holds. Says whether Python can be spared this step."""
        snapshot, tree = self._snapshot, self._tree
        assert snapshot is not None
        if tree.traces < TRACES_BEFORE_TRUST or self._pending_calls:
            return False
        spec, tensors = flatten(self._carry)
        if self._layout is None or self._layout.carry != spec:
            self._layout = Layout(spec, *slot_views(snapshot.tensors))
        if self._layout not in tree.roots:
            return False
        layout, start = self._layout, self._at
        program = self.builder.program(tree, self._layout, snapshot, output.device)
        stop = program.run(self._layout, tensors, snapshot, output, self._at)
        if tree.rebound:
            snapshot.mark()
        self._retrace_budget = min(
            RETRACES, self._retrace_budget + (stop.step - self._at) / STEPS_PER_RETRACE
        )
        self._idle_traces = max(0, self._idle_traces - (stop.step - self._at) // 32)
        self._carry, self._at, self._layout = stop.carry, stop.step, stop.layout
        if stop.error is not None and not isinstance(stop.error, Miscompiled):
            raise stop.error
        self._pending_calls.extend(stop.calls)
        if isinstance(stop.error, Miscompiled):
            self.builder.distrust(stop.error)
        return stop.step == output.steps or (stop.step > start and stop.layout != layout)

    def _run_in_python(self, output: OutputBuffer) -> None:
        """Run one step for real, and add its trace to the tree."""
        assert self._snapshot is not None
        if not self.may_trace():
            raise Unfusable("the run is too short to repay more tracing")
        flatten(self._carry)
        known = len(self._snapshot.slots)
        recorder = Recorder(self._snapshot.again())
        try:
            row, carry = self._record(recorder, self._step, self._carry)
        except (Exception, Unfusable) as error:
            # Either the step is at fault, and raises again when run plainly, or tracing is.
            if recorder.in_callback:
                raise
            recorder.undo()
            self._pending_calls.extendleft(reversed(recorder.calls))
            self._advance(output, *self._step(self._carry))
            reason = str(error) if isinstance(error, Unfusable) else f"tracing failed ({error!r})"
            raise Unfusable(reason) from error
        before = self._carry
        self._advance(output, row, carry)
        after = recorder.snapshot.again()
        self._adopt(after)
        trace = self._conclude(recorder, after, row, carry)
        if trace is None:
            self._tree = Tree()
            return
        self._dump.trace(trace, recorder.snapshot)
        if len(after.slots) != known or self._tree.row_spec not in (None, trace.result.row_spec):
            self._discard("the structure of the data")
        trusted = self._tree.traces >= TRACES_BEFORE_TRUST
        novel = self._tree.add(trace)
        if (
            self.builder.exact
            and self.builder.compiled
            and not recorder.calls
            and (novel or not trusted)
        ):
            recorder.undo()
            self._carry, self._at = before, self._at - 1
            self._adopt(after.again())
        self._idle_traces += not novel
        if self._idle_traces > 4 * RETRACES:
            self.unstable = True
            failure = self.builder.last_failure
            raise Unfusable(f"its graph keeps failing with {failure or 'values out of range'}")

    def _record(
        self, recorder: Recorder, step: Step, carry: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        self._recorder = recorder
        try:
            return recorder.run(step, carry)
        finally:
            self._recorder = None

    def _conclude(
        self, recorder: Recorder, after: Snapshot, row: TensorDictBase, carry: TensorDictBase
    ) -> Trace | None:
        """The verified trace of a step, or None if the step changed a Python object."""
        if recorder.refusal:
            raise Unfusable(recorder.refusal)
        if changed := recorder.snapshot.differences(after):
            self._mutations.update(changed)
            worst = max(changed, key=self._mutations.__getitem__)
            if self._mutations[worst] >= MUTATIONS or self._mutations.total() > 10_000:
                raise Unfusable(f"the step changes {worst}, which is Python state")
            return None
        trace = recorder.finish(after, row, carry)
        verify(trace, recorder, after, row, carry)
        for i in sorted(trace.rebound):
            if (path := after.slots[i].path) not in self._rebound:
                # Its new values stay inside the graph until the end of a run.
                reached = self.callbacks_reach()
                if reached is None or any(after.tensors[i] is tensor for tensor in reached):
                    raise Unfusable(f"the simulator can reach {path}, which the step replaces")
                self._rebound.add(path)
        return trace

    def _advance(self, output: OutputBuffer, row: TensorDictBase, carry: TensorDictBase) -> None:
        if self._pending_calls:
            self._pending_calls.pop().repeat(None, carry)  # Raises: the step left a call out.
        output.write(self._at, row)
        self._carry, self._at = carry, self._at + 1
