"""Splits a TensorDict into its structure and a flat list of tensors, as pytrees do.

It uses private names of tensordict, for speed.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.ops import Buffer, View

Key = tuple[str, ...]


class LeafSpec(NamedTuple):
    dtype: torch.dtype
    size: torch.Size
    device: torch.device


@dataclass(frozen=True)
class TreeSpec:
    """All of a TensorDict but its values. It is hashable, and entries are sorted by name.

    Attributes:
        strides: If they are to be kept, those of each leaf; None for a contiguous one. A graph
            hands leaves on as dense copies, and torch's loops may round otherwise on those.
    """

    batch_size: torch.Size
    device: torch.device | None
    names: tuple[str | None, ...] | None
    entries: tuple[tuple[str, LeafSpec | TreeSpec], ...]
    strides: tuple[tuple[int, ...] | None, ...] | None = None

    @cached_property
    def leaves(self) -> dict[Key, LeafSpec]:
        leaves: dict[Key, LeafSpec] = {}
        for name, entry in self.entries:
            inner = entry.leaves if isinstance(entry, TreeSpec) else {(): entry}
            leaves.update({(name, *key): leaf for key, leaf in inner.items()})
        return leaves

    @cached_property
    def carried(self) -> list[View]:
        """Where a TensorDict of this structure lies between two steps."""
        return [
            View.dense(Buffer("carry", (key, dtype, size), device), dtype, tuple(size))
            for key, (dtype, size, device) in self.leaves.items()
        ]


def flatten(data: TensorDictBase, strides: bool = False) -> tuple[TreeSpec, list[Tensor]]:
    """Raises `Unfusable` for anything but plain tensors in plain TensorDicts."""
    tensors: list[Tensor] = []
    spec = _flatten(data, tensors, (), True)
    return replace(spec, strides=tuple(map(_strides_of, tensors))) if strides else spec, tensors


def flatten_like(data: TensorDictBase, expected: TreeSpec) -> tuple[TreeSpec, list[Tensor]]:
    """`flatten`, with strides if `expected` has them. It is quicker if the result is `expected`."""
    tensors: list[Tensor] = []
    if expected.strides is None and _matches(data, expected, tensors):
        return expected, tensors
    return flatten(data, expected.strides is not None)


def flatten_row(data: TensorDictBase) -> tuple[TreeSpec, list[Tensor]]:
    """The same without the device of each TensorDict, which an `OutputBuffer` does not keep."""
    tensors: list[Tensor] = []
    return _flatten(data, tensors, (), False), tensors


def _flatten(data: TensorDictBase, tensors: list[Tensor], key: Key, placed: bool) -> TreeSpec:
    if type(data) is not TensorDict:
        what = f"entry {'.'.join(key)!r}" if key else "the data"
        raise Unfusable(f"{what} is a {type(data).__name__}, not a plain tensor or TensorDict")
    entries: list[tuple[str, LeafSpec | TreeSpec]] = []
    source = data._tensordict
    for name in sorted(source):
        value = source[name]
        if is_plain(value):
            entries.append((name, LeafSpec(value.dtype, value.shape, value.device)))
            tensors.append(value)
        else:
            entries.append((name, _flatten(value, tensors, (*key, name), placed)))
    names, device = data._td_dim_names, data.device if placed else None
    return TreeSpec(data.batch_size, device, None if not names else tuple(names), tuple(entries))


def _matches(data: TensorDictBase, spec: TreeSpec, tensors: list[Tensor]) -> bool:
    if type(data) is not TensorDict:
        return False
    source, names = data._tensordict, data._td_dim_names
    found = len(source), data.batch_size, data.device, tuple(names) if names else None
    if found != (len(spec.entries), spec.batch_size, spec.device, spec.names):
        return False
    for name, entry in spec.entries:
        value = source.get(name)
        if type(entry) is TreeSpec:
            if not _matches(value, entry, tensors):
                return False
        elif is_plain(value) and (value.dtype, value.shape, value.device) == entry:
            tensors.append(value)
        else:
            return False
    return True


def unflatten(spec: TreeSpec, tensors: Iterable[Tensor]) -> TensorDict:
    remaining = iter(tensors) if spec.strides is None else map(_restrided, tensors, spec.strides)
    source = {
        name: unflatten(entry, remaining) if isinstance(entry, TreeSpec) else next(remaining)
        for name, entry in spec.entries
    }
    names = None if spec.names is None else list(spec.names)
    return TensorDict._new_unsafe(source, spec.batch_size, spec.device, names, nested=False)


def is_plain(value: object) -> bool:
    """Whether a value is a tensor that a `View` describes in full."""
    return (
        (type(value) is Tensor or type(value) is torch.nn.Parameter)
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized or value.is_meta)
        and torch._C._has_storage(value)  # Not one that `vmap` has left in a cache.
    )


def is_bare(value: object) -> bool:
    """Whether a value is a plain tensor, and nothing but its values."""
    if type(value) is not Tensor or not is_plain(value):
        return False
    return not (value.requires_grad or vars(value) or value.is_conj() or value.is_neg())


def dense_copy(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def strided_copy(data: TensorDictBase) -> TensorDictBase:
    """`clone`, which also keeps the strides of entries that have gaps."""
    try:
        spec, tensors = flatten(data, strides=True)
    except Unfusable:
        return data.clone()
    return unflatten(spec, map(dense_copy, tensors))


def _strides_of(tensor: Tensor) -> tuple[int, ...] | None:
    return None if tensor.is_contiguous() else tensor.stride()


def _restrided(tensor: Tensor, strides: tuple[int, ...] | None) -> Tensor:
    if strides is None:
        return tensor
    distinct = tensor[tuple(slice(None if stride else 1) for stride in strides)]
    return tensor.new_empty_strided(distinct.shape, strides).copy_(distinct).expand(tensor.shape)
