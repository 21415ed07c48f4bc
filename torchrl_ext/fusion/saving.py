"""The tensors and generators of a snapshot as plain data, keyed by their paths."""

from __future__ import annotations

import re
from typing import Any

import torch

from torchrl_ext.fusion.snapshot import Snapshot


def save(snapshot: Snapshot, rebound: set[str], skip: str) -> dict[str, Any]:
    """`rebound` are the paths that steps give new tensors. Those that match `skip` are left out."""
    pairs = zip(snapshot.slots, snapshot.tensors, strict=True)
    return {
        "tensors": {s.path: tensor.detach() for s, tensor in pairs if not re.search(skip, s.path)},
        "rebound": sorted(rebound),
        "generators": {
            path: (generator.device.type, generator.get_state())
            for path, generator in snapshot.generators.items()
        },
    }


def fits(snapshot: Snapshot, state: dict[str, Any]) -> bool:
    tensors = dict(zip((slot.path for slot in snapshot.slots), snapshot.tensors, strict=True))
    kinds = {path: generator.device.type for path, generator in snapshot.generators.items()}
    return all(kinds.get(path) == kind for path, (kind, _) in state["generators"].items()) and all(
        path in tensors and (path in state["rebound"] or tensors[path].shape == saved.shape)
        for path, saved in state["tensors"].items()
    )


def restore(snapshot: Snapshot, state: dict[str, Any]) -> None:
    for i, (slot, tensor) in enumerate(zip(snapshot.slots, list(snapshot.tensors), strict=True)):
        if slot.path in state["tensors"]:
            saved = state["tensors"][slot.path].to(tensor.device)
            if slot.path in state["rebound"]:
                snapshot.rebind(i, saved)
            elif not torch.equal(tensor, saved):
                tensor.detach().copy_(saved)
    for path, (_, saved) in state["generators"].items():
        snapshot.generators[path].set_state(saved)
