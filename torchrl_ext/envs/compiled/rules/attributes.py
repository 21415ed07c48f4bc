"""Attributes of objects, classes and modules."""

from __future__ import annotations

import enum
import functools
import inspect
import logging
import types
from dataclasses import dataclass
from functools import partial
from typing import Any

import gymnasium
import numpy as np

from torchrl_ext.envs.compiled.python import flow
from torchrl_ext.envs.compiled.python.calls import has_source
from torchrl_ext.envs.compiled.python.context import now, refuse
from torchrl_ext.envs.compiled.python.dispatch import (
    ATTRIBUTES,
    METHODS,
    Rule,
    Symbolic,
    call,
    find,
    rule,
    type_of,
)
from torchrl_ext.envs.compiled.python.heap import (
    IMMUTABLE,
    fresh,
    is_library,
    is_pandas,
    known,
    lift,
    lift_shared,
)
from torchrl_ext.envs.compiled.python.objects import Instance, Method
from torchrl_ext.envs.compiled.python.values import MISSING, Opaque
from torchrl_ext.envs.compiled.rules import dataframes
from torchrl_ext.envs.compiled.rules.constants import constant_method

LAZY_GENERATORS = (gymnasium.Env.np_random, gymnasium.Space.np_random)


@dataclass(eq=False)
class Super(Symbolic):
    after: type
    receiver: Any
    type = super


rule(super)(Super)


@rule(getattr)
def get_attribute(owner: Any, name: Any, *default: Any) -> Any:
    def one(owner: Any, name: Any) -> Any:
        if not default:
            return _get(owner, known(name))
        missing = flow.Target()
        now().handlers.append((AttributeError, missing))

        def attempt() -> Any:
            try:
                return (_get(owner, known(name)),)
            finally:
                now().handlers.pop()

        found = flow.region(missing, attempt)
        return flow.each(lambda each: default[0] if each is None else each[0], found)

    return flow.each(one, owner, name)


@rule(hasattr)
def _has_attribute(owner: Any, name: Any) -> Any:
    return flow.each(lambda value: value is not MISSING, get_attribute(owner, name, MISSING))


@rule(setattr)
def set_attribute(owner: Any, name: Any, value: Any) -> None:
    flow.each(lambda one, text: _set(known(one), known(text), value), owner, name)


def _member(classes: tuple[type, ...], name: str) -> tuple[Any, Any]:
    """The first class that defines it, and what that holds."""
    return next(((cls, vars(cls)[name]) for cls in classes if name in vars(cls)), (None, MISSING))


def _get(owner: Any, name: str) -> Any:
    if isinstance(owner, Instance):
        return _of_instance(owner, name)
    if isinstance(owner, Super):
        classes = type_of(owner.receiver).__mro__
        cls, member = _member(classes[classes.index(owner.after) + 1 :], name)
        if member is object.__init__:
            return Rule(lambda: None)
        return _bind(cls, name, member, owner.receiver)
    if isinstance(owner, Opaque):
        refuse(owner.reason)
    if name == "__class__":
        return type_of(owner)
    if (getter := find(ATTRIBUTES, owner, name)) is not None:
        return getter(owner)
    if (function := find(METHODS, owner, name)) is not None:
        return Method(Rule(function), owner)
    if (fallback := find(METHODS, owner, "__getattr__")) is not None:
        return fallback(owner, name)
    if isinstance(owner, types.ModuleType | type):
        return _of_namespace(owner, name)
    if dataframes.is_table(owner) and name in ("iloc", "iat", "loc", "at"):
        return dataframes.Indexer(owner, name in ("loc", "at"))
    cls, member = _member(type_of(owner).__mro__, name)
    if isinstance(owner, tuple) and name in getattr(owner, "_fields", ()):
        return flow.narrow(getattr(owner, name))
    if isinstance(owner, tuple | enum.Enum) and has_source(getattr(member, "fget", member)):
        return _bind(cls, name, member, owner)
    if isinstance(owner, (*IMMUTABLE, slice, np.ndarray)) or is_pandas(owner):
        value = flow.really(getattr, owner, name)
        if inspect.isroutine(value):
            return Rule(partial(constant_method, owner, name))
        return lift(value) if isinstance(owner, enum.Enum) else fresh(value)
    if isinstance(owner, np.ufunc | logging.Logger):
        return getattr(owner, name)
    if member is MISSING and type_of(owner) is not type(owner):
        flow.throw(AttributeError, name)
    refuse(
        f"There is no rule for `.{name}` of a {type_of(owner).__name__}. Work with numbers, lists, "
        "dicts, NumPy arrays and classes of your own."
    )


def _of_namespace(owner: Any, name: str) -> Any:
    value = flow.really(getattr, owner, name)
    is_variable = isinstance(owner, types.ModuleType) or not inspect.isroutine(value)
    top = types.SimpleNamespace(__module__=owner.__name__)
    if is_variable and not is_library(owner if isinstance(owner, type) else top):
        return lift_shared(value, owner, name)
    return lift(value, owner, name)


def _of_instance(owner: Instance, name: str) -> Any:
    classes = owner.type.__mro__
    if name == "__class__":
        return owner.type
    if name == "__dict__" or _member(classes, "__getattribute__")[0] not in (
        object,
        types.SimpleNamespace,
    ):
        refuse("There is no rule for __dict__ and __getattribute__. Name each attribute.")
    cls, member = _member(classes, name)
    if isinstance(member, property):
        return _bind(cls, name, member, owner)

    def fall_back(value: Any) -> Any:
        if value is not MISSING:
            return value
        if isinstance(member, functools.cached_property):
            owner.set(name, value := call(member.func, owner))
            return value
        if member is not MISSING and not isinstance(member, types.MemberDescriptorType):
            return _bind(cls, name, member, owner)
        if (getter := _member(classes, "__getattr__")[1]) is not MISSING:
            return call(getter, owner, name)
        flow.throw(AttributeError, name)

    value = owner.get(name)
    is_always_there = value is not MISSING and all(
        each is not MISSING for _, each in getattr(value, "alternatives", ())
    )
    return value if is_always_there else flow.each(fall_back, value)


def _bind(cls: Any, name: str, member: Any, receiver: Any) -> Any:
    if member is MISSING:
        flow.throw(AttributeError, name)
    if any(member is each for each in LAZY_GENERATORS) and receiver.real is not None:
        return lift(receiver.real.np_random, vars(receiver.real), "_np_random")
    if isinstance(member, property):
        return call(member.fget, receiver)
    if isinstance(member, types.FunctionType):
        return Method(member, receiver)
    if isinstance(member, staticmethod):
        return member.__func__
    if isinstance(member, classmethod):
        return Method(member.__func__, type_of(receiver))
    if hasattr(type(member), "__get__"):
        refuse(f"{name} is a {type(member).__name__}. Make it a plain method or a property.")
    return lift_shared(member, cls, name)


def _set(owner: Any, name: str, value: Any) -> None:
    if not isinstance(owner, Instance):
        refuse(
            f"This sets an attribute of a {type_of(owner).__name__}. Keep what changes in "
            "attributes of the env, or of its own helper objects."
        )
    classes = owner.type.__mro__
    member = _member(classes, name)[1]
    if _member(classes, "__setattr__")[0] not in (object, types.SimpleNamespace):
        refuse(f"{owner.type.__name__} has a __setattr__ of its own. Use plain attributes.")
    if isinstance(member, property):
        if member.fset is None or value is MISSING:
            flow.throw(AttributeError, name)
        call(member.fset, owner, value)
    elif hasattr(type(member), "__set__") and not isinstance(member, types.MemberDescriptorType):
        refuse(f"{name} is a {type(member).__name__}. Make it a plain attribute or a property.")
    elif member is MISSING and not owner.type.__dictoffset__:
        flow.throw(AttributeError, name)
    else:
        if value is MISSING:
            flow.present(owner.get(name), AttributeError, name)
        owner.set(name, value)
