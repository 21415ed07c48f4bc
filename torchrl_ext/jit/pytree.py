"""Splits arguments and results into a hashable structure and a flat list of leaves.

A structure is a nested tuple whose first item says what it stands for. It uses private names of
tensordict, for speed.
"""

from __future__ import annotations

import enum
import types
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.fusion import (
    Unfusable,
    instance_layout,
    is_library,
    is_library_class,
    is_number,
    is_plain,
    namespace,
)
from torchrl_ext.jit import texts
from torchrl_ext.jit.arrays import SCALARS, Array, as_numpy, as_tensor
from torchrl_ext.jit.followed import Appended, Log
from torchrl_ext.jit.kept import Unread, use
from torchrl_ext.jit.numbers import Number

Structure = tuple[Any, ...]
Edits = list[tuple[int, dict[Any, Any]]]  # Positions among some nodes, each with its new entries.

TENSOR, NUMBER, CONSTANT, TEXT, TENSORDICT, SEQUENCE, MAPPING, SEEN, OBJECT, KNOWN = range(10)
INSTANCE, ARRAY, LOG, METHOD = range(10, 14)
MAX_DEPTH, MAX_NODES = 32, 4096

_CONSTANTS = (
    *(type(None), bool, int, float, complex, str, bytes, range, enum.Enum, np.generic),
    *(torch.dtype, torch.device, torch.Size, type(...), np.dtype),
)
_INEXACT = (float, complex, np.inexact)


class Flattener:
    """Flattens some values, one after the other.

    Args:
        varies: Says whether a number is a leaf. Otherwise it is a constant.
        seen: Tensors and containers that are referred to, and not entered.
        known: Other objects that are referred to: a position for each, by its id.

    Attributes:
        leaves: The tensors and the numbers.
        nodes: Each tensor, array and container, once. An `Unflattener` has the same order.
        objects: Whatever is none of these.
        kinds: The types that may have members of the user's, such as a named tuple's.
        count: How many values it has met.
        texts: The indices of the marks that were found in strings.
        has_arrays: Whether it has taken any of NumPy's, each as a tensor in its memory.
        logs: The lists that it has not looked into.
    """

    takes_arrays = True

    def __init__(
        self,
        varies: Callable[[Any], bool] = lambda _: False,
        seen: Iterable[Any] = (),
        known: Mapping[int, int] | None = None,
    ) -> None:
        self.leaves: list[Any] = []
        self.objects: list[Any] = []
        self.kinds: dict[type, None] = {}
        self.texts: set[int] = set()
        self.has_arrays = False
        self.logs: list[list[Any]] = []
        self._tensors_met = 0
        self.nodes, self.count = list(seen), 0
        self._varies, self._known = varies, known or {}
        self._positions = {id(node): i for i, node in enumerate(self.nodes)}

    def add(self, value: Any, depth: int = 0) -> Structure:
        kind: Any = type(value)
        self.count += 1
        if (key := id(value)) in self._positions:
            self._tensors_met += issubclass(kind, Tensor | Array)
            return SEEN, self._positions[key]
        if issubclass(kind, Tensor) and (structure := self.describe_tensor(value)):
            self._positions[key] = len(self.nodes)
            self.nodes.append(value)
            self.leaves.append(value)
            self._tensors_met += 1
            return structure
        if key in self._known:
            return KNOWN, self._known[key]
        if kind is list and self.is_log(value):
            self._add_node(value, depth)
            self.logs.append(value)
            return (LOG,)
        if kind is TensorDict or kind in (dict, OrderedDict, list, tuple) or _is_record(value):
            return self._add_container(value, kind, depth + 1)
        if kind is Number:
            self._tensors_met += 1
            self.leaves.append(value)
            return NUMBER, value.kind, value.digits
        if is_number(value) and self._varies(value):
            self.leaves.append(value)
            return NUMBER, kind, None
        if kind is str and (parts := texts.split(value)):
            self.texts.update(parts.marks)
            return TEXT, parts.between, tuple((self.add(n), spec) for n, spec in parts.numbers)
        if kind is Unread:
            use(value)
        if kind is Array:
            return self._add_array(value, value.kind, value.tensor, depth)
        is_array = (kind is np.ndarray and self.takes_arrays) or (
            kind in SCALARS and self._varies(value)
        )
        if is_array and (tensor := as_tensor(value)) is not None:
            return self._add_array(value, kind, tensor, depth)
        if self.is_constant(value):
            return CONSTANT, kind, _Bits(value) if issubclass(kind, _INEXACT) else value
        if (owner := owner_of(value)) is not None:
            member = value.__func__ if kind is types.MethodType else value.__name__
            return METHOD, self.add(member, depth), self.add(owner, depth)
        if is_instance(value) and self.is_data(value):
            met = self._tensors_met
            structure = self._add_container(value, kind, depth + 1)
            if self._tensors_met > met:  # Otherwise it may be an old one, such as a library's.
                return structure
        self.objects.append(value)
        return OBJECT, len(self.objects) - 1

    def is_log(self, value: list[Any]) -> bool:
        """Whether it is only appended to, so that what it holds does not matter."""
        return False

    def is_data(self, value: Any) -> bool:
        """Whether another instance with the same attributes is as good."""
        return False

    def is_constant(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, type):
            return issubclass(value, Warning) or is_library_class(value)
        if kind is types.FunctionType:  # Such as `Tensor.backward`, as a part of a method.
            return value.__closure__ is None and is_library(value.__globals__.get("__name__"))
        return issubclass(kind, _CONSTANTS)

    def describe_tensor(self, tensor: Tensor) -> Structure | None:
        """None for one that is to count as an object."""
        return (TENSOR,) if is_plain(tensor) else None

    def refuse_objects(self, verb: str) -> None:
        if self.objects:
            raise Unfusable(
                f"it {verb} a {type(self.objects[0]).__name__}. Keep to tensors, TensorDicts, "
                "numbers, strings and plain containers of them",
                about=tuple(map(type, self.objects)),
            )

    def _add_array(self, value: Any, kind: type, tensor: Tensor, depth: int) -> Structure:
        self.has_arrays = True
        if kind is np.ndarray:
            self._add_node(value, depth)
        return ARRAY, kind, self.add(tensor, depth)

    def _add_node(self, value: Any, depth: int) -> None:
        if depth > MAX_DEPTH or len(self.nodes) > MAX_NODES:
            raise Unfusable(
                f"it takes or gives more than {MAX_NODES:,} tensors or {MAX_DEPTH} levels"
            )
        if not issubclass(type(value), tuple):
            self._positions[id(value)] = len(self.nodes)
            self.nodes.append(value)

    def _add_container(self, value: Any, kind: type, depth: int) -> Structure:
        self._add_node(value, depth)
        if kind is list or issubclass(kind, tuple):
            self.kinds[kind] = None
            return SEQUENCE, kind, tuple([self.add(item, depth) for item in value])
        entries = container_of(value)
        items = tuple([self.add(item, depth) for item in entries.values()])
        if kind is TensorDict:
            return TENSORDICT, tuple(entries), items, *describe(value)
        if entries is not value:
            self.kinds[kind] = None
        tag = MAPPING if entries is value else INSTANCE
        return tag, kind, tuple([self.add(key, depth) for key in entries]), items


class Unflattener:
    """Builds values from their structures, in the order in which they were flattened.

    With `appended`, it builds them for a rehearsal: arrays and logs are stand-ins.
    """

    def __init__(
        self,
        leaves: Iterable[Any],
        objects: Iterable[Any] = (),
        seen: Iterable[Any] = (),
        known: Callable[[int], Any] = lambda _: None,
        appended: Appended | None = None,
    ) -> None:
        self.nodes, self._appended = list(seen), appended
        self._leaves, self._objects, self._known = iter(leaves), list(objects), known

    def build(self, structure: Structure) -> Any:
        tag = structure[0]
        if tag == TENSOR:
            self.nodes.append(tensor := next(self._leaves))
            return tensor
        if tag == SEEN:
            return self.nodes[structure[1]]
        if tag == CONSTANT:
            return structure[2].value if type(structure[2]) is _Bits else structure[2]
        if tag == TENSORDICT:
            _, keys, items, batch_size, device, names, locked = structure
            names = names and list(names)
            data = TensorDict._new_unsafe({}, batch_size, device, names, nested=False)
            self.nodes.append(data)
            data._tensordict.update(zip(keys, map(self.build, items), strict=True))
            return data.lock_() if locked else data
        if tag == NUMBER:
            _, kind, digits = structure
            if type(leaf := next(self._leaves)) is Number:
                return leaf
            return kind(leaf.item()) if digits is None else round(kind(leaf.item()), digits)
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
        if tag == INSTANCE:
            kind = structure[1]
            made = (kind if kind is types.SimpleNamespace else object).__new__(kind)
            self.nodes.append(made)
            values = list(map(self.build, structure[3]))
            namespace(made).update(zip(map(self.build, structure[2]), values, strict=True))
            return made
        if tag == ARRAY:
            convert = as_numpy if self._appended is None else Array
            if structure[1] is not np.ndarray:
                return convert(self.build(structure[2]), structure[1])
            self.nodes.append(None)
            position = len(self.nodes) - 1
            self.nodes[position] = convert(self.build(structure[2]), np.ndarray)
            return self.nodes[position]
        if tag == LOG:
            assert self._appended is not None
            self.nodes.append(log := Log(len(self.nodes), list, self._appended))
            return log
        if tag == METHOD:
            member, owner = map(self.build, structure[1:])
            return (
                getattr(owner, member) if type(member) is str else types.MethodType(member, owner)
            )
        if tag == TEXT:
            numbers = [format(self.build(number), spec) for number, spec in structure[2]]
            return "".join(map("".join, zip(structure[1], [*numbers, ""], strict=True)))
        if tag == KNOWN:
            return self._known(structure[1])
        return self._objects[structure[1]]


class Contents:
    """What the containers among some nodes hold at one moment."""

    def __init__(self, nodes: list[Any]) -> None:
        self._nodes = list(nodes)
        self._entries = list(map(_entries, nodes))
        self._forms = list(map(_form, nodes))

    def edits(self) -> Edits:
        """The containers that hold something else now."""
        pairs = enumerate(zip(self._entries, map(_entries, self._nodes), strict=True))
        return [(i, new) for i, (old, new) in pairs if _identities(old) != _identities(new)]

    def keep_their_forms(self) -> bool:
        """Whether nothing but entries and values has changed."""
        return list(map(_form, self._nodes)) == self._forms


def apply_edits(nodes: Sequence[Any], edits: Edits) -> None:
    for position, entries in edits:
        if type(container := container_of(nodes[position])) is list:
            container[:] = entries.values()
        else:
            container.clear()
            container.update(entries)
        if type(nodes[position]) is TensorDict and nodes[position].is_locked:
            nodes[position]._erase_cache()


def container_of(node: Any) -> Any:
    """The list or dict that holds a node's entries."""
    if (kind := type(node)) is TensorDict:
        return node._tensordict
    return node if kind in (dict, OrderedDict, list) else namespace(node)


def is_instance(value: Any) -> bool:
    """Whether it is nothing but its attributes, as a dataclass or a distribution is."""
    kind: Any = type(value)
    if kind is types.SimpleNamespace or instance_layout(kind) == (False, ()):
        return bool(kind.__dictoffset__) and not (
            issubclass(kind, torch.nn.Module | enum.Enum | TensorDictBase)
            or hasattr(kind, "__del__")
        )
    return False


def owner_of(value: Any) -> Any:
    """That of a method, which is a new object each time that it is looked up."""
    if type(value) is types.MethodType:
        return value.__self__
    owner = value.__self__ if type(value) is types.BuiltinMethodType else None
    return owner if issubclass(type(owner), Tensor | list | dict) else None


def describe(data: TensorDict) -> tuple[Any, ...]:
    """All of a TensorDict but its entries."""
    names = data._td_dim_names
    return data.batch_size, data.device, names and tuple(names), data.is_locked


def _entries(node: Any) -> dict[Any, Any]:
    if type(node) is Log or isinstance(node, Tensor | np.ndarray):
        return {}
    return dict(enumerate(node) if type(node) is list else container_of(node))


def _form(node: Any) -> object:
    if not isinstance(node, Tensor):
        return describe(node) if type(node) is TensorDict else None
    gradient = node.is_leaf and node.grad is not None
    extras = len(vars(node)), node.retains_grad, node._backward_hooks is None
    return node.data_ptr(), node.shape, node.stride(), node.requires_grad, gradient, extras


def _identities(entries: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in entries.items()]


def _is_record(value: Any) -> bool:
    """A named tuple with nothing but its items, or the result of a function such as `torch.max`."""
    kind = type(value)
    is_named = issubclass(kind, tuple) and (hasattr(kind, "_make") or hasattr(kind, "n_fields"))
    return is_named and not getattr(value, "__dict__", None)


class _Bits:
    """A number that is compared by its bits: NaN is equal to itself, and 0.0 is not to -0.0."""

    def __init__(self, value: Any) -> None:
        self.value, self._bits = value, np.asarray(value).tobytes()

    def __eq__(self, other: object) -> bool:
        return type(other) is _Bits and self._bits == other._bits

    def __hash__(self) -> int:
        return hash(self._bits)
