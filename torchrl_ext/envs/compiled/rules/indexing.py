"""Reads and writes parts of arrays, at places that may vary."""

from __future__ import annotations

import operator
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.build import apply, constant
from torchrl_ext.envs.compiled.graph.nodes import BOOL, FALSE, INT, TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import refuse
from torchrl_ext.envs.compiled.python.dispatch import call, method, rule
from torchrl_ext.envs.compiled.python.heap import Varies, fresh, known, real_of
from torchrl_ext.envs.compiled.python.objects import Array
from torchrl_ext.envs.compiled.python.values import (
    MAX_INTEGER,
    Number,
    Opaque,
    Union,
    alternatives,
    is_number,
    node_of,
    number,
    number_type,
)
from torchrl_ext.envs.compiled.rules import casts, ufuncs
from torchrl_ext.envs.compiled.rules.constants import first_opaque
from torchrl_ext.envs.compiled.rules.tables import checked_index, pick

SHORT_AXIS, LONGEST_COMPARED = 16, 256
OVERLAP = "This assigns overlapping parts of an array, without a .copy()"
ONE_BY_ONE = 32  # So many places that may repeat are written in turn.


@dataclass(eq=False)
class Window:
    """A slice whose start varies."""

    start: Node
    count: int
    step: int


class Distinct(Array):
    """Indices from a mask, of which no two rows are equal."""


def window(part: slice, length: Any, label: Any = None) -> Any:
    """A slice with constant ends, or `Window`s, one for each count of elements that it may have."""
    ends = [
        x if x is None else call(operator.index, known(x))
        for x in (part.start, part.stop, part.step)
    ]
    if not any(isinstance(end, Number) for end in (*ends, length)):
        return slice(*ends)
    step = 1 if ends[2] is None else ends[2]
    if isinstance(step, Number) or step < 1:
        refuse("The ends of this slice vary, so its step has to be a positive constant.")
    size = node_of(length)

    def end(value: Any, default: Node) -> Node:
        if value is None:
            return default
        node = node_of(value)
        node = build.select(apply("less", node, constant(0)), apply("add", node, size), node)
        return apply("minimum", apply("maximum", node, constant(0)), size)

    start, stop = end(ends[0], constant(0)), end(ends[1], size)
    span = apply("maximum", apply("subtract", stop, start), constant(0))
    count = number(
        apply("floor_divide", apply("add", span, constant(step - 1)), constant(step)), int
    )
    usual = None if None in ends[:2] else difference(node_of(ends[1]), node_of(ends[0]))
    if isinstance(count, Number) and usual is None and size.high <= SHORT_AXIS:
        count = flow.as_constants(count)
    elif isinstance(count, Number):
        likely = [] if usual is None else [min(len(range(0, usual, step)), size.high)]
        count = flow.as_seen(count, label, likely)
    return flow.each(lambda n: Window(start, n, step), count)


def difference(a: Node, b: Node) -> int | None:
    """a - b, if that is the same for all envs but those with a fault."""
    terms: Counter[Node | None] = Counter()

    def add(node: Node, factor: int) -> None:
        is_check = node.op in ("minimum", "maximum") and abs(node.args[1].low) == MAX_INTEGER
        if node.is_constant:
            terms[None] += factor * int(node.detail[0])
        elif node.op in ("add", "subtract"):
            add(node.args[0], factor)
            add(node.args[1], factor if node.op == "add" else -factor)
        elif is_check:
            add(node.args[0], factor)
        else:
            terms[node] += factor

    add(a, 1)
    add(b, -1)
    return None if any(n for node, n in terms.items() if node is not None) else terms[None]


@rule(np.nonzero)
@method(np.ndarray, "nonzero")
def nonzero(a: Any) -> Any:
    def one(array: Any) -> Any:
        casts.probe(np.nonzero, array)
        flags = build.cast(array.read(), BOOL)
        if flags.is_constant:
            return fresh(flags.detail.reshape(array.shape).nonzero())
        order = build.argsort(build.cast(apply("logical_not", flags), INT), flags.size)
        count = number(build.reduce("add", build.cast(flags, INT), flags.size), int)
        axes = [build.take(constant(axis), order) for axis in np.indices(array.shape)]

        def first(n: int) -> tuple[Array, ...]:
            return tuple(Array.of(build.take(x, constant(np.arange(n))), INT, (n,)) for x in axes)

        counts = alternatives(flow.as_constants(count))
        return Union([(condition, first(n)) for condition, n in counts])

    return ufuncs.with_operands(one, a)


def _simplified(part: Any) -> Any:
    """With one alternative for all integers, and arrays for sequences."""
    options = [each for _, each in alternatives(casts.by_value(part))]
    if all(is_number(each) and np.dtype(number_type(each)).kind in "iu" for each in options):
        return call(operator.index, part)
    return flow.each(
        lambda x: _index_array(x) if casts.is_sequence(x) else known(x), casts.by_value(part)
    )


def _index_array(items: Any) -> Any:
    def one(array: Any) -> Any:
        return known(array) if known(array).size else Array.constant(np.zeros(array.shape, int))

    return flow.each(one, casts.as_array(items))


def _axes(part: Any) -> int:
    is_mask = isinstance(part, Array) and part.dtype == BOOL
    return len(part.shape) if is_mask else int(part is not None and part is not ...)


def _with_parts(shape: tuple[int, ...], key: Any, then: Callable[[list[Any]], Any]) -> Any:
    """Calls it with one part for each axis, and with each None. No part has alternatives."""

    def expand(*parts: Any) -> Any:
        if any(is_number(x) and number_type(x) is not int for x in parts):
            flow.escape("An array is indexed by a float or a bool")
        spare = len(shape) - sum(map(_axes, parts))
        if spare < 0 or sum(part is ... for part in parts) > 1:
            flow.throw(IndexError, "too many indices")
        return resolve([], list(parts), 0, spare)

    def resolve(done: list[Any], rest: list[Any], axis: int, spare: int) -> Any:
        if not rest:
            return then(done)
        part, after = rest[0], axis + (spare if rest[0] is ... else _axes(rest[0]))

        def go_on(*parts: Any) -> Any:
            return resolve([*done, *parts], rest[1:], after, spare)

        if isinstance(part, slice):
            return flow.each(go_on, window(part, shape[axis], axis))
        if isinstance(part, Array) and part.dtype == BOOL:
            if part.shape != shape[axis:after] or not part.shape:
                flow.throw(IndexError, "a mask has the wrong shape")
            return flow.each(
                lambda xs: go_on(*(Distinct(x.buffer, x.positions) for x in xs)), nonzero(part)
            )
        return go_on(*[slice(None)] * spare, ...) if part is ... else go_on(part)

    def with_key(one: Any) -> Any:
        return flow.each(expand, *map(_simplified, one if isinstance(one, tuple) else (one,)))

    return flow.each(with_key, key if isinstance(key, tuple) else _simplified_key(key))


def _simplified_key(key: Any) -> Any:
    has_tuples = any(isinstance(each, tuple) for _, each in alternatives(key))
    return key if has_tuples else (key,)


class _Found(NamedTuple):
    """What NumPy gives for the positions, and what is added to those."""

    positions: Any
    offset: Node | None
    is_view: bool
    may_repeat: bool


def _locate(positions: np.ndarray, offset: Node | None, parts: list[Any]) -> _Found:
    key: list[Any] = []
    varying, axis = [], 0
    for part in parts:
        shift = None
        if isinstance(part, Number):
            shift, part = checked_index(part.node, constant(positions.shape[axis])), 0
        elif isinstance(part, Window):
            shift, part = part.start, slice(0, part.count * part.step, part.step)
        elif isinstance(part, Array) and not part.read().is_constant:
            varying.append((len(key), axis, part))
            part = np.zeros(part.shape, part.dtype)
        elif isinstance(part, Array):
            part = real_of(part)
        elif not isinstance(part, int | slice | type(...) | None):
            flow.throw(IndexError, "only integers, slices and arrays are indices")
        if shift is not None:
            offset = _shifted(offset, shift, positions, axis)
        key.append(part)
        axis += part is not None and part is not ...
    found = flow.really(operator.getitem, positions, tuple(key))
    for at, axis, index in varying:
        numbers = checked_index(index.read(), constant(positions.shape[axis]))
        shape = [*positions.shape[:axis], index.size, *positions.shape[axis + 1 :]]
        which = np.broadcast_to(
            np.arange(index.size).reshape(-1, *[1] * (len(shape) - axis - 1)), shape
        )
        own = (*key[:at], np.arange(index.size).reshape(index.shape), *key[at + 1 :])
        offset = _shifted(offset, build.take(numbers, constant(which[own])), positions, axis)
    arrays = [part for part in parts if isinstance(part, Array)]
    may_repeat = not all(isinstance(part, Distinct) for part in arrays)
    return _Found(found, offset, not arrays and isinstance(found, np.ndarray), may_repeat)


def _shifted(offset: Node | None, index: Node, positions: np.ndarray, axis: int) -> Node:
    shift = apply("multiply", index, constant(positions.strides[axis] // positions.itemsize))
    return shift if offset is None else apply("add", offset, shift)


def _places(found: _Found) -> Node:
    places = constant(found.positions)
    return places if found.offset is None else apply("add", places, found.offset)


@method(np.ndarray, "__getitem__")
def get_item(array: Any, key: Any) -> Any:
    if (opaque := first_opaque([key])) is not None:
        return opaque
    if not isinstance(array, Array):
        return _of_text_array(array, key)

    def read(parts: list[Any]) -> Any:
        found = _locate(array.positions, array.offset, parts)
        if found.is_view:
            return Array(array.buffer, found.positions, found.offset)
        node = build.take(flow.narrow_node(array.buffer.node), _places(found))
        if isinstance(found.positions, np.ndarray):
            return Array.of(node, array.dtype, found.positions.shape, found.positions)
        return number(node, array.dtype.type)

    return _with_parts(array.shape, key, read)


def _of_text_array(array: np.ndarray, key: Any) -> Any:
    """An array of text or of objects, which is constant."""
    try:
        return fresh(flow.really(operator.getitem, array, real_of(key)))
    except Varies:
        pass

    def one(position: Any) -> Any:
        if is_number(position):
            return pick(node_of(position), list(map(fresh, array.flat)))
        if position.shape != array.shape[1:] or isinstance(key, tuple):
            refuse("Only one item or one row of an array of text can be looked up. Use numbers.")
        return pick(
            checked_index(node_of(call(operator.index, key)), constant(len(array))), list(array)
        )

    return flow.each(one, get_item(Array.constant(np.arange(array.size).reshape(array.shape)), key))


@method(np.ndarray, "__setitem__")
def set_item(array: Any, key: Any, value: Any) -> None:
    if not isinstance(array, Array):
        refuse("This writes into an array of text or of objects. Use an array of integer codes.")
    views = [(c, x) for c, x in alternatives(value) if getattr(x, "buffer", None) is array.buffer]
    value = _storable(value, array.dtype)
    is_mask = isinstance(key, Array) and key.dtype == BOOL and key.shape == array.shape
    if is_mask and is_number(value):
        return array.write(build.select(key.read(), node_of(value), array.read()))

    def write(parts: list[Any], values: Any) -> None:
        found = _locate(array.positions, array.offset, parts)
        shape, own = np.shape(found.positions), casts.shape_of(values)
        if own and not isinstance(found.positions, np.ndarray):
            casts.probe(partial(operator.setitem, np.zeros(1), 0), values)
        while len(own) > len(shape) and own[0] == 1:
            own = own[1:]
        flow.really(np.broadcast_to, np.empty(own, bool), shape)
        node, places = casts.broadcast(casts.elements(values), own, shape), _places(found)
        for condition, view in views:
            flow.escape_if(build.both(condition, _overtakes(found, view)), OVERLAP)
        if found.may_repeat and places.size > 1:
            return _write_in_turn(array, build.spread(node, places.size), places)
        array.write(node, places)

    _with_parts(array.shape, key, lambda parts: flow.each(partial(write, parts), value))


def _overtakes(target: _Found, source: Array) -> Node:
    """Whether an element may be overwritten before it is read.

    NumPy copies overlapping memory first, but not for one axis whose strides have one sign.
    """
    count = source.size
    if np.shape(target.positions) != (count,) or count < 2:
        return FALSE
    own, other = target.positions.strides[0], source.positions.strides[-1]
    if target.is_view and (own == other or own * other < 0):
        return FALSE
    if count > LONGEST_COMPARED:
        return TRUE
    pairs = map(constant, np.nonzero(~np.eye(count, dtype=bool)))
    places = map(build.take, (_places(target), source.places()), pairs)
    return build.anywhere(apply("equal", *places))


def _storable(value: Any, dtype: np.dtype) -> Any:
    def one(each: Any) -> Any:
        if is_number(each):
            return number(casts.converted(each, dtype), dtype.type)
        return flow.each(known, casts.as_array(known(each), dtype))

    return casts.by_value(flow.each(one, casts.by_value(value)))


def _write_in_turn(array: Array, values: Node, places: Node) -> None:
    """Of places that repeat, the last one wins."""
    if places.is_constant:
        last = places.size - 1 - np.unique(places.detail[::-1], return_index=True)[1]
        return array.write(build.take(values, constant(last)), constant(places.detail[last]))
    if places.size <= ONE_BY_ONE:
        for i in map(constant, range(places.size)):
            array.write(build.take(values, i), build.take(places, i))
        return
    rising, steps = build.take(places, build.argsort(places, places.size)), np.arange(places.size)
    neighbours = (build.take(rising, constant(part)) for part in (steps[1:], steps[:-1]))
    flow.escape_if(build.anywhere(apply("equal", *neighbours)), "An index repeats in an assignment")
    array.write(values, places)


@method(np.ndarray, "__len__")
def _length(array: Any) -> int:
    return array.shape[0] if array.shape else flow.throw(TypeError, "a 0-d array has no length")


@method(np.ndarray, "__contains__")
def _contains(array: Any, item: Any) -> Any:
    found = call(np.any, call(operator.eq, array, item))
    return found if isinstance(found, Opaque) else call(bool, found)
