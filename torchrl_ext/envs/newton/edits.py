"""Tells a solver of edits of its model. Most solvers keep a copy, and would not see them."""

from __future__ import annotations

from typing import Any

import torch
import warp
from torch import Tensor

from torchrl_ext.errors import UsageError


class ModelEdits:
    """Compares the model's arrays with what they were, all in one operation."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._owners: dict[str, Any] = {"": model}
        for name, member in vars(model).items():
            if isinstance(member, model.AttributeNamespace):
                self._owners[f"{name}:"] = member
        self._remember()

    def publish(self, solver: Any, captured: bool) -> None:
        """Notify the solver of all edits since the last call.

        Args:
            solver: Any solver of the model.
            captured: Whether a graph holds the arrays' addresses, so that none may be replaced.
        """
        replaced = [
            name for name, members, key, array in self._places if members.get(key) is not array
        ]
        if not replaced and torch.equal(self._flat(), self._saved):
            return
        if replaced and captured:
            raise UsageError(
                f"model.{replaced[0]} was replaced after the task's __init__, but the physics "
                "reads the first array. Write into that, as with its assign()."
            )
        before = self._saved.view(torch.uint8).split([len(view) for view in self._views])
        triples = zip(self._places, self._views, before, strict=False)
        written = [place[0] for place, view, old in triples if not torch.equal(view, old)]
        flags = 0
        for name in (*replaced, *written):
            if (flag := self._model.get_attribute_notify_flags(name)) is None:
                raise UsageError(
                    f"model.{name} was edited, but a solver reads it only when it is made. Set it "
                    "in build, or in make_solver before the solver is made."
                )
            flags |= int(flag)
        if flags:
            solver.notify_model_changed(flags)
        self._remember()

    def _remember(self) -> None:
        self._places = [
            (prefix + key, vars(owner), key, array)
            for prefix, owner in self._owners.items()
            for key, array in vars(owner).items()
            if _is_physics(key, array)
        ]
        self._views = [_bytes_of(place[-1]) for place in self._places]
        padding = 8 - sum(map(len, self._views)) % 8  # An empty one would slow `cat` down.
        self._views.append(self._views[0].new_zeros(padding))
        self._saved = self._flat()

    def _flat(self) -> Tensor:
        """In words, which are compared much faster than bytes. The last view pads them."""
        return torch.cat(self._views).view(torch.int64)


def _is_physics(name: str, value: Any) -> bool:
    """Sensors rewrite the bounding volume hierarchies, which no solver copies."""
    is_array = isinstance(value, warp.array) and value.size and value.is_contiguous
    return bool(is_array) and not name.startswith(("_", "bvh_"))


def _bytes_of(array: Any) -> Tensor:
    size = array.size * warp.types.type_size_in_bytes(array.dtype)
    return warp.to_torch(
        warp.array(ptr=array.ptr, dtype=warp.uint8, shape=size, device=array.device)
    )
