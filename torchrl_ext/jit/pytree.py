"""Splits arguments and results into a hashable structure and a flat list of leaves.

A structure is a nested tuple whose first item says what it stands for. It uses private names of
tensordict, for speed.
"""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from torchrl_ext.fusion import Unfusable, is_plain
from torchrl_ext.jit.numbers import MARK, Number, current, kind_of

Structure = tuple[Any, ...]

TENSOR, NUMBER, CONSTANT, TEXT, TENSORDICT, SEQUENCE, MAPPING, SEEN, OBJECT = range(9)
MAX_DEPTH, MAX_NODES = 32, 4096

_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.Size, type(...)),
)


class Flattener:
    """Flattens some values, one after the other.

    Args:
        varies: Says whether one of Python's numbers is a leaf. Otherwise it is a constant.
        seen: Tensors and containers that are referred to, and not entered.

    Attributes:
        leaves: The tensors and the numbers.
        nodes: Each tensor and container, once. An `Unflattener` lists them in the same order.
        objects: Whatever is none of these.
        texts: The indices of the marks that were found in strings.
    """

    def __init__(
        self, varies: Callable[[Any], bool] = lambda _: False, seen: Iterable[Any] = ()
    ) -> None:
        self.leaves: list[Any] = []
        self.objects: list[Any] = []
        self.texts: set[int] = set()
        self.nodes = list(seen)
        self._varies = varies
        self._positions = {id(node): i for i, node in enumerate(self.nodes)}

    def add(self, value: Any, depth: int = 0) -> Structure:
        kind: Any = type(value)
        if (key := id(value)) in self._positions and kind is not tuple:
            return SEEN, self._positions[key]
        if kind is Tensor and is_plain(value):
            self._positions[key] = len(self.nodes)
            self.nodes.append(value)
            self.leaves.append(value)
            return TENSOR, value.dtype, value.shape, value.device, value.requires_grad
        if kind is TensorDict or kind in (dict, OrderedDict, list, tuple) or _is_record(kind):
            if depth > MAX_DEPTH or len(self.nodes) > MAX_NODES:
                raise Unfusable(
                    f"it takes or gives more than {MAX_NODES:,} tensors or {MAX_DEPTH} levels"
                )
            return self._add_container(value, kind, depth + 1)
        if kind is Number or (kind_of(value) and self._varies(value)):
            self.leaves.append(value)
            return NUMBER, kind_of(value)
        if kind is str and MARK in value and current.texts is not None:
            return self._add_text(value)
        if issubclass(kind, _CONSTANTS):
            # With its text, NaN is equal to itself and 0.0 is not equal to -0.0.
            return CONSTANT, kind, _Float(value) if issubclass(kind, float) else value
        self.objects.append(value)
        return OBJECT, len(self.objects) - 1

    def _add_container(self, value: Any, kind: type, depth: int) -> Structure:
        if not issubclass(kind, tuple):
            self._positions[id(value)] = len(self.nodes)
            self.nodes.append(value)
        if kind is list or issubclass(kind, tuple):
            return SEQUENCE, kind, tuple([self.add(item, depth) for item in value])
        entries = value._tensordict if kind is TensorDict else value
        items = tuple([self.add(item, depth) for item in entries.values()])
        if kind is TensorDict:
            return TENSORDICT, tuple(entries), items, *describe(value)
        return MAPPING, kind, tuple([self.add(key, depth) for key in entries]), items

    def _add_text(self, text: str) -> Structure:
        assert current.texts is not None
        parts = text.split(MARK)
        if len(parts) % 2 == 0 or not all(map(str.isdigit, parts[1::2])):
            raise Unfusable("it cuts up the text of a number. Format it where it is logged")
        indices = list(map(int, parts[1::2]))
        self.texts.update(indices)
        numbers = [current.texts[i] for i in indices]
        return TEXT, tuple(parts[::2]), tuple((self.add(number), spec) for number, spec in numbers)


class Unflattener:
    """Builds values from their structures, in the order in which they were flattened."""

    def __init__(
        self, leaves: Iterable[Any], objects: Iterable[Any] = (), seen: Iterable[Any] = ()
    ) -> None:
        self.nodes = list(seen)
        self._leaves, self._objects = iter(leaves), list(objects)

    def build(self, structure: Structure) -> Any:
        tag = structure[0]
        if tag == TENSOR:
            self.nodes.append(tensor := next(self._leaves))
            return tensor
        if tag == TENSORDICT:
            _, keys, items, batch_size, device, names, locked = structure
            self.nodes.append(
                data := TensorDict._new_unsafe(
                    {}, batch_size, device, names and list(names), nested=False
                )
            )
            data._tensordict.update(zip(keys, map(self.build, items), strict=True))
            return data.lock_() if locked else data
        if tag == NUMBER:
            leaf = next(self._leaves)
            return leaf.item() if type(leaf) is Tensor else leaf
        if tag == SEQUENCE and structure[1] is not list:
            _, kind, items = structure
            values = list(map(self.build, items))
            return kind._make(values) if hasattr(kind, "_make") else kind(values)
        if tag in (SEQUENCE, MAPPING):
            self.nodes.append(container := structure[1]())
            values = list(map(self.build, structure[-1]))
            if tag == SEQUENCE:
                container += values
            else:
                container.update(zip(map(self.build, structure[2]), values, strict=True))
            return container
        if tag == TEXT:
            numbers = [format(self.build(number), spec) for number, spec in structure[2]]
            return "".join(map("".join, zip(structure[1], [*numbers, ""], strict=True)))
        if tag == CONSTANT:
            return structure[2].value if type(structure[2]) is _Float else structure[2]
        return (self.nodes if tag == SEEN else self._objects)[structure[1]]


def describe(data: TensorDict) -> tuple[Any, ...]:
    """All of a TensorDict but its entries."""
    names = data._td_dim_names
    return data.batch_size, data.device, names and tuple(names), data.is_locked


def _is_record(kind: type) -> bool:
    """A named tuple, or the result of a function such as `torch.max`."""
    return issubclass(kind, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields"))


class _Float:
    def __init__(self, value: float) -> None:
        self.value, self._text = value, float.hex(value)

    def __eq__(self, other: object) -> bool:
        return type(other) is _Float and self._text == other._text

    def __hash__(self) -> int:
        return hash(self._text)
