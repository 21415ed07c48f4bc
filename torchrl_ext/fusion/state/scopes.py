"""The globals and the attributes of modules that some code can get at."""

from __future__ import annotations

import builtins
import dis
import functools
import os
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from torch import Tensor

from torchrl_ext import upstream
from torchrl_ext.fusion.state import skips
from torchrl_ext.fusion.state.caches import ResultRef, results_of
from torchrl_ext.fusion.state.kinds import is_library, namespace
from torchrl_ext.fusion.state.names import Names
from torchrl_ext.fusion.state.refs import AttributeRef, ConstantRef, ItemRef, Root

_DATA = (
    *(int, float, type(None), tuple, list, dict, set, deque, types.SimpleNamespace),
    *(Tensor, np.ndarray, np.number),
)
_FLAG = upstream.find("torch.backends:ContextProp")
_BUILTINS = frozenset(name for name, value in vars(builtins).items() if callable(value))


def roots_of_code(code: types.CodeType, scope: dict[str, Any]) -> Iterator[Root]:
    """The globals that the code names, and the modules that it imports."""
    module, names = scope.get("__name__"), globals_of(code)
    # `eval` and class bodies look names up in this way. Any other scope is gone after the call.
    if getattr(sys.modules.get(str(module)), "__dict__", None) is scope:
        names += _operands(code, "LOAD_NAME")
    if "globals" in names:
        names += tuple(name for name in scope if not name.startswith("__"))
    for name in names:
        yield Root(f"{module}.{name}", ItemRef(scope, name))
        if name not in scope and name not in _BUILTINS:
            yield Root(f"builtins.{name}", ItemRef(vars(builtins), name))
    imports = _imports(code, scope.get("__package__") or "")
    if {"modules", "__import__"} & set(code.co_names):
        named = (module, *code.co_consts)
        imports += [name for name in named if isinstance(name, str) and name in sys.modules]
    yield from roots_of_imports(imports)
    if {"environ", "getenv"} & set(code.co_names):
        yield Root("os.environ", ItemRef(vars(os.environ), "_data"))


def roots_of_imports(names: Iterable[str]) -> Iterator[Root]:
    """`import a.b` gives access to `a` as well."""
    for name in names:
        for each in (name, name.partition(".")[0]) if name and not is_library(name) else ():
            yield Root(each, ItemRef(sys.modules, each))


def roots_of_module(module: types.ModuleType, names: Names) -> Iterator[Root]:
    """The attributes of one of the user's modules that the step may read."""
    members = namespace(module)
    for name in sorted(members.keys() if names.reflective else members.keys() & names.by_user):
        if not skips.unnamed_global(name, members[name], module, names):
            yield Root(f"{members.get('__name__')}.{name}", ItemRef(members, name))


def roots_of_libraries(found: Iterable[Any], names: Names) -> Iterator[Root]:
    """The data in libraries that the user's code names, such as `sys.argv`.

    Args:
        found: Modules and classes. Those that the code names in them count too.
        names: Of the step.
    """
    owners = [*found, Tensor]
    seen = set(map(id, owners))
    for owner in owners:  # Grows as it is read.
        is_class = issubclass(type(owner), type)
        members = vars(owner) if is_class else namespace(owner)
        if is_class:
            owners += [base for base in owner.__bases__ if id(base) not in seen]
            seen.update(map(id, owner.__bases__))
        path = f"{owner.__module__}.{owner.__qualname__}" if is_class else members.get("__name__")
        for name in sorted(members.keys() & names.by_user):
            kind = type(value := members[name])
            if name.startswith("__") or id(value) in seen or value is sys.modules:
                continue
            if issubclass(kind, _DATA):
                ref = AttributeRef(owner, name) if is_class else ItemRef(namespace(owner), name)
                yield Root(f"{path}.{name}", ref)
            elif issubclass(kind, type | types.ModuleType) and skips.library_code(value):
                seen.add(id(value))
                owners.append(value)
        for name in sorted(vars(type(owner)).keys() & names.by_user):
            if type(vars(type(owner))[name]) is _FLAG:  # A flag of `torch.backends`.
                yield Root(f"{path}.{name}", AttributeRef(owner, name))


def roots_of_cache(cache: Any, names: Names, known: list[Root]) -> Iterator[Root]:
    """The objects that an `lru_cache` gives, such as the one instance of some settings."""
    name = str(getattr(cache, "__name__", ""))
    if name in names.by_user or not name.isidentifier():
        seen = {id(ref.get()) for _, ref in known if type(ref) is ResultRef}
        for result in results_of(cache):
            if id(result) not in seen and type(result) not in (bool, int, float, str, type(None)):
                seen.add(id(result))
                yield Root(f"{name}(<entry {len(seen)}>)", ResultRef(result))


def roots_of_hooks() -> Iterator[Root]:
    """The hooks that torch calls for every module and every optimiser."""
    for module in ("torch.nn.modules.module", "torch.optim.optimizer"):
        members = vars(sys.modules[module])
        for name in sorted(members):
            if name.startswith("_global_") and name.endswith("_hooks"):
                yield Root(f"{module}.{name}", ConstantRef(members[name]))


def globals_of(code: types.CodeType) -> tuple[str, ...]:
    return _operands(code, "_GLOBAL")


@functools.lru_cache(maxsize=4096)
def _operands(code: types.CodeType, opname: str) -> tuple[str, ...]:
    used = (i.argval for i in dis.get_instructions(code) if i.opname.endswith(opname))
    return tuple(dict.fromkeys(used))


def _imports(code: types.CodeType, package: str) -> list[str]:
    """Each import as an absolute one, and as a relative one from any level that has it."""
    names = _operands(code, "IMPORT_NAME")
    parts = package.split(".") if package else []
    parents = [".".join(parts[:n]) for n in range(1, len(parts) + 1)]
    relative = (f"{parent}.{name}".rstrip(".") for parent in parents for name in names)
    return [*names, *(name for name in relative if name in sys.modules)]
