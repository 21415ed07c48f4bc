"""What is left to Python after a replay, so that the objects are those that the function leaves."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from operator import add, attrgetter
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from torchrl_ext.fusion import (
    CallGraph,
    Kept,
    Layout,
    OutputBuffer,
    distinct,
    set_versions,
    untracked,
)
from torchrl_ext.jit.arguments import Arguments, Copies, Flat
from torchrl_ext.jit.followed import Key
from torchrl_ext.jit.history import INFERENCE, OF_A_VIEW, Spent, with_history
from torchrl_ext.jit.pytree import Structure, Unflattener, apply_edits

CASE = "case"  # The column that says which ending a row has, once there are several.

_count_of_writes = attrgetter("_version")

Row = dict[str, Tensor]  # By column.


class Leaf(NamedTuple):
    """Where a tensor or a number that leaves the function lies.

    Attributes:
        home: In a column of the row, an argument, a slot, or the tensor that a slot had before. A
            number lies in a column too.
        at: Which of those.
        view: Its offset from that tensor, its sizes and its strides. None if it is that tensor.
        follows: Whether autograd knows it as a view of that tensor.
    """

    home: Literal["column", "number", "argument", "slot", "former slot"]
    at: Any
    view: tuple[int, tuple[int, ...], tuple[int, ...]] | None = None
    history: Spent | None = None
    follows: bool = False


class Part(NamedTuple):
    """A new tensor in the memory that a slot had. `follows` is as for a `Leaf`."""

    slot: int
    follows: bool


# Of a slot's tensor: the slot that had it or its memory, an argument or, if it is new, any history.
Origin = int | Part | Leaf | Spent | None


@dataclass(frozen=True)
class Ending:
    """That of one path through the function.

    Attributes:
        structure: Of the result, the edits to the arguments, and what is appended to which list.
        edited: The positions of the arguments that those edits are to.
        logs: Those of the lists among the arguments that are appended to.
        written_arguments: The node and the leaf of each that is written in place.
        written_slots: Those whose tensors are written in place.
        moved: Each slot that gets another tensor, with the origin of that.
        given_memory: Those of them whose tensors stay, and get other memory through `data`.
        overwritten: The slots that are written and then moved, each with the column of its values.
        replaced: The positions of the holders that are replaced by new ones.
        assigned: The followed numbers that get new values, and whether they are only added to.
        argument_versions: How far the version count of each node rises; `slot_versions` likewise.
        returns_given: Whether a result lies in an argument or the state, or state in an argument.
        returns_state: Whether a result, an edit or an appended item lies in the state.
    """

    structure: Structure
    leaves: tuple[Leaf, ...]
    edited: tuple[int, ...]
    logs: tuple[int, ...]
    written_arguments: tuple[tuple[int, int], ...]
    written_slots: frozenset[int]
    moved: tuple[tuple[int, Origin], ...]
    given_memory: frozenset[int]
    overwritten: tuple[tuple[int, str], ...]
    replaced: frozenset[int]
    assigned: tuple[tuple[Key, bool], ...]
    argument_versions: tuple[tuple[int, int], ...]
    slot_versions: tuple[tuple[int, int], ...]
    returns_given: bool
    returns_state: bool

    @functools.cached_property
    def columns(self) -> list[str]:
        """Those whose tensors leave the function."""
        return list(dict.fromkeys(leaf.at for leaf in self.leaves if leaf.home == "column"))

    @functools.cached_property
    def has_only_a_result(self) -> bool:
        """Whether it edits no argument, and appends to no list."""
        _, edits, appended = self.structure[2]
        return not (edits[2] or appended[2])

    @functools.cached_property
    def needs_only_slots(self) -> bool:
        """Whether all that is left, once its slots are settled, is a result of whole columns."""
        rises = self.argument_versions or self.slot_versions
        touches = rises or self.written_arguments or self.assigned or self.returns_given
        are_whole = all(leaf.view is None and leaf.history is None for leaf in self.leaves)
        return self.has_only_a_result and are_whole and not touches

    @property
    def only_returns(self) -> bool:
        return self.needs_only_slots and not (self.written_slots or self.moved)

    def copy_of(self, row: Row) -> Row:
        """A row that the next step will overwrite, with its own memory for all that is kept."""
        return row | {name: row[name].clone() for name in self.columns}

    def result_in(self, row: Row, arguments: Flat) -> Any:
        """The result of an ending that `needs_only_slots`, from such a row."""
        leaves = [row[at].clone() if home == "column" else row[at] for home, at, *_ in self.leaves]
        return Unflattener(leaves, (), arguments.nodes).build(self.structure[2][0])

    @functools.cached_property
    def makes_all_anew(self) -> bool:
        return all(origin is None for _, origin in self.moved)

    def only_renews(self, rebound: set[int]) -> bool:
        """Whether all these slots get new tensors, and no result refers to the state."""
        renews = self.makes_all_anew and len(self.moved) == len(rebound)
        return renews and not (self.overwritten or self.returns_state)

    def may_repeat(self, rebound: set[int]) -> bool:
        """Whether Python can wait until a run of many steps is over, given the tree's slots."""
        touches_given = self.returns_given or self.edited or self.written_arguments
        return not touches_given and rebound.isdisjoint(self.written_slots)


class Finish:
    """Ends the steps of one replay.

    Args:
        graph: Its slots have the new tensors that the program has given them.
        former: The tensors that they had before.
        endings: That of each step.
        rows: Likewise. They are the caller's to keep.
        ended_in: The layout that the program has left, if that is known.
    """

    def __init__(
        self,
        graph: CallGraph,
        former: list[Tensor],
        endings: list[Ending],
        rows: list[Row],
        ended_in: Layout | None,
    ) -> None:
        self._graph, self._former, self._ended_in = graph, former, ended_in
        self._former_holders = graph.snapshot.holders
        self._endings, self._rows = endings, rows
        self._counts = [(endings[0], 1)]
        if len(endings) > 1:
            times = Counter(map(id, endings))
            self._counts = [(e, times[key]) for key, e in {id(e): e for e in endings}.items()]

    @property
    def assigned(self) -> dict[Key, bool]:
        assigned: dict[Key, bool] = {}
        for ending, _ in self._counts:
            for key, added in ending.assigned:
                assigned[key] = added and assigned.get(key, True)
        return assigned

    def settle_slots(self, arguments: Arguments | Flat) -> None:
        """A program gives each rebound slot a new tensor. Undo that where the function does not."""
        graph, former, last = self._graph, self._former, self._endings[-1]
        snapshot, rebound = graph.snapshot, graph.tree.rebound
        for i, column in last.overwritten:
            distinct(untracked(former[i])).copy_(self._rows[0][column])
        final: dict[int, Tensor] = {}
        origins = {} if last.makes_all_anew and len(last.moved) == len(rebound) else self._origins()
        for i, origin in origins.items():
            if isinstance(origin, Spent):
                final[i] = with_history(snapshot.tensors[i], origin.name, self._leaves(origin))
            elif isinstance(origin, Leaf):
                final[i] = self._tensor(origin, {}, arguments)
            elif isinstance(origin, Part):
                made = snapshot.tensors[i]
                geometry = made.shape, made.stride(), made.storage_offset()
                final[i] = _part_of(former[origin.slot], origin.follows, *geometry)
            elif origin is not None:
                final[i] = former[origin]
                if origin == i and i in last.written_slots:
                    distinct(untracked(former[i])).copy_(distinct(snapshot.tensors[i]))
        if last.replaced:  # The old holders keep their old tensors.
            self._former_holders = list(snapshot.holders)
            final = {i: snapshot.tensors[i] for i in rebound} | final
            for i in rebound:
                snapshot.rebind(i, former[i])
            graph.state.renew(last.replaced)
        for i, tensor in final.items():
            snapshot.rebind(i, tensor)
        graph.settle(self._ended_in)
        if any(isinstance(origin, Leaf) for origin in origins.values()):
            graph.state.set_layout(None)  # The argument may be a part of anything.

    def raise_versions(self) -> None:
        for ending, times in self._counts:
            _raise_versions(self._former, ending.slot_versions, times)

    def write_arguments(self, arguments: Arguments | Flat, copies: Copies) -> None:
        last = self._endings[-1]
        for node, leaf in last.written_arguments:
            distinct(untracked(arguments.nodes[node])).copy_(distinct(copies.tensors[leaf]))
        _raise_versions(arguments.nodes, last.argument_versions, 1)

    def results(self, arguments: Arguments | Flat) -> list[Any]:
        """Make each row's edits and appends."""
        snapshot, results = self._graph.snapshot, []
        for ending, columns in zip(self._endings, self._rows, strict=True):
            leaves = [self._tensor(leaf, columns, arguments) for leaf in ending.leaves]
            values = Unflattener(leaves, (), arguments.nodes, self._holder)
            if ending.has_only_a_result:
                results.append(values.build(ending.structure[2][0]))
                continue
            result, edits, appended = values.build(ending.structure)
            apply_edits(arguments.nodes, edits)
            for path, item in appended:
                if type(path) is int:
                    arguments.nodes[path].append(item)
                elif type((place := snapshot.places[path])[1]) is Kept:
                    place[0].set(item)
                else:
                    place[0].get().append(item)
            results.append(result)
        return results

    def _leaves(self, history: Spent) -> list[Tensor]:
        snapshot = self._graph.snapshot
        return [
            (snapshot.tensors if i in snapshot.keep_identity else self._former)[i]
            for i in history.leaves
        ]

    def _holder(self, position: int) -> Any:
        """An object of the state. A position's complement is the one that was there before."""
        if position < 0:
            return self._former_holders[~position].value
        return self._graph.snapshot.holders[position].value

    def _origins(self) -> dict[int, Origin]:
        """Where the tensor of each rebound slot comes from, after all the steps."""
        origins: dict[int, Any] = {i: i for i in self._graph.tree.rebound}
        for ending in self._endings:
            origins |= {i: _followed(origin, origins) for i, origin in ending.moved}
        return origins

    def _tensor(self, leaf: Leaf, columns: Row, arguments: Arguments | Flat) -> Tensor:
        home, at, view, history, follows = leaf
        if home in ("column", "number"):
            tensor = columns[at]
        elif home == "argument":
            tensor = arguments.nodes[at]
        else:
            tensor = (self._graph.snapshot.tensors if home == "slot" else self._former)[at]
        if view is not None:
            offset, size, stride = view
            if history is OF_A_VIEW:
                with torch.enable_grad():
                    return tensor.as_strided(size, stride, tensor.storage_offset() + offset)
            tensor = _part_of(tensor, follows, size, stride, tensor.storage_offset() + offset)
        if history is None:
            return tensor
        return with_history(tensor, history.name, self._leaves(history))


def rows_of(
    output: OutputBuffer, done: int, endings: Sequence[Ending], shared: bool
) -> tuple[list[Ending], list[Row]]:
    """The ending and the row of each step that a replay has done.

    Results are ordinary tensors, each with its own memory and version count. With `shared`, they
    may be views of the columns.
    """
    assert output.spec is not None
    columns = {name: output.columns[i] for i, (name, _) in enumerate(output.spec.entries)}
    cases = columns[CASE][:done].tolist() if len(endings) > 1 else [0] * done
    taken = [endings[case] for case in cases]
    # A large column lies in NumPy's memory.
    if output.steps == 1 and all(each.untyped_storage().resizable() for each in output.columns):
        return taken, [{name: column.squeeze_(0) for name, column in columns.items()}]
    views = zip(*(column[:done].unbind() for column in output.columns), strict=True)
    rows = [dict(zip(columns, each, strict=True)) for each in views]
    kept = [(row, name) for row, each in zip(rows, taken, strict=True) for name in each.columns]
    if kept and not shared:
        sources = [row[name] for row, name in kept]
        torch._foreach_copy_(copies := list(map(torch.empty_like, sources)), sources)
        for (row, name), copy in zip(kept, copies, strict=True):
            row[name] = copy
    return taken, rows


def _followed(origin: Origin, earlier: dict[int, Origin]) -> Origin:
    """An origin in one step, as seen from before the `earlier` ones."""
    if not isinstance(origin, Part):
        return earlier.get(origin, origin) if type(origin) is int else origin
    base = earlier.get(origin.slot, origin)
    if isinstance(base, Part):
        return Part(base.slot, base.follows and origin.follows)
    if type(base) is int:
        return Part(base, origin.follows)
    return INFERENCE if base == INFERENCE else None


def _part_of(base: Tensor, follows: bool, *geometry: Any) -> Tensor:
    """Either way it shares the version count of its base."""
    if follows and not base.requires_grad:
        return base.as_strided(*geometry)
    return base.detach().as_strided(*geometry).detach()


def _raise_versions(tensors: Sequence[Any], rises: Sequence[tuple[int, int]], times: int) -> None:
    """Views share a count, so each is set, and none is added to."""
    if not rises:
        return
    positions, steps = zip(*rises, strict=True)
    counted = [*map(tensors.__getitem__, positions)]
    try:
        scaled = steps if times == 1 else [step * times for step in steps]
        set_versions(counted, map(add, map(_count_of_writes, counted), scaled))
    except RuntimeError:  # A tensor that was made in inference mode has no count.
        _raise_versions(
            tensors, [each for each in rises if not tensors[each[0]].is_inference()], times
        )
