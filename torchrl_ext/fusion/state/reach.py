"""Whether something else, such as a thread or a replay buffer, can get at a step's state."""

from __future__ import annotations

import dis
import enum
import gc
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchrl_ext.fusion.ir.traces import storage_id
from torchrl_ext.fusion.ir.tree_spec import is_plain
from torchrl_ext.fusion.state import kinds, skips
from torchrl_ext.fusion.state.refs import AttributeRef, ItemRef
from torchrl_ext.fusion.state.snapshot import Snapshot
from torchrl_ext.fusion.state.walk import NUMBERS, PARTS, VALUES

_LEAVES = (*VALUES, *NUMBERS, np.ndarray, torch.Generator, types.FrameType, enum.Enum)


class Reach:
    """All objects that some others lead to, by any attribute and by the globals that code names.

    It does not go through a package that the step has nothing of. So the threads of a notebook, of
    a progress bar or of a logger lead nowhere, although they hold on to the user's objects.

    Args:
        snapshot: The step's state.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._packages = {_package(type(each.value).__module__) for each in snapshot.holders}
        self._seen: dict[int, object] = {}
        self._storages: set[int] = set()
        self._globals: dict[tuple[int, str], bool] = {}  # Whether some code assigns each.
        self._names: set[str] = set()
        self._modules: list[dict[str, Any]] = []

    def add(self, values: Iterable[object]) -> None:
        pending = list(values)
        while pending:
            while pending:
                value = pending.pop()
                if not issubclass(type(value), VALUES) and id(value) not in self._seen:
                    self._seen[id(value)] = value
                    pending += self._inside(value)
            for members in self._modules:
                for name in members.keys() & self._names:
                    pending += self._global(members, name, False)

    def add_frames(self, frame: types.FrameType | None) -> None:
        """All that a thread works with, from its innermost frame."""
        while frame is not None:
            if frame.f_locals is not frame.f_globals:
                self.add(list(frame.f_locals.values()))
            self.add(self._named(frame.f_code, frame.f_globals))
            frame = frame.f_back

    def holds(self, tensor: Tensor) -> bool:
        return bool(tensor.numel()) and storage_id(tensor) in self._storages

    def shared(self) -> list[str]:
        """The paths of the state that it includes."""
        snapshot = self._snapshot
        pairs = zip(snapshot.slots, snapshot.tensors, strict=True)
        paths = [slot.path for slot, tensor in pairs if self.holds(tensor)]
        for path, ref, value, _ in snapshot.holders:
            value = ref.get() if value is None else value
            if id(value) in self._seen and _is_mutable(value):
                paths.append(path)
        places = {path: ref for path, (ref, _) in snapshot.places.items()}
        paths += [path for path, ref in places.items() if self._has_place(ref, True)]
        paths += [path for path, ref in snapshot.roots if self._has_place(ref, False)]
        return paths + [path for path, ref in snapshot.cells if self._has_place(ref, False)]

    def _has_place(self, ref: Any, changes: bool) -> bool:
        """A variable is shared if both use it, and one of the two may assign it."""
        if changes and id(ref.get()) in self._seen and isinstance(skips.followed(ref.get()), type):
            return True
        if isinstance(ref, ItemRef):
            key = id(ref.container), ref.key
            return key in self._globals and (changes or self._globals[key])
        if isinstance(ref, AttributeRef):
            return self._globals.get(
                (id(ref.owner), ref.name), changes and id(ref[0]) in self._seen
            )
        return False

    def _inside(self, value: Any) -> Iterable[object]:
        kind: Any = type(value)
        if issubclass(kind, Tensor):
            if is_plain(value):
                self._storages.add(storage_id(value))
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
        elif kind is dict and "__builtins__" in value:
            pass  # Globals count only as code names them.
        elif not issubclass(kind, _LEAVES) and self._is_open(kind.__module__):
            return [kind, *gc.get_referents(value)]
        return ()

    def _inside_function(self, function: types.FunctionType) -> Iterator[object]:
        code, cells = function.__code__, function.__closure__ or ()
        assigned = _operands(code, "STORE_DEREF")
        for name, cell in zip(code.co_freevars, cells, strict=True):
            if name in assigned:
                self._globals[id(cell), "cell_contents"] = True
        yield from (*cells, function.__defaults__, function.__kwdefaults__)
        yield from self._named(code, function.__globals__)

    def _named(self, code: types.CodeType, scope: dict[str, Any]) -> Iterator[object]:
        module = scope.get("__name__")
        if kinds.is_library(module) or not self._is_open(module):
            return
        for each in _nested(code):
            self._names.update(each.co_names)
        assigned = _operands(code, "STORE_GLOBAL", "STORE_NAME")
        for name in assigned | _operands(code, "LOAD_GLOBAL", "LOAD_NAME"):
            yield from self._global(scope, name, name in assigned)

    def _global(self, scope: dict[str, Any], name: str, assigned: bool) -> list[object]:
        """Its value, the first time."""
        known = self._globals.get(key := (id(scope), name))
        self._globals[key] = assigned or bool(known)
        return [scope.get(name)] if known is None else []

    def _is_open(self, module: object) -> bool:
        package = _package(module)
        if kinds.is_library(package) or package in self._packages:
            return True
        found = sys.modules.get(str(module))
        return package == "__main__" or found is None or not kinds.is_installed(found)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_mutable(value: Any) -> bool:
    kind: Any = type(value)
    return not (kinds.is_code(value) or skips.machinery(kind) or kind is object)


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _operands(code: types.CodeType, *opnames: str) -> set[str]:
    instructions = (each for inner in _nested(code) for each in dis.get_instructions(inner))
    return {each.argval for each in instructions if each.opname in opnames}
