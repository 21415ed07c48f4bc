"""Python's own bool, int and float, and the `math` module."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.build import apply
from torchrl_ext.envs.compiled.graph.nodes import BOOL, DOUBLE, INT, Node, elementwise_bounds
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import reason
from torchrl_ext.envs.compiled.python.dispatch import METHODS, attribute, call, find, method, rule
from torchrl_ext.envs.compiled.python.heap import Varies
from torchrl_ext.envs.compiled.python.objects import Array, Instance
from torchrl_ext.envs.compiled.python.values import (
    MAX_INTEGER,
    NUMBERS,
    NUMPY_NUMBERS,
    PYTHON_NUMBERS,
    Number,
    Opaque,
    is_number,
    node_of,
    number,
    number_type,
)
from torchrl_ext.envs.compiled.rules import casts, ufuncs
from torchrl_ext.envs.compiled.rules.casts import pure, python_int
from torchrl_ext.envs.compiled.rules.constants import on_constants
from torchrl_ext.envs.compiled.rules.written import python as written

DIVISIONS = ("divide", "floor_divide", "remainder")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
MATH = {
    **{x: x for x in ("sqrt", "exp", "exp2", "expm1", "log1p", "log2", "log10", "fabs", "erf")},
    **{x: x for x in ("sin", "cos", "tan", "sinh", "cosh", "tanh", "lgamma", "copysign", "fmod")},
    **{f"a{x}": f"arc{x}" for x in ("sin", "cos", "tan", "tan2", "sinh", "cosh", "tanh")},
    **{"degrees": "degrees", "radians": "radians", "pow": "power"},
}
ALWAYS_FINITE = ("arctan", "arctan2", "tanh", "erf", "fabs", "copysign", "degrees", "radians")


def _float(value: float) -> Node:
    return build.constant(value, DOUBLE)


def _is_zero(node: Node) -> Node:
    return apply("equal", node, build.constant(0, node.dtype))


def _finite(node: Node) -> Node:
    flow.escape_if(casts.not_between(node, -math.inf, math.inf), "A result is not finite")
    return node


def arithmetic(function: Any, *values: Any) -> Any:
    """An operator on Python's numbers, of which at least one varies."""
    name, kinds = ufuncs.UFUNC_OF[function].__name__, set(map(number_type, values))
    flow.really(function, *(number_type(x)(1) for x in values))
    dtype = DOUBLE if float in kinds else BOOL if kinds == {bool} and name in BITWISE else INT
    nodes = [build.cast(node_of(value), dtype) for value in values]
    if name in DIVISIONS:
        flow.throw_if(_is_zero(nodes[1]), ZeroDivisionError, "division by zero")
    if name in ufuncs.RELATIONS or dtype == BOOL:
        return number(ufuncs.compute(name, nodes), bool)
    if name == "power":
        return _power(*nodes)
    if dtype == DOUBLE or name == "divide":
        return number(ufuncs.compute(name, [build.cast(x, DOUBLE) for x in nodes]), float)
    if name.endswith("shift"):
        flow.throw_if(apply("less", nodes[1], build.constant(0)), ValueError, "negative shift")
    if name == "left_shift":
        return arithmetic(operator.mul, number(nodes[0], int), _power(build.constant(2), nodes[1]))
    if name == "multiply" and max(map(abs, elementwise_bounds(name, *nodes))) > MAX_INTEGER:
        _escape_overflow(apply(name, *(build.cast(x, DOUBLE) for x in nodes)))
        return number(build.clamp(apply(name, *nodes), -MAX_INTEGER, MAX_INTEGER), int)
    return python_int(ufuncs.compute(name, nodes))


def _escape_overflow(estimate: Node) -> None:
    limit = 0.999 * MAX_INTEGER
    flow.escape_if(casts.not_between(estimate, -limit, limit), "An int is beyond 2**62")


def _power(base: Node, exponent: Node) -> Any:
    x, y = build.cast(base, DOUBLE), build.cast(exponent, DOUBLE)
    is_negative = apply("less", exponent, build.constant(0, exponent.dtype))

    def of_floats() -> Any:
        flow.throw_if(build.both(is_negative, _is_zero(base)), ZeroDivisionError)
        return number(_finite(ufuncs.power(x, y)), float)

    def of_integers() -> Any:
        if max(-base.low, base.high, 2) ** min(max(exponent.high, 0), 64) > MAX_INTEGER:
            _escape_overflow(ufuncs.power(x, y))
        return number(build.clamp(ufuncs.power(base, exponent), -MAX_INTEGER, MAX_INTEGER), int)

    return of_floats() if base.dtype == DOUBLE else flow.fork(is_negative, of_floats, of_integers)


def _converting(function: Any, convert: Callable[..., Any], special: str = "") -> None:
    """Gives a function of numbers its rule, in which `convert` gets those that vary as nodes."""

    def one(*values: Any, **options: Any) -> Any:
        try:
            return on_constants(function, *values, **options)
        except Varies:
            pass
        if special and (isinstance(values[0], Instance) or find(METHODS, values[0], special)):
            return call(call(getattr, values[0], special))
        if options or not all(is_number(x) or isinstance(x, Array) for x in values):
            flow.escape(f"{function.__name__} gets something that is no number")
        for value in values:
            if isinstance(value, Array):  # NumPy's version decides which arrays count as numbers.
                casts.probe(float, value)
        return convert(*map(casts.elements, values))

    rule(function)(pure(one))


def _to_int(rounding: str | None, node: Node) -> Any:
    if node.dtype.kind != "f":
        return python_int(build.cast(node, INT))
    return number(casts.cast(apply(rounding, node) if rounding else node, INT), int)


def _math(name: str, *nodes: Node) -> Any:
    x, *others = (build.cast(node, DOUBLE) for node in nodes)
    if name == "sqrt" or name in ("log", "log2", "log10"):
        is_outside = apply("less" if name == "sqrt" else "less_equal", x, _float(0))
        flow.throw_if(is_outside, ValueError, "math domain error")
        return number(apply(name, x), float)
    if name in ("arcsin", "arccos"):
        flow.throw_if(
            apply("less", _float(1), apply("absolute", x)), ValueError, "math domain error"
        )
    result = ufuncs.compute(name, [x, *others])
    return number(result if name in ALWAYS_FINITE else _finite(result), float)


def _log(x: Node, base: Node | None = None) -> Any:
    result = _math("log", x)
    return result if base is None else call(operator.truediv, result, _math("log", base))


def _hypot(*nodes: Node) -> Any:
    total = apply("absolute", build.cast(nodes[0], DOUBLE))
    for node in nodes[1:]:
        total = apply("hypot", total, build.cast(node, DOUBLE))
    return number(total, float)


def _classify(name: str, node: Node) -> Any:
    return number(ufuncs.compute(name, [build.cast(node, DOUBLE)]), bool)


_converting(int, partial(_to_int, None), "__int__")
_converting(float, lambda node: number(build.cast(node, DOUBLE), float), "__float__")
_converting(math.log, _log)
_converting(math.hypot, _hypot)
for _name, _op in MATH.items():
    _converting(getattr(math, _name), partial(_math, _op))
for _name in ("floor", "ceil", "trunc"):
    _converting(getattr(math, _name), partial(_to_int, _name))
for _name in ("isnan", "isinf", "isfinite"):
    _converting(getattr(math, _name), partial(_classify, _name))


@rule(operator.index)
@pure
def index(value: Any) -> Any:
    if not isinstance(value, Number | Array):
        return flow.really(operator.index, value) if is_number(value) else flow.throw(TypeError)
    casts.probe(operator.index, value)
    return python_int(build.cast(casts.elements(value), INT))


@rule(round)
@pure
def _round(value: Any, ndigits: Any = None) -> Any:
    if not isinstance(value, Number):
        try:
            return on_constants(round, value, ndigits)
        except Varies:
            flow.escape("round gets something that is no number")
    casts.probe(round, value, ndigits)
    if ndigits is None:
        return _to_int("rint", value.node)
    if value.type not in PYTHON_NUMBERS:
        return ufuncs.round_array(value, ndigits)
    if isinstance(ndigits, Number) or not 0 <= ndigits <= 15:
        return Opaque(reason("Round to a constant number of digits, from 0 to 15."))
    if value.type is not float:
        return _to_int(None, value.node)
    return call(written.round_to_digits, value, 10.0**ndigits)


def _numpy_number(kind: type, value: Any = 0) -> Any:
    if is_number(value) and number_type(value) not in PYTHON_NUMBERS:
        return number(casts.cast(node_of(value), np.dtype(kind)), kind)
    made = casts.as_array(value, kind)
    return flow.each(lambda x: x if casts.shape_of(x) else number(x.read(), kind), made)


for _kind in NUMPY_NUMBERS:
    rule(_kind)(pure(partial(_numpy_number, _kind)))


@method(NUMPY_NUMBERS, "astype")
def _as_type(value: Any, dtype: Any) -> Any:
    dtype = casts.checked_dtype(dtype)
    return number(casts.cast(node_of(value), dtype), dtype.type)


@method(NUMPY_NUMBERS, "item", "tolist")
def item(value: Any) -> Any:
    kind = {"b": bool, "f": float}.get(casts.dtype_of(value).kind, int)
    return number(build.cast(node_of(value), BOOL), bool) if kind is bool else call(kind, value)


method(NUMPY_NUMBERS, "copy", "squeeze")(lambda value: value)
method((float, np.float32), "is_integer")(
    lambda value: call(operator.eq, call(operator.mod, value, 1), 0)
)
attribute(tuple(NUMBERS), "real")(lambda value: value)
for _name in ("dtype", "shape", "ndim", "size"):
    attribute(NUMPY_NUMBERS, _name)(lambda value, name=_name: getattr(casts.example(value), name))
