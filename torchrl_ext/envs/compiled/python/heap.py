"""Turns real objects into the values that stand for them, and constant values back."""

from __future__ import annotations

import argparse
import collections
import datetime
import enum
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.python.context import now, reason, refuse
from torchrl_ext.envs.compiled.python.objects import Array, Buffer, Dict, Instance, List, Method
from torchrl_ext.envs.compiled.python.values import (
    MISSING,
    NUMBERS,
    Number,
    Opaque,
    like,
    storage,
)

MAX_TABLE = 1 << 25  # Elements of a constant array.
HEAP_TYPE = 1 << 9  # CPython's flag, which built-in classes lack.
MIXINS = ("typing", "abc", "collections.abc")  # Modules whose classes hold no data.
LISTS = (list, collections.deque, set)
DICTS = (dict, collections.OrderedDict, collections.defaultdict)
# Their code is not read. What an env may use of them has a rule.
LIBRARIES = frozenset(
    {"numpy", "pandas", "scipy", "sklearn", "networkx", "shapely", "numba", "sympy"}
    | {"torch", "jax", "tensorflow", "matplotlib", "pygame", "cv2", "PIL"}
    | sys.stdlib_module_names
)
IMMUTABLE = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, frozenset, enum.Enum),
    *(np.generic, np.dtype, np.iinfo, np.finfo, type, types.UnionType),
    *(datetime.date, datetime.time, datetime.timedelta),
)


class Varies(Exception):
    """A value is not the same constant in all envs."""


def is_library(definition: Any) -> bool:
    return str(getattr(definition, "__module__", "")).partition(".")[0] in LIBRARIES


def _is_plain_class(kind: type) -> bool:
    """Whether all that its objects hold lies in their attributes, and its code can be read."""
    if kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    own = [cls for cls in kind.__mro__[:-1] if cls.__module__ not in MIXINS]
    return bool(own) and all(cls.__flags__ & HEAP_TYPE and not is_library(cls) for cls in own)


is_plain_class: Callable[[type], bool] = functools.lru_cache(1024)(_is_plain_class)


def is_numeric(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.type in NUMBERS and value.dtype.isnative


def is_pandas(value: Any) -> bool:
    return type(value).__module__.partition(".")[0] == "pandas"


def own_value(owner: Any, key: Any) -> Any:
    """The item of a dict, or the attribute that an object itself holds."""
    if isinstance(owner, dict):
        return owner.get(key, MISSING)
    slot = getattr(type(owner), key, None)
    if isinstance(slot, types.MemberDescriptorType):
        try:
            return slot.__get__(owner)
        except AttributeError:
            return MISSING
    return vars(owner).get(key, MISSING) if type(owner).__dictoffset__ else MISSING


def own_names(owner: Any) -> list[Any]:
    if isinstance(owner, dict):
        return list(owner)
    members = (pair for cls in type(owner).__mro__ for pair in vars(cls).items())
    slots = [name for name, x in members if isinstance(x, types.MemberDescriptorType)]
    names = [*(vars(owner) if type(owner).__dictoffset__ else ()), *slots]
    return [name for name in names if name != "__dict__"]


def memory_of(array: np.ndarray) -> np.ndarray | None:
    """The array whose memory it views, if that is one block of the same dtype."""
    base = array
    while isinstance(base.base, np.ndarray):
        base = base.base
    is_block = base.flags.c_contiguous or base.flags.f_contiguous
    return base if is_block and base.dtype == array.dtype else None


def lift(real: Any, holder: Any = None, key: Any = None) -> Any:
    """The value for an object that outlasts a step. A generator's holder gets a sampler."""
    kind = type(real)
    if kind in NUMBERS or real is None or kind is str:
        return real
    context = now()
    if (sampler := context.world.sampler_for(real, holder, key)) is not None:
        if holder is None:  # The real env could not be given the same draws.
            text = "A generator lies in a tuple, a default or a partial. Keep it in an attribute."
            return Opaque(reason(text))
        real, kind = sampler, type(sampler)
    if id(real) not in context.heap:
        context.heap[id(real)] = real, _wrap(real, kind)
    return context.heap[id(real)][1]


def lift_shared(real: Any, holder: Any, key: Any) -> Any:
    """As `lift`, for a global or another value that the program around the env could change."""
    now().world.note_read(holder, key, real)
    return lift(real, holder, key)


def _wrap(real: Any, kind: type) -> Any:
    if isinstance(real, tuple):
        return like(real, map(lift, real))
    if kind in LISTS:
        items = [lift(item, real, i) for i, item in enumerate(real)]
        return List(items, kind, real, getattr(real, "maxlen", None))
    if kind in DICTS:
        found = Dict(kind, real, functools.partial(_fetch, real))
        found.default = lift(getattr(real, "default_factory", None))
        return found
    if is_numeric(real):
        return _wrap_array(real)
    if kind is types.MethodType and not is_library(real.__func__):
        return Method(real.__func__, lift(real.__self__))
    if not isinstance(real, IMMUTABLE) and is_plain_class(kind):
        return Instance(kind, real, functools.partial(_fetch, real))
    return real


def _fetch(owner: Any, key: Any) -> Any:
    value = own_value(owner, key)
    return lift(value, owner, key) if now().world.owns(owner) else lift_shared(value, owner, key)


def _wrap_array(real: np.ndarray) -> Array:
    if real.size > MAX_TABLE:
        refuse(f"An array has {real.size:,} elements, of at most {MAX_TABLE:,}.")
    base = memory_of(real)
    if base is None or not real.size or any(step % real.itemsize for step in real.strides):
        array = Array.constant(real)
        array.buffer.frozen = reason("This array views other memory. Make it with .copy().")
        array.real = real
        return array
    heap, flat = now().heap, base.ravel("K")
    if -id(base) not in heap:
        node = build.constant(flat, storage(base.dtype))
        heap[-id(base)] = np.arange(base.size), Buffer(node, base.dtype, base)
    every, buffer = heap[-id(base)]
    start = (real.ctypes.data - base.ctypes.data) // real.itemsize
    strides = [step // real.itemsize * every.itemsize for step in real.strides]
    positions = np.ndarray(real.shape, np.int64, every.data, start * every.itemsize, strides)
    positions.flags.writeable = real.flags.writeable
    return Array(buffer, positions, real=real)


def fresh(real: Any) -> Any:
    """The value for an object that has just been made."""
    kind = type(real)
    if isinstance(real, tuple):
        return like(real, map(fresh, real))
    if kind in LISTS:
        return List(map(fresh, real), kind, None, getattr(real, "maxlen", None))
    if kind in (dict, collections.OrderedDict):
        found = Dict(kind)
        found.cells = {key: fresh(value) for key, value in real.items()}
        return found
    return Array.constant(real) if is_numeric(real) else real


def real_of(value: Any) -> Any:
    """A real copy of a constant value, for a function that changes nothing.

    Raises:
        Varies: It is not constant.
    """
    if isinstance(value, IMMUTABLE) or is_pandas(value):
        return value
    if isinstance(value, tuple):
        return like(value, map(real_of, value))
    if isinstance(value, slice):
        return slice(*map(real_of, (value.start, value.stop, value.step)))
    if isinstance(value, Array):
        node = value.read()
        if not node.is_constant:
            raise Varies
        array = np.empty_like(value.positions, value.dtype)
        array[...] = node.detail.reshape(value.shape)
        return array
    if isinstance(value, List):
        if isinstance(value.length, Number) or value.forgotten != 0:
            raise Varies
        items = map(real_of, value.items)
        return value.type(items) if value.maxlen is None else value.type(items, value.maxlen)
    if isinstance(value, np.ndarray):
        return value.view()
    raise Varies


def known(value: Any) -> Any:
    """The value, unless it is one that was not computed."""
    if isinstance(value, Opaque):
        refuse(value.reason)
    return value


def skipped(result: Opaque) -> Opaque:
    """For an operation that is not computed. It might raise, so no `except` may be waiting."""
    return refuse(result.reason) if now().handlers else result
