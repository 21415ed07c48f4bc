"""NumPy's elementwise functions, for its arrays and its numbers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.build import apply
from torchrl_ext.envs.compiled.graph.nodes import BOOL, COMPARISONS, EXACT, INEXACT, INT, Node
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import FAMILIES, method, rule
from torchrl_ext.envs.compiled.python.heap import Varies, known, skipped
from torchrl_ext.envs.compiled.python.objects import Array
from torchrl_ext.envs.compiled.python.values import (
    NUMPY_NUMBERS,
    Number,
    Opaque,
    is_number,
    number_type,
    storage,
)
from torchrl_ext.envs.compiled.rules import casts
from torchrl_ext.envs.compiled.rules.casts import operand, pure
from torchrl_ext.envs.compiled.rules.constants import on_constants


def _like(value: float, node: Node) -> Node:
    return build.constant(value, node.dtype)


def _not(flags: Node) -> Node:
    return apply("logical_not", flags)


def _differ(a: Node, b: Node) -> Node:
    if a.dtype == BOOL:
        return build.select(a, _not(b), b)
    return _not(apply("equal", a, b))


def _is_nan(x: Node) -> Node:
    return _differ(x, x)


def _is_infinite(x: Node) -> Node:
    x = build.cast(x, storage(np.promote_types(x.dtype, np.float32)))
    return apply("equal", apply("absolute", x), _like(math.inf, x))


def _sign(x: Node) -> Node:
    zero = _like(0, x)
    rest = build.select(apply("less", x, zero), _like(-1, x), apply("absolute", x))
    return build.select(apply("less", zero, x), _like(1, x), rest)


def _skipping_nan(op: str, a: Node, b: Node) -> Node:
    return build.select(_is_nan(a), b, build.select(_is_nan(b), a, apply(op, a, b)))


def _scaled(factor: float, x: Node) -> Node:
    return apply("multiply", x, _like(factor, x))


def _expit(x: Node) -> Node:
    return apply(
        "divide", _like(1, x), apply("add", _like(1, x), apply("exp", apply("negative", x)))
    )


def power(base: Node, exponent: Node) -> Node:
    if base.dtype == INT:
        flow.throw_if(build.anywhere(apply("less", exponent, _like(0, base))), ValueError)
        flow.escape_if(build.outside(exponent, -(2**63), 63), "An exponent is above 63")
        result = build.spread(_like(1, base), max(base.size, exponent.size))
        for bit in range(min(max(exponent.high, 0), 63).bit_length()):
            is_set = build.cast(apply("bitwise_and", exponent, _like(1 << bit, base)), BOOL)
            result = build.select(is_set, apply("multiply", result, base), result)
            base = apply("multiply", base, base)
        return result
    fixed = exponent.detail[0] if exponent.is_constant and exponent.size == 1 else None
    if fixed == 2:
        return apply("multiply", base, base)
    if fixed in (0.5, 1):
        return apply("sqrt", base) if fixed == 0.5 else base
    return apply("power", base, exponent)


DERIVED: dict[str, Callable[..., Node]] = {
    "greater": lambda a, b: apply("less", b, a),
    "greater_equal": lambda a, b: apply("less_equal", b, a),
    "not_equal": _differ,
    "positive": lambda x: x,
    "fabs": partial(apply, "absolute"),
    "square": lambda x: apply("multiply", x, x),
    "power": power,
    "float_power": power,
    "sign": _sign,
    "invert": lambda x: apply("bitwise_xor", x, _like(-1, x)),
    "isnan": _is_nan,
    "isinf": _is_infinite,
    "isfinite": lambda x: _not(apply("logical_or", _is_nan(x), _is_infinite(x))),
    "fmin": partial(_skipping_nan, "minimum"),
    "fmax": partial(_skipping_nan, "maximum"),
    "expit": _expit,
    "gammaln": partial(apply, "lgamma"),
    **dict.fromkeys(("deg2rad", "radians"), partial(_scaled, math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), partial(_scaled, 180 / math.pi)),
}
ON_FLAGS: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(("logical_or", "add", "maximum", "bitwise_or"), partial(apply, "logical_or")),
    **dict.fromkeys(
        ("logical_and", "multiply", "minimum", "bitwise_and"), partial(apply, "logical_and")
    ),
    **dict.fromkeys(("logical_xor", "bitwise_xor", "not_equal"), _differ),
    "logical_not": _not,
    "invert": _not,
    "equal": lambda a, b: _not(_differ(a, b)),
}
RELATIONS = (*COMPARISONS, "greater", "greater_equal", "not_equal")
NAMES = frozenset({*EXACT, *INEXACT, *COMPARISONS, *DERIVED, *ON_FLAGS})


def compute(name: str, nodes: list[Node]) -> Node:
    """A ufunc of nodes of one dtype."""
    if name.startswith("logical") or (nodes[0].dtype == BOOL and name in ON_FLAGS):
        return ON_FLAGS[name](*(build.cast(node, BOOL) for node in nodes))
    nodes = [build.cast(node, INT) if node.dtype == BOOL else node for node in nodes]
    if nodes[0].dtype == INT and name in ("floor", "ceil", "trunc"):
        return nodes[0]
    return DERIVED[name](*nodes) if name in DERIVED else apply(name, *nodes)


def elementwise(ufunc: np.ufunc, *values: Any, through: Any = None) -> Any:
    """Of numbers and arrays. `through` is the operator that calls the ufunc, if one does."""
    name, model = ufunc.__name__, casts.probe(through or ufunc, *values)
    kinds = [
        number_type(x) if number_type(x) in (int, float) else casts.dtype_of(x) for x in values
    ]
    is_whole = all(np.dtype(kind).kind in "iu" for kind in kinds)
    if name.startswith("logical") or (name in RELATIONS and is_whole):
        nodes = list(map(casts.elements, values))
    else:
        loop = ufunc.resolve_dtypes((*kinds, None))
        if name == "power" and model.dtype != loop[-1]:
            loop = (model.dtype,) * 3
        dtypes = map(casts.checked_dtype, loop[:-1])
        nodes = [casts.converted(x, dtype) for x, dtype in zip(values, dtypes, strict=True)]
    pairs = zip(nodes, values, strict=True)
    result = compute(name, [casts.broadcast(n, casts.shape_of(x), model.shape) for n, x in pairs])
    if name == "invert" and model.dtype.kind == "u" and model.dtype.itemsize == 8:
        flow.escape("A uint64 is beyond 2**63")
    return casts.shaped(casts.cast(result, model.dtype), model)


def with_operands(function: Callable[..., Any], *values: Any) -> Any:
    """Call it with a number or an array for each value. Arrays of text have to be constant."""

    def one(*operands: Any) -> Any:
        if not all(is_number(x) or isinstance(x, Array) for x in operands):
            return Opaque(reason("There is no rule for this on arrays of text or objects."))
        return function(*operands)

    return pure(one)(*map(operand, values))


def store_result(target: Any, result: Any) -> Any:
    """For `out=` and operators such as `+=`."""

    def one(array: Any, value: Any) -> None:
        dtype, shape = casts.dtype_of(known(value)), casts.shape_of(value)
        if not np.can_cast(dtype, array.dtype, "same_kind"):
            flow.throw(TypeError, f"cannot cast the result from {dtype} to {array.dtype}")
        node = casts.broadcast(casts.elements(value), shape, array.shape)
        if len(shape) > len(array.shape):
            flow.throw(ValueError, "the result does not broadcast")
        array.write(casts.cast(node, array.dtype))

    flow.each(one, target, casts.by_value(result))
    return target


def _call_ufunc(ufunc: np.ufunc, /, *values: Any, out: Any = None, **others: Any) -> Any:
    if len(values) == ufunc.nin + 1:
        values, out = values[:-1], values[-1]
    if out is None and not any(isinstance(value, Array) for value in values):
        try:
            return on_constants(ufunc, *values, **others)
        except Varies:
            pass
    if ufunc.__name__ in NAMES and not others:
        result = with_operands(partial(elementwise, ufunc), *values)
        return result if out is None else store_result(out, result)
    why = reason(f"There is no rule for this use of {ufunc.__name__}. Write it with arithmetic.")
    try:
        return on_constants(ufunc, *values, **others) if out is None else refuse(why)
    except Varies:
        return skipped(Opaque(why))


FAMILIES.append(lambda f: partial(_call_ufunc, f) if isinstance(f, np.ufunc) else None)


def _aligned(values: Any, model: Any) -> list[Node]:
    return [
        casts.broadcast(
            build.cast(casts.elements(x), storage(model.dtype)), casts.shape_of(x), model.shape
        )
        for x in values
    ]


@rule(np.clip)
@method((np.ndarray, *NUMPY_NUMBERS), "clip")
def _clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, **named: Any) -> Any:
    bounds = {"maximum": named.get("min", a_min), "minimum": named.get("max", a_max)}

    def with_bounds(*ends: Any) -> Any:
        given = {op: end for op, end in zip(bounds, ends, strict=True) if end is not None}

        def one(x: Any, *limits: Any) -> Any:
            by_op = dict(zip(given, limits, strict=True))
            model = casts.probe(np.clip, x, *map(by_op.get, bounds))
            node, *others = _aligned((x, *limits), model)
            for op, other in zip(given, others, strict=True):
                node = compute(op, [node, other])
            if model.dtype.kind in "iu":
                flow.escape_if(build.outside(node, *casts.limits(model.dtype)), "A bound overflows")
            return casts.shaped(node, model)

        return with_operands(one, a, *given.values())

    result = flow.each(with_bounds, *map(casts.by_value, bounds.values()))
    return result if out is None else store_result(out, result)


def where(condition: Any, then: Any, otherwise: Any) -> Any:
    model = casts.probe(np.where, condition, then, otherwise)
    flags = build.cast(casts.elements(condition), BOOL)
    flags = casts.broadcast(flags, casts.shape_of(condition), model.shape)
    sides = (
        casts.broadcast(_fitted(x, model.dtype), casts.shape_of(x), model.shape)
        for x in (then, otherwise)
    )
    return casts.shaped(build.select(flags, *sides), model)


def _fitted(value: Any, dtype: np.dtype) -> Node:
    """Versions of NumPy differ in whether an int that is too large wraps or raises."""
    if isinstance(value, Number) and value.type is int and dtype.kind in "iu":
        flow.escape_if(build.outside(value.node, *casts.limits(dtype)), "An int overflows")
    return casts.cast(casts.elements(value), dtype)


@rule(np.round, np.around)
@method((np.ndarray, *NUMPY_NUMBERS), "round")
def round_array(a: Any, decimals: Any = 0) -> Any:
    def one(x: Any, digits: Any) -> Any:
        model, node = casts.probe(np.round, x, digits), casts.elements(x)
        if not isinstance(digits, int) or (node.dtype.kind != "f" and digits < 0):
            refuse("Round floats, to a constant number of digits.")
        if node.dtype.kind != "f":
            return casts.shaped(node, model)
        scale = _like(10.0 ** abs(digits), node)
        there, back = ("multiply", "divide") if digits >= 0 else ("divide", "multiply")
        return casts.shaped(apply(back, apply("rint", apply(there, node, scale)), scale), model)

    return with_operands(one, a, decimals)


UFUNC_OF: dict[Any, np.ufunc] = {
    **{operator.add: np.add, operator.sub: np.subtract, operator.mul: np.multiply},
    **{operator.truediv: np.divide, operator.floordiv: np.floor_divide},
    **{operator.mod: np.remainder, operator.pow: np.power},
    **{operator.and_: np.bitwise_and, operator.or_: np.bitwise_or, operator.xor: np.bitwise_xor},
    **{operator.lshift: np.left_shift, operator.rshift: np.right_shift},
    **{operator.eq: np.equal, operator.ne: np.not_equal, operator.lt: np.less},
    **{operator.le: np.less_equal, operator.gt: np.greater, operator.ge: np.greater_equal},
    **{operator.neg: np.negative, operator.pos: np.positive, operator.invert: np.invert},
    abs: np.absolute,
}
