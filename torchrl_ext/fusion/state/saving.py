"""The tensors and generators that a step can reach, as plain data for a checkpoint."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from torchrl_ext.fusion.state.kinds import is_code
from torchrl_ext.fusion.state.refs import ConstantRef
from torchrl_ext.fusion.state.samplers import sampler_state, set_sampler_state
from torchrl_ext.fusion.state.snapshot import Snapshot


class SavedState(NamedTuple):
    """Saves and restores the state of a step. Each tensor and generator is keyed by its path.

    Attributes:
        snapshot: The state as it is now.
        rebound: The paths that steps give new tensors, which need not keep their shape.
        numbers: The paths of those that the graph reads anew. It may round otherwise for constants.
    """

    snapshot: Snapshot
    rebound: set[str]
    numbers: set[str]

    def save(self, wanted: Callable[[str, torch.Tensor], bool]) -> dict[str, Any]:
        """Of the tensors, it takes those that are wanted with their path."""
        pairs = zip(self.snapshot.slots, self.snapshot.tensors, strict=True)
        tensors = {slot.path: x.detach() for slot, x in pairs if wanted(slot.path, x)}
        return {
            "tensors": tensors,
            "rebound": sorted(self.rebound & tensors.keys()),
            "numbers": sorted(self.numbers),
            "generators": {
                path: (generator.device.type, generator.get_state())
                for path, generator in self.snapshot.generators.items()
            },
        }

    def replacing(self, inside: str) -> SavedState:
        """The same, where resets may replace all tensors that have this in their paths."""
        slots = (each for each in self.snapshot.slots if not isinstance(each.ref, ConstantRef))
        return self._replace(rebound=self.rebound | {p for p, _ in slots if inside in p})

    def samplers(self, inside: str) -> dict[str, Any]:
        """The states of NumPy's and Python's generators that have this in their paths."""
        found = self.snapshot.samplers.items()
        return {path: sampler_state(each) for path, each in found if inside in path}

    def restore_samplers(self, states: dict[str, Any]) -> None:
        for path, state in states.items():
            set_sampler_state(self.snapshot.samplers[path], state)

    def digest(self, inside: str) -> str:
        """Of all but tensors with this in their paths: values, and which objects are the same."""
        snapshot, first = self.snapshot, dict[int, str]()
        found = [
            # A set of strings has another order in each process.
            (re.sub(r"\[\d+\]$", "", path) if text.startswith("'") else path, text)
            for path, text in snapshot.plain_values()
        ]
        found += [(path, array.tobytes().hex()) for path, array in snapshot.arrays.items()]
        for path, _, value, _ in snapshot.holders:
            if not is_code(value):
                found.append((path, first.setdefault(id(value), path)))
        text = repr(sorted(each for each in found if inside in each[0]))
        return hashlib.sha256(text.encode()).hexdigest()

    def fits(self, state: dict[str, Any]) -> bool:
        """Whether all that was saved still has a place, of its shape and its kind of device."""
        snapshot = self.snapshot
        tensors = dict(zip((slot.path for slot in snapshot.slots), snapshot.tensors, strict=True))
        kinds = {path: generator.device.type for path, generator in snapshot.generators.items()}
        same_kinds = all(kinds.get(path) == kind for path, (kind, _) in state["generators"].items())
        return same_kinds and all(
            path in tensors and (path in state["rebound"] or tensors[path].shape == saved.shape)
            for path, saved in state["tensors"].items()
        )

    def restore(self, state: dict[str, Any]) -> None:
        snapshot = self.snapshot
        self.numbers.update(state["numbers"])
        pairs = zip(snapshot.slots, list(snapshot.tensors), strict=True)
        for i, (slot, tensor) in enumerate(pairs):
            if slot.path in state["tensors"]:
                saved = state["tensors"][slot.path].to(tensor.device)
                if slot.path in state["rebound"]:
                    snapshot.rebind(i, saved)
                elif not torch.equal(tensor, saved):
                    tensor.detach().copy_(saved)
        for path, (_, saved) in state["generators"].items():
            snapshot.generators[path].set_state(saved)
