"""A replay calls a service while the function's objects are out of date. So it may reach none."""

from __future__ import annotations

import logging
import sys
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from torchrl_ext.fusion import Reach, Snapshot, Unfusable
from torchrl_ext.jit.methods import Method

# The attributes of the libraries' own objects that say what their calls do.
PARTS = (
    *("_sampler", "_storage", "_writer", "_collate_fn", "_transform"),
    *("filters", "handlers", "formatter", "parent"),
)


class Isolation:
    """Shows that one service leads to nothing of the function's, and notices when that may change.

    Args:
        method: Any of the service's.
        snapshot: The function's state.
        given: Further tensors and containers that it may not hold.

    Raises:
        Unfusable: It does lead there.
    """

    def __init__(self, method: Method, snapshot: Snapshot, given: Iterable[object]) -> None:
        self.method = method
        self._parts = self._find_parts()
        self._reach = reach = Reach(snapshot)
        reach.add(self._parts)
        held = [f"a {type(each).__name__}" for each in given if reach.holds(each)]
        if paths := reach.shared() or held:
            raise Unfusable(
                f"{method} can reach {paths[0]}, which the function uses too. Call it outside "
                "the function"
            )
        reach.variables.mark()

    def still_holds(self, arguments: Iterable[torch.Tensor]) -> bool:
        if not self.method.logs and any(map(self._reach.holds, arguments)):
            return False
        same_parts = list(map(id, self._find_parts())) == list(map(id, self._parts))
        return same_parts and self._reach.variables.untouched()

    def _find_parts(self) -> list[Any]:
        parts = _parts_of(self.method.service)
        if self.method.logs:
            parts += [sys.stdout, sys.stderr, warnings.showwarning, logging.getLogRecordFactory()]
        return parts


def _parts_of(service: Any) -> list[Any]:
    """Itself, the methods that were set on it, and its `PARTS`."""
    attributes = getattr(service, "__dict__", {})
    parts = [service]
    if not isinstance(service, type(sys)):
        parts += filter(callable, attributes.values())
    for found in map(attributes.get, attributes.keys() & PARTS):
        for part in found if type(found) is list else [found]:
            if isinstance(part, torch.nn.Module):
                parts += part.modules()
            else:
                parts += _parts_of(part) if isinstance(part, logging.Filterer) else [part]
    return parts
