"""Every rule by which a snapshot does not look at something, and what makes that safe.

Each has a test of its name in test/fusion/state/test_skips.py, in which the skipped thing changes.
"""

from __future__ import annotations

import dataclasses
import functools
import logging
import types
from collections import deque
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from torchrl_ext.fusion.state import kinds
from torchrl_ext.fusion.state.names import Names

MAX_ARRAY_BYTES = 1 << 20
MAX_INT = 1 << 62

KEPT = "kept in "  # Before a path, it is followed by the rule `kept`.

Sealed = Callable[[object], bool]


@dataclasses.dataclass(frozen=True)
class Kept:
    kind: type


def sealed(value: object, belongs_to_host: Sealed) -> bool:
    """A simulator or a replay buffer. Python calls it in every step, so it sees its own changes."""
    return belongs_to_host(value)


def unmentioned_attribute(name: str, names: Names) -> bool:
    """No code of the step spells the name or computes names. New code is seen before it runs."""
    return names.is_unused(name)


def unnamed_global(name: str, value: object, module: types.ModuleType, names: Names) -> bool:
    """The same for a module's attribute. Where names are computed, a package's code is pinned."""
    if name in names.by_user:
        return False
    if not names.reflective or name.startswith("__"):
        return True
    return kinds.is_installed(module) and kinds.is_code(value)


def library_code(value: Any) -> bool:
    """A module, class or function of a library. `Pins` watches the names in it that a step uses."""
    if issubclass(type(value), types.ModuleType):
        return kinds.is_library_module(value)
    if issubclass(type(value), type):
        return kinds.is_library_class(value)
    return kinds.is_library(value.__globals__.get("__name__"))


def class_plumbing(name: str, value: object, names: Names) -> bool:
    """What Python keeps in a class, such as `__dataclass_fields__`, unless the user names it."""
    is_special = name.startswith(("__", "_abc_")) and type(value) is not types.FunctionType
    return is_special and name not in names.by_user


@functools.lru_cache(maxsize=1024)
def machinery(kind: type) -> bool:
    """A logger, an op, a descriptor or a type hint. It holds nothing that a result depends on."""
    module = str(kind.__module__)
    return (
        issubclass(kind, (logging.Logger, types.CodeType, kinds.SCRIPT_CODE))
        or issubclass(kind, types.UnionType | types.GenericAlias)
        or (module in ("builtins", "collections", "_collections") and hasattr(kind, "__get__"))
        or module.startswith(("torch._ops", "typing"))
        or kind.__name__.startswith("pybind11_detail_function_record")
        or (module.startswith("numpy") and any("__call__" in vars(cls) for cls in kind.__mro__))
    )


def opaque(value: Any) -> bool:
    """An iterator, a lock or a large array. A step that can get at one is not replayed."""
    kind: Any = type(value)
    if issubclass(kind, np.ndarray):
        return value.nbytes > MAX_ARRAY_BYTES or value.dtype.hasobject
    return kinds.instance_layout(kind)[0]


def followed(value: object) -> Hashable:
    """A number, a tuple of them, or a list that a function only appends to, at a path it follows.

    Each replay reads the number anew, or appends to the list. So only the form that this returns
    has to stay. It is None for any other value.
    """
    kind = type(value)
    if kind is list or kind is deque:
        return kind
    if is_number(value):
        return "number"
    if type(value) is tuple and value and all(map(is_number, value)):
        return "numbers", len(value)
    return None


def kept(value: object) -> Kept:
    """An object that a function replaces and never reads. Only its type has to stay."""
    return Kept(type(value))


def is_number(value: Any) -> bool:
    """Whether a tensor of 64 bits can hold it."""
    kind = type(value)
    return abs(value) < MAX_INT if kind is int else kind is float or kind is np.float64
