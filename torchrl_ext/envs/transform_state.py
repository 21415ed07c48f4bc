"""Loads the `state_dict` of a `TransformedEnv`'s transform into that of another env."""

from __future__ import annotations

import re
import warnings
from typing import Any

import torch
from torch import Tensor
from torchrl.envs import Transform, VecNorm

_PLACE = re.compile(r"(transforms\.\d+\.)*")  # Of a transform in its `Compose`.


def load_transform(transform: Transform, saved: dict[str, Any], frozen: bool) -> None:
    """The env may have another batch size. With `frozen`, running statistics then stay."""
    if not saved:
        return
    empty = [each for each in transform.modules() if type(each) is VecNorm and _is_unready(each)]
    for module in empty:
        module._td = None  # It would load only the keys that it has met, and so no reward's.
    with warnings.catch_warnings(action="ignore"):  # Of statistics that are still empty.
        own = transform.state_dict(keep_vars=True)
        saved = _in_places_of(saved, own)
        misfits = [key for key, value in own.items() if _misfits(value, saved.get(key))]
        transform.load_state_dict({k: saved[k] for k in saved.keys() - misfits}, strict=False)
    for module in empty:  # It has put what it loaded into shared memory, where no graph writes.
        module._td = None if module._td is None else module._td.clone()
    if frozen:
        for each in transform.modules():
            if hasattr(type(each), "freeze"):
                each.freeze()


def _is_unready(module: Any) -> bool:
    """It has a sum, a sum of squares and a count for each key that it has met."""
    return module._td is None or len(list(module._td.keys(True, True))) < 3 * len(module.in_keys)


def _in_places_of(saved: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """Transforms without a state, such as a student's `InitTracker`, move the others' places."""
    free, moved = _by_place(own), dict[str, Any]()
    for place, state in _by_place(saved).items():
        new = next((each for each in free if free[each].keys() == state.keys()), place)
        free.pop(new, None)
        moved |= {new + name: value for name, value in state.items()}
    return moved


def _by_place(state: dict[str, Any]) -> dict[str, dict[str, Any]]:
    groups: dict[str, dict[str, Any]] = {}
    for key, value in state.items():
        place = _PLACE.match(key)[0]  # type: ignore[index]
        groups.setdefault(place, {})[key.removeprefix(place)] = value
    return groups


def _misfits(own: Any, saved: Any) -> bool:
    """Such a tensor has a row for each env, or like stacked frames is made by a reset."""
    if not isinstance(own, Tensor):
        return False
    return torch.nn.parameter.is_lazy(own) or own.shape != getattr(saved, "shape", None)
