"""Records the aten ops of one real step. Uses torch's private dispatch modes and schemas."""

from __future__ import annotations

import sys
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.devices.memory import release_free_memory
from torchrl_ext.devices.resolve import BACKENDS
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir import dispatcher, schemas
from torchrl_ext.fusion.ir.ops import Buffer, Constant, Guard, Op, SourceLine, outcome_of
from torchrl_ext.fusion.ir.traces import Layout, StepResult, Trace, storage_id
from torchrl_ext.fusion.ir.tree_spec import (
    dense_copy,
    flatten,
    flatten_row,
    is_plain,
    strided_copy,
    unflatten,
)
from torchrl_ext.fusion.state.records import Edit
from torchrl_ext.fusion.state.refs import ConstantRef
from torchrl_ext.fusion.state.settings import visible_ops
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.trace.buffers import Buffers
from torchrl_ext.fusion.trace.callbacks import HostCallback, RecordedCall
from torchrl_ext.fusion.trace.functions import Functions
from torchrl_ext.fusion.trace.lookups import Lookups
from torchrl_ext.fusion.trace.selections import Selections
from torchrl_ext.fusion.trace.watch import (
    HIDDEN_DROPOUT,
    Step,
    Watch,
    call_step,
    locate,
    pop_mode,
    stack_of,
)
from torchrl_ext.fusion.trace.work import TorchDispatchMode, Work

aten = torch.ops.aten

# Records are allocated inside the blocks of freed temporaries, which then fit no new ones. So free
# pages are given back whenever the ops have written so much.
RELEASE_BYTES = 32 << 20
MAX_OPS = 20_000


class Recorder:
    """Runs a step for real, and notes each aten op that it runs and each value that it reads.

    Call `run`, and then `finish` for the trace, `undo` to take the step back, or both.

    Args:
        snapshot: The state before the step. It grows as user code is met.
        dry_run: Callbacks are faked, and the step is `tentative`.
        as_views: See `Lookups`.
        exact: Keep the strides of all data, as they decide how torch's kernels round.
        tentative: Stop at the first thing that cannot be replayed, before it has any effect.
            Otherwise the step runs to its end, and `refusal` says what that thing was.

    Attributes:
        nodes: The ops and guards so far.
        calls: The host callbacks that were made.
        will_be_undone: Whether to note what each callback changes, for the step that follows.
        on_undo: What puts back the state that the step has changed while it was `paused`.
        on_work: Is shown the work so far, after each op.
        random_results: What each random op gave, so that `verify` need not draw again.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        dry_run: bool = False,
        as_views: Collection[SourceLine] = (),
        exact: bool = False,
        tentative: bool = False,
    ) -> None:
        self.snapshot = snapshot
        self.refusal: str | None = None
        self.nodes: list[Op | Guard] = []
        self.calls: list[RecordedCall] = []
        self.random_results: dict[Op, list[Tensor]] = {}
        self.buffers = Buffers(snapshot, self.refuse)
        self.watch = Watch(snapshot, self.refuse)
        self.on_work: Callable[[Work], None] = lambda _: None
        self.lookups = Lookups(as_views, exact)
        self.will_be_undone = False
        self.on_undo: list[Callable[[], object]] = []
        self.in_callback = False  # Stays set if a callback raises.
        self._dry_run, self._exact, self._tentative = dry_run, exact, tentative or dry_run
        self._counts: set[Buffer] = set()
        self._releases = 0
        self._selections = Selections(self.paused)
        self._swapped_in: torch.Generator | None = None
        self._used_by_callbacks: dict[int, torch.UntypedStorage] = {}

    def refuse(self, reason: str, about: str | None = None) -> None:
        """Note why the step cannot be replayed. The first reason counts."""
        self.refusal = self.refusal or reason
        if self._tentative:
            raise Unfusable(self.refusal, about=about)

    def run(self, step: Step, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        self._carry_spec, tensors = flatten(carry, self._exact)
        tensors = [dense_copy(tensor) for tensor in tensors]
        self.buffers.begin(self._carry_spec.carried, tensors)
        functions = Functions(
            self.watch, self.lookups, self._selections, self.nodes, self.refuse, self._guard_sizes
        )
        functions.gradients_are_state = self.snapshot.with_gradients
        with visible_ops(), functions, _Ops(self), self.watch:
            result = call_step(step, unflatten(self._carry_spec, tensors))
            self.settle_selections()
        self.watch.check_samplers()
        return result

    def settle_selections(self) -> None:
        """Before anything but the step's own ops looks at what it has selected by a mask."""
        if self._selections:
            with torch._C.DisableTorchFunction():
                self._selections.settle_all()

    def undo(self) -> None:
        """Put objects, tensors and generators back as they were before the step."""
        self.snapshot.restore()
        self.watch.restore_samplers()
        self.buffers.undo()
        for undo in reversed(self.on_undo):
            undo()

    def finish(self, after: Snapshot, row: TensorDictBase, carry: TensorDictBase) -> Trace:
        """The trace of a step that left the tokens of the snapshot as they were."""
        self.buffers.note_state()
        row_spec, row_tensors = flatten_row(row)
        carry_spec, carry_tensors = flatten(carry, self._exact)
        layout = Layout.of(self._carry_spec, self.buffers.before)
        now = [self.buffers.view(tensor) for tensor in after.tensors]
        rebound = {i for i, view in enumerate(now) if view != layout.slots[i]}
        for i in sorted(rebound):
            path, ref = after.slots[i]
            is_same = after.with_gradients and after.tensors[i] is self.snapshot.tensors[i]
            if not is_same and (
                type(after.tensors[i]) is not Tensor or isinstance(ref, ConstantRef)
            ):
                self.refuse(f"the step replaces {path}, which a graph can only update in place")
            self.buffers.check_kept(after.tensors[i], path)
        changed = self.buffers.written | {layout.slots[i].buffer for i in rebound}
        shared = set(filter(None, map(self.buffers.by_storage.get, self._used_by_callbacks)))
        for buffer in shared:
            if buffer.kind != "state" or buffer in changed:
                self.refuse(
                    f"the simulator shares {self.buffers.label(buffer)} with the rest of the step"
                )
        result = StepResult(
            row_spec,
            tuple(map(self.buffers.view, row_tensors)),
            tuple(map(self.buffers.view, carry_tensors)),
            Layout.of(carry_spec, after.tensors),
            tuple(view.buffer for view in now),
        )
        if self.refusal:
            raise Unfusable(self.refusal)
        used = {node.rng for node in self.nodes if isinstance(node, Op)}
        generators = {key: value for key, value in self.buffers.generators.items() if key in used}
        slots = frozenset(i for i, view in enumerate(layout.slots) if view.buffer in shared)
        return Trace(layout, self.nodes, result, rebound, generators, slots)

    def call(
        self, callback: HostCallback, data: TensorDictBase, known: RecordedCall | None
    ) -> TensorDictBase:
        """Record a callback. It is made, unless it is `known` already or this is a dry run."""
        self.settle_selections()
        with self.paused():
            self.watch.check_samplers()
            redo = None if known is None else known.redo
            if known is not None:
                result = known.repeat(callback, data)
            else:
                log = self.snapshot.objects.from_now() if self.will_be_undone else None
                own = self._copy(data)
                self.in_callback = True
                # A library's function may call back from inside the mode, which has left then.
                with pop_mode() if torch._C._len_torch_function_stack() else nullcontext():
                    result = callback.fake(own) if self._dry_run else callback(own)
                self.in_callback = False
                redo = None if log is None else partial(_redo, log.edits())
            self.watch.resample()
            states = [(g, g.get_state()) for g in self.buffers.generators.values()]
            made = RecordedCall(
                callback, data.clone(), self._copy(result), states, redo, self._exact
            )
            self.calls.append(made)
            try:
                spec, tensors = flatten(data, self._exact)
                result_spec, results = flatten(self.calls[-1].result, self._exact)
            except Unfusable as refusal:
                self.refuse(str(refusal))
                return result
            # Both sides get buffers of their own, as they are read again if the step is taken back.
            given = []
            for tensor in tensors:
                given.append(kept := self.buffers.create(dense_copy(tensor), "callback"))
                self.nodes.append(
                    Op(aten.clone.default, (self.buffers.view(tensor),), results=(kept,))
                )
            op = Op(callback, tuple(given), {"spec": spec}, where=SourceLine(str(callback)))
            self._guard("callback", op, result_spec)
            views = tuple(self.buffers.create(tensor, "callback") for tensor in results)
            self.nodes.append(Op(schemas.RECEIVE, (), results=views))
        return unflatten(result_spec, [tensor.clone() for tensor in results])

    def _copy(self, data: TensorDictBase) -> TensorDictBase:
        return strided_copy(data) if self._exact else data.clone()

    @contextmanager
    def paused(self) -> Iterator[None]:
        was, self.watch.paused = self.watch.paused, True
        try:
            yield
        finally:
            self.watch.paused = was

    @contextmanager
    def drawing_from(self, generator: torch.Generator) -> Iterator[None]:
        """Inside, the CPU's default generator has been given the state of this one, to draw for it.

        A replay swaps nothing, so its ops name this generator. It has to be among the state.
        """
        was, self._swapped_in = self._swapped_in, generator
        try:
            yield
        finally:
            self._swapped_in = was

    def on_op(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Sees each aten op."""
        if device_type := _hides_gradient(target, args, kwargs):
            return self._step_inside(target, device_type, args, kwargs)
        if self.watch.paused:
            return self._observe(target, args, kwargs, partial(target, *args, **kwargs))
        with torch._C.DisableTorchFunction():
            self._guard_sizes(schemas.name_of(target), args, kwargs)
            # Without autograd, as under `inference_mode`, such an op arrives whole. Its schema and
            # its tags say nothing of what the ops inside it read and write.
            first = next(schemas.tensors_in(args), None)
            if dispatcher.is_composite(target, "cpu" if first is None else first.device.type):
                with _Ops(self):
                    return dispatcher.call_composite(target, args, kwargs)
            result = self._observe(target, args, kwargs, partial(target, *args, **kwargs))
            if self.lookups and (written := schemas.written(target, args, kwargs)):
                with _Ops(self):
                    self.lookups.after_writes(written)
        return result

    def _guard(self, kind: str, op: Op, outcome: Hashable) -> None:
        self.nodes.append(Guard(kind, op, outcome, stack_of(sys._getframe())))

    def _guard_sizes(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Guard the values that C++ is about to read where no mode sees it."""
        for tensor in schemas.read_as_sizes(name, args, kwargs):
            where = locate(sys._getframe())
            with self.paused():
                op = Op(aten.alias.default, (self.buffers.view(tensor, where),), where=where)
                self._guard("value", op, outcome_of(tensor))

    def _step_inside(
        self, target: Any, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run an op whose gradient comes from the ops inside its kernel, and record those instead.

        A dispatch mode runs below autograd. Called from here as a whole, such an op would give the
        right values and no gradient. An NPU's `lstm_cell` is one.
        """
        if not self.watch.paused:
            self._check_namespace(target, locate(sys._getframe()))
        nodes, storages = len(self.nodes), len(self.buffers.by_storage)
        with torch.overrides.enable_reentrant_dispatch(), _Ops(self):
            result = dispatcher.call_device_kernel(target, device_type, args, kwargs)
        if any(tensor.requires_grad for tensor in schemas.tensors_in(result)):
            return result
        # It has no gradient after all. So it may have launched work that the dispatcher never saw.
        del self.nodes[nodes:]
        for key, buffer in list(self.buffers.by_storage.items())[storages:]:
            if buffer.kind == "temp":
                del self.buffers.by_storage[key]
        return self._observe(target, args, kwargs, lambda: result)

    def _observe(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]
    ) -> Any:
        if self.watch.paused:
            if self.in_callback:
                for tensor in filter(is_plain, schemas.tensors_in((args, *kwargs.values()))):
                    self._used_by_callbacks[storage_id(tensor)] = tensor.untyped_storage()
            return call()
        if target.namespace == "profiler":
            return call()
        self.watch.paused = True
        try:
            with torch._C.DisableTorchFunction():
                return self._record(target, args, kwargs, call)
        finally:
            self.watch.paused = False

    def _check_namespace(self, target: Any, where: SourceLine) -> None:
        backend = BACKENDS.get(target.namespace)
        is_known = target.namespace in ("aten", "prim", schemas.OWN_OPS)
        if not is_known and not (backend and backend.owns_op(target)):
            self.refuse(f"{where} runs {target}, a custom op that may keep state of its own")

    def _record(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]
    ) -> Any:
        if target is aten.lift_fresh.default and is_plain(args[0]):
            return self._lift(args[0])
        if schemas.converts_a_number(target, args):
            return self._lift(call())
        where = locate(sys._getframe())
        self._check_namespace(target, where)
        if len(self.nodes) > MAX_OPS:
            self.refuse(f"one step runs more than {MAX_OPS:,} ops")
        if schemas.draws_from_own_state(target, args, kwargs):
            self.refuse(f"{where} {HIDDEN_DROPOUT}")
        written = schemas.written(target, args, kwargs)
        for tensor in written:
            self.buffers.before_write(tensor, where)
        if self._selections:
            self._selections.after_writes(written)
            if self._selections.holds_any((args, *kwargs.values())):  # As from TorchScript.
                self.refuse(f"{where} uses what a mask has selected, outside Python")
        is_random = torch.Tag.nondeterministic_seeded in target.tags
        if is_random and self._swapped_in is not None:
            target, args, kwargs = self._with_generator(target, args, kwargs, where)
        if self.refusal:
            return call()
        used = schemas.without_dropout_state(target, args)
        op = Op(target, self.buffers.abstract(used, where), where=where)
        if is_random:
            op.rng = self.buffers.generator_of(op.where, args, kwargs)
        try:
            result = call()
        except Exception:  # If the step catches it, no guard would cover that branch.
            self.refusal = self.refusal or f"{where} catches an error of {target}"
            raise
        self.watch.work.add_op(target, args, result)
        self.on_work(self.watch.work)
        if (due := self.watch.work.nbytes // RELEASE_BYTES) > self._releases:
            self._releases = due
            release_free_memory()
        if not self.refusal and not schemas.only_reshapes(target):
            # Only now, because the op may have resized an `out=` tensor.
            op.kwargs = {
                name: self.buffers.abstract(value, where) for name, value in kwargs.items()
            }
            self._append(op, written, result)
        return result

    def _with_generator(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], where: SourceLine
    ) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """A random op as it is to be replayed, while another generator is swapped in."""
        named = self.buffers.generator_of(where, args, kwargs)
        if named != self.buffers.generator_of(where, (), {"device": "cpu"}):
            return target, args, kwargs
        if (variant := schemas.generator_variant(target)) is None:
            self.refuse(f"{where} runs {target}, which cannot be given a generator")
            return target, args, kwargs
        return variant, args, {**kwargs, "generator": self._swapped_in}

    def _append(self, op: Op, written: list[Tensor], result: Any) -> None:
        returned = schemas.flat_results(result)
        tensors = [item for item in returned if isinstance(item, Tensor)]
        if not all(map(is_plain, tensors)):
            self.refuse(f"{op.where} makes a tensor that is sparse, nested or of a subclass")
            return
        if returned and not tensors and not written:
            counted = op.target is aten._local_scalar_dense.default and (
                op.reads[0].buffer in self._counts
            )
            self._guard("count" if counted else "value", op, outcome_of(result))
            return
        if schemas.sizes_depend_on_values(op):
            probe = Op(op.target, op.args, op.kwargs, where=op.where)
            self._guard("shape", probe, tuple(tuple(t.shape) for t in tensors))
        op.writes = tuple(self.buffers.view(tensor) for tensor in written)
        op.results = self.buffers.results(returned)
        if op.outputs or not tensors:  # Otherwise it returned a view.
            self.nodes.append(op)
            if op.rng is not None:
                drawn = {self.buffers.view(each): each for each in (*written, *tensors)}
                self.random_results[op] = [drawn[view].detach().clone() for view in op.outputs]
            if schemas.name_of(op.target) in ("sum", "count_nonzero"):
                self._counts.update(v.buffer for v in op.outputs if v.dtype is torch.int64)

    def _lift(self, tensor: Tensor) -> Tensor:
        """A tensor made from Python's numbers or from an array."""
        if tensor not in self.buffers:
            constant = Constant(tensor)
            source = constant.view
            self.buffers.inputs[source.buffer] = constant.tensor.untyped_storage()
            result = self.buffers.create(tensor, "temp")
            self.nodes.append(Op(aten.clone.default, (source,), results=(result,)))
        return tensor


class _Ops(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.on_op(func, args, kwargs or {})


def _redo(edits: list[Edit]) -> None:
    for edit in edits:
        edit.redo()


def _hides_gradient(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """If the op is to be differentiated but has no derivative of its own: its device's type."""
    for tensor in schemas.tensors_in((args, *kwargs.values())) if torch.is_grad_enabled() else ():
        with torch._C.DisableTorchFunction():
            if tensor.requires_grad:
                kind = tensor.device.type
                return None if dispatcher.has_derivative(target, kind) else kind
    return None
