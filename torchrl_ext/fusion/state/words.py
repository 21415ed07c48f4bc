"""Tells in one go that none of many objects has changed, by words of CPython's own memory.

A dict has a version, which every write gives a new value (PEP 509). A cell, a function or an
instance points to what it holds. Where each such word lies is found by an experiment, and
whatever has none is compared in Python. That is everything from Python 3.13 on, whose dicts have
no versions.
"""

from __future__ import annotations

import ctypes
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torchrl_ext.devices import CPU

_WORD = 8
AVAILABLE = (
    sys.implementation.name == "cpython"
    and sys.version_info < (3, 13)
    and object.__basicsize__ == 2 * _WORD
)


def _read(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def _offset(sample: object, change: Callable[[Any], object]) -> int | None:
    """That of the only word of an object, after its reference count, that a change alters."""
    offsets = range(_WORD, type(sample).__basicsize__, _WORD) if AVAILABLE else ()
    before = [_read(id(sample) + at) for at in offsets]
    change(sample)
    found = [at for at, old in zip(offsets, before, strict=True) if _read(id(sample) + at) != old]
    return found[0] if len(found) == 1 else None


def _pointer(sample: object, name: str, value: object) -> int | None:
    """The offset at which objects of this type point to the value of an attribute."""
    setattr(sample, name, value)
    return _find(sample, value)


def _find(sample: object, value: object) -> int | None:
    offsets = range(2 * _WORD, type(sample).__basicsize__, _WORD) if AVAILABLE else ()
    return next((at for at in offsets if _read(id(sample) + at) == id(value)), None)


_VERSION = _offset({0: 0}, lambda sample: sample.update({0: 1}))
_POINTERS: dict[tuple[type, str], int | None] = {
    (types.CellType, "cell_contents"): _pointer(types.CellType(), "cell_contents", object()),
    (types.FunctionType, "__code__"): _pointer(lambda: 0, "__code__", (lambda: 1).__code__),
    (types.FunctionType, "__defaults__"): _pointer(lambda: 0, "__defaults__", (object(),)),
    (types.FunctionType, "__kwdefaults__"): _pointer(lambda: 0, "__kwdefaults__", {"a": 0}),
}
_MRO = _find(_sample := type("Sample", (), {}), _sample.__mro__)
GRADIENT_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def version_word(container: Any) -> int | None:
    """The address of a dict's version."""
    is_dict = issubclass(type(container), dict)
    return id(container) + _VERSION if is_dict and _VERSION is not None else None


def attribute_word(owner: Any, name: str, value: object) -> int | None:
    """The address of a word that changes when an attribute gets another value than this one."""
    kind = type(owner)
    if not AVAILABLE:
        return None
    address: int | None
    if issubclass(kind, type):
        address = id(owner) + _MRO if name == "__mro__" and _MRO else None
    elif name == "__class__":
        address = id(owner) + _WORD
    elif name == "__dict__":
        address = _dict_finder()(ctypes.py_object(owner))
    else:
        if issubclass(kind, torch.Tensor) and name in GRADIENT_HOOKS:
            kind = _learn_hooks(name)
        offset = _POINTERS.get((kind, name))
        address = None if offset is None else id(owner) + offset
    expected = (0, id(None)) if value is None else (id(value),)
    return address if address and _read(address) in expected else None


@functools.cache
def _dict_finder() -> Callable[[object], int | None]:
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object)
    return signature(("_PyObject_GetDictPtr", ctypes.pythonapi))


def _learn_hooks(name: str) -> type:
    """Not on import, which makes no tensor."""
    if (torch.Tensor, name) not in _POINTERS:
        with (
            torch._C.DisableTorchFunction(),
            torch._C._DisableTorchDispatch(),
            torch.inference_mode(False),
        ):
            sample = torch.zeros((), device=CPU.torch, requires_grad=True)
            _POINTERS[torch.Tensor, name] = _pointer(sample, name, {})
    return torch.Tensor


def reader(addresses: list[int]) -> Callable[[], bytes]:
    """A function that gives the words at these addresses. The caller keeps their objects alive."""
    if not addresses:
        return bytes
    first = min(addresses)
    indices = (np.array(addresses, np.int64) - first) // _WORD
    # The array spans all memory between them, mapped or not, so nothing else may get hold of it.
    start = np.ctypeslib.as_array((ctypes.c_uint64 * 1).from_address(first))
    memory = np.lib.stride_tricks.as_strided(start, (indices.max() + 1,), (_WORD,), writeable=False)
    return lambda: memory[indices].tobytes()
