"""What the user's code logs."""

from __future__ import annotations

import json
import math
import statistics
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.distributed.collectives import broadcast_bytes, gather_bytes
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError

# What one call has logged: the names of its tensors, those stacked, and its plain numbers.
Row = tuple[tuple[str, ...], Tensor | None, dict[str, Any]]


def as_metrics(given: Any, source: str) -> dict[str, float | None]:
    """The user's metrics as plain numbers, under names that no spreadsheet takes for a formula."""
    if not isinstance(given, Mapping):
        raise UsageError(f"{source} gave a {type(given).__name__}, not metrics by name.")
    metrics: dict[str, float | None] = {}
    for name, value in given.items():
        if not (isinstance(name, str) and name[:1].isalpha() and name.isprintable()):
            raise UsageError(f"{source} gave the metric {name!r}. A name begins with a letter.")
        name = name.strip()  # As tables are read.
        try:
            value = value.detach() if isinstance(value, Tensor) else value
            metrics[name] = value if value is None or type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise _not_one_number(name, source) from None
    return metrics


def _not_one_number(name: str, source: str) -> UsageError:
    return UsageError(f"The metric {name!r} of {source} is not one number.")


def as_row(logged: Any, name: str) -> Row:
    """What a fused call hands back of its metrics: one tensor, which needs no gradient."""
    if not isinstance(logged, Mapping | None):
        raise UsageError(f"{name} gave a {type(logged).__name__}, not metrics by name.")
    tensors, numbers = {}, {}
    for key, value in (logged or {}).items():
        if not torch.is_tensor(value):
            numbers[key] = value
        elif value.numel() == 1:
            tensors[key] = value.detach().float().reshape(())
        else:
            raise _not_one_number(key, name)
    device = max(
        (each.device for each in tensors.values()), key=lambda x: x.type != "cpu", default=None
    )
    stacked = torch.stack([each.to(device) for each in tensors.values()]) if tensors else None
    return tuple(tensors), stacked, numbers


def means(rows: Iterable[Row], name: str) -> dict[str, float]:
    """Of each metric, over the calls that gave a finite number for it."""
    values: dict[str, list[Any]] = defaultdict(list)
    stacks: dict[tuple[str, ...], list[Tensor]] = defaultdict(list)
    for names, stacked, numbers in rows:
        if stacked is not None:
            stacks[names].append(stacked)
        for key, number in as_metrics(numbers, name).items() if numbers else ():
            values[key].append(math.nan if number is None else number)
    for names, each in stacks.items():
        for key, column in zip(names, torch.stack(each, 1).tolist(), strict=True):
            values[key] += column
    finite = {key: list(filter(math.isfinite, each)) for key, each in values.items()}
    return {key: statistics.fmean(each) if each else math.nan for key, each in finite.items()}


def pooled(metrics: dict[str, float | None], ranks: Ranks) -> dict[str, float | None]:
    """Each name's mean over the ranks that have a finite number for it, or else None."""
    values: dict[str, list[float]] = {}
    for part in gather_bytes(ranks, json.dumps(metrics).encode()):
        for name, value in json.loads(part).items():
            values.setdefault(name, [])
            if value is not None and math.isfinite(value):
                values[name].append(value)
    means = {name: sum(each) / len(each) if each else None for name, each in values.items()}
    return json.loads(broadcast_bytes(ranks, json.dumps(means).encode()))
