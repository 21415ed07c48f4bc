"""What a function keeps for others to read, such as its last distribution or a dict of metrics.

A replay makes such an object anew, as it does a result. So the old one may be of any shape, and
anyone may replace it, if the function never looks at it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torch import Tensor

from torchrl_ext.fusion import AttributeRef, ItemRef, Retry, Snapshot, is_code, is_leaf, is_number
from torchrl_ext.jit.numbers import StandInType, refuse_operators


class Unread(metaclass=StandInType):
    """Stands for the old object in a rehearsal, to prove that nothing but its type is used.

    Args:
        kind: That type.
        on_use: Is called for any other use, which ends the rehearsal.
    """

    __slots__ = ("kind", "on_use")

    def __init__(self, kind: type, on_use: Any) -> None:
        object.__setattr__(self, "kind", kind)
        object.__setattr__(self, "on_use", on_use)

    def __getattribute__(self, name: str) -> Any:
        kind = object.__getattribute__(self, "kind")
        if name == "__class__" and not issubclass(kind, Tensor):  # C++ would take it for one.
            return kind
        return use(self)


def use(unread: Unread, *others: Any, **more: Any) -> Any:
    object.__getattribute__(unread, "on_use")()
    raise Retry


refuse_operators(Unread, use, "call", "setattr", "delattr")


def _is_users(path: str, snapshot: Snapshot) -> bool:
    """What a library replaces in its own objects is a cache, which it also reads."""
    name = path.rpartition(".")[2].partition("[")[0]
    return name in snapshot.names.by_user


def _are_numbers(value: object) -> bool:
    """Such as the last rates of a scheduler."""
    return type(value) is list and bool(value) and all(map(is_number, value))


def grown(old: Snapshot, new: Snapshot, changed: Collection[str]) -> Iterator[str]:
    """The lists that others have made longer, such as a logger's."""
    lists = {each.path for each in old.holders if type(each.value) is list}.intersection(changed)
    for path, ref, value, _ in new.holders:
        if (
            path in lists
            and type(value) is list
            and isinstance(ref, ItemRef | AttributeRef)
            and _is_users(path, new)
        ):
            yield path


def made_anew(before: Snapshot, after: Snapshot, changed: Collection[str]) -> Iterator[str]:
    """The outermost places in which a call has put a new object for one of the same type.

    It holds new tensors, or a path that has `changed`. A bare tensor counts only if a slot could
    not take it, as it has another shape or history.
    """
    old: dict[str, Any] = {each.path: each.value for each in before.holders}
    known = set(map(id, before.tensors))
    outer: tuple[str, ...] = ()
    for path, ref, value, slots in reversed(after.holders):  # The outer one first.
        former = old.get(path, value)
        if former is value or path.startswith(outer):
            continue
        outer = f"{path}.", f"{path}["
        has_news = any(
            id(after.tensors[i]) not in known and i not in after.gradients for i in slots
        )
        has_news |= any(each == path or each.startswith(outer) for each in changed)
        is_alike = type(former) is type(value) and not is_code(value)
        if (
            is_alike
            and isinstance(ref, ItemRef | AttributeRef)
            and (_are_numbers(value) or (has_news and _is_users(path, after)))
        ):
            yield path
    tensors = {slot.path: each for slot, each in zip(before.slots, before.tensors, strict=True)}
    inner = {
        i for each in after.holders if old.get(each.path) is not each.value for i in each.slots
    }
    for i, ((path, ref), new) in enumerate(zip(after.slots, after.tensors, strict=True)):
        former = tensors.get(path, new)
        if former is not new and i not in inner and _is_users(path, after):
            is_other = (former.shape, is_leaf(former)) != (new.shape, is_leaf(new))
            if (
                is_other
                and isinstance(ref, ItemRef | AttributeRef)
                and type(former) is type(new) is Tensor
            ):
                yield path
