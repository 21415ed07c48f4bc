"""Runs the function once more from where a real call began, with stand-ins, and records that.

The real call has shown that this path does nothing which cannot be undone. Even so, a rehearsal
stops before any such thing, and calls no service.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.fusion import (
    Kept,
    Retry,
    Snapshot,
    Unfusable,
    Work,
    distinct,
    is_leaf,
    replaced_holders,
    storage_id,
)
from torchrl_ext.jit import numbers, texts
from torchrl_ext.jit.arguments import Arguments, Call, extent
from torchrl_ext.jit.ending import CASE, Ending, Leaf, Origin, Part
from torchrl_ext.jit.followed import Appended, StandIns
from torchrl_ext.jit.history import INFERENCE, OF_A_VIEW, Histories, Spent
from torchrl_ext.jit.numbers import Number
from torchrl_ext.jit.operands import Operands
from torchrl_ext.jit.pytree import KNOWN, SEEN, Contents, Flattener, Unflattener
from torchrl_ext.jit.step import CallStep, OneByOne
from torchrl_ext.jit.substitutes import SUBSTITUTED

CHANGES_ARGUMENT = (
    "it changes the shape, the memory, the lock or requires_grad of an argument. Change a copy"
)


class _Results(Flattener):
    """A real array may be a view of the state, which a tensor would not show."""

    takes_arrays = False

    def is_data(self, value: Any) -> bool:
        return True


class Rehearsal:
    """One rehearsal. The caller undoes what it does to Python's objects.

    Args:
        step: Gains a trace and an ending.
        arguments: Those of the real call.
        row: The one that a mapped call has come to.
        before: The state, as it was before the real call and is again.
        rises: How far the real call has raised the version count of each tensor, by its id.
    """

    def __init__(
        self,
        step: CallStep,
        arguments: Arguments,
        row: int,
        before: Snapshot,
        rises: Mapping[int, int],
    ) -> None:
        self._step, self._arguments, self._before, self._rises = step, arguments, before, rises
        step.copies.load(arguments, row)
        step.context.followed.load(before)
        self._leaves = step.copies.stand_ins(arguments)
        given = [leaf for leaf in self._leaves if type(leaf) is Tensor]
        self._histories = Histories([*given, *before.tensors], self._use_gradient)
        pairs = zip(before.slots, before.tensors, strict=True)
        self._without_gradient = {
            id(t): slot.path for slot, t in reversed(list(pairs)) if is_leaf(t) and t.numel()
        }
        for leaf in before.gradients.values():
            self._without_gradient.pop(id(leaf), None)
        self._aliases = [each.detach() for each in before.tensors]
        self._known_tokens = len(before.tokens)
        self._nodes: list[Any] = []
        self._row_nodes: list[Any] = []
        self._columns: dict[str, Any] = {}
        self._counts: Counter[tuple[Any, ...]] = Counter()

    def run(self, busy: Collection[torch.Generator], on_work: Callable[[Work], None]) -> bool:
        """Says whether it has used any stand-in. Its arguments are those of `CallGraph.trace`."""
        step, self._operands = self._step, Operands(self._histories)
        with (
            torch.set_grad_enabled(torch.is_grad_enabled()),
            SUBSTITUTED,
            step.context.timers(),
            _tracing_numbers(),
            step.context.services.reported(call=step.graph.call),
        ):
            step.graph.trace(self._before, self._record, busy, on_work, self._changing)
        has_numbers = any(type(leaf) is Number for leaf in self._leaves)
        return has_numbers or self._operands.gave_user_a_number or bool(self._before.places)

    def _changing(self) -> list[Tensor] | None:
        """A number may have few values, but a tensor among the arguments is data."""
        tensors = [leaf for leaf in self._leaves if type(leaf) is Tensor]
        return tensors if self._step.context.may_split() else None

    def _record(self) -> tuple[TensorDictBase, Snapshot]:
        step, call = self._step, self._arguments.call
        appended: Appended = []
        given = Unflattener(self._leaves, self._arguments.objects, appended=appended)
        args, kwargs = given.build(self._arguments.structure)
        self._nodes = given.nodes
        if call.mapped:
            args = (step.copies.next_row(args[0]), *args[1:])
            self._row_nodes = Arguments(Call(call.function, args[:1], {})).nodes[:-1]
        contents, row_contents = Contents(self._nodes), Contents(self._row_nodes)
        stand_ins = StandIns(step.context.followed, self._before, appended)
        version = step.context.followed.version
        with self._operands:
            result = Call(call.function, args, dict(kwargs)).make()
        if step.context.followed.version != version:
            raise Retry
        if unlogged := texts.unlogged():
            raise Unfusable(
                "it formats a number that changes, and gives the text to something other than "
                "print() or a logger. Format it where it is logged",
                unlogged,
            )
        with step.graph.unrecorded() as written:
            if not contents.keep_their_forms() or not row_contents.keep_their_forms():
                raise Unfusable(CHANGES_ARGUMENT)
            assigned = stand_ins.withdraw(self._before.again()) if self._before.places else {}
            after = self._look_again()
            fields = self._describe(after, (result, contents.edits(), stand_ins.appended), written)
        # A number's column is copied before its cell gets a new value.
        row = {n: v.unrounded.clone() if type(v) is Number else v for n, v in self._columns.items()}
        ending = Ending(assigned=tuple(stand_ins.record(assigned).items()), **fields)
        return self._complete(row, step.case_of(ending)), after

    def _use_gradient(self, tensor: Tensor, only_reads: bool) -> None:
        """The `grad` of a tensor that needs none is a slot only once the function uses it.

        After a read the rehearsal may go on, and find the others.
        """
        if (path := self._without_gradient.get(id(tensor))) is not None:
            self._step.context.followed.follow_gradient(path)
            if not only_reads or tensor.grad is not None:
                raise Retry

    def _look_again(self) -> Snapshot:
        """The state after the function, which the real call has left as it was."""
        before, after = self._before, self._before.again()
        if len(before.tokens) != self._known_tokens:  # A stand-in has led into other code.
            raise Retry
        if not (changed := before.differences(after)):
            return after
        # It assigns a number that has just happened to keep its value.
        followed = self._step.context.followed
        version = followed.version
        for path in before.numbers.keys() & changed:
            followed.follow_number(before, path)
        if followed.version != version:
            raise Retry
        raise Unfusable(
            f"it changes {changed[0]}, which is Python state. Change that outside the function, "
            "or keep it in a tensor",
            about=changed[0],
        )

    def _describe(self, after: Snapshot, left: Any, written: set[int]) -> dict[str, Any]:
        """The fields of the ending, for the result, the edits and the appended items in `left`."""
        before, ours = self._before, self._step.own_storages()
        self._slots = {id(tensor): i for i, tensor in enumerate(before.tensors)}
        pairs = list(enumerate(zip(before.tensors, self._aliases, strict=True)))
        given_memory = {i for i, (new, old) in pairs if storage_id(new) != storage_id(old)}
        self._former = [old if i in given_memory else new for i, (new, old) in pairs]
        self._homes = self._find_homes(after, ours)
        known = {id(each.value): ~i for i, each in enumerate(before.holders)}  # If it is replaced.
        known |= {id(each.value): i for i, each in reversed(list(enumerate(after.holders)))}
        known.pop(id(None), None)
        self._check_kept(left[2], known)
        flat = _Results(seen=self._nodes, known=known)
        structure = flat.add(left)
        flat.refuse_objects("returns, appends or stores in an argument")
        self._check_rows([*flat.nodes, *after.tensors], written)
        (appended := _Results(known=known)).add(left[2])
        self._appended = set(map(id, appended.leaves))
        leaves = self._place(flat.leaves)
        moved = dict(self._moved(after)) | dict.fromkeys(given_memory)
        slots = {i for i, t in enumerate(self._former) if storage_id(t) in written - ours}
        overwritten = [i for i in sorted(slots) if i in moved]
        positions = {id(leaf): i for i, leaf in enumerate(self._leaves)}
        tensors = {i: node for i, node in enumerate(self._nodes) if type(node) is Tensor}
        return {
            "structure": structure,
            "leaves": leaves,
            "edited": tuple(position for position, _ in left[1]),
            "logs": tuple({position: None for position, _ in left[2] if type(position) is int}),
            "written_arguments": tuple(
                (i, positions[id(node)])
                for i, node in tensors.items()
                if storage_id(node) in written
            ),
            "written_slots": frozenset(slots),
            "moved": tuple(moved.items()),
            "given_memory": frozenset(given_memory),
            "overwritten": tuple((i, self._column(distinct(self._former[i]))) for i in overwritten),
            "replaced": frozenset(replaced_holders(before, after, set(moved))),
            "argument_versions": self._risen(self._arguments.nodes),
            "slot_versions": self._risen(before.tensors),
            "returns_given": any(leaf.home not in ("column", "number") for leaf in leaves)
            or any(type(origin) is Leaf for origin in moved.values())
            or _refers_to_given(structure, len(self._nodes)),
            "returns_state": any(leaf.home.endswith("slot") for leaf in leaves)
            or _refers_to_given(structure, 0),
        }

    def _check_kept(self, appended: Appended, known: dict[int, int]) -> None:
        """What a replay cannot make anew has to be state, as any other object."""
        places = self._before.places
        for path, value in appended:
            if type(path) is str and type(places[path][1]) is Kept:
                (flat := _Results(seen=self._nodes, known=known)).add(value)
                if flat.objects:
                    self._step.context.followed.give_up_kept(path)
                    raise Retry

    def _find_homes(self, after: Snapshot, ours: set[int]) -> dict[int, list[tuple[Leaf, Tensor]]]:
        """The tensors that the caller can get at, by their storage's id."""
        homes: dict[int, list[tuple[Leaf, Tensor]]] = defaultdict(list)
        for i, node in enumerate(self._nodes):
            if type(node) is Tensor and node.numel():
                homes[storage_id(node)].append((Leaf("argument", i), node))
        places: list[Any] = [("slot", after.tensors), ("former slot", self._former)]
        for home, tensors in places:
            for i, tensor in enumerate(tensors):
                if tensor.numel() and storage_id(tensor) not in ours:
                    homes[storage_id(tensor)].append((Leaf(home, i), tensor))
        return homes

    def _check_rows(self, left: list[Any], written: set[int]) -> None:
        """The row of a mapped call is a copy. That will do if it is only read."""
        rows = {storage_id(node) for node in self._row_nodes if type(node) is Tensor}
        kept = {storage_id(node) for node in left if isinstance(node, Tensor)}
        if rows & (written | kept) or set(map(id, self._row_nodes)) & set(map(id, left)):
            raise OneByOne

    def _moved(self, after: Snapshot) -> Iterator[tuple[int, Origin]]:
        for i, (old, new) in enumerate(zip(self._before.tensors, after.tensors, strict=True)):
            if new is old or (new.numel() and new.is_set_to(old) and not new.requires_grad):
                continue
            if not new.numel():
                yield i, None
            elif id(new) in self._slots:
                yield i, self._slots[id(new)]
            elif self._homes[storage_id(new)][0][0].home == "argument":
                yield i, self._place_one(new, ("argument",))
            else:
                verb = f"keeps, in {after.slots[i].path},"
                history = self._histories.spent(new, self._slots, verb)
                yield i, history if new.requires_grad else self._part(new) or history

    def _part(self, tensor: Tensor) -> Part | None:
        for home, base in self._homes[storage_id(tensor)]:
            if home.home == "former slot" and base.dtype == tensor.dtype:
                return Part(home.at, _is_view_of(tensor, base))
        return None

    def _place(self, leaves: list[Any]) -> tuple[Leaf, ...]:
        """Say where each leaf lies. New tensors keep their strides, and share memory alike."""
        groups: dict[int, list[Tensor]] = defaultdict(list)
        for leaf in leaves:
            if type(leaf) is not Number and leaf.numel():
                groups[storage_id(leaf)].append(leaf)
                self._step.graph.check_kept(leaf, "a result")
        for key, group in groups.items():
            _check_alike(group)
            if key not in self._homes and (group[1:] or not group[0].is_contiguous()):
                first = min(int(each.storage_offset()) for each in group)
                length = max(int(each.storage_offset()) + extent(each) for each in group) - first
                span = group[0].detach().as_strided((length,), (1,), first)
                self._homes[key] = [(Leaf("column", self._column(span)), span)]
        return tuple(map(self._place_one, leaves))

    def _place_one(self, leaf: Any, only: Collection[str] = ()) -> Leaf:
        if type(leaf) is Number:
            return Leaf("number", self._column(leaf))
        homes = self._homes.get(storage_id(leaf), []) if leaf.numel() else []
        for home, tensor in homes:
            if tensor is leaf and (not only or home.home in only):
                return home
        history: Spent | None = OF_A_VIEW
        if not (homes and _is_part_of_parameter(leaf, homes[0][1])):
            verb = "keeps" if id(leaf) in self._appended else "returns"
            history = self._histories.spent(leaf, self._slots, verb)
        if not homes:
            return Leaf("column", self._column(leaf), None, history)
        home, base = homes[0]
        _check_alike([base, leaf])
        view = leaf.storage_offset() - base.storage_offset(), tuple(leaf.shape), leaf.stride()
        if history is INFERENCE and home.home != "column":  # That goes by its base.
            history = None
        return home._replace(view=view, history=history, follows=_is_view_of(leaf, base))

    def _column(self, value: Any) -> str:
        """Paths share columns, as all rows of a graph have one structure."""
        tensor = value.unrounded if type(value) is Number else value
        self._counts[kind := (tensor.dtype, tensor.shape, tensor.device)] += 1
        columns = self._step.columns
        name = columns.setdefault((*kind, self._counts[kind]), str(len(columns)))
        self._columns[name] = value if type(value) is Number else value.detach()
        return name

    def _risen(self, nodes: list[Any]) -> tuple[tuple[int, int], ...]:
        positions = {id(node): i for i, node in enumerate(nodes) if id(node) in self._rises}
        return tuple((i, self._rises[key]) for key, i in positions.items())

    def _complete(self, row: dict[str, Tensor], case: int) -> TensorDictBase:
        for (dtype, size, device, _), name in self._step.columns.items():
            if name not in row:
                row[name] = torch.zeros(size, dtype=dtype, device=device)
        if self._step.has_cases or not row:
            device = next((each.device for each in row.values()), CPU.torch)
            row[CASE] = torch.full((), case, device=device)
        return TensorDict(row)


@contextmanager
def _tracing_numbers() -> Iterator[None]:
    numbers.current.results, texts.current.marked, texts.current.logged = {}, [], set()
    try:
        yield
    finally:
        numbers.current.results = texts.current.marked = None


def _is_view_of(tensor: Tensor, other: Tensor) -> bool:
    return tensor._base is (other if other._base is None else other._base)


def _is_part_of_parameter(tensor: Tensor, other: Tensor) -> bool:
    is_bare = not (tensor.retains_grad or tensor._backward_hooks)
    return tensor._base is other and other.is_leaf and tensor.grad_fn is not None and is_bare


def _refers_to_given(structure: Any, given: int) -> bool:
    """Whether it names a holder, or one of the first so many nodes."""
    match structure:
        case (int(tag), int(position)) if tag in (SEEN, KNOWN):
            return tag == KNOWN or position < given
        case tuple():
            return any(_refers_to_given(part, given) for part in structure)
    return False


def _check_alike(views: list[Tensor]) -> None:
    """A replay makes one view from another by its offset, sizes and strides, and nothing else."""
    if len({each.dtype for each in views}) > 1:
        raise Unfusable("it returns the same memory in two dtypes. Keep to tensors of their own")
    if any(each.is_conj() or each.is_neg() for each in views):
        raise Unfusable("it returns a lazy conjugate. Use torch.conj_physical()")
