"""Sums, extremes, sorting and matrix multiplications, and the functions written on top of them."""

from __future__ import annotations

import operator
from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import BOOL, INT, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.dispatch import call, method, rule
from torchrl_ext.envs.compiled.python.heap import Varies
from torchrl_ext.envs.compiled.python.objects import Array
from torchrl_ext.envs.compiled.python.values import NUMPY_NUMBERS, Opaque, storage
from torchrl_ext.envs.compiled.rules import casts, ufuncs
from torchrl_ext.envs.compiled.rules.arrays import on_arrays
from torchrl_ext.envs.compiled.rules.constants import on_constants
from torchrl_ext.envs.compiled.rules.written import numpy as written

REDUCTIONS = {
    **{"sum": "add", "prod": "multiply", "min": "minimum", "max": "maximum"},
    **{"any": "logical_or", "all": "logical_and", "argmax": "argmax", "argmin": "argmin"},
}
ON_FLAGS = {"minimum": "logical_and", "maximum": "logical_or"}


def _on_array(function: Any, work: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    def one(array: Array) -> Any:
        try:
            return on_constants(function, array, *args, **kwargs)
        except Varies:
            return work(array, *args, **kwargs)

    real = partial(on_constants, function, a, *args, **kwargs)
    return on_arrays(one, real, casts.by_value(casts.as_array(a)))


def _register(name: str, work: Any, is_method: bool = True) -> None:
    function = getattr(np, name)
    rule(function)(partial(_on_array, function, work))
    if is_method:
        method((np.ndarray, *NUMPY_NUMBERS), name)(partial(_on_array, function, work))


def _rows(array: Array, axis: Any) -> tuple[Node, int]:
    """Its elements with these axes last, and how many each row has."""
    if axis is None:
        return array.read(), array.size
    axes = axis if isinstance(axis, tuple) else (axis,)
    moved = np.moveaxis(array.positions, axes, range(-len(axes), 0))
    length = np.prod(moved.shape[-len(axes) :], dtype=int).item()
    return Array(array.buffer, moved, array.offset).read(), length


def _reduce(
    name: str, array: Array, axis: Any = None, *, keepdims: Any = False, **dtype: Any
) -> Any:
    if dtype.keys() - {"dtype"}:
        raise TypeError
    model, op = (
        casts.probe(getattr(np, name), array, axis=axis, keepdims=keepdims, **dtype),
        REDUCTIONS[name],
    )
    rows, length = _rows(array, axis)
    if op == "argmin":
        mirror = {"b": "logical_not", "f": "negative"}.get(rows.dtype.kind, "invert")
        op, rows = "argmax", ufuncs.compute(mirror, [rows])
    elif op != "argmax":
        rows = casts.cast(rows, model.dtype)
        op = ON_FLAGS.get(op, op) if rows.dtype == BOOL else op
    return casts.shaped(casts.wrapped(build.reduce(op, rows, length), model.dtype), model)


def _along(array: Array, axis: Any, model: np.ndarray, work: Any) -> Array:
    """For a function that turns each row into another of its length."""
    node = work(*_rows(array, axis))
    if axis is not None:
        order = np.moveaxis(np.arange(array.size).reshape(array.shape), axis, -1)
        node = build.take(node, build.constant(order.reshape(-1).argsort()))
    return casts.shaped(node, model)


def _accumulate(name: str, function: Any, array: Array, axis: Any = None, dtype: Any = None) -> Any:
    model = casts.probe(function, array, axis=axis, dtype=dtype)

    def work(rows: Node, length: int) -> Node:
        totals = build.accumulate(name, casts.cast(rows, model.dtype), length)
        return casts.wrapped(totals, model.dtype)

    return _along(array, axis, model, work)


def _order(rows: Node, length: int) -> Node:
    return build.argsort(build.cast(rows, INT) if rows.dtype == BOOL else rows, length)


def _in_order(rows: Node, length: int) -> Node:
    starts = build.constant(np.arange(rows.size) // length * length)
    return build.take(rows, build.apply("add", _order(rows, length), starts))


def _sort(array: Array, axis: Any = -1, kind: Any = None) -> Any:
    return _along(array, axis, casts.probe(np.sort, array, axis), _in_order)


def _argsort(array: Array, axis: Any = -1, kind: Any = None, *, stable: Any = None) -> Any:
    def work(rows: Node, length: int) -> Node:
        if length > 1 and not stable and kind not in ("stable", "mergesort"):
            rising, places = _in_order(rows, length), np.arange(rows.size).reshape(-1, length)
            pairs = (build.take(rising, build.constant(x)) for x in (places[:, 1:], places[:, :-1]))
            flow.escape_if(
                build.anywhere(ufuncs.compute("equal", list(pairs))),
                'np.argsort leaves the order of ties open, unless it gets kind="stable"',
            )
        return _order(rows, length)

    return _along(array, axis, casts.probe(np.argsort, array, axis), work)


for _name in REDUCTIONS:
    _register(_name, partial(_reduce, _name))
_register("amin", partial(_reduce, "min"), is_method=False)
_register("amax", partial(_reduce, "max"), is_method=False)
_register("cumsum", partial(_accumulate, "add", np.cumsum))
_register("cumprod", partial(_accumulate, "multiply", np.cumprod))
_register("argsort", _argsort)
_register("sort", _sort, is_method=False)
method(np.ndarray, "sort")(
    lambda a, axis=-1: call(operator.setitem, a, ..., call(np.sort, a, axis))
)


def _multiply_matrices(function: Any, a: Array, b: Array) -> Any:
    model = casts.probe(function, a, b)
    left, right = (np.arange(x.size).reshape(x.shape) for x in (a, b))
    left = np.atleast_2d(left)[..., :, None, :]
    right = (right[:, None] if right.ndim == 1 else right).swapaxes(-1, -2)[..., None, :, :]
    places = np.broadcast_arrays(left, right)
    if not places[0].size:
        return casts.shaped(build.constant(0, storage(model.dtype)), model)
    pairs = zip((a, b), places, strict=True)
    factors = [build.take(casts.cast(x.read(), model.dtype), build.constant(at)) for x, at in pairs]
    add = "logical_or" if model.dtype == BOOL else "add"
    total = build.reduce(add, ufuncs.compute("multiply", factors), places[0].shape[-1])
    return casts.shaped(casts.wrapped(total, model.dtype), model)


@rule(operator.matmul, np.matmul)
def _matmul(a: Any, b: Any) -> Any:
    arrays = (casts.by_value(casts.as_array(x)) for x in (a, b))
    return on_arrays(partial(_multiply_matrices, np.matmul), None, *arrays)


def _written(function: Any, replacement: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It changes nothing, so it may as well give a value that is not computed."""

    def one(*values: Any) -> Any:
        try:
            return on_constants(function, *values, **kwargs)
        except Varies:
            return call(replacement, *values, **kwargs)

    count = written.ARRAY_ARGUMENTS.get(replacement, 1)
    if any(isinstance(value, Opaque) for value in args):
        return next(value for value in args if isinstance(value, Opaque))
    return casts.pure(one)(*map(casts.operand, args[:count]), *args[count:])


for _function, _replacement in written.FUNCTIONS.items():
    rule(_function)(partial(_written, _function, _replacement))
for _name in ("mean", "var", "std", "dot", "take", "trace", "searchsorted"):
    method(np.ndarray, _name)(partial(call, getattr(np, _name)))
