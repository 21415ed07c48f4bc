"""References: the places in Python objects that hold a value, in a form that can be assigned to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

MISSING: Any = type("Missing", (), {"__repr__": lambda self: "<missing>"})()


class Ref(Protocol):
    """`get` returns `MISSING` where nothing is stored, and setting that deletes the value."""

    def get(self) -> Any: ...

    def set(self, value: Any) -> None: ...


class ItemRef(NamedTuple):
    """An element of a dict, list or deque."""

    container: Any
    key: Any

    def get(self) -> Any:
        if issubclass(type(self.container), dict):
            return dict.get(self.container, self.key, MISSING)
        return self.container[self.key]

    def set(self, value: Any) -> None:
        if value is MISSING:
            self.container.pop(self.key, None)
        else:
            self.container[self.key] = value


class AttributeRef(NamedTuple):
    """A closure cell's content, a slot of an instance, or an attribute of a class."""

    owner: Any
    name: str

    def get(self) -> Any:
        if issubclass(type(self.owner), type):
            return vars(self.owner).get(self.name, MISSING)
        try:
            return object.__getattribute__(self.owner, self.name)
        except (AttributeError, ValueError):
            return MISSING

    def set(self, value: Any) -> None:
        base = type if issubclass(type(self.owner), type) else object
        if value is not MISSING:
            base.__setattr__(self.owner, self.name, value)
        else:
            with suppress(AttributeError):
                base.__delattr__(self.owner, self.name)


class ScriptAttributeRef(NamedTuple):
    """An attribute that a TorchScript module keeps in C++."""

    module: Any
    name: str

    def get(self) -> Any:
        return self.module.getattr(self.name)

    def set(self, value: Any) -> None:
        self.module.setattr(self.name, value)


class TupleItemRef(NamedTuple):
    """An element of a tuple, which is set by replacing the tuple."""

    holder: Ref
    position: int

    def get(self) -> Any:
        return self.holder.get()[self.position]

    def set(self, value: Any) -> None:
        old = self.holder.get()
        items = [*old[: self.position], value, *old[self.position + 1 :]]
        self.holder.set(type(old)._make(items) if hasattr(old, "_make") else type(old)(items))


class GradientRef(NamedTuple):
    """A tensor's `grad`. A tensor without elements stands for None, so that it is always a slot."""

    leaf: Tensor

    def get(self) -> Tensor:
        with torch._C.DisableTorchFunction():
            gradient = self.leaf.grad
            return _no_gradient(self.leaf.device) if gradient is None else gradient

    def set(self, value: Tensor) -> None:
        self.leaf.grad = value if value.numel() else None


@functools.cache
def _no_gradient(device: torch.device) -> Tensor:
    """The first call may come during a trace, which must not get an op that later ones lack."""
    with torch.inference_mode(False), torch._C._DisableTorchDispatch():
        return torch.empty(0, device=device)


class ConstantRef(NamedTuple):
    """A value that cannot be replaced, such as the `__self__` of a bound method."""

    value: Any

    def get(self) -> Any:
        return self.value

    def set(self, value: Any) -> None:
        raise TypeError("this reference cannot be set")


class WeakRef(NamedTuple):
    """A root that a snapshot does not keep alive: the object that owns a fused method."""

    reference: Callable[[], Any]

    def get(self) -> Any:
        return self.reference()

    def set(self, value: Any) -> None:
        raise TypeError("this reference cannot be set")


class WeakAttributeRef(NamedTuple):
    """The `__dict__` or the `__class__` of such a root."""

    root: WeakRef
    name: str

    def get(self) -> Any:
        return AttributeRef(self.root.get(), self.name).get()

    def set(self, value: Any) -> None:
        AttributeRef(self.root.get(), self.name).set(value)


class Root(NamedTuple):
    """Where a walk starts, and the name that messages give it."""

    path: str
    ref: Ref


def redirected(ref: Ref, copies: dict[int, Any]) -> Ref:
    """The same place in the copy of its object, if that has one. `copies` goes by id."""
    if isinstance(ref, TupleItemRef):
        return TupleItemRef(redirected(ref.holder, copies), ref.position)
    if isinstance(ref, ItemRef | AttributeRef) and id(ref[0]) in copies:
        return type(ref)(copies[id(ref[0])], ref[1])
    return ref
