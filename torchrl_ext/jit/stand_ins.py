"""Takes the place of Python state that changes at every call, for as long as a call lasts.

A snapshot then finds the same object each time. A number, such as a learning rate or a counter,
gets a `Number` whose tensor is state of the graph. A list that is appended to gets a `Log`.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.fusion import ConstantRef, Ref, Snapshot, TupleItemRef, Unfusable, locate
from torchrl_ext.jit.numbers import DTYPES, Number, current, kind_of

MAX_NUMBERS = 1024

Defer = Callable[..., None]  # Takes an object, the name of a method, and the arguments.


class Log:
    """Stands for a list or a deque. Appending to it is put off until the step is over."""

    def __init__(self, path: str, defer: Defer) -> None:
        self.path, self._defer = path, defer
        self.real: Any = None

    def append(self, item: Any) -> None:
        if current.texts is None:
            self.real.append(item)
        else:
            self._defer(self, "append", (item,), {})

    def __getattr__(self, name: str) -> Any:
        if current.texts is not None:
            raise Unfusable(
                f"{locate(sys._getframe())} uses {self.path}, which it also appends to. "
                "Use it outside the function"
            )
        return getattr(self.real, name)


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda log, *args: log.__getattr__(name)(*args)


for _name in ("len", "iter", "getitem", "setitem", "delitem", "contains", "repr", "eq", "iadd"):
    setattr(Log, f"__{_name}__", _forwarded(f"__{_name}__"))


class _Place:
    """A reference with its stand-in. `outer` is the first one around it that is not in a tuple."""

    def __init__(self, ref: Ref, stand_in: Any) -> None:
        self.ref = self.outer = ref
        self.stand_in = stand_in
        while isinstance(self.outer, TupleItemRef):
            self.outer = self.outer.holder


class StandIns:
    """The stand-ins of one function.

    Attributes:
        tensors: Those of the numbers. They have to be among the roots of every snapshot.
        version: Changes when the traces so far are out of date.
    """

    def __init__(self, defer: Defer) -> None:
        self.tensors: list[Tensor] = []
        self.version = 0
        self._defer = defer
        self._places: dict[str, _Place] = {}
        self._written: set[_Place] = set()
        self._active: list[tuple[_Place, Any]] = []  # Each with what `outer` held.
        self._tuples: dict[tuple[int, ...], tuple[Any, ...]] = {}

    def enter(self) -> None:
        for place in self._places.values():
            try:
                value, outer, stand_in = place.ref.get(), place.outer.get(), place.stand_in
            except (LookupError, TypeError):  # Its container has shrunk, or is none any more.
                continue
            if type(stand_in) is Log and type(value) in (list, deque):
                stand_in.real = value
            elif type(stand_in) is Number and type(value) is not Number:
                if (kind := kind_of(value)) is not int and kind is not stand_in.kind:
                    continue
                stand_in.tensor.fill_(value)
            else:
                continue
            self._active.append((place, outer))
            self._put(place)

    def exit(self) -> None:
        """Put the real objects back, and the numbers that steps have left."""
        active, self._active = self._active, []
        for place, outer in reversed(active):
            place.outer.set(outer)
        for place, _ in active:
            if place in self._written and (value := place.stand_in.value()) != place.ref.get():
                place.ref.set(value)

    def assigned(self) -> list[tuple[Number, Any]]:
        """At the end of a step: each number that it has replaced, with its new value.

        The stand-ins get their places back. Any other change is left for a snapshot to find.
        """
        found = []
        for place, _ in self._active:
            value, number = place.ref.get(), place.stand_in
            if type(number) is not Number or value is number:
                continue
            if kind_of(value) in (int, number.kind):
                found.append((number, value))
                self._written.add(place)
                self._put(place)
        return found

    def follow_numbers(
        self, before: Snapshot, after: Snapshot, paths: Iterable[str], present: Snapshot
    ) -> bool:
        """Stand in for the numbers among some paths that differ. Says whether there were any.

        `present` is the one of the two snapshots that shows the objects as they are now.
        """
        old, new, found = dict(before.tokens), dict(after.tokens), False
        for path in paths:
            ref = present.numbers.get(path)
            known = self._places.get(path)
            kinds = {_kind(old.get(path)), _kind(new.get(path))}
            if None in kinds or not (ref or known) or len(self.tensors) >= MAX_NUMBERS:
                continue
            kind = float if float in kinds else int
            if known is None or type(known.stand_in) is not Number or known.stand_in.kind != kind:
                with torch.inference_mode(False):
                    self.tensors.append(torch.zeros((), dtype=DTYPES[kind], device=CPU.torch))
                found |= self._add(path, ref or known.ref, Number(self.tensors[-1]))  # type: ignore[union-attr]
            elif ref is not None and not _same_place(ref, known.ref):
                # Its container is new, as after `optimizer.load_state_dict`.
                self._places[path], found = _Place(ref, known.stand_in), True
                if known in self._written:
                    self._written.add(self._places[path])
        return found

    def follow_logs(self, before: Snapshot, after: Snapshot, paths: list[str]) -> bool:
        """Stand in for the lists that a step has made longer. Says whether there were any."""
        old, new, found = dict(before.tokens), dict(after.tokens), False
        for path, _, value, _ in before.holders:
            match old.get(path), new.get(path):
                case (kind, int(was)), (same, int(now)) if kind is same and kind in (list, deque):
                    full = kind is deque and now == value.maxlen
                    if now > was or (full and any(p.startswith(path + "[") for p in paths)):
                        for each in before.holders:
                            if each.value is value:
                                found |= self._add(each.path, each.ref, Log(path, self._defer))
        return found

    def _add(self, path: str, ref: Ref, stand_in: Any) -> bool:
        place = _Place(ref, stand_in)
        if isinstance(place.outer, ConstantRef):
            return False
        self._places[path] = place
        self.version += 1
        return True

    def _put(self, place: _Place) -> None:
        place.ref.set(place.stand_in)
        if place.outer is not place.ref:  # An equal tuple would count as a change, if it is new.
            made = place.outer.get()
            if len(self._tuples) > MAX_NUMBERS:
                self._tuples.clear()
            place.outer.set(self._tuples.setdefault(tuple(map(id, made)), made))


def _same_place(left: Any, right: Any) -> bool:
    if isinstance(left, TupleItemRef) and isinstance(right, TupleItemRef):
        return _same_place(left.holder, right.holder)
    return left[0] is right[0]


def _kind(token: Any) -> type | None:
    """`int` or `float`, if a snapshot's token is that of a number or of a stand-in for one."""
    if type(token) is tuple and isinstance(token[0], type):
        return int if token[0] is int else float if issubclass(token[0], float) else None
    return kind_of(getattr(token, "value", None))
