"""Tells a library's objects from the user's, and those that can be read from those that cannot.

Nothing here runs code of the object in question. `isinstance` would: it asks for `__class__`.
"""

from __future__ import annotations

import abc
import functools
import os
import sys
import sysconfig
import types
from pathlib import Path
from typing import Any

from torch import Tensor

from torchrl_ext import upstream
from torchrl_ext.devices.resolve import BACKENDS

# Walks enter the instances of these packages, but not their globals and classes.
LIBRARIES = {
    *("numpy", "packaging", "pyvers", "typing_extensions"),
    *("omegaconf", "antlr4"),  # The second parses the interpolations of the first.
    *("torch", "tensordict", "torchrl", "torchrl_ext"),
    *(f"torch_{kind}" for kind in BACKENDS),
}
# These count as the user's, as they are loops around an update such as users write.
LIKE_USERS = ("torchrl.trainers", "torchrl_ext.algorithms.custom.wrappers")
_STANDARD_FOLDERS = (
    os.path.dirname(os.__file__),
    *map(sysconfig.get_path, ("stdlib", "platstdlib")),
)
REGISTRIES = {"_modules", "_buffers", "_parameters"}  # Where a module keeps its parts.
# torch is retiring TorchScript. Nothing is an instance of an empty tuple.
SCRIPT_MODULE = upstream.find("torch:_C.ScriptModule", ())
SCRIPT_WRAPPER = upstream.find("torch.jit:ScriptModule", ())
SCRIPT_CODE = tuple(upstream.find(f"torch:_C.Script{kind}", ()) for kind in ("Function", "Method"))
_CODE = (
    *(types.ModuleType, type, types.FunctionType, types.BuiltinFunctionType),
    *(staticmethod, classmethod, property),
)


def is_library(module: str | None) -> bool:
    """Whether a module is a standard one or in `LIBRARIES`. All other code is the user's."""
    name = str(module or "")
    return _is_library_package(name.partition(".")[0]) and not name.startswith(LIKE_USERS)


@functools.lru_cache(maxsize=1024)
def _is_library_package(name: str) -> bool:
    if name not in sys.stdlib_module_names or name == "__main__":
        return name in LIBRARIES or name.startswith("namedtuple_")
    path = getattr(sys.modules.get(name), "__file__", None)  # The user may have a sched.py too.
    return path is None or path.startswith(_STANDARD_FOLDERS)


def is_ours(module: object) -> bool:
    """Whether a module of this name belongs to the machinery of tracing."""
    return str(module).startswith(("torchrl_ext.fusion.", "torchrl_ext.jit."))


def is_library_module(module: types.ModuleType) -> bool:
    """`ModuleType("code")` has a library's name, but is the user's."""
    name, spec = map(namespace(module).get, ("__name__", "__spec__"))
    return is_library(name) and (spec is not None or sys.modules.get(str(name)) is module)


def is_installed(module: types.ModuleType) -> bool:
    """Whether a module came with some package."""
    members = namespace(module)
    if not isinstance(path := members.get("__file__"), str):
        return False
    depth = str(members.get("__name__")).count(".") + ("__path__" in members)
    folders = Path(path).parents
    return "-packages" in path or (depth < len(folders) and _has_packages(folders[depth]))


@functools.lru_cache(maxsize=64)
def _has_packages(folder: Path) -> bool:
    """As `pip install --target` leaves one."""
    return next(folder.glob("*.dist-info"), None) is not None


@functools.lru_cache(maxsize=1024)
def is_library_class(cls: type) -> bool:
    """A class made by `type()` takes the `__module__` of its metaclass, but is not found there."""
    if is_extension(cls) or not is_library(cls.__module__):
        return is_extension(cls)
    found: object = sys.modules.get(cls.__module__)
    for name in cls.__qualname__.split("."):
        if name == "<locals>":
            return True
        found = getattr(found, "__dict__", {}).get(name)
    return found is cls


def namespace(value: object) -> dict[str, Any]:
    return object.__getattribute__(value, "__dict__")


@functools.lru_cache(maxsize=1024)
def instance_layout(kind: type) -> tuple[bool, tuple[str, ...]]:
    """Whether instances have hidden state, and the names of their `__slots__`."""
    bases = [cls for cls in kind.__mro__ if cls not in (object, types.SimpleNamespace)]
    members = tuple(
        name
        for cls in bases
        if "__slots__" in vars(cls)
        for name, member in vars(cls).items()
        if isinstance(member, types.MemberDescriptorType)
    )
    return any(map(is_extension, bases)), members


def is_leaf(tensor: Tensor) -> bool:
    """`tensor.is_leaf` raises for a view from `no_grad`, once its parameter has been stepped."""
    is_of_parameter = (
        tensor.requires_grad and tensor._base is not None and tensor._base.requires_grad
    )
    return not is_of_parameter and tensor.is_leaf


def is_code(value: object) -> bool:
    """Whether it is a module, a class or a function."""
    return issubclass(type(value), _CODE)


def is_extension(cls: type) -> bool:
    """Whether a class is written in C, and so may keep state where Python cannot see it."""
    immutable, heap_type = 1 << 8, 1 << 9
    return cls.__flags__ & (immutable | heap_type) != heap_type or type(
        vars(cls).get("__new__")
    ) is type(len)


class _Unregistered:
    """As the first base of a class, it keeps the `__init_subclass__` of the others from running."""

    def __init_subclass__(cls) -> None:
        pass


def quiet_subclass(base: Any, members: dict[str, Any]) -> Any:
    """A subclass that no hook of the base or of its metaclass hears of, such as a registry's."""
    new: Any = abc.ABCMeta.__new__ if issubclass(type(base), abc.ABCMeta) else type.__new__
    return new(type(base), base.__name__, (_Unregistered, base), members)
