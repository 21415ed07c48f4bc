"""Casts between numbers, and arrays from nested sequences, with NumPy's dtypes and overflow."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import DOUBLE, FALSE, HIGHEST, INT, TRUE, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import METHODS, Symbolic, find
from torchrl_ext.envs.compiled.python.heap import (
    Varies,
    fresh,
    is_numeric,
    is_pandas,
    real_of,
    skipped,
)
from torchrl_ext.envs.compiled.python.loops import with_items
from torchrl_ext.envs.compiled.python.objects import Array, List, Mutable, Range
from torchrl_ext.envs.compiled.python.values import (
    MAX_INTEGER,
    NUMBERS,
    Number,
    Opaque,
    Union,
    alternatives,
    is_number,
    node_of,
    number,
    number_type,
    storage,
    union,
)
from torchrl_ext.envs.compiled.rules.constants import first_opaque
from torchrl_ext.envs.compiled.rules.logs import unread


def checked_dtype(dtype: Any) -> np.dtype:
    dtype = flow.really(np.dtype, dtype)
    if dtype.type not in NUMBERS:
        refuse(f"There is no rule for values of dtype {dtype} that vary. Use float32 or integers.")
    return dtype


def dtype_of(value: Any) -> np.dtype:
    return value.dtype if isinstance(value, Array) else np.dtype(number_type(value))


def is_whole(value: Any) -> bool:
    return is_number(value) and dtype_of(value).kind in "iu"


def elements(value: Any) -> Node:
    return value.read() if isinstance(value, Array) else node_of(value)


def limits(dtype: np.dtype) -> tuple[int, int]:
    """A uint64 is held in an int64, so only the lower half of its range is computed."""
    return int(np.iinfo(dtype).min), min(int(np.iinfo(dtype).max), HIGHEST)


def wrapped(node: Node, dtype: np.dtype) -> Node:
    """Integers as they are after they have overflowed in this dtype."""
    if dtype.kind not in "iu":
        return node
    low, high = limits(dtype)
    if low <= node.low and node.high <= high:
        return node
    if dtype == np.uint64:
        flow.escape_if(build.outside(node, 0, HIGHEST), "A uint64 is beyond 2**63")
        return node
    shifted = build.apply("subtract", node, build.constant(low))
    kept = build.apply("bitwise_and", shifted, build.constant(high - low))
    return build.apply("add", kept, build.constant(low))


def python_int(node: Node) -> Any:
    flow.escape_if(build.outside(node, -MAX_INTEGER, MAX_INTEGER), "An int is beyond 2**62")
    return number(build.clamp(node, -MAX_INTEGER, MAX_INTEGER), int)


def not_between(node: Node, low: float, high: float) -> Node:
    """Whether any of these floats is NaN, or not strictly between the bounds."""
    above = build.apply("less", build.constant(low, node.dtype), node)
    below = build.apply("less", node, build.constant(high, node.dtype))
    return build.anywhere(build.apply("logical_not", build.apply("logical_and", above, below)))


def cast(node: Node, dtype: np.dtype) -> Node:
    """As `astype` does it."""
    if dtype.kind not in "iu" or node.dtype.kind != "f":
        return wrapped(build.cast(node, storage(dtype)), dtype)
    low, high = limits(dtype)
    low, high = max(low, -MAX_INTEGER), min(high, MAX_INTEGER)
    flow.escape_if(not_between(node, low - 1, high + 1), f"A float does not fit into {dtype}")
    return build.clamp(build.cast(node, INT), low, high)


def converted(value: Any, dtype: np.dtype) -> Node:
    """As NumPy stores a number or an array into an array of this dtype."""
    node = elements(value)
    if not isinstance(value, Array) and dtype.kind in "iu" and node.dtype == INT:
        too_large = build.outside(node, *limits(dtype))
        if number_type(value) is int:
            flow.throw_if(too_large, OverflowError, f"an int is out of bounds for {dtype}")
        else:
            flow.escape_if(too_large, f"A number does not fit into {dtype}")
        return build.clamp(node, *limits(dtype))
    if number_type(value) is int and dtype.kind == "f":
        node = build.cast(node, DOUBLE)
    return cast(node, dtype)


def example(value: Any) -> Any:
    """A real value of the same types and shapes. NumPy tells from it what a result's are."""
    if isinstance(value, Number):
        return value.type(1)
    if isinstance(value, Array):
        return np.ones_like(value.positions, value.dtype)
    return value


def probe(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with np.errstate(all="ignore"):
        return flow.really(function, *map(example, args), **kwargs)


def shaped(node: Node, model: Any) -> Any:
    """A new number or array of the model's type."""
    dtype = checked_dtype(model.dtype)
    if isinstance(model, np.ndarray):
        return Array.of(node, dtype, model.shape, model)
    return number(node, type(model))


def broadcast(node: Node, own: tuple[int, ...], shape: tuple[int, ...]) -> Node:
    if node.size == 1 or own == shape:
        return node
    positions = flow.really(np.broadcast_to, np.arange(node.size).reshape(own), shape)
    return build.take(node, build.constant(positions))


def shape_of(value: Any) -> tuple[int, ...]:
    return value.shape if isinstance(value, Array) else ()


def by_value(value: Any) -> Any:
    """For what only reads it: with fewer alternatives, or with nodes that they share."""
    if isinstance(value, enum.Enum) and isinstance(value, int | float):
        return value.value
    if not isinstance(value, Union):
        return value
    if any(isinstance(x, enum.Enum) and isinstance(x, int) for _, x in value.alternatives):
        return by_value(union((c, by_value(x)) for c, x in value.alternatives))
    groups: dict[Any, list[tuple[Node, Any]]] = {}
    for condition, each in value.alternatives:
        if isinstance(each, Array):
            key: Any = each.dtype, each.shape
        else:
            key = storage(number_type(each)) if is_number(each) else id(each)
        groups.setdefault(key, []).append((condition, each))
    options = [option for group in groups.values() for option in _shared(group)]
    return options[0][1] if len(options) == 1 else Union(options)


def _shared(group: list[tuple[Node, Any]]) -> list[tuple[Node, Any]]:
    if len(group) == 1:
        return group
    node, first = build.chosen([(c, elements(x)) for c, x in group]), group[0][1]
    if isinstance(first, Array):
        either = build.any_of(c for c, _ in group)
        return [(either, Array.of(node, first.dtype, first.shape, first.positions))]
    return [(condition, number(node, number_type(each))) for condition, each in group]


def pure(function: Callable[..., Any]) -> Callable[..., Any]:
    """Of a rule that only reads its arguments: it is called for each of their alternatives."""

    @functools.wraps(function)
    def for_all(*args: Any, **kwargs: Any) -> Any:
        def one(*values: Any) -> Any:
            if (opaque := next((x for x in values if isinstance(x, Opaque)), None)) is not None:
                return skipped(opaque)
            return function(
                *values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True))
            )

        return flow.each(one, *map(by_value, (*args, *kwargs.values())))

    return for_all


def is_sequence(value: Any) -> bool:
    is_listed = isinstance(value, List) and value.type is not set
    return is_listed or isinstance(value, tuple | range | Range)


def operand(value: Any) -> Any:
    """A number or an array, for all that NumPy takes as one."""
    return flow.each(lambda x: x if is_number(x) else as_array(x), by_value(value))


def as_array(value: Any, dtype: Any = None) -> Any:
    """As `np.asarray`. Its alternatives may differ in dtype and shape."""
    return flow.each(functools.partial(_as_array, dtype), value)


def _as_array(dtype: Any, value: Any) -> Any:
    if isinstance(value, Array):
        if dtype is None or flow.really(np.dtype, dtype) == value.dtype:
            return value
        dtype = checked_dtype(dtype)
        return Array.of(cast(value.read(), dtype), dtype, value.shape, value.positions)
    if isinstance(value, Symbolic) and (convert := find(METHODS, value, "to_numpy")):
        return as_array(convert(value), dtype)
    if (opaque := first_opaque([value]) or unread(value)) is not None:
        return opaque
    try:
        real = real_of(value)
    except Varies:
        return _nested(value, functools.partial(_assembled, dtype))
    made = flow.really(np.array, real, dtype)
    if is_pandas(real) and is_numeric(made):
        made.flags.writeable = False
    return fresh(made)


def _nested(value: Any, then: Callable[[Any], Any]) -> Any:
    """Calls `then` with nested tuples of numbers and arrays, each of one shape."""
    value = by_value(value)
    if isinstance(value, Union):
        if all(is_number(each) for _, each in value.alternatives):
            return then(value)
        if all(map(is_sequence, (each for _, each in value.alternatives))):
            return with_items(value, lambda items: _all_nested(items, (), then))
        return flow.each(lambda each: _nested(each, then), value)
    if is_sequence(value):
        return with_items(value, lambda items: _all_nested(items, (), then))
    if find(METHODS, value, "to_numpy") or is_pandas(value):
        return _nested(as_array(value), then)
    if isinstance(value, Opaque):
        return value
    if not (is_number(value) or isinstance(value, Array)):
        if value is None or isinstance(value, str):
            flow.escape(f"An array is made of numbers and a {type(value).__name__}")
        kind = (value.type if isinstance(value, Mutable) else type(value)).__name__
        return Opaque(reason(f"There is no rule for a {kind} in an array. Use numbers or a list."))
    return then(value)


def _all_nested(items: tuple[Any, ...], done: tuple[Any, ...], then: Callable[[Any], Any]) -> Any:
    finished = list(done)
    for i, item in enumerate(items):
        simple = _nested(item, lambda each: each)
        if isinstance(simple, Opaque):
            return simple
        if not _has_one_shape(simple):
            rest = items[i + 1 :]
            return flow.each(
                lambda x, rest=rest: _all_nested((x, *rest), (*finished,), then), simple
            )
        finished.append(simple)
    return then(tuple(finished))


def _has_one_shape(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_has_one_shape, value))
    options = [each for _, each in alternatives(value)]
    return all(is_number(x) or isinstance(x, Array) for x in options) and (
        len(set(map(shape_of, options))) == 1
    )


def _leaves(value: Any, found: list[Any]) -> tuple[int, ...]:
    """Lists them in order, and returns the shape."""
    if not isinstance(value, tuple):
        if not _has_one_shape(value):
            refuse("The rows of this array differ in length from env to env. Pad them.")
        found.append(value)
        return shape_of(alternatives(value)[0][1])
    shapes = {_leaves(item, found) for item in value}
    if len(shapes) > 1:
        flow.throw(ValueError, "the sequence has an inhomogeneous shape")
    return len(value), *next(iter(shapes), ())


def _assembled(dtype: Any, nested: Any) -> Any:
    leaves: list[Any] = []
    shape = _leaves(nested, leaves)

    def of(dtype: np.dtype) -> Array:
        def part(leaf: Any) -> Node:
            node = flow.each(lambda x: Number(converted(x, dtype), dtype.type), by_value(leaf))
            return node_of(node)

        return Array.of(build.concat(list(map(part, leaves)), storage(dtype)), dtype, shape)

    if dtype is not None or not leaves:
        return of(checked_dtype(dtype))
    return flow.branch((c, functools.partial(of, found)) for found, c in _promoted(leaves).items())


def _promoted(leaves: list[Any]) -> dict[np.dtype, Node]:
    """Each dtype that an array of these may have, with its condition."""
    found = {np.dtype(bool): TRUE}
    for leaf in leaves:
        following: dict[np.dtype, Node] = {}
        for dtype, condition in found.items():
            results = [(c, np.promote_types(dtype, dtype_of(x))) for c, x in alternatives(leaf)]
            if len({result for _, result in results}) == 1:
                results = [(TRUE, results[0][1])]
            for own, result in results:
                either = build.either(following.get(result, FALSE), build.both(condition, own))
                following[result] = either
        found = following
    return found
