"""What `fuse` returns for a module: another module, with the same attributes, whose call is fused.

It is an instance of a subclass, and shares the plain module's `__dict__`. So parameters, buffers,
hooks and flags exist once, under the same names, and whatever is done to either is done to both.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from tensordict import is_tensor_collection
from torch import Tensor, nn

from torchrl_ext.fusion import PARTS, namespace, quiet_subclass

# After a forward pass that needed gradients, so many with gradients enabled run plainly unseen.
TRAINING_CALLS = 1000
_OF_THE_FUNCTION = ("plan", "repeat", "map")
_set_class = vars(object)["__class__"].__set__


def is_shareable(module: object) -> bool:
    """Whether it is a module with all its attributes in its `__dict__`."""
    bases = type(module).__mro__
    return nn.Module in bases and not any(vars(base).get("__slots__") for base in bases)


def fused_module(module: Any, function_type: Any) -> Any:
    """`function_type` is `FusedFunction`, which makes the calls."""
    base: Any = type(module)
    fused = object.__new__(_subclass(base, function_type))
    _attach(fused, module, function_type)
    return fused


class _Forward:
    """The calls of one module. A graph cannot make a forward pass that a gradient flows through."""

    def __init__(self, module: nn.Module, function: Any) -> None:
        self.module, self.function = module, function
        self.repeat, self.map = self._noting(function.repeat), self._noting(function.map)
        self._plain_calls_left = 0
        self._plain_plan: Any = None
        self._was_plain = False

    @property
    def plan(self) -> Any:
        return self._plain_plan if self._was_plain else self.function.plan

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        has_gradients = torch.is_grad_enabled()
        self._was_plain = has_gradients and self._plain_calls_left > 0
        if self._was_plain:
            self._plain_calls_left -= 1
            return self.module(*args, **kwargs)
        result = self.function(*args, **kwargs)
        if has_gradients and (plan := self.function.plan).path == "stock":
            self._plain_plan = plan
            self._plain_calls_left = TRAINING_CALLS if _needs_gradient(result) else 0
        return result

    def _noting(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def run(*args: Any, **kwargs: Any) -> Any:
            self._was_plain = False
            return method(*args, **kwargs)

        return run


def _needs_gradient(result: Any) -> bool:
    if isinstance(result, Tensor) or is_tensor_collection(result):
        return result.requires_grad
    if isinstance(result, torch.distributions.Distribution):
        result = vars(result)
    if isinstance(result, dict):
        result = list(result.values())
    return isinstance(result, list | tuple) and any(map(_needs_gradient, result))


def _attach(fused: Any, module: nn.Module, function_type: Any) -> None:
    object.__setattr__(fused, "__dict__", namespace(module))
    object.__setattr__(fused, "__wrapped__", module)
    object.__setattr__(fused, "_fused_forward", _Forward(module, function_type(module)))


@functools.cache
def _subclass(base: Any, function_type: Any) -> Any:
    def initialise(self: Any, /, *args: Any, **kwargs: Any) -> None:
        """For methods that make their like with `type(self)(...)`."""
        _attach(self, base(*args, **kwargs), function_type)

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = self._fused_forward.call(args, kwargs)
        if type(self.__wrapped__) is not base:  # A lazy module has changed its class.
            follow_class(self)
        return result

    def get_attribute(self: Any, name: str) -> Any:
        """The module's own `plan`, `repeat` or `map` comes first, as its methods may use that."""
        if name in ("__wrapped__", "_fused_forward"):
            raise AttributeError(name)
        if name in _OF_THE_FUNCTION and not hasattr(self.__wrapped__, name):
            return getattr(self._fused_forward, name)
        return getattr(self.__wrapped__, name)

    def set_class(self: Any, cls: type) -> None:
        """As `torch.nn.utils.parametrize` does."""
        self.__wrapped__.__class__ = cls
        follow_class(self)

    def follow_class(self: Any) -> None:
        _set_class(self, _subclass(self.__class__, function_type))

    def deep_copy(self: Any, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(self.__wrapped__, memo)
        return memo[id(self)] if id(self) in memo else fused_module(module, function_type)

    members = {
        "__slots__": ("__wrapped__", "_fused_forward"),
        "__module__": __name__,
        "__doc__": base.__doc__,
        "__init__": initialise,
        "__call__": call,
        "__getattr__": get_attribute,
        "__class__": property(lambda self: type(self.__wrapped__), set_class),
        # Equal to the plain module, so that what visits each module once does not visit both.
        "__eq__": lambda self, other: self is other or self.__wrapped__ == _plain(other),
        "__hash__": lambda self: hash(self.__wrapped__),
        # A copy starts with no traces.
        "__reduce_ex__": lambda self, _: (fused_module, (self.__wrapped__, function_type)),
        "__copy__": lambda self: fused_module(copy.copy(self.__wrapped__), function_type),
        "__deepcopy__": deep_copy,
    }
    subclass = quiet_subclass(base, members)
    function_type.register(subclass)
    PARTS[subclass] = ("__wrapped__",)
    return subclass


def _plain(value: Any) -> Any:
    return value.__wrapped__ if "_fused_forward" in vars(type(value)) else value
