"""Inductor's heuristics, changed for kernels that take microseconds and lie in a device graph."""

from __future__ import annotations

import os
from typing import Any

import torch
from torch._inductor.choices import InductorChoices

MODE = os.environ.get("X_MODE", "split,fuse")
LONG = 1024  # One block of threads takes longer for more values than a further launch would.
FEW_BLOCKS = 16
CHUNK = int(os.environ.get("X_CHUNK", 256))


class Heuristics(InductorChoices):
    """A sum over all envs runs on one of a GPU's many cores, and so does all that is fused with it.

    Inductor accepts that for up to 8,192 values, to save a launch from Python.
    """

    @staticmethod
    def reduction_split_factor(
        device: torch.device, reduction_numel_hint: int, numel_hint: int, inner_reduction: bool
    ) -> int:
        usual = InductorChoices.reduction_split_factor(
            device, reduction_numel_hint, numel_hint, inner_reduction
        )
        if "split" in MODE and inner_reduction and _is_serial(numel_hint, reduction_numel_hint):
            return max(usual, min(LONG, -(-reduction_numel_hint // CHUNK)))
        return usual

    @staticmethod
    def can_fuse(scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:
        if "fuse" in MODE and node1.is_reduction() != node2.is_reduction():
            reduction, other = (node1, node2) if node1.is_reduction() else (node2, node1)
            outputs, length = reduction.group[1]
            if _is_serial(outputs, length) and other.group[1] != (outputs, 1):
                return False
        return InductorChoices.can_fuse(scheduler, node1, node2, shared_data_score)


def _is_serial(outputs: int, length: int) -> bool:
    return bool(outputs < FEW_BLOCKS and length > LONG)
