"""Calls of functions that are written in Python, and of the classes that have such code."""

from __future__ import annotations

import ast
import copy
import dataclasses
import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

from torchrl_ext.envs.compiled.errors import NO_RULE_FOR_ARGUMENTS, TooLarge
from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.dispatch import FAMILIES, call, type_of
from torchrl_ext.envs.compiled.python.expressions import evaluate
from torchrl_ext.envs.compiled.python.frames import Frame, Function
from torchrl_ext.envs.compiled.python.heap import is_library, is_plain_class, known, lift
from torchrl_ext.envs.compiled.python.loops import Body
from torchrl_ext.envs.compiled.python.objects import Dict, Instance, Iterator
from torchrl_ext.envs.compiled.python.source import is_generator, local_names, source_of
from torchrl_ext.envs.compiled.python.statements import run
from torchrl_ext.envs.compiled.python.values import MISSING

MAX_DEPTH = 64


def has_source(function: Any) -> bool:
    if not isinstance(function, types.FunctionType):
        return False
    module = types.SimpleNamespace(__module__=function.__globals__.get("__name__"))
    return not is_library(module)  # A decorator changes the function's own `__module__`.


def _rule_for(function: Any) -> Callable[..., Any] | None:
    if isinstance(function, Function):
        return partial(_invoke, function)
    if isinstance(function, types.FunctionType) and hasattr(function, "registry"):
        return partial(_by_class, function)
    if has_source(function):
        return partial(_invoke, _read(function))
    if isinstance(function, Instance):
        return partial(call, call(getattr, function, "__call__"))
    if type(function) is partial:
        keywords = {name: lift(value) for name, value in function.keywords.items()}
        return partial(call, lift(function.func), *lift(function.args), **keywords)
    if isinstance(function, type) and issubclass(function, tuple) and hasattr(function, "_fields"):
        return partial(_named_tuple, function)
    if isinstance(function, type) and is_plain_class(function) and _is_made_plainly(function):
        return partial(_construct, function)
    return None


FAMILIES.append(_rule_for)


def _by_class(function: Any, first: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A `functools.singledispatch`, such as Gymnasium's `flatten`."""

    def one(each: Any) -> Any:
        return call(function.dispatch(type_of(known(each))), each, *args, **kwargs)

    return flow.each(one, first)


def _read(function: types.FunctionType) -> Function:
    code, given = function.__code__, function.__defaults__ or ()
    names = code.co_varnames[code.co_argcount - len(given) : code.co_argcount]
    defaults = dict(zip(names, given, strict=True)) | (function.__kwdefaults__ or {})
    return Function(source_of(function), function, {k: lift(v) for k, v in defaults.items()})


def _invoke(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    tree = function.source.tree
    if (arguments := _bound(tree.args, function.defaults, args, kwargs)) is None:
        if not function.is_own:
            refuse(NO_RULE_FOR_ARGUMENTS)
        flow.throw(TypeError, "a call has the wrong arguments")

    def body(consumer: Body | None = None) -> Any:
        stack, recursions = now().stack, now().recursions
        if len(stack) >= MAX_DEPTH:
            raise TooLarge(f"its calls are nested more than {MAX_DEPTH} deep")
        frame = Frame(function, local_names(tree), function.parent)
        frame.variables.cells, frame.consumer = arguments, consumer
        stack.append(frame.position(tree))
        outer = recursions.get(tree)  # A function that calls itself is a loop.
        recursions[tree] = rounds = copy.copy(outer) if outer else flow.Unrolling()
        try:
            if frame.is_own:
                rounds.begin_round()
            if isinstance(tree, ast.Lambda):
                return evaluate(tree.body, frame)
            return flow.region(frame.end, partial(run, tree.body, frame))
        finally:
            stack.pop()
            recursions[tree] = outer

    return Iterator(body) if is_generator(tree) else body()


def _bound(
    parameters: ast.arguments, defaults: dict[str, Any], args: Any, kwargs: dict[str, Any]
) -> dict[str, Any] | None:
    """The value of each parameter, if the arguments fit."""
    positional = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
    by_name = [each.arg for each in (*parameters.args, *parameters.kwonlyargs)]
    found = dict(zip(positional, args, strict=False))
    named = {name: value for name, value in kwargs.items() if name in by_name}
    is_wrong = bool(found.keys() & named.keys())
    found = defaults | found | named
    is_wrong |= not found.keys() >= {*positional, *by_name}
    if parameters.vararg:
        found[parameters.vararg.arg] = args[len(positional) :]
    if parameters.kwarg:
        found[parameters.kwarg.arg] = others = Dict(dict)
        others.cells = {name: value for name, value in kwargs.items() if name not in named}
    is_wrong |= len(args) > len(positional) and not parameters.vararg
    is_wrong |= len(kwargs) > len(named) and not parameters.kwarg
    return None if is_wrong else found


def _is_made_plainly(kind: Any) -> bool:
    is_default = kind.__new__ is object.__new__ or kind is types.SimpleNamespace
    return is_default and type(kind).__call__ is type.__call__ and not hasattr(kind, "__del__")


def _named_tuple(kind: Any, /, *args: Any, **kwargs: Any) -> Any:
    return flow.really(partial(kind, *args, **kwargs))


def _construct(kind: Any, /, *args: Any, **kwargs: Any) -> Instance:
    made, initialise = Instance(kind), kind.__init__
    if dataclasses.is_dataclass(kind) and is_generated(initialise):
        given = flow.really(partial(inspect.signature(made.type).bind, *args, **kwargs)).arguments
        for field in dataclasses.fields(kind):
            made.set(field.name, given[field.name] if field.name in given else _default(field))
        if hasattr(kind, "__post_init__"):
            call(kind.__post_init__, made)
    elif kind is types.SimpleNamespace:
        made.cells = kwargs
    elif initialise is not object.__init__:
        call(initialise, made, *args, **kwargs)
    return made


def is_generated(function: Any) -> bool:
    """Whether `dataclass` has written it."""
    return isinstance(function, types.FunctionType) and function.__code__.co_filename == "<string>"


def _default(field: dataclasses.Field[Any]) -> Any:
    if field.default_factory is not dataclasses.MISSING:
        return call(lift(field.default_factory))
    return MISSING if field.default is dataclasses.MISSING else lift(field.default)
