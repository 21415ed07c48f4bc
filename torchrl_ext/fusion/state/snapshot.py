"""The Python state that a step can reach: finding it, noticing changes, and putting it back.

A snapshot walks attributes, containers, closures and globals, starting from the env and the policy.
Each place where it finds a tensor is a *slot*: an input of the graph, whose values may change
freely. Every other object is described by a *token*, such as a number's value or a list's length.
A trace holds for as long as the tokens stay the same.
"""

from __future__ import annotations

import dis
import enum
import functools
import logging
import os
import random
import re
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import Transform

from torchrl_ext import upstream
from torchrl_ext.devices.resolve import BACKENDS
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.tree_spec import is_plain
from torchrl_ext.fusion.state.refs import (
    AttributeRef,
    ConstantRef,
    ItemRef,
    Ref,
    ScriptAttributeRef,
    TupleItemRef,
)
from torchrl_ext.fusion.state.undo_log import UndoLog

MAX_OBJECTS = 200_000
MAX_DEPTH = 100
MAX_ARRAY_BYTES = 1 << 20

# The globals and classes of these packages are taken to be constant. Their instances are not.
LIBRARIES = (sys.stdlib_module_names - {"__main__"}) | {
    *("numpy", "packaging", "pyvers", "typing_extensions"),
    *("torch", "tensordict", "torchrl", "torchrl_ext"),
    *(f"torch_{kind}" for kind in BACKENDS),
}
_HELPERS = sys.stdlib_module_names - {"__main__", "builtins", "collections", "types"}

_VALUES = (
    *(bool, int, str, bytes, type(None), type(...), range, re.Pattern),
    *(torch.dtype, torch.device, torch.Size, torch.layout, torch.memory_format, np.dtype),
)
_NUMBERS = (float, complex, np.generic, slice, torch.finfo, torch.iinfo, np.finfo, np.iinfo)
_CONTAINERS = (dict, list, deque, set, bytearray)
# torch is retiring TorchScript. Nothing is an instance of an empty tuple.
_SCRIPT_MODULE = upstream.find("torch:_C.ScriptModule", ())
_SCRIPT_FUNCTION = upstream.find("torch:_C.ScriptFunction", ())
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    type(functools.cache(len)): ("__wrapped__",),
}


def is_library(module: str | None) -> bool:
    """Whether a module belongs to one of `LIBRARIES`. All other code is the user's."""
    return (module or "").partition(".")[0] in LIBRARIES


def generator_id(generator: Any) -> int:
    """The same for all Python objects that wrap one generator."""
    return generator._cdata


class Root(NamedTuple):
    """Where a walk starts, and the name that messages give it."""

    path: str
    ref: Ref


class Slot(NamedTuple):
    """A place that holds a tensor, and its path from a root, such as "env.state"."""

    path: str
    ref: Ref


class _Identity:
    """Equal only for the same object, which it keeps alive."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self.value is other.value


class Snapshot:
    """The state reachable from some roots, at one moment.

    Args:
        roots: Where to start.
        sealed: Says which objects are not to be entered.

    Attributes:
        tokens: The path and the description of each object that was found.
        slots: The places that hold tensors. `tensors` has those, in the same order.
        generators: torch's generators, by path.
    """

    def __init__(self, roots: Iterable[Root], sealed: Callable[[object], bool]) -> None:
        self.roots: list[Root] = []
        self.tokens: list[tuple[str, object]] = []
        self.slots: list[Slot] = []
        self.tensors: list[Tensor] = []
        self.generators: dict[str, torch.Generator] = {}
        self.samplers: dict[str, Any] = {}  # Generators of NumPy and of Python.
        self.opaque: dict[str, str] = {}  # Objects whose state cannot be read, by attribute name.
        self.unready = False  # Whether some tensor is waiting for its shape or its values.
        self._sealed = sealed
        self._seen: dict[int, tuple[str, object]] = {}
        self._hidden: list[tuple[str, object]] = []
        self._hidden_in: dict[int, slice] = {}  # The part of that list found inside each object.
        self._modules: list[types.ModuleType] = []
        self._rooted: set[tuple[int, object]] = set()
        self.addresses: list[int] = []  # Of the tensors, at `mark`.
        self.user_objects = UndoLog()  # What a simulator might share with the rest of the step.
        self._library_objects = UndoLog()
        self._undo_log = self.user_objects
        self._geometry: object = None
        for root in roots:
            self._add(root)

    @classmethod
    def of(cls, objects: dict[str, object], sealed: Callable[[object], bool]) -> Snapshot:
        """A snapshot from some objects, by name."""
        return cls((Root(name, ConstantRef(value)) for name, value in objects.items()), sealed)

    def again(self) -> Snapshot:
        """A new snapshot from the same roots."""
        return Snapshot(self.roots, self._sealed)

    def include(self, code: types.CodeType, scope: dict[str, Any], names: set[str]) -> None:
        """Add the globals that some code is about to use.

        Args:
            code: The code.
            scope: Its globals.
            names: The attribute names that any user code of the step mentions. They choose what
                is added from the user's modules.
        """
        for name in _operands(code, "_GLOBAL"):
            self._add(Root(f"{scope.get('__name__')}.{name}", ItemRef(scope, name)))
        for name in _operands(code, "IMPORT_NAME"):
            if not is_library(name):
                self._add(Root(name, ItemRef(sys.modules, name)))
        if names & {"environ", "getenv"}:
            self._add(Root("os.environ", ItemRef(vars(os.environ), "_data")))
        for module in self._modules:  # Grows as it is read.
            for name in sorted(names & vars(module).keys()):
                self._add(Root(f"{module.__name__}.{name}", ItemRef(vars(module), name)))

    def differences(self, later: Snapshot) -> list[str]:
        """The paths at which another snapshot of the same roots differs, outermost first."""
        if self.tokens == later.tokens:
            return []
        old, new = dict(self.tokens), dict(later.tokens)
        changed = [path for path in {**old, **new} if old.get(path, old) != new.get(path, new)]
        pairs = zip(self.tokens, later.tokens, strict=False)
        return changed or [next(a[0] for a, b in pairs if a != b)]

    def plain_values(self) -> Iterator[tuple[str, str]]:
        """The path and the text of each number, flag, string or the like that was found."""
        for path, token in self.tokens:
            match token:
                case (type() as kind, value) if issubclass(kind, _VALUES):
                    yield path, repr(value)
                case (type() as kind, text) if issubclass(kind, _NUMBERS):
                    yield path, str(text)

    def rebind(self, index: int, tensor: Tensor) -> None:
        """Put another tensor into a slot, in the user's own object."""
        self.slots[index].ref.set(tensor)
        self.tensors[index] = tensor

    def mark(self) -> None:
        """Note the present objects and the memory of each tensor, for `untouched`."""
        self.user_objects.mark()
        self._library_objects.mark()
        self.addresses, self._geometry = self._measure()

    def untouched(self) -> bool:
        """Whether all is as at `mark`.

        It is far quicker than comparing with `again`, but takes an equal copy for a change.
        """
        return (
            self.user_objects.untouched()
            and self._library_objects.untouched()
            and self._measure() == (self.addresses, self._geometry)
        )

    def restore(self) -> None:
        """Put every object back where it was found. What tensors hold is left as it is."""
        for edit in (*self.user_objects.edits(), *self._library_objects.edits()):
            edit.undo()

    def _measure(self) -> tuple[list[int], object]:
        tensors = self.tensors
        geometry = list(map(Tensor.size, tensors)), list(map(Tensor.stride, tensors))
        return list(map(Tensor.data_ptr, tensors)), geometry

    def _add(self, root: Root) -> None:
        ref = root.ref
        identity = (id(ref.container), ref.key) if isinstance(ref, ItemRef) else (0, root.path)
        if identity not in self._rooted:
            self._rooted.add(identity)
            self.roots.append(root)
            self._watch(root.ref, root.path, 0)

    def _watch(self, ref: Ref, path: str, depth: int) -> None:
        """Visit a reference that lies in no container."""
        value = ref.get()
        if not isinstance(ref, ConstantRef):
            self._undo_log.add_ref(ref)
        self._visit(value, ref, path, depth)

    def _visit(self, value: Any, ref: Ref, path: str, depth: int) -> None:
        if isinstance(value, _VALUES):
            self.tokens.append((path, (type(value), value)))
            return
        if depth > MAX_DEPTH or len(self.tokens) + len(self._hidden) > MAX_OBJECTS:
            raise Unfusable(
                f"{path[:200]} leads to more than {MAX_OBJECTS:,} objects or {MAX_DEPTH} levels"
            )
        index = len(self.tokens)
        self.tokens.append((path, None))
        self.tokens[index] = (path, self._describe(value, ref, path, depth + 1))

    def _describe(self, value: Any, ref: Ref, path: str, depth: int) -> object:
        """Visit what a value holds, and return its token."""
        kind = type(value)
        if isinstance(value, _NUMBERS):
            return kind, repr(value)
        if isinstance(value, Tensor):
            if not is_plain(value):
                self.unready |= torch.nn.parameter.is_lazy(value) or value.is_meta
                return _Identity(value)
            self.slots.append(Slot(path, ref))
            self.tensors.append(value)
            if vars(value) and id(value) not in self._seen:
                self._seen[id(value)] = (path, value)
                self._enter_attributes(vars(value), path, depth)
            return kind
        if isinstance(value, tuple | frozenset):
            for i, item in enumerate(value):
                member = TupleItemRef(ref, i) if isinstance(value, tuple) else ConstantRef(item)
                self._visit(item, member, f"{path}[{i}]", depth)
            return kind, len(value)
        if isinstance(value, enum.Enum):
            self._watch(ConstantRef(value.value), path + ".value", depth)
            return _Identity(value)
        if kind in _PARTS:
            for name in _PARTS[kind]:
                self._watch(ConstantRef(getattr(value, name)), f"{path}.{name}", depth)
            return kind
        if self._sealed(value):
            return _Identity(value)
        if isinstance(value, weakref.ref):
            self._watch(ConstantRef(value()), f"{path}()", depth)
            return kind
        if id(value) in self._seen:
            first = self._seen[id(value)][0]
            inside = self._hidden[self._hidden_in.get(id(value), slice(0))]
            for hidden, what in inside:  # They can be used by this name as well.
                if hidden.startswith(first) and not re.match(r"\w|.*\.", hidden[len(first) :]):
                    self._give_up_on(what, path + hidden[len(first) :])
            return "the same as", first
        self._seen[id(value)] = (path, value)
        self._hidden_in[id(value)] = slice(start := len(self._hidden), None)
        token = self._enter(value, path, depth)
        self._hidden_in[id(value)] = slice(start, len(self._hidden))
        return token

    def _enter(self, value: Any, path: str, depth: int) -> object:
        if isinstance(value, torch.Generator):
            self.generators[path] = value
            return generator_id(value)
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
            self.samplers[path] = value
        elif isinstance(value, np.ndarray):
            return self._enter_array(value, path)
        elif isinstance(value, types.ModuleType):
            if not is_library(value.__name__):
                self._modules.append(value)
        elif isinstance(value, type):
            self._enter_class(value, depth)
        elif isinstance(value, types.FunctionType):
            return self._enter_function(value, path, depth)
        elif isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            self._watch(ConstantRef(value.__self__), path + ".__self__", depth)
            return value.__name__
        elif isinstance(value, _SCRIPT_MODULE):
            if (members := upstream.find("torch:_C._jit_debug_module_iterators")) is None:
                raise Unfusable(f"{path} is TorchScript, whose state this version of torch hides")
            for name, item in members(value)["named_attributes"]:
                if not isinstance(item, _SCRIPT_MODULE):  # Those are among the `_modules`.
                    self._watch(ScriptAttributeRef(value, name), f"{path}.{name}", depth)
        elif not _is_machinery(value):
            outer, hidden, module = self._undo_log, len(self._hidden), type(value).__module__
            # A transform's parent holds TorchRL's own copies of those before it.
            if not is_library(module) or (isinstance(value, Transform) and "._parent." not in path):
                self._undo_log = self.user_objects
            elif isinstance(value, torch.nn.Module | TensorSpec):
                self._undo_log = self._library_objects
            token = self._enter_instance(value, path, depth)
            self._undo_log = outer
            if len(self._hidden) > hidden and module.partition(".")[0] in _HELPERS:
                self._give_up_on(value, path)  # Its methods use what is hidden in it.
            return token
        return _Identity(value)

    def _enter_array(self, array: np.ndarray, path: str) -> object:
        if array.nbytes > MAX_ARRAY_BYTES or array.dtype.hasobject:
            return self._give_up_on(array, path)
        self._undo_log.add(array)
        return array.dtype, array.shape, array.tobytes()

    def _enter_class(self, cls: type, depth: int) -> None:
        if is_library(cls.__module__) or _is_extension(cls):
            return
        self._undo_log.add(cls)
        for name, value in list(vars(cls).items()):
            if name == "__call__" or not name.startswith(("__", "_abc_")):
                self._visit(value, AttributeRef(cls, name), f"{cls.__qualname__}.{name}", depth)
        for base in cls.__bases__:
            self._watch(ConstantRef(base), f"{cls.__qualname__}({base.__qualname__})", depth)

    def _enter_function(self, function: types.FunctionType, path: str, depth: int) -> object:
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        for name, cell in cells:
            self._watch(AttributeRef(cell, "cell_contents"), f"{path}.{name}", depth)
        if not is_library(function.__globals__.get("__name__")):
            self._enter_attributes(vars(function), path, depth)
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._watch(AttributeRef(function, name), f"{path}[{name}]", depth)
        return _Identity(function.__code__)

    def _enter_instance(self, value: Any, path: str, depth: int) -> object:
        kind: Any = type(value)
        hidden, members = _instance_layout(kind)
        if isinstance(value, dict):
            self._undo_log.add(value, keys=True)
            for i, (key, item) in enumerate(list(dict.items(value))):
                if isinstance(key, str):
                    self._visit(item, ItemRef(value, key), f"{path}[{key!r}]", depth)
                else:
                    self._visit(key, ConstantRef(key), f"{path}[key {i}]", depth)
                    self._visit(item, ItemRef(value, key), f"{path}[value {i}]", depth)
        elif isinstance(value, _CONTAINERS):
            self._undo_log.add(value)
            for i, item in enumerate(list(value)):
                ref = ConstantRef(item) if isinstance(value, set) else ItemRef(value, i)
                self._visit(item, ref, f"{path}[{i}]", depth)
        elif hidden:
            return self._give_up_on(value, path)
        if kind.__dictoffset__ and kind.__module__ != "collections":
            self._enter_attributes(object.__getattribute__(value, "__dict__"), path, depth)
        for name in members:
            self._watch(AttributeRef(value, name), f"{path}.{name}", depth)
        if not is_library(kind.__module__):
            self._watch(ConstantRef(kind), f"type({path})", depth)
        return (kind, len(value)) if isinstance(value, _CONTAINERS) else kind

    def _enter_attributes(self, attributes: dict[str, Any], path: str, depth: int) -> None:
        self._undo_log.add(attributes)
        for name, value in list(attributes.items()):
            if name in ("_modules", "_buffers", "_parameters") and isinstance(value, dict):
                self._enter_attributes(value, path, depth)  # Named as the user reads them.
            else:
                self._visit(value, ItemRef(attributes, name), f"{path}.{name}", depth)

    def _give_up_on(self, value: object, path: str) -> object:
        """Note an object whose state cannot be read. A step that names it is refused."""
        self._hidden.append((path, value))
        if name := re.search(r"\.(\w+)(?:\[[^.]*\]|\(\))*$", path.removesuffix(".__self__")):
            self.opaque.setdefault(name[1], f"{path} (a {type(value).__name__})")
        return _Identity(value)


@functools.lru_cache(maxsize=4096)
def _operands(code: types.CodeType, opname: str) -> tuple[str, ...]:
    used = (i.argval for i in dis.get_instructions(code) if i.opname.endswith(opname))
    return tuple(dict.fromkeys(used))


def _is_extension(cls: type) -> bool:
    """Whether a class is written in C, and so may keep state where Python cannot see it."""
    heap_type = 1 << 9
    return not cls.__flags__ & heap_type or type(vars(cls).get("__new__")) is type(len)


@functools.lru_cache(maxsize=1024)
def _instance_layout(kind: type) -> tuple[bool, tuple[str, ...]]:
    """Whether instances have hidden state, and the names of their `__slots__`."""
    bases = [cls for cls in kind.__mro__ if cls not in (object, types.SimpleNamespace)]
    members = tuple(
        name
        for cls in bases
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType)
    )
    return any(map(_is_extension, bases)), members


def _is_machinery(value: object) -> bool:
    """Whether a value is machinery of a library, which holds nothing that a step depends on."""
    module = type(value).__module__
    return (
        isinstance(value, (logging.Logger, types.CodeType, _SCRIPT_FUNCTION))
        or (
            hasattr(type(value), "__get__")
            and module in ("builtins", "collections", "_collections")
        )
        or (
            module in ("_thread", "multiprocessing.synchronize")
            and "lock" in type(value).__name__.lower()
        )
        or module.startswith(("torch._ops", "typing"))
        or (module.startswith("numpy") and callable(value))
    )
