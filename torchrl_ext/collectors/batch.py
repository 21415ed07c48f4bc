"""From the rows of a rollout to the batch that TorchRL would have built."""

from __future__ import annotations

import math

import torch
from tensordict import TensorDict, TensorDictBase

from torchrl_ext.fusion.forms import Form, flatten, unflatten
from torchrl_ext.fusion.ir import Unfusable
from torchrl_ext.fusion.table import Table


class BatchBuilder:
    """Gives batches the keys, shapes and dtypes of TorchRL's buffer, where it keeps one."""

    def __init__(self, template: TensorDictBase | None) -> None:
        self._template = template
        self._form: Form | None = None
        if template is not None:
            try:
                self._form = flatten(template)[0]
            except Unfusable:
                self._form = None

    def build(self, table: Table) -> TensorDictBase:
        template = self._template
        if table.misfits or (template is not None and self._form is None):
            rows = [row if table.device is None else row.to(table.device) for row in table.rows()]
            if template is None:
                return TensorDict.maybe_dense_stack(rows, dim=-1).refine_names(..., "time")
            return torch.stack(rows, template.ndim - 1, out=template.clone())
        if self._form is None:
            return table.stacked()
        assert table.form is not None
        columns = dict(zip(table.form.leaves, table.columns, strict=True))
        tensors = []
        for key, (dtype, size, device) in self._form.leaves.items():
            column = columns.get(key)
            if column is None:  # The policy's own outputs, while actions are random.
                column = torch.zeros(size, dtype=dtype, device=device)
            elif column.dtype is not dtype or column.device != device:
                column = column.to(device, dtype)
            tensors.append(column)
        return unflatten(self._form, tensors)


def find_non_finite(batch: TensorDictBase, dims: int) -> str | None:
    """Describe the earliest NaN or infinity in a batch whose first `dims` dimensions index envs."""
    floats = [(key, value) for key, value in batch.items(True, True) if _is_float(value)]
    sums: dict[torch.device, list[torch.Tensor]] = {}
    for _, value in floats:
        sums.setdefault(value.device, []).append(value.sum())
    if all(math.isfinite(torch.stack(parts).sum()) for parts in sums.values()):
        return None
    found = []
    for key, value in floats:
        # The logit of an action that is masked out is rightly minus infinity.
        bad = ~value.isfinite() & ~(value.isneginf() & ("logits" in key))
        if bad.any():
            step, *index = bad.movedim(dims, 0).nonzero()[0].tolist()
            first = value.movedim(dims, 0)[(step, *index)].item()
            rank = 2 if key[0] == "next" else int("observation" not in key)
            found.append((step, rank, str(key), key, index[:dims], first))
    if not found:
        return None
    step, _, _, key, env, first = min(found)
    where = f"env {env[0] if dims == 1 else tuple(env)}, " if dims else ""
    return f"{key!r} is {first} at {where}step {step} of the batch"


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point() and not value.is_nested
