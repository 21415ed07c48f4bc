"""Takes the traces of one step, and remembers what each has shown for the next."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.errors import RareStep, Unfusable
from torchrl_ext.fusion.ir.ops import SourceLine
from torchrl_ext.fusion.ir.traces import Trace
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.callbacks import HostCallback, RecordedCall
from torchrl_ext.fusion.trace.recorder import Recorder
from torchrl_ext.fusion.trace.verify import verify
from torchrl_ext.fusion.trace.watch import Step
from torchrl_ext.fusion.trace.work import Work

# A step may change a Python object a few times, as when it fills a cache. What it changes this
# often is state, which a replay would freeze. A dict may gain new keys more often.
MUTATIONS, NEW_KEYS = 3, 8
MAX_CHANGES, MAX_CHANGING_STEPS = 10_000, 128  # Whichever objects those are.


class Tracer:
    """Records steps, answers their callbacks, and turns records into verified traces.

    Args:
        callbacks_reach: Gives the tensors that the callbacks could get at, or None for any.
        count_change: Counts one change to the object at a path, and gives their number.

    Attributes:
        pending: Calls that the next step has made already, in a try that was taken back.
        rebound: The paths of the slots that some step has given another tensor.
    """

    def __init__(
        self,
        callbacks_reach: Callable[[], list[Tensor] | None],
        count_change: Callable[[str], int],
    ) -> None:
        self.pending: deque[RecordedCall] = deque()
        self.rebound: set[str] = set()
        self._callbacks_reach, self._count_change = callbacks_reach, count_change
        self._recorder: Recorder | None = None
        self._as_views: set[SourceLine] = set()

    def call(self, callback: HostCallback, data: TensorDictBase) -> TensorDictBase:
        known = self.pending.popleft() if self.pending else None
        if self._recorder is not None and callback.is_rare:
            raise RareStep(f"it calls {callback}")
        if self._recorder is not None:
            return self._recorder.call(callback, data, known)
        return callback(data) if known is None else known.repeat(callback, data)

    @property
    def recording(self) -> Recorder | None:
        """That of the trace under way, if there is one."""
        return self._recorder

    def refuse(self, reason: str) -> None:
        if self._recorder is not None and not self._recorder.watch.paused:
            self._recorder.refuse(reason)

    def recorder(
        self, snapshot: Snapshot, exact: bool, dry_run: bool = False, tentative: bool = False
    ) -> Recorder:
        return Recorder(snapshot, dry_run, self._as_views, exact, tentative)

    def record(
        self, recorder: Recorder, step: Step, carry: TensorDictBase
    ) -> tuple[TensorDictBase, TensorDictBase]:
        self._recorder = recorder
        try:
            return recorder.run(step, carry)
        finally:
            self._recorder = None

    def take_back(self, recorder: Recorder) -> None:
        recorder.undo()
        self.pending.extendleft(reversed(recorder.calls))

    def kept_a_lookup(self, recorder: Recorder, after: Snapshot, *more: Tensor) -> bool:
        """Whether the step kept a copy that stood for a view. From now on it gets the view."""
        kept = recorder.lookups.kept_in([*after.tensors, *more])
        self._as_views |= kept
        return bool(kept)

    def dry_run(
        self, snapshot: Snapshot, steps: list[Step], carry: TensorDictBase, exact: bool
    ) -> tuple[Snapshot, Work]:
        """Trace some steps and undo them. Gives the last snapshot, and the first step's work."""
        recorders: list[Recorder] = []
        try:
            for step in steps if not snapshot.unready else ():
                recorders.append(recorder := self.recorder(snapshot, exact, dry_run=True))
                row, carry = self.record(recorder, step, carry)
                snapshot = snapshot.again()
                self.kept_a_lookup(recorder, snapshot)
                self.conclude(recorder, snapshot, row, carry)
        except (Exception, RareStep):  # Made-up data may be at fault. The real steps will tell.
            pass
        finally:
            for recorder in reversed(recorders):
                recorder.undo()
        return snapshot, recorders[0].watch.work if recorders else Work()

    def conclude(
        self, recorder: Recorder, after: Snapshot, row: TensorDictBase, carry: TensorDictBase
    ) -> Trace | None:
        """The verified trace of a step, or None if the step changed a Python object."""
        if recorder.refusal:
            raise Unfusable(recorder.refusal)
        if changed := recorder.snapshot.differences(after):
            self._count_mutations(changed, recorder.snapshot, after)
            return None
        try:
            trace = recorder.finish(after, row, carry)
            verify(trace, recorder, after, row, carry)
        except Exception as error:
            raise Unfusable(f"its trace cannot be checked ({error!r:.200})") from error
        for i in sorted(trace.rebound):
            if (path := after.slots[i].path) not in self.rebound:
                # Its new values stay inside the graph until the end of a run.
                reached = self._callbacks_reach()
                if reached is None or any(after.tensors[i] is tensor for tensor in reached):
                    raise Unfusable(f"the simulator can reach {path}, which the step replaces")
                self.rebound.add(path)
        return trace

    def _count_mutations(self, changed: list[str], before: Snapshot, after: Snapshot) -> None:
        old, new = before.dict_sizes(), after.dict_sizes()
        for path in changed:
            grew = path in old and new.get(path, 0) > old[path]
            if self._count_change(path) >= (NEW_KEYS if grew else MUTATIONS):
                raise Unfusable(f"the step changes {path}, which is Python state")
        if len(changed) > MAX_CHANGES or self._count_change("") > MAX_CHANGING_STEPS:
            raise Unfusable(f"the step changes {changed[0]}, which is Python state")
