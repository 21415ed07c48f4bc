"""Finds the user's functions that learn, and are not fused."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from torchrl_ext.explain.samples import Mark, Sample
from torchrl_ext.explain.source import Frame, definition_of, is_in_loop


class Update(NamedTuple):
    """Code with a forward and a backward pass.

    Attributes:
        function: The function that holds both.
        call: Its line that leads to the backward pass.
        is_whole: The function can be fused as it is. If not, it is the training loop itself.
    """

    function: Frame
    call: Frame
    is_whole: bool


def find_updates(samples: list[Sample]) -> dict[Frame, Update]:
    """By their functions."""
    steady = [sample for sample in samples if sample.is_steady]
    seen: dict[Frame, set[Mark]] = defaultdict(set)
    for sample in steady:
        for frame in sample.frames:
            seen[definition_of(frame)] |= sample.marks

    updates: dict[Frame, Update] = {}
    for sample in sorted(steady, key=lambda sample: -sample.count):
        if Mark.BACKWARD not in sample.marks or sample.runner is not None or not sample.frames:
            continue
        # A helper that is only handed the loss cannot be fused without its caller.
        depths = range(len(sample.frames))
        forwards = [i for i in depths if Mark.FORWARD in seen[definition_of(sample.frames[i])]]
        depth = (forwards or depths)[-1]
        call = sample.frames[depth]
        function = definition_of(call)
        collects = seen[function] & {Mark.SIMULATOR, Mark.COLLECTOR, Mark.TORCHRL_COLLECTOR}
        is_repeated = any(map(is_in_loop, sample.frames[:depth])) or not is_in_loop(call)
        is_whole = function.name != "<module>" and is_repeated and not collects
        updates.setdefault(function, Update(function, call, is_whole))
    return updates
