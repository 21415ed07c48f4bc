"""Whether something else, such as a thread or a replay buffer, can get at a step's state."""

from __future__ import annotations

import dis
import enum
import functools
import gc
import sys
import types
import weakref
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.fusion.ir.tree_spec import is_plain
from torchrl_ext.fusion.state import kinds, skips
from torchrl_ext.fusion.state.kinds import is_ours
from torchrl_ext.fusion.state.records import Referent
from torchrl_ext.fusion.state.refs import AttributeRef, ItemRef
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.undo_log import UndoLog
from torchrl_ext.fusion.state.walk import NUMBERS, PARTS, VALUES

MAX_OBJECTS = 50_000
MAX_ITEMS = 400  # A larger container holds data, and only so many of its items are looked at.
MAX_FOREIGN_OBJECTS = 3000  # So many of other packages are searched for the user's callbacks.
CALLBACK_DEPTH = 6
MAX_WATCHED_ITEMS = 64  # A larger container of the user's holds data, and not parts.

_LEAVES = (*VALUES, *NUMBERS, torch.Generator, types.FrameType, enum.Enum)
byte_bounds = getattr(np.lib, "array_utils", np).byte_bounds

Extent = tuple[torch.device, int, int]


class Reach:
    """All objects that some others lead to, by any attribute and by the globals that code names.

    In a package that the step has nothing of, it looks only for the user's callbacks. So a
    notebook, a progress bar or a logger lead nowhere, although they hold on to the user's objects.

    Args:
        snapshot: The step's state.

    Attributes:
        names: All that the user's code in it mentions.
        variables: Watches the attributes and variables of that code.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self.names: set[str] = set()
        self.variables = UndoLog()
        self._snapshot = snapshot
        self._packages = {_package(type(each.value).__module__) for each in snapshot.holders}
        self._seen: dict[int, object] = {}
        self._memory: set[Extent] = set()
        self._globals: dict[tuple[int, str], bool] = {}  # Whether some code assigns each.
        self._modules: list[dict[str, Any]] = []
        self._foreign: deque[object] = deque()
        self._searched: dict[int, object] = {}

    def add(self, values: Iterable[object]) -> None:
        pending = list(values)
        while pending and not self.is_endless:
            while pending and not self.is_endless:
                value = pending.pop()
                if not issubclass(type(value), VALUES) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    pending += self._inside(value)
            for members in self._modules:
                for name in members.keys() & self.names:
                    pending += self._global(members, name, False)
        nearby = list(self._callbacks())
        for _ in range(CALLBACK_DEPTH):
            self._seen.update((id(each), each) for each in nearby)
            nearby = [inner for each in nearby for inner in self._nearest(each)][
                :MAX_FOREIGN_OBJECTS
            ]

    @property
    def is_endless(self) -> bool:
        """Whether it has given up, and so may include anything."""
        return len(self._seen) > MAX_OBJECTS

    def add_frames(self, frame: types.FrameType | None) -> None:
        """All that a thread works with, from its innermost frame."""
        values: list[object] = []
        while frame is not None:
            module = frame.f_globals.get("__name__")
            if frame.f_locals is not frame.f_globals and not is_ours(module):
                values += list(frame.f_locals.values())
            values += self._named(frame.f_code, frame.f_globals)
            frame = frame.f_back
        self.add(values)

    def holds(self, value: object) -> bool:
        """Whether it includes this object, or any of this tensor's memory."""
        if isinstance(value, Tensor):
            return bool(value.numel()) and overlaps(extent_of(value), self._memory)
        return id(value) in self._seen

    def shared(self) -> list[str]:
        """The paths of the state that it includes."""
        if self.is_endless:
            return [f"more than {MAX_OBJECTS:,} objects"]
        snapshot = self._snapshot
        pairs = zip(snapshot.slots, snapshot.tensors, strict=True)
        paths = [slot.path for slot, tensor in pairs if self.holds(tensor)]
        for path, ref, value, _ in snapshot.holders:
            value = ref.get() if value is None else value
            if id(value) in self._seen and _is_mutable(value):
                paths.append(path)
        places = {path: ref for path, (ref, _) in snapshot.places.items()}
        paths += [path for path, ref in places.items() if self._has_place(ref, True)]
        variables = (*snapshot.roots, *snapshot.cells)
        data = (each for each in variables if not kinds.is_code(each.ref.get()))
        return paths + [path for path, ref in data if self._has_place(ref, False)]

    def _has_place(self, ref: Any, changes: bool) -> bool:
        """A variable is shared if both use it, and one of the two may assign it."""
        if changes and id(ref.get()) in self._seen and isinstance(skips.followed(ref.get()), type):
            return True
        if isinstance(ref, ItemRef):
            key = id(ref.container), ref.key
            return key in self._globals and (changes or self._globals[key])
        if isinstance(ref, AttributeRef):
            return self._globals.get((id(ref[0]), ref.name), changes and id(ref[0]) in self._seen)
        return False

    def _inside(self, value: Any) -> Iterable[object]:
        kind: Any = type(value)
        if issubclass(kind, Tensor):
            if is_plain(value):
                self._memory.add(extent_of(value))
        elif issubclass(kind, np.ndarray):
            start, end = byte_bounds(value)
            self._memory.add((torch.device("cpu"), start, end))
        elif issubclass(kind, types.ModuleType):
            if not skips.library_code(value) and self._is_open(value.__name__):
                self._modules.append(kinds.namespace(value))
        elif kind in PARTS:
            return [getattr(value, name) for name in PARTS[kind]]
        elif kind is types.FunctionType:
            return self._inside_function(value)
        elif issubclass(kind, type):
            if not skips.library_code(value) and self._is_open(value.__module__):
                return [*vars(value).values(), *value.__bases__]
        elif issubclass(kind, weakref.ref):
            return [weakref.ref.__call__(value)]
        elif kind in weakref.ProxyTypes:
            with suppress(ReferenceError, AttributeError):
                return [value.__init__.__self__]  # There is no other way to what it stands for.
        elif not (issubclass(kind, _LEAVES) or _is_globals(value) or is_ours(kind.__module__)):
            return self._inside_instance(value)
        return ()

    def _inside_instance(self, value: Any) -> Iterable[object]:
        kind: Any = type(value)
        if not self._is_open(kind.__module__):
            self._foreign.append(value)
            return ()
        if kind.__dictoffset__ and (kind is types.SimpleNamespace or not skips.library_code(kind)):
            self.variables.add(attributes := kinds.namespace(value))
            self._watch_parts(list(attributes.values()))
        return [kind, *_referents(value)]

    def _inside_function(self, function: types.FunctionType) -> Iterator[object]:
        code, cells = function.__code__, function.__closure__ or ()
        by_user = not skips.library_code(function)
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if by_user:
                ref = AttributeRef(cell, "cell_contents")
                self.variables.watch(Referent(ref))
                self._watch_parts([ref.get()])
            if by_user and name in _operands(code, "STORE_DEREF"):
                self._globals[id(cell), "cell_contents"] = True
        yield from (*cells, function.__defaults__, function.__kwdefaults__)
        yield from self._named(code, function.__globals__)

    def _watch_parts(self, values: list[Any]) -> None:
        for each in values:
            if type(each) in (dict, list) and len(each) <= MAX_WATCHED_ITEMS:
                self.variables.add(each)

    def _nearest(self, value: Any) -> Iterable[object]:
        """One step from a callback to its data. Its code could lead anywhere."""
        if type(value) is types.FunctionType:
            return value.__closure__ or ()
        if is_plain(value):
            self._memory.add(extent_of(value))
        is_end = issubclass(type(value), (*_LEAVES, Tensor)) or kinds.is_code(value)
        is_foreign = _is_globals(value) or not self._is_open(type(value).__module__)
        return () if is_end or is_foreign else _referents(value)

    def _callbacks(self) -> Iterator[object]:
        """The user's closures and methods that other packages hold, the nearest first."""
        while self._foreign and len(self._searched) < MAX_FOREIGN_OBJECTS:
            value: Any = self._foreign.popleft()
            kind = type(value)
            if id(value) in self._searched or issubclass(kind, _LEAVES) or _is_globals(value):
                continue
            self._searched[id(value)] = value
            function = value.__func__ if kind is types.MethodType else value
            if type(function) is types.FunctionType:
                module = function.__globals__.get("__name__")
                is_bound = function is not value or function.__closure__
                if is_bound and not kinds.is_library(module) and self._is_open(module):
                    yield value
            elif not kinds.is_code(value) and not issubclass(kind, Tensor):
                self._foreign += _referents(value)

    def _named(self, code: types.CodeType, scope: dict[str, Any]) -> Iterator[object]:
        module = scope.get("__name__")
        if kinds.is_library(module) or not self._is_open(module):
            return
        for each in _nested(code):
            keywords = (c for c in each.co_consts if type(c) is tuple)
            self.names.update(each.co_names, (n for c in keywords for n in c if type(n) is str))
        assigned = _operands(code, "STORE_GLOBAL", "STORE_NAME")
        for name in assigned | _operands(code, "LOAD_GLOBAL", "LOAD_NAME"):
            yield from self._global(scope, name, name in assigned)

    def _global(self, scope: dict[str, Any], name: str, assigned: bool) -> list[object]:
        """Its value, the first time."""
        known = self._globals.get(key := (id(scope), name))
        self._globals[key] = assigned or bool(known)
        if known is not None:
            return []
        self.variables.watch(Referent(ItemRef(scope, name)))
        self._watch_parts([scope.get(name)])
        return [scope.get(name)]

    def _is_open(self, module: object) -> bool:
        package = _package(module)
        if kinds.is_library(package) or package in self._packages:
            return True
        found = sys.modules.get(str(module))
        return package == "__main__" or found is None or not kinds.is_installed(found)


def extent_of(tensor: Tensor) -> Extent:
    """Where its storage lies. Two storages may lie in the memory of one NumPy array."""
    storage = tensor.untyped_storage()
    return tensor.device, (start := storage.data_ptr()), start + storage.nbytes()


def overlaps(extent: Extent, others: Iterable[Extent]) -> bool:
    device, start, end = extent
    return any(low < end and start < high and at == device for at, low, high in others)


def _referents(value: object) -> list[object]:
    found = gc.get_referents(value)
    return found if len(found) <= MAX_ITEMS else found[: MAX_ITEMS // 2] + found[-MAX_ITEMS // 2 :]


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_globals(value: Any) -> bool:
    """Those count only as code names them."""
    return type(value) is dict and "__builtins__" in value


def _is_mutable(value: Any) -> bool:
    kind: Any = type(value)
    return not (kinds.is_code(value) or skips.machinery(kind) or kind is object)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


@functools.lru_cache(maxsize=4096)
def _operands(code: types.CodeType, *opnames: str) -> frozenset[str]:
    instructions = (each for inner in _nested(code) for each in dis.get_instructions(inner))
    return frozenset(each.argval for each in instructions if each.opname in opnames)
