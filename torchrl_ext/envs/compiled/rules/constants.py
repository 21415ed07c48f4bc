"""Library functions that change nothing. On constants they really run, once."""

from __future__ import annotations

import collections.abc
import inspect
import itertools
import math
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import reason, refuse
from torchrl_ext.envs.compiled.python.dispatch import FAMILIES, name_of, type_of
from torchrl_ext.envs.compiled.python.heap import Varies, fresh, is_pandas, real_of, skipped
from torchrl_ext.envs.compiled.python.objects import Array, List
from torchrl_ext.envs.compiled.python.values import Opaque, Union

PURE_MODULES = ("numpy", "math", "cmath", "statistics", "scipy.special", "scipy.linalg", "pandas")
PURE_BUILTINS = (str, repr, format, chr, ord, bin, hex, bytes, complex, frozenset)
# They draw, use files, read the clock or change their arguments or a setting.
IMPURE_MODULES = (
    "numpy.random",
    "numpy.matlib",
    "numpy.testing",
    "numpy.lib._npyio",
    "pandas.io",
    "pandas._config",
)
IMPURE = (
    *("copyto", "put", "putmask", "place", "fill", "load", "save", "fromfile", "genfromtxt"),
    *("memmap", "set", "sample", "now", "today", "insert", "pop", "update", "plot", "resize"),
    *("to_csv", "to_json", "to_pickle", "to_parquet", "to_excel", "tofile", "dump", "hist"),
    *("sort", "partition", "shares_memory", "may_share_memory", "datetime64", "Timestamp"),
)
WRITING_OPTIONS = ("out", "inplace", "overwrite_input")
HARMLESS = ("sort_values", "sort_index", "setdiff1d")


def is_pure(name: str) -> bool:
    is_listed = name in IMPURE or name.startswith(("set", "save", "load", "put_", "fill_"))
    return name in HARMLESS or not is_listed


def on_constants(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call it for real.

    Raises:
        Varies: An argument is not constant.
    """
    if kwargs.get("out") is not None or kwargs.get("inplace"):
        raise Varies
    given = [*args, *kwargs.values()]
    real = list(map(real_of, given))
    for array in real:
        if isinstance(array, np.ndarray):
            array.flags.writeable = False
    try:
        with warnings.catch_warnings(action="ignore"):
            keywords = dict(zip(kwargs, real[len(args) :], strict=True))
            result = function(*real[: len(args)], **keywords)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        if "read-only" in str(error):
            raise Varies from None
        flow.throw(type(error), str(error))
    if isinstance(result, collections.abc.Iterator):
        raise Varies
    value = fresh(result)
    _freeze_views(result, value, given, real)
    return value


def _freeze_views(result: Any, value: Any, given: list[Any], real: list[Any]) -> None:
    """A view of an argument is only copied here, so neither of the two may change."""
    if isinstance(result, tuple | list):
        for pair in zip(result, getattr(value, "items", value), strict=True):
            _freeze_views(*pair, given, real)
    elif isinstance(value, Array) and not result.flags.writeable:
        why = reason("This may give a view, and one of the two is changed later. Add .copy().")
        value.buffer.frozen = why
        for source, array in zip(given, real, strict=True):
            if isinstance(source, Array) and np.may_share_memory(result, array):
                source.buffer.frozen = why


def constant_method(owner: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    changes = (is_pandas(owner) or isinstance(owner, np.ndarray)) and not is_pure(name)
    if changes or name in ("now", "today"):
        return _unknown(f"`.{name}()`", strictly=True)
    return _constant_or_unknown(getattr(owner, name), f"`.{name}()`", *args, **kwargs)


def _constant_or_unknown(function: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    def one(*values: Any) -> Any:
        try:
            return on_constants(function, *values, **kwargs)
        except Varies:
            acts = _may_act(function, values, kwargs)
            opaque = None if acts else first_opaque(values)
            return skipped(opaque) if opaque else _unknown(f"{name} of values that vary", acts)

    few = math.prod(len(x.alternatives) for x in args if isinstance(x, Union)) <= flow.MAX_SIZES
    return flow.each(one, *args) if few else one(*args)


def _may_act(function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether a call that is skipped could write, or run the env's code."""
    given = kwargs
    with suppress(TypeError, ValueError):
        given = kwargs | inspect.signature(function).bind(*args, **kwargs).arguments
    writes = any(given.get(name) not in (None, False) for name in WRITING_OPTIONS)
    calls = any(type_of(x) in (FunctionType, MethodType) for x in (*args, *kwargs.values()))
    return writes or calls


def _unknown(what: str, strictly: bool) -> Opaque:
    """It changes nothing, so only a use of its result has to be refused."""
    why = reason(
        f"There is no rule for {what}. Write it with arithmetic and NumPy's basic functions, or "
        "work it out in __init__."
    )
    return refuse(why) if strictly else skipped(Opaque(why))


def first_opaque(values: Any) -> Opaque | None:
    nested = (x.items if isinstance(x, List) else x for x in values if isinstance(x, List | tuple))
    every = itertools.chain(values, *nested)
    return next((x for x in every if isinstance(x, Opaque)), None)


def _rule_for(function: Any) -> Callable[..., Any] | None:
    module, name = getattr(function, "__module__", None), getattr(function, "__name__", "")
    if isinstance(function, np.ufunc) or not (isinstance(module, str) and isinstance(name, str)):
        return None
    is_listed = f"{module}.".startswith(tuple(f"{each}." for each in PURE_MODULES))
    is_safe = is_pure(name) and not module.startswith(IMPURE_MODULES)
    is_free = isinstance(getattr(function, "__self__", None), type(math) | None)
    if (is_listed and is_safe and is_free) or any(function is each for each in PURE_BUILTINS):
        return partial(_constant_or_unknown, function, name_of(function))
    return None


FAMILIES.append(_rule_for)
