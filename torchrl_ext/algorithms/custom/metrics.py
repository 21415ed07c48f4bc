"""What the user's code logs."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from torchrl_ext.distributed.collectives import broadcast_bytes, gather_bytes
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError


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
            raise not_one_number(name, source) from None
    return metrics


def not_one_number(name: str, source: str) -> UsageError:
    return UsageError(f"The metric {name!r} of {source} is not one number.")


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
