"""The tensors, arrays and numbers that an env keeps in its attributes, to read and to set."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import TensorSpec
from torchrl.envs import EnvBase

from torchrl_ext.envs.unwrapping import innermost, transforms_of

DEEPEST, MOST_ITEMS = 6, 256
_NUMBERS = bool | int | float | np.bool_ | np.integer | np.floating
_NO_STATE = type | ModuleType | FunctionType | TensorSpec


class Place(NamedTuple):
    """Where one value lies: `container[key]`."""

    container: Any
    key: Any

    def read(self) -> Tensor:
        value = self.container[self.key]
        if isinstance(value, Tensor):
            return value.detach().to("cpu", copy=True)
        return torch.from_numpy(np.array(value))

    def write(self, new: Tensor) -> None:
        """In place where that is possible, so that views of the value change with it."""
        old = self.container[self.key]
        if isinstance(old, Tensor) and 0 in old.stride():
            self.container[self.key] = new.to(old.device, copy=True)
        elif isinstance(old, Tensor):
            old.copy_(new)
        elif isinstance(old, np.ndarray):
            old[...] = new.numpy()
        else:
            self.container[self.key] = new.tolist()


def places_in(env: EnvBase) -> dict[str, Place]:
    """By a path such as "self.body.position". Each transform is searched too."""
    roots: list[tuple[str, Any]] = [("self", innermost(env))]
    for index, transform in enumerate(transforms_of(env)):
        roots.append((f"{type(transform).__name__} (transform {index})", transform))
    seen = {id(env), *(id(root) for _, root in roots)}
    return dict(pair for path, root in roots for pair in _inside(root, path, seen, 0))


def read_all(env: EnvBase) -> dict[str, Tensor]:
    return {path: place.read() for path, place in places_in(env).items()}


def _inside(holder: Any, path: str, seen: set[int], depth: int) -> Iterator[tuple[str, Place]]:
    for inner_path, place in _children(holder, path):
        value = place.container[place.key]
        if _is_numeric(value):
            if not isinstance(place.container, tuple) or isinstance(value, Tensor | np.ndarray):
                yield inner_path, place
        elif id(value) not in seen and depth < DEEPEST and not isinstance(value, _NO_STATE):
            seen.add(id(value))
            yield from _inside(value, inner_path, seen, depth + 1)


def _children(holder: Any, path: str) -> Iterator[tuple[str, Place]]:
    if isinstance(holder, dict | TensorDictBase):
        for key in list(holder.keys())[:MOST_ITEMS]:
            yield f"{path}[{key!r}]", Place(holder, key)
    elif isinstance(holder, list | tuple | deque):
        for index in range(min(len(holder), MOST_ITEMS)):
            yield f"{path}[{index}]", Place(holder, index)
    else:
        attributes = getattr(holder, "__dict__", {})
        for name, value in list(attributes.items()):
            if name in (
                "_buffers",
                "_parameters",
                "_modules",
            ):  # A module shows them as attributes.
                yield from ((f"{path}.{inner}", Place(value, inner)) for inner in value)
            elif name not in ("_cache", "_parent", "_container"):  # TorchRL's own.
                yield f"{path}.{name}", Place(attributes, name)


def _is_numeric(value: Any) -> bool:
    if isinstance(value, Tensor):
        return value.layout is torch.strided and not value.is_nested
    if isinstance(value, list):
        return bool(value) and all(map(_is_number, value))
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "bif" or value.dtype == np.uint8
    return _is_number(value)


def _is_number(value: Any) -> bool:
    is_too_large = isinstance(value, int | np.integer) and abs(int(value)) >= 2**63
    return isinstance(value, _NUMBERS) and not is_too_large
