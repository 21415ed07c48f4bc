"""From the rows of a rollout to the batch that TorchRL would have built.

It uses private names of tensordict, for speed.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from tensordict import LazyStackedTensorDict, TensorDict, TensorDictBase, is_tensor_collection
from tensordict.utils import is_non_tensor
from torch import Tensor

from torchrl_ext.devices.compare import computable
from torchrl_ext.fusion import Key, OutputBuffer, TreeSpec, Unfusable, flatten, is_plain, unflatten

_FLOAT8 = {torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.float8_e5m2fnuz}
_FLOATS = {torch.float64, torch.float32, torch.float16, torch.bfloat16, *_FLOAT8}


class BatchBuilder:
    """Gives batches the keys, shapes and dtypes of TorchRL's buffer, where it keeps one.

    Args:
        template: TorchRL's buffer, if there is one.
        device: The storing device.
        homes: Without a template or a storing device, where the keys go that leave the env's.
    """

    def __init__(
        self, template: TensorDictBase | None, device: torch.device | None, homes: dict[Any, Any]
    ) -> None:
        self._device, self._homes = device, {key: at for key, at in homes.items() if at}
        self._template = template
        self._spec: TreeSpec | None = None
        self._fitting: object = None  # The last kind of output whose columns needed no change.
        if template is not None:
            with suppress(Unfusable):
                self._spec = flatten(template)[0]

    def build(self, output: OutputBuffer) -> TensorDictBase:
        template = self._template
        if output.irregular_rows or (template is not None and self._spec is None):
            rows = [self._placed(row) for row in output.rows()]
            if template is None:
                return TensorDict.maybe_dense_stack(rows, dim=-1).refine_names(..., "time")
            return torch.stack(rows, template.ndim - 1, out=template.clone())
        if self._spec is None:
            return self._placed(output.stacked())
        assert output.spec is not None
        kind = output.spec, output.device
        if kind == self._fitting:
            self._fitting = kind  # The next comparison is of the same objects, which is quicker.
            return unflatten(self._spec, output.columns)
        columns = dict(zip(output.spec.leaves, output.columns, strict=True))
        tensors = []
        for key, (dtype, size, device) in self._spec.leaves.items():
            column = columns.get(key)
            if column is None:  # The policy's own outputs, while actions are random.
                column = torch.zeros(size, dtype=dtype, device=device)
            elif column.dtype is not dtype or column.device != device:
                column = column.to(device, dtype)
            tensors.append(column)
        if list(map(id, tensors)) == list(map(id, output.columns)):
            self._fitting = kind
        return unflatten(self._spec, tensors)

    def _placed(self, data: TensorDictBase) -> TensorDictBase:
        if self._device is not None:
            return data.to(self._device, non_blocking=False)
        for key, device in self._homes.items():
            value = data.get(key, None)
            if torch.is_tensor(value):
                data.set(key, value.to(device))
        return data


def plain_tensors(data: Any) -> list[Tensor] | None:
    """All tensors in nested TensorDicts. None if anything is of another class, or a subclass."""
    if type(data) is not TensorDict:
        return None
    tensors: list[Tensor] = []
    for value in data._tensordict.values():
        if type(value) is Tensor:
            tensors.append(value)
        elif (inner := plain_tensors(value)) is not None:
            tensors += inner
        else:
            return None
    return tensors


def may_have_private_keys(data: Any) -> bool:
    """False only if no key begins with an underscore."""
    if type(data) is not TensorDict:
        return True
    for name, value in data._tensordict.items():
        if name[:1] == "_" or (type(value) is not Tensor and may_have_private_keys(value)):
            return True
    return False


def _is_surely_finite(batch: TensorDictBase) -> bool:
    """A quick look at a plain batch on the host."""
    if (tensors := plain_tensors(batch)) is None:
        return False
    floats = [value for value in tensors if value.dtype in _FLOATS]
    if not all(value.itemsize >= 4 and value.is_cpu and is_plain(value) for value in floats):
        return False
    # torch would wake its threads for this, and wait for any whose core is busy.
    with np.errstate(all="ignore"):
        return all(math.isfinite(np.add.reduce(value.numpy(force=True), None)) for value in floats)


def find_non_finite(batch: TensorDictBase, dims: int) -> str | None:
    """Describe the earliest NaN or infinity in a batch whose first `dims` dimensions index envs."""
    if _is_surely_finite(batch):
        return None
    floats = list(_floats(batch, (), {}))
    sums: dict[torch.device, list[Tensor]] = {}
    for _, value, _ in floats:
        sums.setdefault(value.device, []).append(value.sum())
    if all(math.isfinite(torch.stack(parts).sum()) for parts in sums.values()):
        return None
    found = []
    for key, value, fixed in floats:
        for dim in sorted(fixed):
            value = value.unsqueeze(dim)
        # The logit of an action that is masked out is rightly minus infinity.
        bad = ~value.isfinite() & ~(value.isneginf() & ("logits" in key[-1]))
        if bad.any():
            step, *index = bad.movedim(dims, 0).nonzero()[0].tolist()
            number = value.movedim(dims, 0)[(step, *index)].item()
            env = tuple(fixed.get(dim, i) for dim, i in enumerate(index[:dims]))
            # In a step, the observation comes before the action, and that before the outcome.
            order = 2 if key[0] == "next" else int("observation" not in key)
            found.append((fixed.get(dims, step), order, key, env, number))
    if not found:
        return None
    step, _, key, env, number = min(found)
    where = f"env {env[0] if dims == 1 else env}, " if dims else ""
    return f"{key if key[1:] else key[0]!r} is {number} at {where}step {step} of the batch"


def _floats(
    data: TensorDictBase, prefix: Key, fixed: dict[int, int]
) -> Iterator[tuple[Key, Tensor, dict[int, int]]]:
    """Each float entry. Lazy stacks may be ragged, so their parts come with their positions."""
    if isinstance(data, LazyStackedTensorDict):
        dim = [d for d in range(data.ndim + len(fixed)) if d not in fixed][data.stack_dim]
        for i, part in enumerate(data.tensordicts):
            yield from _floats(part, prefix, {**fixed, dim: i})
        return
    for name, value in data.items():
        if isinstance(value, Tensor):
            if value.dtype in _FLOATS and value.layout is torch.strided and not value.is_nested:
                yield (*prefix, name), computable(value), fixed
        elif is_tensor_collection(value) and not is_non_tensor(value):
            yield from _floats(value, (*prefix, name), fixed)
