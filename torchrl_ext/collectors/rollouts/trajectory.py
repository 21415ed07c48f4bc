"""From the steps of a rollout to the TensorDict that TorchRL would have stacked."""

from __future__ import annotations

import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.fusion import Key, OutputBuffer, TreeSpec, Unfusable, flatten, unflatten


class Trajectory:
    """Gathers single rows, and buffers of rows. The first has to be a single one.

    Args:
        device: Where rows are to be stored, if not where they are.
    """

    def __init__(self, device: torch.device | None) -> None:
        self._device, self._length = device, 0
        self._parts: list[TensorDictBase | tuple[OutputBuffer, int]] = []

    def __len__(self) -> int:
        return self._length

    def add_row(self, row: TensorDictBase) -> None:
        """It is copied, as a replay may write into tensors that Python would have replaced."""
        self._parts.append(self._stored(row).clone())
        self._length += 1

    def add_rows(self, output: OutputBuffer, count: int) -> None:
        self._parts.append((output, count))
        self._length += count

    def stacked(self, contiguous: bool) -> TensorDictBase:
        """All rows along a new last dimension. Unless `contiguous`, unlike ones stack lazily."""
        first = self._parts[0]
        assert not isinstance(first, tuple)
        if (columns := self._columns(first)) is not None:
            return _shaped_as(first, columns, (), first.ndim, self._length)
        rows = []
        for part in self._parts:
            if isinstance(part, tuple):
                output, count = part
                for step in range(count):
                    row = output.irregular_rows.get(step)
                    rows.append(self._stored(_row(output, step, first) if row is None else row))
            else:
                rows.append(part)
        stack = torch.stack if contiguous else LazyStackedTensorDict.maybe_dense_stack
        return stack(rows, first.ndim)

    def _stored(self, row: TensorDictBase) -> TensorDictBase:
        if self._device in (None, row.device):
            return row
        return row.to(self._device, non_blocking=False)

    def _columns(self, first: TensorDictBase) -> dict[Key, Tensor] | None:
        """The values of each key in all steps, if every row has the same form."""
        dim, pieces = first.ndim, []
        try:
            spec = flatten(first)[0]
            for part in self._parts:
                if isinstance(part, tuple):
                    output, count = part
                    if output.irregular_rows or output.spec is None:
                        return None
                    own, tensors = output.spec, [c.narrow(dim, 0, count) for c in output.columns]
                    tensors = [each.to(self._device or each.device) for each in tensors]
                else:
                    own, tensors = flatten(part)
                    tensors = [each.unsqueeze(dim) for each in tensors]
                if _form(own) != _form(spec):
                    return None
                pieces.append(tensors)
        except Unfusable:
            return None
        columns = zip(spec.leaves, zip(*pieces, strict=True), strict=True)
        return {key: torch.cat(column, dim) for key, column in columns}


def _form(spec: TreeSpec) -> object:
    """All but the devices, which an `OutputBuffer` does not keep."""
    entries = [
        (name, _form(entry) if isinstance(entry, TreeSpec) else (entry.dtype, entry.size))
        for name, entry in spec.entries
    ]
    return spec.batch_size, entries


def _row(output: OutputBuffer, step: int, first: TensorDictBase) -> TensorDictBase:
    assert output.spec is not None
    row = unflatten(output.spec, [column.select(output.dim, step) for column in output.columns])
    return row if first.device is None else row.to(first.device, non_blocking=False)


def _shaped_as(
    row: TensorDictBase, columns: dict[Key, Tensor], prefix: Key, dim: int, length: int
) -> TensorDict:
    """The columns in a TensorDict with the nesting, order, devices and names of the row."""
    source = {
        name: columns[(*prefix, name)]
        if isinstance(value, Tensor)
        else _shaped_as(value, columns, (*prefix, name), dim, length)
        for name, value in row.items()
    }
    size, names = row.batch_size, row.names
    return TensorDict(
        source,
        (*size[:dim], length, *size[dim:]),
        row.device,
        names=[*names[:dim], None, *names[dim:]] if any(names) else None,
    )
