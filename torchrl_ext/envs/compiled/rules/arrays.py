"""Makes arrays, and moves their elements. NumPy itself says where each element goes."""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import attribute, call, method, rule
from torchrl_ext.envs.compiled.python.heap import Varies, fresh, known, real_of
from torchrl_ext.envs.compiled.python.loops import with_items
from torchrl_ext.envs.compiled.python.objects import Array, List
from torchrl_ext.envs.compiled.python.values import (
    NUMPY_NUMBERS,
    Opaque,
    is_number,
    number,
    storage,
)
from torchrl_ext.envs.compiled.rules import casts, indexing, numbers, ufuncs
from torchrl_ext.envs.compiled.rules.casts import as_array, pure
from torchrl_ext.envs.compiled.rules.constants import on_constants
from torchrl_ext.envs.compiled.rules.ufuncs import store_result

MOVERS = (
    *("reshape", "ravel", "transpose", "squeeze", "expand_dims", "swapaxes", "moveaxis"),
    *("flip", "fliplr", "flipud", "rot90", "tile", "repeat", "broadcast_to", "diagonal", "delete"),
    *("atleast_1d", "atleast_2d", "split", "array_split", "hsplit", "vsplit", "resize"),
)
MOVING_METHODS = ("reshape", "ravel", "flatten", "transpose", "squeeze", "swapaxes", "repeat")
JOINERS = ("concatenate", "stack", "hstack", "vstack", "dstack", "column_stack")


def with_constants(values: tuple[Any, ...], then: Callable[[Any], Any], done: Any = ()) -> Any:
    """Calls it with the real form of sizes, axes and the like, once for each that they may be."""
    if not values:
        return then(done)

    def go_on(value: Any) -> Any:
        return with_constants(values[1:], then, (*done, value))

    def one(value: Any) -> Any:
        if isinstance(value, tuple | List):
            return with_items(value, lambda items: with_constants(items, go_on))
        try:
            return go_on(real_of(known(value)))
        except Varies:
            refuse("This size or option varies. Make it a constant, or a small whole number.")

    return flow.each(one, flow.as_constants(values[0], len(done)))


def _with_options(args: Any, kwargs: dict[str, Any], then: Callable[..., Any]) -> Any:
    def split(values: Any) -> Any:
        return then(*values[: len(args)], **dict(zip(kwargs, values[len(args) :], strict=True)))

    return with_constants((*args, *kwargs.values()), split)


def on_arrays(function: Callable[..., Any], name: Any, *values: Any) -> Any:
    """Call it with an array of numbers for each value. One of text is left to NumPy itself."""

    def one(*arrays: Any) -> Any:
        if (opaque := next((x for x in arrays if isinstance(x, Opaque)), None)) is not None:
            return opaque
        if all(isinstance(array, Array) for array in arrays):
            return function(*arrays)
        try:
            return name()
        except Varies:
            return Opaque(reason("There is no rule for this on an array of text. Use numbers."))

    return flow.each(one, *map(as_array, values))


def copied(array: Array, order: Any = "K") -> Array:
    model = flow.really(np.empty_like, array.positions, order=order)
    return Array.of(array.read(), array.dtype, array.shape, model)


@rule(np.array)
def _array(
    object: Any, dtype: Any = None, *, copy: Any = True, order: Any = "K", ndmin: Any = 0
) -> Any:
    def one(made: Any) -> Any:
        if not isinstance(made, Array):
            return made
        made = copied(made, order) if copy else made
        return (
            Array(made.buffer, made.positions[(None,) * (ndmin - len(made.shape))], made.offset)
            if ndmin > len(made.shape)
            else made
        )

    return flow.each(
        lambda kind: flow.each(one, as_array(casts.by_value(object) if copy else object, kind)),
        dtype,
    )


@rule(np.asarray, np.asanyarray)
def _as_array(a: Any, dtype: Any = None) -> Any:
    return flow.each(partial(as_array, a), dtype)


@rule(np.ascontiguousarray)
def _contiguous(a: Any, dtype: Any = None) -> Any:
    def one(array: Any) -> Any:
        _need_order(array.buffer)
        return array if array.positions.flags.c_contiguous else copied(array, "C")

    return flow.each(one, call(np.atleast_1d, as_array(a, dtype)))


rule(np.copy)(lambda a: _array(a))
method(np.ndarray, "copy")(lambda a: copied(a, "C") if isinstance(a, Array) else a)


@method(np.ndarray, "astype")
def _as_type(array: Any, dtype: Any, copy: Any = True) -> Any:
    if not isinstance(array, Array):
        return on_constants(np.ndarray.astype, array, dtype)
    return _array(array, dtype, copy=copy)


def _filled(function: Any, *args: Any, **kwargs: Any) -> Any:
    return _with_options(args, kwargs, lambda *a, **k: fresh(flow.really(function, *a, **k)))


_function: Any
for _function in (np.zeros, np.ones, np.eye, np.identity, np.indices):
    rule(_function)(partial(_filled, _function))
rule(np.empty)(partial(_filled, np.zeros))


@rule(np.full)
def _full(shape: Any, fill_value: Any, dtype: Any = None) -> Any:
    def one(value: Array) -> Any:
        return _array(call(np.broadcast_to, value, shape), order="C")

    real = partial(on_constants, np.full, shape, fill_value, dtype)
    return on_arrays(one, real, as_array(fill_value, dtype))


@rule(np.full_like)
def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    def one(array: Array) -> Any:
        made = Array.constant(
            np.zeros_like(array.positions, casts.checked_dtype(dtype or array.dtype))
        )
        indexing.set_item(made, ..., fill_value)
        return made

    return on_arrays(
        one, partial(on_constants, np.full_like, a, fill_value, dtype), casts.by_value(a)
    )


rule(np.zeros_like, np.empty_like)(lambda a, dtype=None: _full_like(a, 0, dtype))
rule(np.ones_like)(lambda a, dtype=None: _full_like(a, 1, dtype))
method(np.ndarray, "fill")(lambda array, value: indexing.set_item(array, ..., value))
rule(np.copyto)(lambda target, values: call(operator.setitem, target, ..., values))


@rule(np.arange)
def _arange(*args: Any, dtype: Any = None) -> Any:
    try:
        return on_constants(np.arange, *args, dtype=dtype)
    except Varies:
        if not all(is_number(x) and casts.dtype_of(x) == np.int64 for x in args):
            return _filled(np.arange, *args, dtype=dtype)
        return as_array(call(range, *args), dtype or np.int64)


def _need_order(buffer: Any) -> None:
    """Whether NumPy gives a view depends on the strides. Without them, nothing may be written."""
    if buffer.has_any_order:
        buffer.frozen = reason("This array is strided and is changed later. Store it with .copy().")


def _moved(name: str, function: Any, a: Any, *args: Any, **kwargs: Any) -> Any:
    def one(array: Array, *options: Any, **named: Any) -> Any:
        return wrap(array, flow.really(function, array.positions, *options, **named))

    def wrap(array: Array, found: Any) -> Any:
        if isinstance(found, list):
            return List(wrap(array, each) for each in found)
        if np.may_share_memory(found, array.positions):
            if name in ("reshape", "ravel") and found.shape != array.shape:
                _need_order(array.buffer)
            return array if found is array.positions else Array(array.buffer, found, array.offset)
        return Array.of(
            Array(array.buffer, found, array.offset).read(), array.dtype, found.shape, found
        )

    real = partial(on_constants, function, a, *args, **kwargs)
    return on_arrays(lambda array: _with_options(args, kwargs, partial(one, array)), real, a)


for _name in MOVERS:
    rule(getattr(np, _name))(partial(_moved, _name, getattr(np, _name)))
for _name in (*MOVING_METHODS, "diagonal"):
    method(np.ndarray, _name)(partial(_moved, _name, getattr(np.ndarray, _name)))
for _name in ("reshape", "flatten", "ravel"):
    method(NUMPY_NUMBERS, _name)(partial(_moved, _name, getattr(np.ndarray, _name)))
attribute(np.ndarray, "T")(partial(_moved, "T", np.transpose))
attribute(np.ndarray, "real")(lambda array: array)
for _name in ("dtype", "shape", "ndim", "size", "itemsize", "nbytes"):
    attribute(np.ndarray, _name)(lambda a, name=_name: getattr(casts.example(a), name))
for _function in (np.shape, np.ndim, np.size):
    rule(_function)(
        lambda a, *axis, f=_function: pure(partial(casts.probe, f))(casts.operand(a), *axis)
    )
for _function in (np.isscalar, np.result_type, np.can_cast, np.iscomplexobj):
    rule(_function)(pure(partial(casts.probe, _function)))


def _rearranged(function: Callable[..., Any], parts: list[Array], dtype: Any = None) -> Any:
    """For a function that fills its result with the elements of several arrays, and zeros."""
    model = flow.really(function, *map(casts.example, parts))
    dtype = casts.checked_dtype(model.dtype if dtype is None else dtype)
    starts = np.cumsum([1, *(part.size for part in parts)])
    numbered = (s + np.arange(x.size).reshape(x.shape) for s, x in zip(starts, parts, strict=False))
    positions, nodes = function(*numbered), [casts.cast(part.read(), dtype) for part in parts]
    if positions.all():
        positions = positions - 1
    else:
        nodes.insert(0, build.constant(0, storage(dtype)))
    node = build.take(build.concat(nodes, storage(dtype)), build.constant(positions))
    return Array.of(node, dtype, model.shape, model)


def _joined(
    function: Any, arrays: Any, *args: Any, dtype: Any = None, out: Any = None, **kwargs: Any
) -> Any:
    def join(*parts: Array) -> Any:
        if dtype is not None and not all(np.can_cast(x.dtype, dtype, "same_kind") for x in parts):
            flow.throw(TypeError, "cannot cast the arrays")
        return _rearranged(lambda *xs: function(xs, *args, **kwargs), list(parts), dtype)

    def with_parts(parts: tuple[Any, ...]) -> Any:
        real = partial(on_constants, function, parts, *args, **kwargs)
        return on_arrays(join, real, *(casts.by_value(as_array(part)) for part in parts))

    result = arrays if isinstance(arrays, Opaque) else with_items(arrays, with_parts)
    return result if out is None else store_result(out, result)


def _combining(function: Any, arrays: tuple[Any, ...], real: Callable[[], Any]) -> Any:
    def one(*parts: Array) -> Any:
        return _rearranged(function, list(parts))

    return on_arrays(one, real, *(casts.by_value(as_array(each)) for each in arrays))


for _name in JOINERS:
    rule(getattr(np, _name))(partial(_joined, getattr(np, _name)))


@rule(np.append)
def _append(arr: Any, values: Any, axis: Any = None) -> Any:
    real = partial(on_constants, np.append, arr, values, axis)
    return _combining(partial(np.append, axis=axis), (arr, values), real)


@rule(np.insert)
def _insert(arr: Any, obj: Any, values: Any, axis: Any = None) -> Any:
    def one(array: Array, at: Any) -> Any:
        real = partial(on_constants, np.insert, arr, obj, values, axis)
        more = as_array(values, array.dtype)
        return _combining(lambda a, b: np.insert(a, at[0], b, axis), (array, more), real)

    return on_arrays(lambda a: with_constants((obj,), partial(one, a)), _no_text, arr)


def _no_text() -> Any:
    raise Varies


@rule(np.pad)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", constant_values: Any = 0) -> Any:
    def one(values: Array, widths: Any) -> Any:
        if mode in ("edge", "wrap", "reflect", "symmetric"):
            return _rearranged(lambda x: np.pad(x, widths[0], mode), [values])
        if mode != "constant" or not is_number(constant_values):
            refuse("np.pad takes one constant, or the modes edge, wrap, reflect and symmetric.")
        parts = [values, as_array(constant_values, values.dtype)]
        return _rearranged(lambda x, fill: np.pad(x, widths[0], constant_values=fill), parts)

    return on_arrays(lambda a: with_constants((pad_width,), partial(one, a)), _no_text, array)


def _with_zeros(function: Any, a: Any, k: Any = 0) -> Any:
    return _combining(partial(function, k=k), (a,), _no_text)


for _function in (np.triu, np.tril, np.diag):
    rule(_function)(partial(_with_zeros, _function))


@rule(np.where)
def _where(condition: Any, *sides: Any) -> Any:
    if not sides:
        return indexing.nonzero(condition)
    try:
        return on_constants(np.where, condition, *sides)
    except Varies:
        return ufuncs.with_operands(ufuncs.where, condition, *sides)


@method(np.ndarray, "item")
def _item(array: Any, *index: Any) -> Any:
    if not index and array.size != 1:
        flow.throw(ValueError, "only an array of size 1 has one item")
    flat = array if len(index) > 1 else _moved("flatten", np.ndarray.flatten, array)
    return call(call(getattr, indexing.get_item(flat, index or 0), "item"))


@method(np.ndarray, "tolist")
def _to_list(array: Any) -> Any:
    if not isinstance(array, Array):
        return fresh(array.tolist())
    if not array.shape:
        return numbers.item(number(array.read(), array.dtype.type))
    return List(_to_list(indexing.get_item(array, (i, ...))) for i in range(array.shape[0]))
