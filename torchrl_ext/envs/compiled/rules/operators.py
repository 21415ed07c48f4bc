"""Python's operators, for all kinds of value."""

from __future__ import annotations

import dataclasses
import operator
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.graph.nodes import BOOL
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.calls import is_generated
from torchrl_ext.envs.compiled.python.context import reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import METHODS, Symbolic, call, find, rule, type_of
from torchrl_ext.envs.compiled.python.heap import IMMUTABLE, Varies, is_pandas, known, lift
from torchrl_ext.envs.compiled.python.loops import truth
from torchrl_ext.envs.compiled.python.objects import Array, Dict, Instance, List, Mutable, Range
from torchrl_ext.envs.compiled.python.values import (
    NUMBERS,
    PYTHON_NUMBERS,
    Number,
    Opaque,
    Union,
    is_number,
    number,
    number_type,
)
from torchrl_ext.envs.compiled.rules import casts, dataframes, numbers, ufuncs
from torchrl_ext.envs.compiled.rules.constants import on_constants
from torchrl_ext.envs.compiled.rules.written import python as written

MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}
IN_PLACE = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "xor")


def _name(function: Any) -> str:
    return function.__name__.rstrip("_")


def _special(value: Any, name: str) -> Any:
    """A method such as `__add__`: a rule, or the code of a class."""
    own = getattr(type_of(value), name, None) if isinstance(value, Instance | tuple) else None
    if isinstance(own, FunctionType) and not (name == "__eq__" and is_generated(own)):
        return partial(call, own)
    return None if isinstance(value, Instance) else find(METHODS, value, name)


def _operate(function: Any, *values: Any) -> Any:
    if all(type(value) in NUMBERS for value in values):
        with np.errstate(all="ignore"):
            return flow.really(function, *values)
    if all(is_number(value) for value in values):
        if all(number_type(value) in PYTHON_NUMBERS for value in values):
            return numbers.arithmetic(function, *values)
        return ufuncs.elementwise(ufuncs.UFUNC_OF[function], *values, through=function)
    if any(isinstance(value, Instance) for value in values):
        return _of_objects(function, *values)
    if _is_for_numpy(function, values):
        apply = partial(ufuncs.elementwise, ufuncs.UFUNC_OF[function], through=function)
        return ufuncs.with_operands(apply, *values)
    try:
        if not any(isinstance(value, Mutable | tuple) for value in values):
            return on_constants(function, *values)
    except Varies:
        pass
    return _of_objects(function, *values)


def _is_for_numpy(function: Any, values: tuple[Any, ...]) -> bool:
    if not all(is_number(x) or isinstance(x, Array) or casts.is_sequence(x) for x in values):
        return False
    if any(isinstance(value, Array) for value in values):
        return True
    is_numpys = any(is_number(x) and number_type(x) not in PYTHON_NUMBERS for x in values)
    return is_numpys and function is not operator.mul  # NumPy's integers repeat a list.


def _of_objects(function: Any, *values: Any) -> Any:
    name, (first, last) = _name(function), (values[0], values[-1])
    tries = [(_special(first, f"__{name}__"), values)]
    if len(values) == 2:
        tries.append((_special(last, f"__{MIRRORED.get(name, f'r{name}')}__"), (last, first)))

    def attempt(remaining: list[Any]) -> Any:
        if not remaining:
            return _without_method(function, *values)
        (special, arguments), rest = remaining[0], remaining[1:]
        result = NotImplemented if special is None else special(*arguments)
        return flow.each(lambda each: attempt(rest) if each is NotImplemented else each, result)

    return attempt(tries)


def _without_method(function: Any, *values: Any) -> Any:
    first, last = values[0], values[-1]
    if function is operator.ne and not isinstance(first, Array) and not isinstance(last, Array):
        return call(operator.not_, call(operator.eq, first, last))
    is_ours = all(
        isinstance(x, (*IMMUTABLE, Number, Array, Mutable, tuple)) and not is_pandas(x)
        for x in values
    )
    varies = any(isinstance(x, Number | Array) for x in values)
    has_container = any(isinstance(x, Mutable | tuple) for x in values)
    if is_ours and varies and not has_container:  # Such as a number with None or text.
        result = casts.probe(function, *values)
        if isinstance(result, str):
            why = reason("This text differs from env to env. Use a number instead.")
            return Opaque(why, is_text=True)
        if function in (operator.eq, operator.ne):
            return Array.constant(result) if isinstance(result, np.ndarray) else result
    if function is operator.eq and is_ours:
        if isinstance(first, Instance) and is_generated(first.type.__eq__):
            return type_of(last) is first.type and call(operator.eq, _fields(first), _fields(last))
        return identical(first, last) if type_of(first) is type_of(last) else False
    kinds = " and ".join(f"a {type_of(value).__name__}" for value in values)
    if is_ours and not any(isinstance(x, str | Instance | Dict) for x in values):
        flow.throw(TypeError, f"{_name(function)} does not take {kinds}")
    return Opaque(reason(f"There is no rule for `{_name(function)}` of {kinds}. Use NumPy arrays."))


def _fields(value: Instance) -> tuple[Any, ...]:
    return tuple(call(getattr, value, x.name) for x in dataclasses.fields(value.type) if x.compare)


def _in_place(function: Any, target: Any, other: Any) -> Any:
    def one(each: Any) -> Any:
        if isinstance(each, Array):
            return ufuncs.store_result(each, call(function, each, other))
        if (special := _special(each, f"__i{_name(function)}__")) is not None:
            return special(each, other)
        if isinstance(each, np.ndarray) or (is_pandas(each) and hasattr(each, "iloc")):
            refuse("This changes a table in place. Keep what changes in an array of numbers.")
        return call(function, each, other)

    options = target.alternatives if isinstance(target, Union) else [(None, target)]
    if all(is_number(each) for _, each in options):
        return call(function, target, other)
    return flow.each(one, target)


for _function in ufuncs.UFUNC_OF:
    rule(_function)(casts.pure(partial(_operate, _function)))
for _text in (*IN_PLACE, "matmul", "and_", "or_"):
    rule(getattr(operator, f"i{_text.rstrip('_')}"))(partial(_in_place, getattr(operator, _text)))
rule(pow)(partial(call, operator.pow))


@rule(bool, operator.truth)
def _bool(value: Any = False) -> Any:
    def one(each: Any) -> Any:
        if is_number(known(each)) or isinstance(each, Array):
            casts.probe(bool, each)
            node = casts.elements(each)
            return number(build.cast(node, BOOL), bool) if node.size else False
        if (special := _special(each, "__bool__")) is not None:
            return special(each)
        if isinstance(each, List | Dict | Range) or _special(each, "__len__"):
            return call(operator.gt, call(len, each), 0)
        return isinstance(each, Instance) or flow.really(bool, each)

    return flow.each(one, casts.by_value(value))


@rule(operator.not_)
def _not(value: Any) -> Any:
    return value if isinstance(value, Opaque) else number(build.negate(truth(value)), bool)


def identical(a: Any, b: Any) -> Any:
    if type_of(known(a)) is not type_of(known(b)):
        return False
    if type_of(a) in (bool, np.bool_):
        return call(bool, call(operator.eq, a, b))
    if isinstance(a, Number | tuple | Symbolic) or isinstance(b, Number):
        refuse("`is` between numbers or tuples depends on how Python stores them. Use ==.")
    for each in (a, b):
        frozen = getattr(getattr(each, "buffer", each), "frozen", None)
        if frozen is not None and a is not b:
            refuse(frozen)
    return a == b if isinstance(a, str) else a is b


@rule(operator.is_)
def _is(a: Any, b: Any) -> Any:
    return flow.each(identical, a, b)


rule(operator.is_not)(lambda a, b: _not(_is(a, b)))


def _by_method(name: str, value: Any, *args: Any) -> Any:
    def one(each: Any) -> Any:
        if isinstance(each, Opaque):
            return each if name in ("__getitem__", "__len__", "__contains__") else known(each)
        if (special := _special(each, name)) is not None:
            return special(each, *args)
        if name in ("__setitem__", "__delitem__") and not isinstance(
            each, (*IMMUTABLE, Number, tuple)
        ):
            refuse(
                f"This writes into a {type_of(each).__name__}. Use a list or an array of numbers."
            )
        if isinstance(each, Number | Instance):
            flow.throw(TypeError, f"a {each.type.__name__} has no {name}")
        function = len if name == "__len__" else getattr(operator, name)
        return casts.pure(partial(_on_constant, function, each))(*args)

    return flow.each(one, value)


def _on_constant(function: Any, value: Any, *args: Any) -> Any:
    if isinstance(value, type) and function is operator.getitem:  # An enum's member, by its name.
        return lift(flow.really(function, value, *args))
    try:
        return on_constants(function, value, *args)
    except Varies:
        if function is operator.getitem and dataframes.is_table(value):
            return dataframes.subscript(value, *args)
        if function is operator.contains:
            return call(written.contains, value, *args)
    refuse(f"There is no rule for this use of a {type_of(value).__name__}. Use a list or an array.")


rule(len)(partial(_by_method, "__len__"))
for _text in ("getitem", "setitem", "delitem", "contains"):
    rule(getattr(operator, _text))(partial(_by_method, f"__{_text}__"))


def same(a: Any, b: Any) -> Any:
    """As containers compare their items: an object equals itself without being asked."""

    def one(x: Any, y: Any) -> Any:
        return (x is y and not is_number(x)) or number(truth(call(operator.eq, x, y)), bool)

    return flow.each(one, a, b)


rule(written.same)(same)
