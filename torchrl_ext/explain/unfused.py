"""Finds the user's functions that learn or act, and could be fused."""

from __future__ import annotations

from collections import defaultdict

from torchrl_ext.explain.samples import RUNNERS, Mark, Sample
from torchrl_ext.explain.source import Frame, definition_of, is_in_loop, is_without_gradients

_COLLECTING = {Mark.SIMULATOR, Mark.COLLECTOR, Mark.TORCHRL_COLLECTOR}
_LEARNING = {Mark.FORWARD, Mark.BACKWARD, Mark.OPTIMISER}


class Unfused:
    """Tells of a sample which such function it lies in, by what all samples show of that."""

    def __init__(self, samples: list[Sample]) -> None:
        steady = [sample for sample in samples if sample.is_steady]
        self._marks: dict[Frame, set[Mark]] = defaultdict(set)  # All seen below each function.
        for sample in steady:
            for frame in sample.frames:
                self._marks[definition_of(frame)] |= sample.marks
        self._updates: set[Frame] = set()
        self._loops: dict[Frame, Frame] = {}  # Those with an update inline, and its backward pass.
        for sample in sorted(steady, key=lambda sample: -sample.count):
            if Mark.BACKWARD in sample.marks and sample.runner is None and sample.frames:
                self._add_update(sample.frames)

    def update_in(self, sample: Sample) -> Frame | None:
        """The innermost frame of a function with a forward and a backward pass."""
        found = (each for each in reversed(sample.frames) if definition_of(each) in self._updates)
        return next(found, None)

    def inference_in(self, sample: Sample) -> Frame | None:
        """The outermost frame of a function that only runs networks, without gradients."""
        if not any(map(is_without_gradients, sample.frames)):
            return None
        for depth, frame in enumerate(sample.frames):
            function = definition_of(frame)
            is_repeated = any(map(is_in_loop, sample.frames[:depth]))
            marks = self._marks[function]
            does_more = marks & {Mark.BACKWARD, Mark.SIMULATOR, *RUNNERS}
            if Mark.FORWARD in marks and is_repeated and not does_more:
                return frame
        return None

    def inline_update_of(self, sample: Sample) -> Frame | None:
        """If the sample is of an update in the training loop itself, its backward pass's line."""
        if sample.marks.isdisjoint(_LEARNING) or any(map(is_without_gradients, sample.frames)):
            return None
        functions = map(definition_of, reversed(sample.frames))
        return next((self._loops[each] for each in functions if each in self._loops), None)

    def _add_update(self, frames: list[Frame]) -> None:
        # A helper that is only handed the loss cannot be fused without its caller.
        depths = range(len(frames))
        forwards = [i for i in depths if Mark.FORWARD in self._marks[definition_of(frames[i])]]
        depth = (forwards or depths)[-1]
        call = frames[depth]
        function = definition_of(call)
        is_outermost_loop = is_in_loop(call) and not any(map(is_in_loop, frames[:depth]))
        if function.name == "<module>" or is_outermost_loop or self._marks[function] & _COLLECTING:
            self._loops.setdefault(function, call)
        else:
            self._updates.add(function)
