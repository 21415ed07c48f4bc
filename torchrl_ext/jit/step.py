"""The graph for one kind of arguments and one state of the function's objects, and its replay."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.fusion import (
    CallGraph,
    Code,
    HeldSignals,
    Ledger,
    Options,
    OutputBuffer,
    SharedMemory,
    Unfusable,
    extent_of,
    overlaps,
    storage_id,
)
from torchrl_ext.jit.account import Account
from torchrl_ext.jit.arguments import Arguments, Copies, Flat
from torchrl_ext.jit.arrays import Array
from torchrl_ext.jit.ending import Ending, Finish, rows_of
from torchrl_ext.jit.followed import Followed, Log
from torchrl_ext.jit.isolation import Isolation
from torchrl_ext.jit.kept import Unread
from torchrl_ext.jit.numbers import Number
from torchrl_ext.jit.services import Services, is_service
from torchrl_ext.jit.shared_weights import shared_weights
from torchrl_ext.jit.timers import TIMERS

MAX_RUN = 1024  # Calls. Signals wait while Python finishes those of one run.
REPLAYS_PER_MISS = 4

_Storage: Any = torch._C.StorageBase


class NotNow(BaseException):
    """This call has to be a plain one, and the next may not. The message says why."""


class OneByOne(BaseException):
    """Python has to take each row of a mapped call by itself."""


class Machinery:
    """An object of ours that a function's code refers to. It is no part of the state."""


class Context:
    """What all steps of one function share.

    Args:
        name: For messages and dumps.
        options: How to run it.
        total_calls: How many there will be, or 0 if that is not known.
        owner: The trainer's part whose function it is, if any. That has the state to itself, needs
            every call to round as a replay does, and keeps no result.
        shares: See `Ledger`.

    Attributes:
        may_split: Whether Python can run a line for it, so that a guard is the slower way.
        known_code: What plain calls have been seen to run.
    """

    def __init__(
        self, name: str, options: Options, total_calls: int, owner: object, shares: Ledger | None
    ) -> None:
        self.may_split: Callable[[], bool] = lambda: shares is not None
        self.name, self.owned = name, owner is not None
        options = replace(options, owned=self.owned, repeatable=True)
        self.account = Account(Ledger(options, total_calls, shares))
        self.services, self.followed = Services(takes_timers=shares is not None), Followed()
        self.known_code: dict[object, Code] = {}
        self._owner = owner

    def timers(self) -> AbstractContextManager[object]:
        return TIMERS if self.services.takes_timers else nullcontext()

    def seals(self, value: object) -> bool:
        is_ours = issubclass(type(value), Number | Log | Array | Unread | Machinery)
        return is_ours or value is self._owner or is_service(value)


class CallStep:
    """A graph, the copies of the arguments that it reads, and the ending of each of its paths.

    Attributes:
        rare: Why some path has been refused. While few calls miss the known ones, they run plainly.
        cause: The change that has left it without traces, if one has.
        load_cost: What its last replay has paid for its arguments.
        columns: The name of each column of the rows, by its dtype, size and device and a count.
        generators: Those that some trace has drawn from.
        isolations: One for each service that it calls, by the id of that.
        compares_objects: Whether the user's code asks if two objects are the same one.
        hooks_seen: `count_hooks()` when its accumulators were last found to have none.
        sound_call: The number of the last call whose audit has passed.
        suspicions: How many audits in a row have blamed generated code or another thread.
    """

    def __init__(self, context: Context, arguments: Arguments, roots: dict[str, object]) -> None:
        self.context, self.copies = context, Copies(arguments)
        roots = {"arguments": self.copies.tensors, "numbers": context.followed.tensors, **roots}
        name = context.name.rpartition(" ")[2]
        ledger = context.account.ledger
        self.graph = CallGraph(name, ledger, roots, context.seals, context.followed.paths)
        self.load_cost = self.copies.cost()
        self.cause: str | None = None
        self.endings: list[Ending] = []
        self.columns: dict[tuple[Any, ...], str] = {}
        self.generators: list[torch.Generator] = []
        self.sound_call = self.suspicions = self.saved_bytes = self.hooks_seen = 0
        self.disturbed = self.runs_backward = self.has_cases = self.compares_objects = False
        self.isolations: dict[int, Isolation] = {}
        self.rare: Unfusable | None = None
        self.replays = self.misses = 0
        self._facts: _Facts | None = None

    @property
    def has_traces(self) -> bool:
        return bool(self.graph.tree.traces)

    @property
    def audit_terms(self) -> tuple[int, bool]:
        """For `AuditTimes`. The trainer queues work ahead on an accelerator, and audits wait."""
        return self.saved_bytes, not (self.context.owned and self.graph.tree.accelerators)

    @property
    def audit_is_due(self) -> bool:
        return bool(self.suspicions) or self.graph.audit_times.is_due(*self.audit_terms)

    @property
    def mostly_replays(self) -> bool:
        return self.has_traces and self.replays >= REPLAYS_PER_MISS * self.misses

    def forget(self) -> None:
        self.graph.forget()
        self.endings, self.suspicions, self.rare, self.misses = [], 0, None, 0

    def look_again(self) -> None:
        """Have the next replay rely on nothing that an earlier one has found out."""
        self._facts = None

    def case_of(self, ending: Ending) -> int:
        if ending not in self.endings:
            self.endings.append(ending)
        self.has_cases |= len(self.endings) > 1
        return self.endings.index(ending)

    def own_storages(self) -> set[int]:
        return set(map(storage_id, (*self.copies.tensors, *self.context.followed.tensors)))

    def replay(
        self,
        arguments: Arguments,
        row: int,
        count: int,
        signals: HeldSignals,
        outcomes: dict[Any, Hashable] | None = None,
    ) -> list[Any]:
        """Make up to `count` calls, and give their results.

        Args:
            arguments: Theirs. The followed numbers are loaded already.
            row: The first, for a mapped call.
            count: How many are wanted.
            signals: They can cut the run short.
            outcomes: If given, one call runs as it was traced, with these for its guards.
        """
        graph = self.graph
        graph.state.follow_gradients()
        self.facts.check(arguments, self.compares_objects)
        for key, isolation in self.isolations.items():
            if not isolation.still_holds(arguments.tensors):
                self.isolations[key] = Isolation(
                    isolation.method, graph.snapshot, arguments.tensors
                )
        if not self.facts.may_repeat or signals.is_waiting:
            count = 1
        elif not self.context.owned:
            count = min(count, MAX_RUN)
        lent = {}
        if self.copies.large and outcomes is None:  # Their slots come first.
            lent = self.copies.lendable(arguments)
            lent = {i: lent[i] for i in lent.keys() - self.facts.written_leaves}
            self.load_cost = self.copies.cost(lent)
        self.copies.load(arguments, row, lent)
        former, output = list(graph.snapshot.tensors), OutputBuffer(count)
        graph.snapshot.expect_other_memory(self.facts.given_memory)
        for i in self.facts.given_memory:
            former[i] = former[i].detach()
        if outcomes is None:
            done = graph.replay(output, signals, lent)
        else:
            done = graph.interpret(output, outcomes)
        results = []
        if done:
            steps = rows_of(output, done, self.endings, shared=self.context.owned)
            finish = Finish(graph, former, *steps, graph.ended_in)
            finish.settle_slots(arguments)
            results = self.finish(finish, arguments)
        graph.raise_any_error()
        return results

    def finish(self, finish: Finish, arguments: Arguments | Flat) -> list[Any]:
        """All that is left to Python once the slots are settled."""
        finish.raise_versions()
        if assigned := finish.assigned:
            self.disturbed |= not self.context.followed.store(self.graph.snapshot, assigned)
        finish.write_arguments(arguments, self.copies)
        return finish.results(arguments)

    @property
    def facts(self) -> _Facts:
        graph, facts = self.graph, self._facts
        key = graph.snapshot, graph.snapshot.replacements, graph.tree, graph.tree.traces
        if facts is None or facts.key != key:
            self._facts = facts = _Facts(key, graph, self.endings)
        return facts


class _Facts:
    """What holds for all paths of a graph, and for its present objects."""

    def __init__(self, key: object, graph: CallGraph, endings: Sequence[Ending]) -> None:
        self.key, self._graph = key, graph
        snapshot, rebound = graph.snapshot, graph.tree.rebound
        alike = len({ending.replaced for ending in endings}) == 1
        self.may_repeat = alike and all(ending.may_repeat(rebound) for ending in endings)
        self._written_nodes = {node for ending in endings for node, _ in ending.written_arguments}
        self.written_leaves = {leaf for each in endings for _, leaf in each.written_arguments}
        self.given_memory = {i for ending in endings for i in ending.given_memory}
        self._edited = {node for ending in endings for node in (*ending.edited, *ending.logs)}
        written = {i for ending in endings for i in ending.written_slots}
        self._passing = written & (rebound | snapshot.gradients.keys())
        self._lasting = {extent_of(snapshot.tensors[i]) for i in written - self._passing}
        self._writes = bool(written or self._written_nodes)
        self._starts = {start for _, start, _ in self._lasting}
        self._shared = SharedMemory()
        weights = shared_weights(snapshot)
        shared = (i for i in written if self._shared.holds(snapshot.tensors[i]))
        self._shared_slots = [i for i in shared if storage_id(snapshot.tensors[i]) not in weights]
        self._holders = {id(holder.value) for holder in snapshot.holders}
        prefixes = {path[:at] for path in snapshot.places for at in range(len(path))}
        renewed = rebound - snapshot.gradients.keys()
        self._changing = [
            i
            for i, (path, _, _, slots) in enumerate(snapshot.holders)
            if path in prefixes or not renewed.isdisjoint(slots)
        ]

    def check(self, arguments: Arguments | Flat, compares_objects: bool) -> None:
        """The graph reads copies of the arguments. So it may change nothing that they share."""
        snapshot, nodes = self._graph.snapshot, arguments.nodes
        if compares_objects:
            state = {*map(id, snapshot.tensors), *(id(each.value) for each in snapshot.holders)}
            if not state.isdisjoint(map(id, nodes)):
                raise NotNow(
                    "it compares objects with `is`, and is given one that is both an argument and "
                    "one of its own. Pass a copy"
                )
        if self._shared_slots or self._written_nodes:
            shared = [snapshot.slots[i].path for i in self._shared_slots]
            shared += ["an argument" for i in self._written_nodes if self._shared.holds(nodes[i])]
            if shared:  # No replay or audit could be taken back.
                raise NotNow(f"{shared[0]} changes, which other processes share. Give them copies")
        if self._writes and self._shares_written_memory(arguments):
            raise NotNow(
                "it writes memory that an argument shares with another tensor. Pass a clone"
            )
        if len(nodes) == len(arguments.tensors) + 1:  # The only container is that of the keywords.
            return
        hashed = (each for each in nodes if type(each).__hash__ is object.__hash__)
        if not self._holders.isdisjoint(map(id, hashed)):  # A copy would be another key of a dict.
            raise NotNow(
                "it uses an instance that is both an argument and one of its objects. Pass a copy"
            )
        changing = {id(snapshot.holders[i].value) for i in self._changing}
        changing.update(id(ref.get()) for ref, _ in snapshot.places.values())
        if not changing.isdisjoint(map(id, nodes)) or any(
            id(nodes[i]) in self._holders for i in self._edited
        ):
            raise NotNow(
                "it changes a container that is both an argument and one of its objects. Reach it "
                "in one way only"
            )

    def _shares_written_memory(self, arguments: Arguments | Flat) -> bool:
        tensors = self._graph.snapshot.tensors
        storages = [*map(Tensor.untyped_storage, arguments.tensors)]
        # Only memory that torch does not own can lie in two storages.
        if not (self._passing or self._written_nodes) and all(map(_Storage.resizable, storages)):
            return not self._starts.isdisjoint(map(_Storage.data_ptr, storages))
        given = {i: extent_of(n) for i, n in enumerate(arguments.nodes) if type(n) is Tensor}
        written = [*self._lasting, *(extent_of(tensors[i]) for i in self._passing)]
        if any(overlaps(each, written) for each in given.values()):
            return True
        state = list(map(extent_of, tensors)) if self._written_nodes else []
        return any(
            overlaps(given[i], [*state, *(each for j, each in given.items() if j != i)])
            for i in self._written_nodes
        )
