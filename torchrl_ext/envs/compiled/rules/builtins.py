"""Python's built-in functions, copies, and calls that only print or read the clock."""

from __future__ import annotations

import copy
import datetime
import enum
import logging
import operator
import time
import typing
import warnings
from functools import partial
from typing import Any

import gymnasium

from torchrl_ext.envs.compiled.graph import build
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import FAMILIES, Symbolic, call, rule, type_of
from torchrl_ext.envs.compiled.python.heap import Varies, known, lift, own_names, real_of
from torchrl_ext.envs.compiled.python.loops import truth
from torchrl_ext.envs.compiled.python.objects import Array, Dict, Instance, List, Method
from torchrl_ext.envs.compiled.python.values import (
    Opaque,
    alternatives,
    is_number,
    like,
    merge,
    node_of,
    number,
    union,
)
from torchrl_ext.envs.compiled.rules import arrays, logs, mappings, sets
from torchrl_ext.envs.compiled.rules.constants import first_opaque
from torchrl_ext.envs.compiled.rules.draws import Seeded
from torchrl_ext.envs.compiled.rules.written import python as written
from torchrl_ext.envs.compiled.samplers.stand_ins import Seedless

LOG_LEVELS = ("debug", "info", "warning", "error", "critical", "exception", "log")
CLOCKS = (time.time, time.perf_counter, time.monotonic, time.process_time, datetime.datetime.now)

for _function, _replacement in written.FUNCTIONS.items():
    rule(_function)(partial(call, _replacement))
rule(slice)(slice)
rule(typing.cast)(lambda kind, value: value)
rule(print, warnings.warn, gymnasium.logger.warn)(lambda *args, **options: _quiet(options))
rule(*(getattr(logging, name) for name in LOG_LEVELS))(lambda *args, **options: None)
rule(logging.getLogger)(logging.getLogger)
rule(*CLOCKS)(lambda: Opaque(reason("The step depends on the clock. Count steps instead.")))


def _quiet(options: dict[str, Any]) -> None:
    if options.get("file") is not None:
        refuse("This writes to a file. Put the values into info, and log them from there.")


def _summary(function: Any, replacement: Any, /, items: Any, *args: Any, **options: Any) -> Any:
    """A function of all items, whose order does not count."""
    if (opaque := first_opaque([items]) or logs.unread(items)) is not None:
        return opaque
    if isinstance(items, mappings.View) and function in (sum, any, all):
        items = mappings.in_any_order(items)
    elif isinstance(items, List) and not options.get("key"):
        items = sets.unordered(items)
    return call(replacement, items, *args, **options)


for _function in (sum, any, all, sorted):
    rule(_function)(partial(_summary, _function, written.FUNCTIONS[_function]))


def _extreme(is_better: Any, *args: Any, **options: Any) -> Any:
    if (opaque := first_opaque(args) or logs.unread(args[0])) is not None:
        return opaque
    if len(args) != 2 or options:
        if len(args) == 1 and not options.get("key"):
            args = (sets.unordered(args[0]),)
        return call(written.extreme, is_better, args, **options)
    first, second = args
    if all(is_number(x) and type_of(x) is int for x in args):
        name = "minimum" if is_better is operator.lt else "maximum"
        return number(build.apply(name, *map(node_of, args)), int)
    return flow.narrow(merge(truth(call(is_better, second, first)), second, first))


rule(min)(partial(_extreme, operator.lt))
rule(max)(partial(_extreme, operator.gt))


def _is_generator(value: Any) -> bool:
    return isinstance(value, Seeded) or issubclass(type_of(value), Seedless)


@rule(isinstance)
def _is_instance(value: Any, kinds: Any) -> Any:
    def one(each: Any) -> bool:
        if _is_generator(known(each)):
            refuse("The class of a generator is not known here. Use it without a test.")
        return flow.really(issubclass, type_of(each), kinds)

    return flow.each(one, value)


rule(issubclass)(partial(flow.really, issubclass))
rule(type)(lambda value: flow.each(lambda each: type_of(known(each)), value))


@rule(callable)
def _is_callable(value: Any) -> Any:
    def one(each: Any) -> bool:
        return any("__call__" in vars(cls) for cls in type_of(known(each)).__mro__)

    return flow.each(one, value)


def _copy(is_deep: bool, value: Any, memo: dict[int, Any] | None = None) -> Any:
    memo = {} if memo is None else memo

    def inner(item: Any) -> Any:
        return _copy(True, item, memo) if is_deep else item

    def one(each: Any) -> Any:
        if id(each) in memo:
            return memo[id(each)]
        if _is_generator(each):
            return Opaque(reason("A copy of a generator repeats its draws. Keep the draw instead."))
        if isinstance(each, tuple):
            return like(each, map(inner, each))
        if isinstance(each, Array):
            return memo.setdefault(id(each), arrays.copied(each))
        if isinstance(each, List):
            memo[id(each)] = made = call(call(getattr, each, "copy"))
            made.hold(map(inner, made.items), made.length)
        elif isinstance(each, Dict):
            memo[id(each)] = made = mappings.copy_dict(each)
            made.cells = {key: inner(item) for key, item in made.cells.items()}
        elif isinstance(each, Instance):
            if any(hasattr(each.type, f"__{name}__") for name in ("copy", "deepcopy", "setstate")):
                refuse(f"{each.type.__name__} copies itself. Call its constructor instead.")
            memo[id(each)] = made = Instance(each.type)
            names = [*(own_names(each.real) if each.real is not None else ()), *each.cells]
            made.cells = {name: inner(each.get(name)) for name in names}
        elif isinstance(each, Method | Symbolic) and is_deep:
            return Opaque(reason(f"There is no rule for copying a {type_of(each).__name__}."))
        else:
            return each
        return made

    # Copies are made for all envs here, as the memo may hand them to another alternative.
    return union((c, one(each)) for c, each in alternatives(value))


rule(copy.copy)(partial(_copy, False))
rule(copy.deepcopy)(partial(_copy, True))


def _member(kind: Any, value: Any) -> Any:
    try:
        return flow.really(kind, real_of(value))
    except Varies:
        if issubclass(kind, enum.Flag) or "_missing_" in vars(kind):
            refuse(f"{kind.__name__} makes members of its own. Use its value instead.")
    members = tuple(kind)
    position = call(written.index, tuple(lift(member.value) for member in members), value)
    return call(operator.getitem, members, position)


def _rule_for(function: Any) -> Any:
    if isinstance(function, enum.EnumMeta):
        return partial(_member, function)
    if isinstance(getattr(function, "__self__", None), logging.Logger):
        return (lambda *args, **options: None) if function.__name__ in LOG_LEVELS else None
    return None


FAMILIES.insert(0, _rule_for)
