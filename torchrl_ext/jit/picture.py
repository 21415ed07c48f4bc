"""All that a call leaves, described by paths, so that two calls from one moment can be compared.

It shares no code with what a replay does to leave those things.
"""

from __future__ import annotations

import itertools
import re
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.devices.compare import Pair, first_difference, largest_difference
from torchrl_ext.fusion import (
    Changes,
    Kept,
    Moment,
    Snapshot,
    extent_of,
    is_leaf,
    is_number,
    is_plain,
    namespace,
    storage_id,
    version_of,
)
from torchrl_ext.jit.arrays import as_tensor
from torchrl_ext.jit.pytree import Flattener, is_instance, owner_of

_DIGITS = re.compile(r" *([-+]?\d+\.?\d*(?:e[-+]?\d+)?)")


class Start:
    """The moment that both calls begin in, with names for its objects.

    Args:
        moment: It is given the arguments' tensors and containers here.
        arguments: Those of the real call.
        flat: The same, flattened. An instance that is not among its nodes is state.
    """

    def __init__(self, moment: Moment, arguments: dict[str, Any], flat: Flattener) -> None:
        self.moment, self.arguments, self.data = moment, arguments, set(map(id, flat.nodes))
        self.logs = {id(each): len(each) for each in flat.logs}
        self.names: dict[int, str] = {}
        self.numbers: dict[str, Any] = {}
        self.lengths: dict[str, int] = {}
        self.kept: dict[str, Any] = {}
        for path, value in arguments.items():
            self._add_argument(path, value)
        self.catch_up()

    def catch_up(self) -> None:
        """Take in what has joined the snapshot."""
        self.moment.catch_up()
        snapshot = self.moment.snapshot
        for path, _, value, _ in snapshot.holders:
            self.names.setdefault(id(value), path)
        for path, (ref, form) in snapshot.places.items():
            value = ref.get()
            if form is list:
                self.lengths.setdefault(path, len(value))
            elif type(form) is Kept:
                self.kept.setdefault(path, value)
            elif is_number(value):
                self.numbers.setdefault(path, value)

    def _add_argument(self, path: str, value: Any) -> None:
        if id(value) in self.names:
            return
        if type(value) is np.ndarray:
            value = as_tensor(value)
        if is_plain(value) and value.numel():
            self.moment.add_tensor(path, value)
        elif (entries := _entries(value, id(value) in self.data)) is not None:
            if not isinstance(value, tuple):
                self.names[id(value)] = path
                self.moment.add_container(value if type(value) in (list, deque) else entries)
            for key, item in () if id(value) in self.logs else entries.items():
                self._add_argument(f"{path}[{key!r}]", item)
        elif is_number(value):
            self.numbers[path] = value


class Picture:
    """What one call has done.

    Attributes:
        facts: What has to be equal: types, shapes, strides, shared memory, histories and texts.
        values: What has to agree to within rounding.
        left: Where each new tensor and array lies that the call leaves behind.
        draws: The state of each generator of the CPU.
    """

    def __init__(self, start: Start) -> None:
        self.facts: dict[str, Any] = {}
        self.values: dict[str, Tensor] = {}
        self.draws: dict[int, Tensor] = {}
        self._start, self._calls = start, 0
        self._seen: dict[int, tuple[str, Any]] = {}
        self._storages: dict[int, tuple[str, int]] = {}
        self._gradients: dict[int, list[tuple[str, range]]] = {}  # In each storage that has any.
        self._state: set[int] = set()
        self.left: list[Any] = []

    def add_call(self, callee: object, arguments: Any) -> None:
        """What a service is given. It is copied on the way there, so only the values count."""
        self._calls += 1
        self._add(f"what call {self._calls}, to {callee}, is given", arguments, False)

    def complete(self, result: Any, after: Snapshot, changes: Changes) -> None:
        start = self._start
        self._state = {id(each.value) for each in after.holders} | start.names.keys() - start.data
        self._state.update(id(each.ref.get()) for each in after.roots)
        for mark in start.moment.marks:
            self._storages.setdefault(storage_id(mark.alias), (mark.path, 0))
            self.facts[f"the version count of {mark.path}"] = version_of(mark.tensor) > mark.version
            if mark.values is not None and storage_id(mark.alias) in changes.written:
                self.values[mark.path] = mark.alias.clone()
        self.facts.update(after.tokens)
        for i, (slot, tensor) in enumerate(zip(after.slots, after.tensors, strict=True)):
            if tensor.numel() and storage_id(tensor) not in start.moment.left_out:
                self._add_tensor(f"the tensor in {slot.path}", tensor, True, i in after.gradients)
        for path, (ref, form) in after.places.items():
            value = ref.get()
            if type(form) is Kept and value is start.kept.get(path):
                continue
            self._add(path, value[start.lengths[path] :] if path in start.lengths else value, True)
        new = {
            i
            for i, t in enumerate(after.tensors)
            if t.numel() and storage_id(t) not in start.moment.storages
        }
        new -= after.gradients.keys()
        for path, _, value, slots in after.holders:
            self._seen.setdefault(id(value), (path, value))
            if not new.isdisjoint(slots):  # Was its old self written into, or replaced?
                self.facts[f"the object in {path}"] = start.names.get(id(value))
        for path, value in {**start.arguments, "the result": result}.items():
            self._add(path, value, True)
        for key, (generator, _) in start.moment.generators.items():
            if generator.device == CPU.torch:
                self.draws[key] = generator.get_state()

    def has_memory_of(self, tensor: Tensor) -> bool:
        """Whether the state, an argument or the result lies in the same storage."""
        return storage_id(tensor) in self._storages

    def drew_otherwise(self, other: Picture) -> bool:
        both = self.draws.keys() & other.draws.keys()
        return not all(self.draws[key].equal(other.draws[key]) for key in both)

    def difference(
        self, other: Picture, tolerance: float | None, rerun: Callable[[], Picture] | None = None
    ) -> str | None:
        """How another picture differs from this true one. With no tolerance, every bit counts."""
        for path in {**self.facts, **other.facts}:
            if self.facts.get(path, self) != other.facts.get(path, other):
                return f"{path} is not as the function leaves it"
        if self.drew_otherwise(other):
            return "other random numbers are drawn"
        old, paths = self._old_values(), list({**self.values, **other.values})

        def values_of(picture: Picture) -> list[Tensor]:
            values = {**self.values, **old, **picture.values}  # Some are left as they were.
            return [values[path] for path in paths]

        pairs = [
            Pair(path, actual, expected, _if_alike(old.get(path), expected))
            for path, actual, expected in zip(paths, values_of(other), values_of(self), strict=True)
        ]
        if tolerance is None:
            pair = next((p for p in pairs if largest_difference(p.actual, p.expected)), None)
        else:
            pair = first_difference(pairs, tolerance, rerun and (lambda: values_of(rerun())))
        return (
            pair and f"{pair.name} differs by {largest_difference(pair.actual, pair.expected):.3g}"
        )

    def _old_values(self) -> dict[str, Tensor]:
        old = {path: _as_tensor(number) for path, number in self._start.numbers.items()}
        for mark in self._start.moment.marks:
            if mark.values is not None:
                old[mark.path] = old[f"the tensor in {mark.path}"] = mark.values
        return old

    def _add(self, path: str, value: Any, whole: bool, depth: int = 0) -> None:
        """With `whole`, the identity of containers and the memory of tensors count too."""
        kind, is_data = type(value), whole and id(value) not in self._state
        if is_plain(value):
            self._add_tensor(
                path if path not in self.values else f"the tensor in {path}", value, whole
            )
        elif is_number(value):
            self.facts[f"the type of {path}"] = kind
            self.values[path] = _as_tensor(value)
        elif id(value) not in self._state and (tensor := as_tensor(value)) is not None:
            self.facts[f"the type of {path}"] = kind
            self._add_tensor(f"the array in {path}", tensor, False)
            if whole and kind is np.ndarray:
                first, _ = self._seen.setdefault(id(value), (path, value))
                self.facts[f"the identity of {path}"] = first
                if id(value) not in self._start.data:
                    self.left.append(extent_of(tensor))
        elif (owner := owner_of(value)) is not None:
            self.facts[path] = value.__name__
            self._add(f"{path}.__self__", owner, whole, depth + 1)
        elif kind is str and not whole:
            self.facts[path] = _DIGITS.sub("0", value)
            numbers = list(map(float, _DIGITS.findall(value)))
            for i, number in enumerate(numbers):
                self.values[f"number {i + 1} of {path}"] = _as_tensor(number)
        elif (entries := _entries(value, is_data)) is None or depth > 2 * 32:
            is_state = id(value) in self._seen
            self.facts[path] = kind, self._seen[id(value)][0] if is_state else _constant(value)
        elif whole and id(value) in self._seen and self._seen[id(value)][0] != path and depth:
            self.facts[f"the identity of {path}"] = self._seen[id(value)][0]
        else:
            if whole and not isinstance(value, tuple):
                first, _ = self._seen.setdefault(id(value), (path, value))
                self.facts[f"the identity of {path}"] = first, self._start.names.get(id(value))
            self.facts[f"the form of {path}"] = kind, list(entries), _form(value, whole)
            known = self._start.logs.get(id(value), 0)
            for key, item in itertools.islice(entries.items(), known, None):
                self._add(f"{path}[{key!r}]", item, whole, depth + 1)

    def _add_tensor(self, path: str, tensor: Tensor, whole: bool, is_grad: bool = False) -> None:
        self.facts[f"the shape, dtype or device of {path}"] = _tensor_form(tensor)
        if not tensor.numel():
            return
        if whole:
            steps = zip(tensor.shape, tensor.stride(), strict=True)
            self.facts[f"the strides of {path}"] = [stride for size, stride in steps if size > 1]
            self.facts[f"the history of {path}"] = tensor.requires_grad, is_leaf(tensor)
            self.facts[f"the conjugation of {path}"] = tensor.is_conj(), tensor.is_neg()
            self.facts[f"the inference mode of {path}"] = tensor.is_inference()
            self.facts[f"the attributes of {path}"] = type(tensor), list(vars(tensor))
            self.facts[f"the memory of {path}"] = self._place_of(path, tensor, is_grad)
            if storage_id(tensor) in self._start.moment.storages:
                return
            self.left.append(extent_of(tensor))
        self.values[path] = tensor.detach().clone()

    def _place_of(self, path: str, tensor: Tensor, is_grad: bool) -> tuple[str, int]:
        """The first tensor that was seen in its storage, and how far from that one it begins.

        A kernel may return several gradients side by side in one buffer, as cuDNN's recurrent ones
        do. Each of those counts as having memory of its own.
        """
        key, offset = storage_id(tensor), int(tensor.storage_offset())
        is_new = key not in self._storages
        first, origin = self._storages.setdefault(key, (path, offset))
        if is_grad and is_new:
            self._gradients[key] = []
        if (parts := self._gradients.get(key)) is None:
            return first, offset - origin
        for first, span in parts:
            if offset in span:
                return first, offset - span.start
        parts.append((path, range(offset, offset + tensor.numel())))
        return path, 0


def _entries(value: Any, is_data: bool) -> Mapping[Any, Any] | None:
    kind = type(value)
    if kind is TensorDict:
        return value._tensordict
    if issubclass(kind, dict) and kind.__module__ in ("builtins", "collections"):
        return value
    if kind in (list, deque) or issubclass(kind, tuple):
        return dict(enumerate(value))
    return namespace(value) if is_data and is_instance(value) else None


def _form(value: Any, whole: bool) -> object:
    if type(value) is not TensorDict:
        return None
    return value.batch_size, value.device, value.names, whole and value.is_locked


def _constant(value: Any) -> object:
    """Some objects compare in ways of their own, or not at all."""
    is_simple = str(type(value).__module__).partition(".")[0] in ("builtins", "numpy", "torch")
    return repr(value) if is_simple and not isinstance(value, Tensor) else id(value)


def _as_tensor(number: Any) -> Tensor:
    dtype = torch.int64 if type(number) is int else torch.float64
    return torch.tensor(number, dtype=dtype, device=CPU.torch)


def _tensor_form(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device


def _if_alike(old: Tensor | None, new: Tensor) -> Tensor | None:
    alike = old is not None and _tensor_form(old) == _tensor_form(new)
    return old if alike else None
