"""Inductor's heuristics, changed for kernels that take microseconds and lie in a device graph."""

from __future__ import annotations

from typing import Any

from torch._inductor.choices import InductorChoices

# A reduction with few outputs and many inputs keeps most of a GPU idle.
FEW_OUTPUTS, MANY_INPUTS = 16, 1024


class Heuristics(InductorChoices):
    """Keeps elementwise work out of such a reduction, as `done.any()` over all envs is.

    Inductor would fuse them to save a launch. But then one block of threads does the work of all
    envs, which on an H100 takes 26 microseconds for 4,096 of them, where a launch takes one.
    """

    @staticmethod
    def can_fuse(scheduler: Any, node1: Any, node2: Any, shared_data_score: int) -> bool:
        if node1.is_reduction() != node2.is_reduction():
            reduction, other = (node1, node2) if node1.is_reduction() else (node2, node1)
            outputs, inputs = reduction.group[1]
            is_triton = not isinstance(outputs, tuple)  # C++ has the sizes of its loops there.
            is_narrow = is_triton and outputs < FEW_OUTPUTS and inputs > MANY_INPUTS
            if is_narrow and other.group[1] != (outputs, 1):
                return False
        return InductorChoices.can_fuse(scheduler, node1, node2, shared_data_score)
