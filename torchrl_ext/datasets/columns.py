"""Which entry of a log holds each tensor of an env's specs, and what its values may be."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrl.data import Bounded, Categorical, MultiCategorical, OneHot
from torchrl.envs import EnvBase

from torchrl_ext.datasets.log import ACTIONS, MASKS, OBSERVATIONS, Piece
from torchrl_ext.envs.conversion import fits
from torchrl_ext.envs.extras import ACTION_MASKS
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.inputs import is_bookkeeping, observed_by
from torchrl_ext.modules.normalizer import LARGEST


class Column(NamedTuple):
    """One tensor.

    Attributes:
        names: What its entry may be called. The first name is the one that is written.
        spec: Its spec, with a batch dimension.
        start: Where a discrete space starts, if not at 0 as its spec does.
        largest: The limit of its absolute values.
    """

    names: tuple[str, ...]
    spec: Any
    start: Any = None
    largest: float = LARGEST

    def read(self, piece: Piece, name: str, source: str) -> Tensor:
        """The piece's entry of this name, checked, as the spec has it. Floats become float32."""
        values, shape = piece.arrays[name], tuple(self.spec.shape[1:])
        if values.dtype.kind not in "biuf":
            raise UsageError(f"{source}: {name!r} holds {values.dtype}. Save it as numbers.")
        if not fits(values.shape[1:], shape, 0):
            raise UsageError(
                f"{source}: a step of {name!r} has the shape {values.shape[1:]}, and this env's "
                f"has {shape}. Save a row of that shape for each step, or name the env that was "
                "logged, with its wrappers."
            )
        values = values.reshape(len(values), *shape)

        def reject(wrong: np.ndarray, rule: str) -> None:
            if wrong.any():
                index = tuple(np.argwhere(wrong)[0])
                raise UsageError(
                    f"{source}: {name!r} is {values[index]} at {piece.place} "
                    f"{piece.first + index[0]}. {rule}"
                )

        is_float = values.dtype.kind == "f"
        if is_float:
            reject(~np.isfinite(values), "Mend it, or leave its episode out.")
        if self.spec.dtype.is_floating_point:
            with np.errstate(over="ignore"):
                floats = values.astype(np.float32, order="C")
            reject(np.abs(floats) > self.largest, f"Nothing beyond {self.largest:g} can be learnt.")
            return torch.from_numpy(floats)
        start = 0 if self.start is None else self.start
        low, high = (end + start for end in _whole_range(self.spec))
        wrong = (values < low) | (values > high)
        if is_float:
            wrong |= values % 1 != 0
        reject(wrong, f"This env has whole numbers from {np.min(low)} to {np.max(high)} there.")
        if type(self.spec) is OneHot:
            reject(values.sum(-1) != 1, "This env has one-hot rows there.")
        dtype = torch.zeros(0, dtype=self.spec.dtype).numpy().dtype
        counted = values if self.start is None else values.astype(np.int64) - start
        return torch.from_numpy(counted.astype(dtype, order="C"))

    def written(self, values: Tensor) -> np.ndarray:
        """The reverse of `read`."""
        array = (values.float() if values.is_floating_point() else values).numpy()
        return array if self.start is None else array + self.start


def observation_columns(env: EnvBase) -> dict[str, Column]:
    """By the names that an agent has for them."""
    observed = observed_by(env)
    own = [n for n, each in observed.items() if each.entry is not None or not is_bookkeeping(n)]
    columns = {}
    for name, (_, spec, entry) in observed.items():
        if name == ACTION_MASKS:
            columns[name] = Column((MASKS,), spec)
        else:
            columns[name] = _column(OBSERVATIONS, name, spec, entry, is_alone=own == [name])
    return columns


def action_columns(env: EnvBase) -> dict[Any, Column]:
    """By their keys."""
    entries = {entry.key: entry for entry in vars(innermost(env)).get("action_entries", ())}
    specs = dict(env.full_action_spec.items(True, True))
    columns = {}
    for key, spec in specs.items():
        name = ".".join(as_key(key)).removeprefix("action.")
        columns[key] = _column(ACTIONS, name, spec, entries.get(as_key(key)), len(specs) == 1)
    return columns


def _column(group: str, name: str, spec: Any, entry: Any, is_alone: bool) -> Column:
    dotted = f"{group}.{name if entry is None or not entry.path else entry.name}"
    names: tuple[str, ...] = (dotted,)
    if is_alone:
        names = (dotted, group) if entry is not None and entry.path else (group, dotted)
    is_as_simulated = entry is not None and entry.shape == spec.shape[1:]
    is_counted = is_as_simulated and isinstance(spec, Categorical)
    return Column(names, spec, entry.start if is_counted else None)


def _whole_range(spec: Any) -> tuple[Any, Any]:
    def first(values: Tensor) -> np.ndarray:
        return values.expand(spec.shape)[0].cpu().long().numpy()

    if spec.dtype is torch.bool or isinstance(spec, OneHot):
        return 0, 1
    if isinstance(spec, MultiCategorical):
        return 0, first(spec.nvec) - 1
    if isinstance(spec, Categorical):
        return 0, int(spec.n) - 1
    if isinstance(spec, Bounded):
        return first(spec.low), first(spec.high)
    return torch.iinfo(spec.dtype).min, torch.iinfo(spec.dtype).max
