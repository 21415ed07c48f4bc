"""Where the rows of a run go."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.devices import CPU
from torchrl_ext.fusion.errors import Unfusable
from torchrl_ext.fusion.ir.tree_spec import TreeSpec, flatten_row, unflatten

LARGE_BYTES = 1 << 17
ALIGNMENT = 64


class OutputBuffer:
    """The rows of some steps, as one contiguous column per key,
    with the step as the last batch dimension.

    Args:
        steps: How many rows it will hold.
        device: Where the columns lie; by default each where its values come from.

    Attributes:
        irregular_rows: Rows that do not have the structure of the first, by step.
    """

    def __init__(self, steps: int, device: torch.device | None = None) -> None:
        self.steps = steps
        self.device = device
        self.spec: TreeSpec | None = None
        self.columns: list[Tensor] = []
        self.irregular_rows: dict[int, TensorDictBase] = {}

    @property
    def dim(self) -> int:
        assert self.spec is not None
        return len(self.spec.batch_size)

    def takes(self, spec: TreeSpec) -> bool:
        """Whether rows of this structure fit. The first one offered always does."""
        if self.spec is None:
            self.spec = spec
            self.columns = [make() for make in _allocators(spec, self.steps, self.device)]
        return spec is self.spec or spec == self.spec

    def write(self, step: int, row: TensorDictBase) -> None:
        try:
            spec, tensors = flatten_row(row)
        except Unfusable:
            spec = None
        if spec is not None and self.takes(spec):
            self.write_tensors(step, tensors)
        else:
            self.irregular_rows[step] = row.clone()

    def write_tensors(self, step: int, tensors: list[Tensor]) -> None:
        if tensors:  # One launch, if this is the only step and all have one dtype.
            dim = self.dim
            rows = [column.select(dim, step) for column in self.columns]
            torch._foreach_copy_(rows, [tensor.detach() for tensor in tensors])

    def write_steps(self, first: int, tensors: list[Tensor]) -> None:
        """Several rows, stacked along a first dimension."""
        for column, tensor in zip(self.columns, tensors, strict=True):
            column.narrow(self.dim, first, len(tensor)).copy_(tensor.movedim(0, self.dim))

    def stacked(self) -> TensorDict:
        """All rows as one TensorDict. The steps of irregular rows hold nothing."""
        assert self.spec is not None
        return unflatten(_stacked(self.spec, self.dim, self.steps, self.device), self.columns)

    def rows(self) -> list[TensorDictBase]:
        if self.spec is None:
            return [self.irregular_rows[step] for step in range(self.steps)]
        fitting = self.stacked().unbind(self.dim)
        return [self.irregular_rows.get(step, row) for step, row in enumerate(fitting)]


@functools.lru_cache(maxsize=64)
def _allocators(
    spec: TreeSpec, steps: int, device: torch.device | None
) -> list[Callable[[], Tensor]]:
    """What makes each column for rows of this structure."""
    dim = len(spec.batch_size)
    allocators: list[Callable[[], Tensor]] = []
    for dtype, row, home in spec.leaves.values():
        size, at = (*row[:dim], steps, *row[dim:]), device or home
        large = at == CPU.torch and math.prod(size) * dtype.itemsize >= LARGE_BYTES
        strides = torch.empty(size, device="meta").stride()
        make: Callable[..., Tensor] = _large_column if large else torch.empty_strided
        allocators.append(functools.partial(make, size, strides, dtype=dtype, device=at))
    return allocators


def _large_column(
    size: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Large columns come from NumPy, which asks for huge pages.

    glibc also reuses its freed blocks exactly. torch's aligned ones fit no longer, and pile up.
    """
    nbytes = math.prod(size) * dtype.itemsize
    memory = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % ALIGNMENT
    storage = torch.from_numpy(memory[start : start + nbytes]).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, 0, size, strides)


@functools.lru_cache(maxsize=64)
def _stacked(spec: TreeSpec, dim: int, steps: int, device: torch.device | None) -> TreeSpec:
    entries = tuple(
        (name, _stacked(entry, dim, steps, device) if isinstance(entry, TreeSpec) else entry)
        for name, entry in spec.entries
    )
    size, names = spec.batch_size, spec.names or (None,) * len(spec.batch_size)
    size = torch.Size((*size[:dim], steps, *size[dim:]))
    return TreeSpec(size, device, (*names[:dim], "time", *names[dim:]), entries)
