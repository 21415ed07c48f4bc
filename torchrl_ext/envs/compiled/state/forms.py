"""The forms that a piece of state can take. A layout is a tree of them, which grows as needed.

Each form can be loaded and stored, as nodes of a graph, and read and written, as a real value.
"""

from __future__ import annotations

import re
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.errors import Reason
from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, reason, refuse
from torchrl_ext.envs.compiled.python.heap import (
    DICTS,
    IMMUTABLE,
    LISTS,
    is_numeric,
    is_plain_class,
    lift,
    memory_of,
)
from torchrl_ext.envs.compiled.python.objects import Array
from torchrl_ext.envs.compiled.python.values import Number, node_of
from torchrl_ext.envs.compiled.rules.casts import limits
from torchrl_ext.envs.compiled.state.differences import are_equal
from torchrl_ext.envs.compiled.state.rows import MAX_STORED, Loader, Misfit, Row, Storer

Columns = Iterator[tuple[str, int, np.dtype | None]]  # Each with its name, size and dtype.
MakeSlot = Callable[[str], Any]  # For a path.


def readable(path: str) -> str:
    """Without the names of forms, and without the wrappers."""
    return re.sub(r"<[^<>]*>|(?<=self)(\.env)+(?=\.)", "", path)


class Form:
    """The base of all forms.

    Attributes:
        path: Names it, and its columns.
        frozen: Why what it holds may not be changed.
    """

    frozen: Reason | None = None

    def __init__(self, path: str) -> None:
        self.path = path

    def inner(self) -> list[Any]:
        """The slots inside it."""
        return []

    def columns(self) -> Columns:
        for slot in self.inner():
            yield from slot.columns()

    def load(self, loader: Loader) -> Any:
        raise NotImplementedError

    def store(self, value: Any, condition: Node, storer: Storer) -> None:
        """Grow as far as needed to hold the value."""

    def read(self, row: Row) -> Any:
        raise NotImplementedError

    def accepts(self, real: Any, row: Row) -> bool:
        raise NotImplementedError

    def write(self, real: Any, row: Row) -> None:
        """Raises `Misfit` if the row cannot hold the value."""

    def freeze(self, why: Reason | None, storer: Storer) -> None:
        if why is not None and self.frozen is None:
            storer.grow()
            self.frozen = why

    def may_copy(self, real: Any, row: Row) -> bool:
        """Whether a copy does as well as the object, as nothing else refers to it or changes it."""
        memory = memory_of(real) if is_numeric(real) else real
        lasts = id(memory) in row.world.owned or id(memory) in row.world.shared
        return self.frozen is not None or not (lasts or id(real) in row.objects)


class Fixed(Form):
    """A constant such as None or a text, or an object that was there from the start."""

    def __init__(self, path: str, real: Any) -> None:
        super().__init__(path)
        self.real = real

    def load(self, loader: Loader) -> Any:
        return lift(self.real)

    def read(self, row: Row) -> Any:
        return self.real

    def accepts(self, real: Any, row: Row) -> bool:
        return is_same(self.real, row.world.stand_ins.of(real) or real)


def is_same(fixed: Any, real: Any) -> bool:
    if fixed is real or type(fixed) is not type(real):
        return fixed is real
    if is_numeric(fixed):
        return fixed.__array_interface__ == real.__array_interface__
    if isinstance(fixed, types.MethodType):
        return fixed == real
    kind = type(fixed)
    has_identity = kind in (*LISTS, *DICTS) or (
        is_plain_class(kind) and not isinstance(fixed, IMMUTABLE)
    )
    return not has_identity and are_equal(fixed, real)


class Reference(Form):
    """The very object that an earlier form holds."""

    def __init__(self, path: str, target: str) -> None:
        super().__init__(path)
        self.target = target

    def load(self, loader: Loader) -> Any:
        return loader.objects[self.target]

    def read(self, row: Row) -> Any:
        return row.objects[self.target]

    def accepts(self, real: Any, row: Row) -> bool:
        return row.objects.get(id(real), (None,))[0] == self.target


class Numbers(Form):
    """The base of those with numbers. They get columns once they have been seen to vary."""

    def __init__(self, path: str, column: str, dtype: np.dtype, size: int) -> None:
        super().__init__(path)
        self.column, self.dtype, self.size = column, dtype, size
        self.varies, self.constant = False, np.zeros(0)
        self.limits = limits(dtype) if dtype.kind in "iu" else None

    def columns(self) -> Columns:
        if self.varies:
            yield self.column, self.size, self.dtype

    def load_node(self, loader: Loader) -> Node:
        if self.varies:
            return loader.node(self.column, self.limits)
        return build.constant(self.constant, self.constant.dtype)

    def store_node(self, node: Node, condition: Node, storer: Storer, is_new: bool) -> None:
        if is_new and node.is_constant:
            self.constant = node.detail
        is_known = node.is_constant and node.detail.tobytes() == self.constant.tobytes()
        if not self.varies and (storer.varies or not is_known):
            storer.grow()
            self.varies = True
        storer.add(self.column, condition, node)

    def values(self, row: Row) -> np.ndarray:
        return row[self.column] if self.varies else self.constant

    def write_values(self, values: np.ndarray, row: Row) -> None:
        if self.varies:
            row[self.column][:] = values
        elif values.tobytes() != self.constant.tobytes() and not np.allclose(
            values, self.constant, 1e-6 * (self.dtype.kind == "f"), 0, True
        ):
            raise Misfit(f"{readable(self.path)} has changed, which was not foreseen")


class Scalar(Numbers):
    def __init__(self, path: str, slot: str, kind: type) -> None:
        dtype = np.dtype(kind)
        # A Python float and a float64 share a column, so that both are computed with only once.
        super().__init__(path, f"{slot}<{'int' if kind is int else dtype}>", dtype, 1)
        self.kind, self._is_new = kind, True
        if kind is int:
            self.limits = -MAX_STORED, MAX_STORED

    def load(self, loader: Loader) -> Any:
        node = self.load_node(loader)
        return self.kind(node.detail[0]) if node.is_constant else Number(node, self.kind)

    def store(self, value: Any, condition: Node, storer: Storer) -> None:
        node = node_of(value)
        self.store_node(node, condition, storer, self._is_new)
        self._is_new = False
        if self.kind is int and self.varies and not storer.is_start:
            too_large = build.both(condition, build.outside(node, -MAX_STORED, MAX_STORED))
            flow.escape_if(too_large, f"{readable(self.path)} is beyond 2**53")

    def read(self, row: Row) -> Any:
        return self.kind(self.values(row)[0])

    def accepts(self, real: Any, row: Row) -> bool:
        if type(real) is int and self.varies and abs(real) > MAX_STORED:
            raise Misfit(f"{readable(self.path)} is an int beyond 2**53")
        return type(real) is self.kind

    def write(self, real: Any, row: Row) -> None:
        self.write_values(np.array([real]), row)


class ArrayForm(Numbers):
    def __init__(self, path: str, dtype: np.dtype, shape: tuple[int, ...]) -> None:
        super().__init__(path, path, dtype, int(np.prod(shape)))
        self.shape, self._is_new, self._is_strided = shape, True, False

    def load(self, loader: Loader) -> Any:
        loader.objects[self.path] = array = Array.of(self.load_node(loader), self.dtype, self.shape)
        array.buffer.frozen, array.buffer.has_any_order = self.frozen, self._is_strided
        return array

    def store(self, value: Array, condition: Node, storer: Storer) -> None:
        self.store_node(value.read(), condition, storer, self._is_new)
        self._is_new, buffer = False, value.buffer
        is_strided = buffer.has_any_order or not value.positions.flags.c_contiguous
        if is_strided and len(self.shape) > 1 and not self._is_strided:
            storer.grow()
            self._is_strided = True
        self.freeze(buffer.frozen, storer)
        shares = reason(
            f"This changes {readable(self.path)} in place, which shares its memory with another "
            "array from an earlier step. Store a .copy() there."
        )
        if buffer.real is not None or not value.positions.flags.writeable:
            self.freeze(shares, storer)
        for other_condition, form, other in storer.views[id(buffer)]:
            if _overlap(value, other) and flow.possible(build.both(condition, other_condition)):
                self.freeze(shares, storer)
                form.freeze(shares, storer)
        storer.views[id(buffer)].append((condition, self, value))

    def read(self, row: Row) -> Any:
        row.objects[self.path] = array = np.empty(self.shape, self.dtype)
        array.ravel()[:] = self.values(row)
        return array

    def accepts(self, real: Any, row: Row) -> bool:
        is_alike = is_numeric(real) and (real.dtype, real.shape) == (self.dtype, self.shape)
        return is_alike and self.may_copy(real, row)

    def write(self, real: Any, row: Row) -> None:
        row.objects.setdefault(id(real), (self.path, real))
        self.write_values(real.ravel(), row)


def _overlap(a: Array, b: Array) -> bool:
    is_fixed = a.offset is None and b.offset is None
    return not is_fixed or bool(np.isin(a.positions, b.positions).any())


def real_view(array: Array) -> np.ndarray | None:
    """The real array for a view of one that was there from the start, unless its place varies."""
    base, positions = array.buffer.real, array.positions
    if array.real is not None:
        return array.real
    if base is None or not array.size:
        return None
    if array.offset is None or array.offset.is_constant:
        start = positions.flat[0] + (0 if array.offset is None else array.offset.detail[0])
        strides = [step // positions.itemsize * base.itemsize for step in positions.strides]
        flat = base.ravel("K")[start:]
        view = np.ndarray(
            array.shape, base.dtype, base.ravel("K"), flat.ctypes.data - base.ctypes.data, strides
        )
        view.flags.writeable = base.flags.writeable and positions.flags.writeable
        return view
    if now().world.is_state(base):
        refuse("A view of an array that changes is kept for a later step. Store a .copy().")
    return None


def exclusive(node: Node, values: Any) -> list[Node]:
    """Whether the node has each of the values. It is known to have one."""
    tests, rest = [], TRUE
    for value in list(values)[:-1]:
        is_it = build.apply("equal", node, build.constant(value))
        tests.append(build.both(rest, is_it))
        rest = build.both(rest, build.negate(is_it))
    return [*tests, rest]
