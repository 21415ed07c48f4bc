"""The numbers of an env or a policy that the user changes between batches, as in a curriculum.

A step may compute with them and branch on them. If it does more, as by assigning to one or giving
one to `math`, that number is a constant of its traces again.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.fusion import (
    Code,
    ConstantRef,
    Snapshot,
    Step,
    Trace,
    TupleItemRef,
    is_library,
    is_number,
)
from torchrl_ext.jit import numbers
from torchrl_ext.jit.followed import MAX_NUMBERS, as_tuple
from torchrl_ext.jit.numbers import Number, tensor_of
from torchrl_ext.jit.operands import NumberOperands


class Curriculum:
    """The `Numbers` of one loop.

    Args:
        exact: Whether results have to be bit-equal to those with Python's own numbers.
    """

    def __init__(self, exact: bool) -> None:
        self.paths: set[str] = set()
        self.tensors: list[Tensor] = []
        self._exact = exact
        self._given_up: set[str] = set()
        self._kinds: list[tuple[str, type]] = []  # The path and the type of each of the tensors.
        self._standing: dict[str, tuple[Any, Any, Any]] = {}  # The place, the value, the stand-in.
        self._stood_in: set[str] = set()
        self._assigned: set[str] = set()

    def follow(self, old: Snapshot, new: Snapshot, changed: Iterable[str]) -> bool:
        known = len(self.paths)
        for path in old.numbers.keys() & new.numbers.keys() & set(changed):
            if isinstance(ref := new.numbers[path], TupleItemRef):
                ref, path = ref.holder, path.rpartition("[")[0]
            is_free = not isinstance(ref, ConstantRef | TupleItemRef) and path not in self._given_up
            has_room = len(self.paths) < MAX_NUMBERS
            if is_free and has_room and all(map(is_number, as_tuple(ref.get()))):
                self.paths.add(path)
        return len(self.paths) > known

    def load(self, snapshot: Snapshot) -> bool:
        values = {path: as_tuple(ref.get()) for path, (ref, _) in snapshot.places.items()}
        if others := [path for path, items in values.items() if not all(map(is_number, items))]:
            self.give_up(others)
            return False
        flat = [(path, item) for path, items in values.items() for item in items]
        if (kinds := [(path, type(item)) for path, item in flat]) != self._kinds:
            with torch.inference_mode(False):
                self._kinds, self.tensors[:] = kinds, [tensor_of(item) for _, item in flat]
            return False
        for tensor, (_, item) in zip(self.tensors, flat, strict=True):
            tensor.fill_(item)
        return True

    def around(self, step: Step, snapshot: Snapshot) -> Step:
        def with_stand_ins(carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
            self._assigned, self._stood_in = set(), set(snapshot.places)
            for path, (ref, _) in snapshot.places.items():
                pairs = zip(self.tensors, self._kinds, strict=True)
                made = tuple(Number(tensor, kind) for tensor, (at, kind) in pairs if at == path)
                self._standing[path] = ref, ref.get(), made if type(ref.get()) is tuple else made[0]
            numbers.current.results = {}
            try:
                self._swap(stand_ins=True)
                with NumberOperands(self._exact):
                    return step(carry)
            finally:
                self._swap(stand_ins=False)
                numbers.current.results, self._standing = None, {}

        return with_stand_ins

    @contextmanager
    def withdrawn(self) -> Iterator[None]:
        self._swap(stand_ins=False)
        try:
            yield
        finally:
            self._swap(stand_ins=True)

    def misused(self, trace: Trace, after: Snapshot, codes: Collection[Code]) -> set[str]:
        own = (code for code, scope in codes if not is_library(scope.get("__name__")))
        if any("type" in code.co_names for code in own):  # It could tell a stand-in.
            return set(self.paths)
        paths = {id(t): path for t, (path, _) in zip(self.tensors, self._kinds, strict=True)}
        slots = {i: paths[id(each)] for i, each in enumerate(after.tensors) if id(each) in paths}
        read = {slots[i] for i in trace.slots_read_by_host(slots)}
        return self._assigned | read | (after.places.keys() ^ self._stood_in)

    def give_up(self, paths: Collection[str]) -> None:
        self._given_up.update(paths)
        self.paths -= self._given_up

    def _swap(self, stand_ins: bool) -> None:
        """A place that has been assigned to is left as it is."""
        for path, (ref, real, stand_in) in self._standing.items():
            old, new = (real, stand_in) if stand_ins else (stand_in, real)
            if ref.get() is old:
                ref.set(new)
            else:
                self._assigned.add(path)
