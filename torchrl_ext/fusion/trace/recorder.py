"""Records the aten ops of one real step. Uses torch's private dispatch modes and schemas."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torchrl_ext import upstream
from torchrl_ext.devices import resolve_device
from torchrl_ext.devices.resolve import BACKENDS
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir import dispatcher, schemas
from torchrl_ext.fusion.ir.ops import (
    UNKNOWN_LINE,
    Buffer,
    Constant,
    Guard,
    Op,
    SourceLine,
    View,
    outcome_of,
)
from torchrl_ext.fusion.ir.traces import Layout, StepResult, Trace
from torchrl_ext.fusion.ir.tree_spec import dense_copy, flatten, flatten_row, is_plain, unflatten
from torchrl_ext.fusion.state.refs import ConstantRef
from torchrl_ext.fusion.state.settings import visible_ops
from torchrl_ext.fusion.state.snapshot import Snapshot, generator_id
from torchrl_ext.fusion.trace.callbacks import HostCallback, RecordedCall
from torchrl_ext.fusion.trace.watch import Step, Watch, call_step, locate

_pop_mode_temporarily = upstream.find("torch.overrides:_pop_mode_temporarily")
TorchDispatchMode: Any = upstream.find("torch.utils._python_dispatch:TorchDispatchMode", object)

aten = torch.ops.aten

MAX_OPS = 20_000

# These read a tensor's values without going through the dispatcher.
_ESCAPES = {"numpy", "tolist", "__array__", "__dlpack__", "__repr__", "__reduce_ex__", "apply_"}
_READS = {"item", "__bool__", "__int__", "__float__", "__index__", "__complex__"}
_FROM_LISTS = {"tensor", "as_tensor", "asarray", "new_tensor"}
_INDEXING = {"__getitem__", "__setitem__"}


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


def slot_views(tensors: list[Tensor]) -> tuple[tuple[View, ...], tuple[int, ...]]:
    """The views of a snapshot's slots, and the sizes of their storages."""
    first: dict[int, int] = {}
    views = tuple(
        View.of(Buffer("state", first.setdefault(storage_id(tensor), i), tensor.device), tensor)
        for i, tensor in enumerate(tensors)
    )
    return views, tuple(tensor.untyped_storage().nbytes() for tensor in tensors)


class Recorder:
    """Runs a step for real, and notes each aten op that it runs and each value that it reads.

    Call `run`, and then `finish` for the trace, `undo` to take the step back, or both.

    Args:
        snapshot: The state before the step. It grows as user code is met.
        dry_run: Stop at the first thing that cannot be replayed, before it has any effect.
            Otherwise the step runs to its end, and `refusal` says what that thing was.

    Attributes:
        nodes: The ops and guards so far.
        calls: The host callbacks that were made.
        random_results: What each random op gave, so that `verify` need not draw again.
    """

    def __init__(self, snapshot: Snapshot, dry_run: bool = False) -> None:
        self.snapshot = snapshot
        self.refusal: str | None = None
        self.nodes: list[Op | Guard] = []
        self.calls: list[RecordedCall] = []
        self.random_results: dict[Op, list[Tensor]] = {}
        self.generators: dict[Buffer, torch.Generator] = {}
        self._start_states: dict[Buffer, Tensor] = {}
        self.inputs: dict[Buffer, torch.UntypedStorage] = {}  # As they were before any write.
        self._dry_run = dry_run
        self._watch = Watch(snapshot, self.refuse)
        self._buffers: dict[int, Buffer] = {}
        self._storages: dict[Buffer, torch.UntypedStorage] = {}  # Alive, so that ids stay unique.
        self._before: list[Tensor] = []  # Aliases, which survive `tensor.data = ...`.
        self._written: set[Buffer] = set()
        self._counts: set[Buffer] = set()
        self._used_by_callbacks: dict[int, torch.UntypedStorage] = {}
        self._serial = 0
        self.in_callback = False  # Stays set if a callback raises.

    def refuse(self, reason: str) -> None:
        """Note why the step cannot be replayed. The first reason counts."""
        self.refusal = self.refusal or reason
        if self._dry_run:
            raise Unfusable(self.refusal)

    def refuse_unless_paused(self, reason: str) -> None:
        if not self._watch.paused:
            self.refuse(reason)

    def run(self, step: Step, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        self._carry_spec, tensors = flatten(carry)
        tensors = [dense_copy(tensor) for tensor in tensors]
        for view, tensor in zip(self._carry_spec.carried, tensors, strict=True):
            self._name(tensor, view.buffer, given=True)
        self._note_state()
        for tensor in tensors:
            self._note_generator(resolve_device(tensor.device).default_generator())
        self._note_generator(torch.default_generator)
        with ExitStack() as stack:
            for context in (visible_ops(), _Functions(self), _Ops(self), self._watch):
                stack.enter_context(context)
            result = call_step(step, unflatten(self._carry_spec, tensors))
        self._watch.check_samplers()
        return result

    def undo(self) -> None:
        """Put objects, tensors and generators back as they were before the step."""
        self.snapshot.restore()
        self._watch.restore_samplers()
        for tensor, alias in zip(self.snapshot.tensors, self._before, strict=False):
            if not tensor.is_set_to(alias):
                tensor.data = alias
        for buffer in self._written:
            if buffer.kind == "state":
                self._storages[buffer].copy_(self.inputs[buffer])
        for buffer, state in self._start_states.items():
            self.generators[buffer].set_state(state)

    def finish(self, after: Snapshot, row: TensorDictBase, carry: TensorDictBase) -> Trace:
        """The trace of a step that left the tokens of the snapshot as they were."""
        self._note_state()
        row_spec, row_tensors = flatten_row(row)
        carry_spec, carry_tensors = flatten(carry)
        layout = Layout(self._carry_spec, *slot_views(self._before))
        now = [self._view(tensor) for tensor in after.tensors]
        rebound = {i for i, view in enumerate(now) if view != layout.slots[i]}
        for i in sorted(rebound):
            path, ref = after.slots[i]
            if type(after.tensors[i]) is not Tensor or isinstance(ref, ConstantRef):
                self.refuse(f"the step replaces {path}, which a graph can only update in place")
        changed = self._written | {layout.slots[i].buffer for i in rebound}
        shared = set(filter(None, map(self._buffers.get, self._used_by_callbacks)))
        for buffer in shared:
            if buffer.kind != "state" or buffer in changed:
                self.refuse(f"the simulator shares {self._label(buffer)} with the rest of the step")
        result = StepResult(
            row_spec,
            tuple(map(self._view, row_tensors)),
            tuple(map(self._view, carry_tensors)),
            Layout(carry_spec, *slot_views(after.tensors)),
            tuple(view.buffer for view in now),
        )
        if self.refusal:
            raise Unfusable(self.refusal)
        used = {node.rng for node in self.nodes if isinstance(node, Op)}
        generators = {key: value for key, value in self.generators.items() if key in used}
        slots = frozenset(i for i, view in enumerate(layout.slots) if view.buffer in shared)
        return Trace(layout, self.nodes, result, rebound, generators, slots)

    def call(
        self, callback: HostCallback, data: TensorDictBase, known: RecordedCall | None
    ) -> TensorDictBase:
        """Record a callback. It is made, unless it is `known` already or this is a dry run."""
        with self._paused():
            self._watch.check_samplers()
            if known is not None:
                result = known.repeat(callback, data)
            else:
                own = data.clone()
                self.in_callback = True
                with _pop_mode_temporarily():
                    result = callback.fake(own) if self._dry_run else callback(own)
                self.in_callback = False
            self._watch.resample()
            states = [(g, g.get_state()) for g in self.generators.values()]
            self.calls.append(RecordedCall(callback, data.clone(), result.clone(), states))
            try:
                spec, tensors = flatten(data)
                result_spec, results = flatten(self.calls[-1].result)
            except Unfusable as refusal:
                self.refuse(str(refusal))
                return result
            # Both sides get buffers of their own, as they are read again if the step is taken back.
            given = []
            for tensor in tensors:
                given.append(kept := self._create(dense_copy(tensor), "callback"))
                self.nodes.append(Op(aten.clone.default, (self._view(tensor),), results=(kept,)))
            op = Op(callback, tuple(given), {"spec": spec}, where=SourceLine(str(callback)))
            self.nodes.append(Guard("callback", op, result_spec))
            views = tuple(self._create(tensor, "callback") for tensor in results)
            self.nodes.append(Op(schemas.RECEIVE, (), results=views))
        return unflatten(result_spec, [tensor.clone() for tensor in results])

    @contextmanager
    def _paused(self) -> Iterator[None]:
        was, self._watch.paused = self._watch.paused, True
        try:
            yield
        finally:
            self._watch.paused = was

    def on_function(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Sees each call of torch's Python API, to catch the reads that reach no aten op."""
        if self._watch.paused:
            return function(*args, **kwargs)
        name, recorded = getattr(function, "__name__", ""), len(self.nodes)
        if name == "__get__" and getattr(function.__self__, "__name__", "") == "grad":
            self.refuse(f"{locate(sys._getframe())} reads a tensor's grad")
        elif name in _ESCAPES:
            self.refuse(f"{locate(sys._getframe())} takes values out of torch with {name}()")
        elif (name in _FROM_LISTS and _lists_tensors((*args, *kwargs.values()))) or (
            name in _INDEXING and _lists_tensors(args[1] if type(args[1]) is tuple else args[1:2])
        ):
            self.refuse(f"{locate(sys._getframe())} builds a tensor from a list of tensors")
        result = function(*args, **kwargs)
        if name in _READS and len(self.nodes) == recorded:
            self.refuse(f"{locate(sys._getframe())} reads a tensor in a way that cannot be traced")
        return result

    def on_op(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Sees each aten op."""
        if device_type := _hides_gradient(target, args, kwargs):
            return self._step_inside(target, device_type, args, kwargs)
        return self._observe(target, args, kwargs, partial(target, *args, **kwargs))

    def _step_inside(
        self, target: Any, device_type: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Run an op whose gradient comes from the ops inside its kernel, and record those instead.

        A dispatch mode runs below autograd. Called from here as a whole, such an op would give the
        right values and no gradient. An NPU's `lstm_cell` is one.
        """
        if not self._watch.paused:
            self._check_namespace(target, locate(sys._getframe()))
        nodes, storages = len(self.nodes), len(self._buffers)
        with torch.overrides.enable_reentrant_dispatch(), _Ops(self):
            result = dispatcher.call_device_kernel(target, device_type, args, kwargs)
        if any(tensor.requires_grad for tensor in schemas.tensors_in(result)):
            return result
        # It has no gradient after all. So it may have launched work that the dispatcher never saw.
        del self.nodes[nodes:]
        for key, buffer in list(self._buffers.items())[storages:]:
            if buffer.kind == "temp":
                del self._buffers[key]
        return self._observe(target, args, kwargs, lambda: result)

    def _observe(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]
    ) -> Any:
        if self._watch.paused:
            if self.in_callback:
                for tensor in filter(is_plain, schemas.tensors_in((args, *kwargs.values()))):
                    self._used_by_callbacks[storage_id(tensor)] = tensor.untyped_storage()
            return call()
        if target.namespace == "profiler":
            return call()
        self._watch.paused = True
        try:
            with torch._C.DisableTorchFunction():
                return self._record(target, args, kwargs, call)
        finally:
            self._watch.paused = False

    def _check_namespace(self, target: Any, where: SourceLine) -> None:
        backend = BACKENDS.get(target.namespace)
        if target.namespace not in ("aten", "prim") and not (backend and backend.owns_op(target)):
            self.refuse(f"{where} runs {target}, a custom op that may keep state of its own")

    def _record(
        self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any], call: Callable[[], Any]
    ) -> Any:
        if target is aten.lift_fresh.default and is_plain(args[0]):
            return self._lift(args[0])
        where = locate(sys._getframe())
        self._check_namespace(target, where)
        if len(self.nodes) > MAX_OPS:
            self.refuse(f"one step runs more than {MAX_OPS:,} ops")
        written = schemas.written(target, args, kwargs)
        for tensor in written:
            self._keep_original(self._view(tensor, where).buffer, where)
        if self.refusal:
            return call()
        op = Op(target, self._abstract(args, where), where=where)
        if torch.Tag.nondeterministic_seeded in target.tags:
            op.rng = self._find_generator(op, args, kwargs)
        try:
            result = call()
        except Exception:  # If the step catches it, no guard would cover that branch.
            self.refusal = self.refusal or f"{where} catches an error of {target}"
            raise
        if not self.refusal and not schemas.only_reshapes(target):
            # Only now, because the op may have resized an `out=` tensor.
            op.kwargs = {name: self._abstract(value, where) for name, value in kwargs.items()}
            self._append(op, written, result)
        return result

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
            self.nodes.append(Guard("count" if counted else "value", op, outcome_of(result)))
            return
        if schemas.sizes_depend_on_values(op):
            probe = Op(op.target, op.args, op.kwargs, where=op.where)
            self.nodes.append(Guard("shape", probe, tuple(tuple(t.shape) for t in tensors)))
        op.writes = tuple(self._view(tensor) for tensor in written)
        op.results = tuple(
            self._create(item, "temp")
            if isinstance(item, Tensor) and storage_id(item) not in self._buffers
            else None
            for item in returned
        )
        if op.outputs or not tensors:  # Otherwise it returned a view.
            self.nodes.append(op)
            if op.rng is not None:
                self.random_results[op] = [
                    v.over(self._storages[v.buffer]).clone() for v in op.outputs
                ]
            if schemas.name_of(op.target) in ("sum", "count_nonzero"):
                self._counts.update(v.buffer for v in op.outputs if v.dtype is torch.int64)

    def _lift(self, tensor: Tensor) -> Tensor:
        """A tensor made from Python's numbers or from an array."""
        if storage_id(tensor) not in self._buffers:
            constant = Constant(tensor)
            source = constant.view
            self.inputs[source.buffer] = constant.tensor.untyped_storage()
            result = self._create(tensor, "temp")
            self.nodes.append(Op(aten.clone.default, (source,), results=(result,)))
        return tensor

    def _abstract(self, value: Any, where: SourceLine) -> Any:
        if isinstance(value, Tensor):
            return self._view(value, where)
        if isinstance(value, list | tuple):
            return tuple(self._abstract(item, where) for item in value)
        if isinstance(value, torch.Generator):  # Each call wraps it in a new object.
            return self.generators.get(_rng_buffer(value), value)
        return value

    def _view(self, tensor: Tensor, where: SourceLine = UNKNOWN_LINE) -> View:
        if not is_plain(tensor) or tensor.is_conj() or tensor.is_neg():
            self.refuse(f"{where} uses a tensor that is sparse, nested or of a subclass")
            return View.dense(Buffer("temp", -1, tensor.device), tensor.dtype, ())
        if storage_id(tensor) not in self._buffers:
            self._note_state()
        if storage_id(tensor) not in self._buffers:
            if tensor.numel():
                self.refuse(f"{where} uses a tensor whose origin cannot be traced")
            return self._create(tensor, "temp")
        return View.of(self._buffers[storage_id(tensor)], tensor)

    def _create(self, tensor: Tensor, kind: str) -> View:
        self._serial += 1
        buffer = Buffer(kind, self._serial, tensor.device)
        self._name(tensor, buffer, given=kind == "callback")
        return View.of(buffer, tensor)

    def _name(self, tensor: Tensor, buffer: Buffer, given: bool) -> None:
        self._buffers[storage_id(tensor)] = buffer
        self._storages[buffer] = tensor.untyped_storage()
        if given:
            self.inputs[buffer] = tensor.untyped_storage()

    def _note_state(self) -> None:
        """Take in the slots and generators that have joined the snapshot."""
        for i in range(len(self._before), len(self.snapshot.tensors)):
            tensor = self.snapshot.tensors[i]
            self._before.append(tensor.detach())
            if storage_id(tensor) not in self._buffers:
                self._name(tensor, Buffer("state", i, tensor.device), given=True)
        for generator in self.snapshot.generators.values():
            self._note_generator(generator)

    def _keep_original(self, buffer: Buffer, where: SourceLine) -> None:
        """Copy an input before it is first written in place, for `undo` and `verify`."""
        if buffer in self.inputs and buffer not in self._written:
            storage = self._storages[buffer]
            if buffer.device == torch.device("cpu") and storage.is_shared():
                self.refuse(f"{where} writes {self._label(buffer)}, which other processes share")
            whole = View.dense(buffer, torch.uint8, (storage.nbytes(),)).over(storage)
            self.inputs[buffer] = whole.clone().untyped_storage()
            self._written.add(buffer)

    def _note_generator(self, generator: torch.Generator) -> Buffer:
        buffer = _rng_buffer(generator)
        if buffer not in self.generators:
            self.generators[buffer] = generator
            self._start_states[buffer] = generator.get_state()
        return buffer

    def _find_generator(self, op: Op, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Buffer:
        given = [g for g in (*args, *kwargs.values()) if isinstance(g, torch.Generator)]
        if not given:
            first = next(schemas.tensors_in(args), None)
            device = kwargs.get("device") or ("cpu" if first is None else first.device)
            return self._note_generator(resolve_device(device).default_generator())
        self._note_state()
        if _rng_buffer(given[0]) not in self.generators:
            self.refuse(f"{op.where} draws from a generator whose origin cannot be traced")
        return _rng_buffer(given[0])

    def _label(self, buffer: Buffer) -> str:
        if buffer.kind != "state" or not isinstance(buffer.name, int):
            return "a tensor"
        return self.snapshot.slots[buffer.name].path


class _Ops(TorchDispatchMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.on_op(func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return self._recorder.on_function(func, args, kwargs or {})


def _hides_gradient(target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """If the op is to be differentiated but has no derivative of its own: its device's type."""
    for tensor in schemas.tensors_in((args, *kwargs.values())) if torch.is_grad_enabled() else ():
        with torch._C.DisableTorchFunction():
            if tensor.requires_grad:
                kind = tensor.device.type
                return None if dispatcher.has_derivative(target, kind) else kind
    return None


def _rng_buffer(generator: torch.Generator) -> Buffer:
    return Buffer("rng", generator_id(generator), generator.device)


def _lists_tensors(values: tuple[Any, ...]) -> bool:
    lists = [value for value in values if isinstance(value, list | tuple)]
    return next(schemas.tensors_in(lists), None) is not None
