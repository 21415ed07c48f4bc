"""Tells at a glance that none of many dicts has changed, by the version that CPython gives each.

It is the fourth word of a dict (PEP 509), and every write gives it a new value. Later Pythons
stop keeping it up to date, and there each entry is compared.
"""

from __future__ import annotations

import ctypes
import gc
import sys
import types
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np

_WORD, _POSITION = 8, 3
_VIEWS: tuple[type, ...] = (type({}.items()), type(OrderedDict().items()), types.MappingProxyType)


def _has_versions() -> bool:
    """Whether this Python keeps them, and where they are expected."""
    if sys.implementation.name != "cpython" or sys.version_info >= (3, 13):
        return False
    probe = {0: 0}
    version = ctypes.c_uint64.from_address(id(probe) + _WORD * _POSITION)
    before, probe[0] = version.value, 1
    return object.__basicsize__ == 2 * _WORD and version.value > before


AVAILABLE = _has_versions()


def dict_behind(sized: object) -> dict[Any, Any] | None:
    """The dict whose version covers the length of this container or view, if there is one."""
    found: Any = gc.get_referents(sized)[0] if type(sized) in _VIEWS else sized
    return found if AVAILABLE and issubclass(type(found), dict) else None


def version_reader(dicts: list[dict[Any, Any]]) -> Callable[[], bytes]:
    """A function that gives the versions of these dicts. The caller has to keep them alive."""
    if not dicts:
        return bytes
    addresses = np.unique(np.fromiter(map(id, dicts), np.int64))
    indices = (addresses - addresses[0]) // _WORD + _POSITION
    # The array spans all memory between them, mapped or not, so nothing else may get hold of it.
    start = np.ctypeslib.as_array((ctypes.c_uint64 * 1).from_address(int(addresses[0])))
    memory = np.lib.stride_tricks.as_strided(start, (indices[-1] + 1,), (_WORD,), writeable=False)
    return lambda: memory[indices].tobytes()
