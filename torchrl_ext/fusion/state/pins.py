"""The names in libraries that a step uses, such as `F.relu` or `nn.Linear.forward`.

Walking a library would take too long, but programs do patch them. So each such name is pinned to
the object that it had when the step was traced.
"""

from __future__ import annotations

import gc
import sys
import types
from collections.abc import Collection, Iterable
from operator import is_
from typing import Any

from torchrl_ext.fusion.state import kinds
from torchrl_ext.fusion.state.scopes import globals_of
from torchrl_ext.fusion.state.walk import Walk

Code = tuple[types.CodeType, dict[str, Any]]  # With its globals.

_SETTINGS = (bool, int, float, str)


class Pins:
    """Functions, classes and plain values, by the namespace and the name that they have there."""

    def __init__(self) -> None:
        self._labels: dict[tuple[int, str], str] = {}
        self._spaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._values: list[Any] = []
        self._classes: dict[type, dict[str, Any]] = {}  # A new member may hide an inherited one.
        self._sizes: list[int] = []

    def __len__(self) -> int:
        return len(self._names)

    def add(self, codes: Iterable[Code], found: Walk) -> None:
        """Pin what some code that has run names, and `mark` all. `found` is the step's state."""
        ran = list(codes)
        for code, scope in ran:
            module = str(scope.get("__name__"))
            if module.partition(".")[0] not in sys.stdlib_module_names - {"__main__"}:
                self._add_code(code, scope, module)
        running = {code for code, _ in ran}
        for each in found.libraries.values():
            if isinstance(each, type):
                self._add_class(each, found.names.mentioned, running)
            self._descend(each, found.names.by_user, set())
        for each in found.modules if found.names.reflective else ():
            self._descend(each, kinds.namespace(each).keys(), None)
        self.mark()

    def mark(self) -> None:
        self._values = list(map(dict.get, self._spaces, self._names))
        self._sizes = list(map(len, self._classes.values()))

    def changed(self) -> str | None:
        """A name that means another object than at `mark`."""
        now = map(dict.get, self._spaces, self._names)
        if (
            all(map(is_, now, self._values))
            and list(map(len, self._classes.values())) == self._sizes
        ):
            return None
        pins = zip(self._labels.values(), self._spaces, self._names, self._values, strict=True)
        for label, space, name, value in pins:
            if space.get(name) is not value:
                return label
        sizes = zip(self._classes.items(), self._sizes, strict=True)
        return next((cls.__name__ for (cls, space), size in sizes if len(space) != size), None)

    def _add_code(self, code: types.CodeType, scope: dict[str, Any], module: str) -> None:
        in_library = kinds.is_library(module)
        for name in globals_of(code):
            if in_library:
                self._pin(scope, name, module)
            self._descend(scope.get(name), code.co_names, set())
        if not in_library:
            for name in code.co_names:  # It may import a library itself.
                self._descend(sys.modules.get(name), code.co_names, set())
        elif "." in code.co_qualname:  # The method of an object that lives only within the step.
            owner = scope.get(code.co_qualname.partition(".")[0])
            if isinstance(owner, type) and kinds.is_library_class(owner):
                self._pin(_members(owner), code.co_name, owner.__name__)

    def _add_class(self, cls: type, names: Collection[str], running: set[types.CodeType]) -> None:
        """The methods that have run and the settings, of a class that has instances in the state."""
        for base in filter(kinds.is_library_class, cls.__mro__):
            if not kinds.is_extension(base):
                self._classes[base] = members = _members(base)
                for name, value in list(members.items()):
                    has_run = type(value) is types.FunctionType and value.__code__ in running
                    if has_run or (type(value) in _SETTINGS and name in names):
                        self._pin(members, name, base.__name__)

    def _descend(self, owner: Any, names: Collection[str], seen: set[int] | None) -> None:
        """Pin these members of a module or class and, unless `seen` is None, those of its members."""
        if issubclass(type(owner), types.ModuleType):
            spaces = [kinds.namespace(owner)]
        elif issubclass(type(owner), type) and kinds.is_library_class(owner):
            spaces = [_members(base) for base in owner.__mro__ if not kinds.is_extension(base)]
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
        if issubclass(type(value), types.ModuleType) or (id(space), name) in self._labels:
            return
        # The user's own numbers are in the snapshot, and may be followed there.
        module = space.get("__name__")  # That of a class is absent, or a property.
        of_library = not isinstance(module, str) or kinds.is_library(module)
        is_setting = type(value) in _SETTINGS and of_library
        if is_setting or kinds.is_code(value):
            self._labels[id(space), name] = f"{owner}.{name}"
            self._spaces.append(space)
            self._names.append(name)


def _members(cls: type) -> dict[str, Any]:
    """The dict behind `vars(cls)`, which is far quicker to read."""
    return gc.get_referents(vars(cls))[0]
