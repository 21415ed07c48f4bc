"""Tells quickly whether a call's arguments have a structure that is known.

Only its yes counts. After a no, the arguments are flattened as usual.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter, is_, itemgetter
from types import MethodType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from torchrl_ext.fusion import instance_layout, is_number, tensor_guard
from torchrl_ext.jit.arguments import Arguments, Flat
from torchrl_ext.jit.arrays import as_tensor
from torchrl_ext.jit.pytree import (
    ARRAY,
    CONSTANT,
    INSTANCE,
    LOG,
    METHOD,
    NUMBER,
    OBJECT,
    SEEN,
    SEQUENCE,
    TENSOR,
    TENSORDICT,
    Flattener,
    Structure,
    Unflattener,
    describe,
)


class Pattern:
    """The structure of one call's arguments.

    A match lists the keywords' dict, the positional arguments, and then what each container holds.
    All else here is a position in that list.

    Attributes:
        is_usable: False for arguments that no pattern describes in full.
    """

    def __init__(self, sample: Arguments) -> None:
        self.is_usable = not any(each.requires_grad for each in sample.tensors) and not any(
            kind.__dictoffset__ and instance_layout(kind)[0] and kind is not SimpleNamespace
            for kind in sample.kinds
        )
        self._objects = sample.objects
        self._containers: list[tuple[int, Any, Any, Any]] = []  # With keys or length, and form.
        self._fixed: list[tuple[int, Any, Structure]] = []  # Constants and other objects.
        self._numbers: list[tuple[int, type]] = []
        self._repeats: list[tuple[int, int]] = []
        self._positions: dict[str, list[int]] = {"nodes": [], "leaves": [], "tensors": []}
        (_, _, positional), keywords = sample.structure[2]
        self._count, self._listed = len(positional), 1 + len(positional)
        for at, structure in enumerate(positional, 1):
            self._add(structure, at)
        self._add(keywords, 0)
        self._has_keywords = bool(sample.call.kwargs)
        if not self._has_keywords:
            self._containers.pop()
        self._nodes, self._leaves, self._tensors = map(_picker, self._positions.values())
        self._guard = tensor_guard(sample.tensors)
        # In inference mode, that guard does not see which tensors were made there.
        self._inference = torch.is_inference_mode_enabled() and [
            each.is_inference() for each in sample.tensors
        ]

    def match(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Flat | None:
        if len(args) != self._count or (kwargs and not self._has_keywords):
            return None
        container: Any
        values: list[Any] = [kwargs, *args]
        for at, kind, keys, form in self._containers:
            container = values[at]
            if type(container) is not kind:
                return None
            if kind is TensorDict:
                if describe(container) != form:
                    return None
                container = container._tensordict
            elif form:
                container = form(container)
            if type(keys) is int:
                if len(container) != keys:
                    return None
                values += container
            elif len(container) == len(keys) and (
                all(map(is_, container, keys)) or _are_equal_keys(container, keys)
            ):
                values += container.values()
            else:
                return None
        for at, expected, structure in self._fixed:
            if values[at] is not expected and not _is_equal_constant(values[at], structure):
                return None
        for at, kind in self._numbers:
            if type(values[at]) is not kind or not is_number(values[at]):
                return None
        for at, first in self._repeats:
            if values[at] is not values[first]:
                return None
        nodes, tensors = self._nodes(values), self._tensors(values)
        if len(nodes) > 2 and len(set(map(id, nodes))) != len(nodes):
            return None
        for tensor in tensors:
            if type(tensor) is not Tensor:
                return None
        if not self._guard(*tensors):
            return None
        for tensor in tensors:
            if tensor.grad is not None or tensor.__dict__:
                return None
        if self._inference and [*map(Tensor.is_inference, tensors)] != self._inference:
            return None
        return Flat(nodes, self._leaves(values) if self._numbers else tensors, tensors)

    def _add(self, structure: Structure, at: int) -> None:
        tag, positions = structure[0], self._positions
        if tag == TENSOR:
            for each in positions.values():
                each.append(at)
        elif tag == NUMBER:
            positions["leaves"].append(at)
            self._numbers.append((at, structure[1]))
        elif tag == SEEN:
            self._repeats.append((at, positions["nodes"][structure[1]]))
        elif tag in (CONSTANT, OBJECT):
            self._fixed.append((at, Unflattener((), self._objects).build(structure), structure))
        else:
            self._add_container(structure, at)

    def _add_container(self, structure: Structure, at: int) -> None:
        tag = structure[0]
        form: Any = None  # That of a TensorDict, or else what gives the items.
        kind: Any
        keys: Any
        if tag == TENSORDICT:
            kind, (_, keys, items), form = TensorDict, structure[:3], structure[3:]
        elif tag == SEQUENCE:
            _, kind, items = structure
            keys = len(items)
        elif tag == LOG:
            kind, keys, items, form = list, 0, (), lambda _: ()
        elif tag == ARRAY:
            kind, keys, items, form = structure[1], 1, structure[2:], lambda a: [as_tensor(a)]
        elif tag == METHOD:
            kind, keys, items, form = MethodType, 2, structure[1:], _parts_of_method
        else:
            (_, kind, names, items), form = structure, vars if tag == INSTANCE else None
            self.is_usable &= all(name[:2] == (CONSTANT, str) for name in names)
            keys = tuple(name[-1] for name in names)
        if tag != METHOD and not issubclass(kind, tuple | np.generic):
            self._positions["nodes"].append(at)
        self._containers.append((at, kind, keys, form))
        first, self._listed = self._listed, self._listed + len(items)
        for inner, item in enumerate(items, first):
            self._add(item, inner)


_parts_of_method = attrgetter("__func__", "__self__")


def _picker(positions: list[int]) -> Callable[[list[Any]], Sequence[Any]]:
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


def _are_equal_keys(mapping: dict[Any, Any], keys: tuple[str, ...]) -> bool:
    return all(type(key) is str for key in mapping) and tuple(mapping) == keys


def _is_equal_constant(value: Any, structure: Structure) -> bool:
    is_alike = structure[0] == CONSTANT and type(value) is structure[1]
    return is_alike and Flattener().add(value) == structure
