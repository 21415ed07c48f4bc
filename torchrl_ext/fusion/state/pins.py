"""The names in libraries that a step uses, such as `F.relu` or `nn.Linear.forward`.

Walking a library would take too long, but programs do patch them. So each such name is pinned to
the object that it had when the step was traced.
"""

from __future__ import annotations

import builtins
import re
import sys
import types
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial
from operator import sub
from typing import Any

import torch

from torchrl_ext.fusion.state import kinds
from torchrl_ext.fusion.state.caches import CacheRef
from torchrl_ext.fusion.state.glance import Scan
from torchrl_ext.fusion.state.records import Probe, Referent, Size, Values, members_of
from torchrl_ext.fusion.state.scopes import globals_of
from torchrl_ext.fusion.state.undo_log import UndoLog
from torchrl_ext.fusion.state.walk import Walk

Code = tuple[types.CodeType, dict[str, Any]]  # With its globals.

_SETTINGS = (bool, int, float, str)
# Python adds these to a class when it is first copied or asked for them.
_CACHES = {"__slotnames__", "__annotations__"}
_GETTER = re.compile("_?(get|is)_")


class _Switch:
    """Gives equal values as the same object, as changes are found by identity."""

    def __init__(self, getter: Callable[[], object]) -> None:
        self._getter, self._value = getter, getter()

    def get(self) -> object:
        if (value := self._getter()) != self._value:
            self._value = value
        return self._value

    def set(self, value: object) -> None:
        """Pins are never put back."""


class Pins:
    """Functions, classes and plain values, by the namespace and the name that they have there."""

    def __init__(self) -> None:
        self._log = UndoLog()
        self._names: dict[int, list[str]] = {}  # By the id of a namespace.
        self._pins: dict[tuple[int, str], tuple[str, dict[str, Any]]] = {}  # Each with its label.
        self._values: list[Any] = []
        self._other_values: list[object] = []
        self._classes: set[type] = set()
        self._others: list[Callable[[], object]] = []  # All else that the log watches.
        self._watched: set[int] = set()  # The ids of registries, caches and getters.
        self._running: set[types.CodeType] = set()
        self._called: set[str] = set()
        self._by_user = False  # Whose code `add` is looking at.

    def add(self, codes: Iterable[Code], called: Collection[str], found: Walk) -> None:
        """Pin what some code that has run names, and `mark` all.

        Args:
            codes: That code.
            called: The names of the built-in functions that it has called.
            found: The step's state.
        """
        ran = list(codes)
        self._running = {code for code, _ in ran}
        self._called = {*called, *(code.co_qualname.partition(".")[0] for code in self._running)}
        self._owners: set[type] = set()  # Of methods, whose objects may live only within the step.
        for code, scope in ran:
            module = str(scope.get("__name__"))
            self._by_user = not kinds.is_library(module)
            if self._by_user or module.partition(".")[0] not in sys.stdlib_module_names:
                self._add_code(code, scope, module)
        self._by_user = False
        for each in (*found.libraries.values(), *self._owners, torch.Tensor):
            if isinstance(each, type):
                self._add_class(each, found.names.mentioned)
        self._by_user = True
        for each in found.libraries.values():
            self._descend(each, found.names.by_user, set())
        for each in found.modules if found.names.reflective else ():
            self._descend(each, kinds.namespace(each).keys(), None)
        for key in found.caches.keys() - self._watched:
            self._watched.add(key)
            cache = CacheRef(found.caches[key])
            self._log.watch(Referent(cache))
            self._others.append(cache.get)
        for name in sorted(filter(_GETTER.match, called)):
            self._add_switch(vars(torch._C).get(name))
        self.mark()

    def mark(self) -> None:
        self._log.mark()
        self._other_values = [read() for read in self._others]
        self._values = [space.get(name) for (_, name), (_, space) in self._pins.items()]

    def untouched(self) -> bool:
        return self._log.untouched()

    def changed(self, scan: Scan) -> str | None:
        """A name that means another object than at `mark`."""
        self._log.scan = scan
        if self._log.untouched():
            return None
        for ((_, name), (label, space)), value in zip(
            self._pins.items(), self._values, strict=True
        ):
            if space.get(name) is not value:
                return label
        if [read() for read in self._others] != self._other_values:
            return "a class, a function, a cache or a switch of torch"
        self.mark()
        return None

    def _add_code(self, code: types.CodeType, scope: dict[str, Any], module: str) -> None:
        for name in globals_of(code):
            if name not in scope:
                self._pin(vars(builtins), name, "builtins")
            elif not self._by_user:
                self._pin(scope, name, module)
                is_registry = name.endswith("REGISTRY") and type(scope[name]) is dict
                if is_registry and id(scope[name]) not in self._watched:
                    self._watched.add(id(scope[name]))  # As that of `register_kl`.
                    self._log.watch(Size(scope[name]))
                    self._others.append(partial(len, scope[name]))
            self._descend(scope.get(name), code.co_names, set())
        if self._by_user:
            for name in code.co_names:  # It may import a library itself.
                self._descend(sys.modules.get(name), code.co_names, set())
        elif "." in code.co_qualname:
            owner = scope.get(code.co_qualname.partition(".")[0])
            if isinstance(owner, type) and kinds.is_library_class(owner):
                self._owners.add(owner)

    def _add_switch(self, getter: Any) -> None:
        """A value that torch keeps in C++, if this function gives one when it is given nothing."""
        if id(getter) not in self._watched:
            self._watched.add(id(getter))
            with suppress(TypeError, RuntimeError):
                if isinstance(getter(), (*_SETTINGS, torch.dtype)):
                    switch = _Switch(getter)
                    self._log.watch(Referent(switch))
                    self._others.append(switch.get)

    def _add_class(self, cls: type, names: Collection[str]) -> None:
        """Of a class that has instances in the state: the methods that have run, and settings."""
        for base in filter(kinds.is_library_class, cls.__mro__):
            if not kinds.is_extension(base):
                members = members_of(base)
                if base not in self._classes:  # A new member may hide one that is inherited.
                    self._classes.add(base)
                    self._log.watch(Size(members))
                    self._others.append(partial(sub, members.keys(), _CACHES))
                for name, value in list(members.items()):
                    if name in names or type(value) is types.FunctionType:
                        self._pin(members, name, base.__name__)

    def _descend(self, owner: Any, names: Collection[str], seen: set[int] | None) -> None:
        """Pin these members of a module or class and, unless `seen` is None, theirs in turn."""
        if issubclass(type(owner), types.ModuleType):
            spaces = [kinds.namespace(owner)]
        elif issubclass(type(owner), type) and kinds.is_library_class(owner):
            spaces = [members_of(base) for base in owner.__mro__ if not kinds.is_extension(base)]
        else:
            return
        if seen is not None:
            seen.add(id(owner))
        for members in spaces:
            for name in members.keys() & names:
                self._pin(members, name, members.get("__name__") or owner.__name__)
                if seen is not None and id(members[name]) not in seen:
                    self._descend(members[name], names, seen)

    def _pin(self, space: dict[str, Any], name: str, owner: str) -> None:
        value = space.get(name)
        if issubclass(type(value), types.ModuleType) or (id(space), name) in self._pins:
            return
        # The user's own numbers are in the snapshot, and may be followed there.
        module = space.get("__name__")  # That of a class is absent, or a property.
        of_library = not isinstance(module, str) or kinds.is_library(module)
        is_setting = type(value) in _SETTINGS and of_library
        if is_setting or (kinds.is_code(value) and (self._by_user or self._has_run(value))):
            self._pins[id(space), name] = f"{owner}.{name}", space
            if id(space) not in self._names:
                self._log.watch(Values(space, self._names.setdefault(id(space), [])))
            self._names[id(space)].append(name)
            if type(value) is types.FunctionType and value.__defaults__:
                self._log.watch(Probe(value, "__defaults__"))
                self._others.append(lambda: list(map(id, value.__defaults__ or ())))

    def _has_run(self, value: Any) -> bool:
        """Most of what a library's code names lies on paths that the step does not take."""
        if type(value) is property:
            value = value.fget
        elif type(value) in (staticmethod, classmethod):
            value = value.__func__
        if type(value) is types.FunctionType:
            return value.__code__ in self._running
        return getattr(value, "__name__", None) in self._called
