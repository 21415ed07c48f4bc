"""One call of a function as a step: it reads its arguments from state, and gives one row."""

from __future__ import annotations

import itertools
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.fusion import CallLoop, OutputBuffer, Retry, Unfusable
from torchrl_ext.jit.numbers import DTYPES, Number, current, kind_of
from torchrl_ext.jit.operands import Operands
from torchrl_ext.jit.pytree import Flattener, Structure, Unflattener, describe
from torchrl_ext.jit.services import Services, call_function
from torchrl_ext.jit.stand_ins import Log, StandIns
from torchrl_ext.jit.substitutes import substituted

Mode = Literal["call", "repeat", "map"]

CASE = "case"  # The column that says which ending a row has, once there are several.


class Arguments(NamedTuple):
    """What a function is called with: `(args, kwargs)`, flat. For "map", `args[0]` has the rows."""

    mode: Mode
    structure: Structure
    flat: Flattener


class Ending(NamedTuple):
    """All that a call leaves to Python, along one path through the function.

    Attributes:
        deferred: The object, the method and the arguments of each call that was put off.
        written: The position and the new value of each argument that was written in place.
        edits: For each container among the arguments that was changed: its position, its keys
            afterwards and their values.
        columns: Where the leaves of all these are in the row.
    """

    deferred: tuple[tuple[int, str, Structure], ...]
    written: tuple[tuple[int, Structure], ...]
    edits: tuple[tuple[int, tuple[Any, ...], tuple[Structure, ...]], ...]
    result: Structure
    columns: tuple[str, ...]


class Context:
    """What all steps of one function share."""

    def __init__(self, function: Callable[..., Any], name: str, sealed: Sequence[object]) -> None:
        self.function, self.name, self._sealed = function, name, sealed
        self.services, self.stand_ins = Services(self._defer), StandIns(self._defer)
        self.receivers: dict[int, Any] = {}
        self.deferred: list[tuple[int, str, Structure, list[Any]]] = []
        self.logged_texts: set[int] = set()

    def seals(self, value: object) -> bool:
        ours = type(value) in (Number, Log) or any(value is each for each in self._sealed)
        return ours or self.services.seals(value)

    def _defer(self, receiver: Any, method: str, args: Any, kwargs: dict[str, Any]) -> None:
        flat = Flattener()
        structure = flat.add((args, kwargs))
        _refuse_objects(flat, "logs")
        self.receivers[id(receiver)] = receiver
        self.logged_texts |= flat.texts
        leaves = [_tensor_of(leaf).clone() for leaf in flat.leaves]
        self.deferred.append((id(receiver), method, structure, leaves))


class CallStep:
    """The step for one kind of arguments.

    Attributes:
        inputs: Copies of the arguments' leaves and, last, the row that "map" has come to.
        written: The positions among the arguments' nodes of the tensors that it writes in place.
    """

    loop: CallLoop

    def __init__(self, context: Context, arguments: Arguments) -> None:
        self._context, self._mode, self._structure = context, arguments.mode, arguments.structure
        self._objects, leaves = arguments.flat.objects, arguments.flat.leaves
        self._is_tensor = [type(leaf) is Tensor for leaf in leaves]
        self._need_grad = [getattr(leaf, "requires_grad", False) for leaf in leaves]
        with torch.inference_mode(False):
            self.inputs = list(map(_make_input, leaves))
            device = next((each.device for each in self.inputs), CPU.torch)
            self.inputs += [torch.zeros(1, dtype=torch.int64, device=device)] * (
                self._mode == "map"
            )
        # An accelerator copies many tensors in one launch if they have one dtype.
        groups: dict[object, list[tuple[int, Tensor]]] = {}
        for i, each in enumerate(itertools.compress(self.inputs, self._is_tensor)):
            groups.setdefault(each.is_cpu or (each.dtype, each.device), []).append((i, each))
        self._groups = [list(zip(*group, strict=True)) for group in groups.values()]
        self.written: set[int] = set()
        self._endings: dict[Ending, int] = {}
        self._by_case: list[Ending] = []
        self._columns: dict[tuple[Any, ...], str] = {}  # By dtype, size, device and a count.

    def load(self, leaves: list[Any], tensors: list[Tensor], start: int) -> None:
        detached = list(map(Tensor.detach, tensors)) if any(self._need_grad) else tensors
        for positions, targets in self._groups:
            torch._foreach_copy_(targets, [detached[i] for i in positions])
        if len(tensors) < len(leaves):
            for target, leaf in zip(self.inputs, leaves, strict=False):
                if type(leaf) is not Tensor:
                    target.fill_(leaf)
        if self._mode == "map":
            self.inputs[-1].fill_(start)

    def __call__(self, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        context, operands = self._context, Operands()
        context.deferred, context.logged_texts = [], set()
        # Copies, as the function may keep them. Those that nothing keeps or writes are elided.
        leaves = [
            each.clone().requires_grad_(needs_grad) if is_tensor else Number(each)
            for each, is_tensor, needs_grad in zip(
                self.inputs, self._is_tensor, self._need_grad, strict=False
            )
        ]
        given = Unflattener(leaves, self._objects)
        args, kwargs = given.build(self._structure)
        before = list(map(_contents, given.nodes))
        if self._mode == "map":
            args = (_row_of(args[0], self.inputs[-1]), *args[1:])
            self.inputs[-1] += 1
        rows = Flattener()
        rows.add(args[0] if self._mode == "map" else ())
        current.texts, current.results = [], {}
        try:
            with context.services.watched(self.loop.call), substituted(), operands:
                result = call_function(context.function, args, kwargs)
            self._note_writes(given.nodes, rows.leaves)
            return self._make_row(result, given.nodes, before, operands.differentiated), carry
        finally:
            current.texts, current.results = None, {}

    def finish(self, output: OutputBuffer, count: int, nodes: list[Any]) -> Iterator[Any]:
        """For each of some rows, do what is left to Python and give the result."""
        receivers = self._context.receivers
        for row in _rows(output, count):
            ending = self._by_case[int(row[CASE]) if CASE in row else 0]
            leaves = map(row.__getitem__, ending.columns)
            for receiver, method, structure in ending.deferred:
                args, kwargs = Unflattener(leaves).build(structure)
                getattr(receivers[receiver], method)(*args, **kwargs)
            values = Unflattener(leaves, seen=nodes if self._mode == "call" else ())
            for position, structure in ending.written:
                nodes[position].copy_(values.build(structure))
            for position, keys, items in ending.edits:
                _refill(nodes[position], keys, list(map(values.build, items)))
            yield values.build(ending.result)

    def _note_writes(self, nodes: list[Any], rows: list[Any]) -> None:
        tensors = {i: node for i, node in enumerate(nodes) if type(node) is Tensor}
        if any(tensor.is_leaf and tensor.grad is not None for tensor in tensors.values()):
            raise Unfusable(
                "its gradient flows into an argument. Pass that detached, or compute it inside"
            )
        written = {i for i, tensor in tensors.items() if self.loop.has_written(tensor)}
        if self._mode != "call" and (written or any(map(self.loop.has_written, rows))):
            raise Unfusable(
                f"it writes an argument in place, which {self._mode}() cannot repeat. Clone that"
            )
        if not written <= self.written:
            self.written |= written
            self.loop.forget()
            raise Retry

    def _make_row(
        self, result: Any, nodes: list[Any], before: list[Any], differentiated: bool
    ) -> TensorDictBase:
        context, flat = self._context, Flattener(seen=nodes if self._mode == "call" else ())
        written = tuple((i, flat.add(nodes[i].clone())) for i in sorted(self.written))
        edits = []
        for i, node in enumerate(nodes):
            (form, old), (new_form, new) = before[i], _contents(node)
            if form != new_form:
                raise Unfusable(
                    "it changes the shape, the lock or requires_grad of an argument. Change a copy"
                )
            if self._mode == "call" and _identities(old) != _identities(new):
                edits.append((i, tuple(new), tuple(map(flat.add, new.values()))))
        structure = flat.add(result)
        _refuse_objects(flat, "returns or stores in an argument")
        if len(flat.texts | context.logged_texts) != len(current.texts or ()):
            raise Unfusable(
                "it formats a number that changes, but neither logs nor returns the text"
            )
        if not differentiated and any(type(t) is Tensor and t.requires_grad for t in flat.leaves):
            raise Unfusable(
                "it returns a tensor that needs a gradient. Call backward() inside the function, "
                "or detach() what it returns"
            )
        leaves = [leaf for *_, some in context.deferred for leaf in some]
        # Copied before the stand-ins get their new values.
        leaves += [_tensor_of(leaf).clone() for leaf in flat.leaves]
        assigned = [(n, _tensor_of(v).clone()) for n, v in context.stand_ins.assigned()]
        for number, value in assigned:
            number.tensor.copy_(value)
        row = dict(zip(self._name_columns(leaves), leaves, strict=True))
        deferred = tuple(each[:3] for each in context.deferred)
        return self._complete(row, Ending(deferred, written, tuple(edits), structure, tuple(row)))

    def _name_columns(self, leaves: list[Tensor]) -> Iterator[str]:
        """Paths share columns, as all rows of a loop have one structure."""
        counts: Counter[tuple[Any, ...]] = Counter()
        for leaf in leaves:
            counts[kind := (leaf.dtype, leaf.shape, leaf.device)] += 1
            yield self._columns.setdefault((*kind, counts[kind]), str(len(self._columns)))

    def _complete(self, row: dict[str, Tensor], ending: Ending) -> TensorDictBase:
        if ending not in self._endings:
            self._endings[ending] = len(self._by_case)
            self._by_case.append(ending)
        for (dtype, size, device, _), name in self._columns.items():
            if name not in row:
                row[name] = torch.zeros(size, dtype=dtype, device=device)
        if len(self._by_case) > 1 or not row:
            device = next((each.device for each in row.values()), CPU.torch)
            row[CASE] = torch.full((), self._endings[ending], device=device)
        return TensorDict(row)


def _make_input(leaf: Any) -> Tensor:
    if type(leaf) is Tensor:
        return torch.zeros(leaf.shape, dtype=leaf.dtype, device=leaf.device)
    return _tensor_of(leaf)


def _tensor_of(leaf: Any) -> Tensor:
    if type(leaf) is Number:
        return leaf.tensor
    if (kind := kind_of(leaf)) is None:
        return leaf.detach()
    return torch.scalar_tensor(leaf, dtype=DTYPES[kind], device=CPU.torch)


def _refuse_objects(flat: Flattener, verb: str) -> None:
    if flat.objects:
        raise Unfusable(
            f"it {verb} a {type(flat.objects[0]).__name__}. Keep to tensors, TensorDicts, numbers, "
            "strings and plain containers of them"
        )


def _row_of(rows: Tensor | TensorDictBase, position: Tensor) -> Any:
    if isinstance(rows, Tensor):
        return rows.index_select(0, position.to(rows.device))[0]
    return rows.apply(
        lambda leaf: _row_of(leaf, position).unsqueeze(0),
        batch_size=[1, *rows.shape[1:]],
        filter_empty=False,
    )[0]


def _contents(node: Any) -> tuple[Any, dict[Any, Any]]:
    """What of an argument must stay as it is, and its entries."""
    if type(node) is Tensor:
        return (node.shape, node.requires_grad and node.is_leaf), {}
    if type(node) is TensorDict:
        return describe(node), dict(node._tensordict)
    return None, dict(enumerate(node) if type(node) is list else node)


def _identities(entries: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in entries.items()]


def _refill(node: Any, keys: tuple[Any, ...], values: list[Any]) -> None:
    if type(node) is list:
        node[:] = values
        return
    entries = node if type(node) in (dict, OrderedDict) else node._tensordict
    entries.clear()
    entries.update(zip(keys, values, strict=True))


def _rows(output: OutputBuffer, count: int) -> Iterator[dict[str, Any]]:
    names = [] if output.spec is None else [name for name, _ in output.spec.entries]
    columns = [column.unbind() for column in output.columns]
    for i in range(count):
        if i in output.irregular_rows:
            yield dict(output.irregular_rows[i].items())
        else:
            yield {name: column[i] for name, column in zip(names, columns, strict=True)}
