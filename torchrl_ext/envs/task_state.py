"""Resets what a task keeps in its own attributes, such as goals, env by env.

A task's hooks work on all envs at once. So around a reset, each of its tensors and arrays with the
envs first is copied before its first use, and the rows of the envs that go on are put back.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import is_tensorclass
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torchrl.envs import EnvBase

from torchrl_ext.envs.nested import Path, copied, dotted, numeric_leaves, put, same
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import is_library

ENGINES = ("mujoco", "mujoco_warp", "newton", "warp")
REGISTRIES = ("_buffers", "_modules")  # Where a module keeps those of its attributes.


class _CopyOnUse(TorchFunctionMode):
    """Copies a tensor just before torch first sees it or a view of it, and an array at once.

    A step that touched the other tensors too, such as a log, could not fuse once they changed.
    """

    def __init__(self, leaves: dict[Path, Any]) -> None:
        super().__init__()
        self.copies: dict[Path, Any] = {}
        self._waiting: dict[int, dict[Path, Tensor]] = {}
        for path, leaf in leaves.items():
            if isinstance(leaf, Tensor):
                self._waiting.setdefault(_base_id(leaf), {})[path] = leaf
            else:
                self.copies[path] = copied(leaf)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self._note((*args, *kwargs.values()))
        return func(*args, **kwargs)

    def _note(self, value: Any) -> None:
        if isinstance(value, Tensor):
            for path, leaf in self._waiting.pop(_base_id(value), {}).items():
                self.copies[path] = copied(leaf)
        elif isinstance(value, list | tuple):
            for item in value:
                self._note(item)


@contextmanager
def only_for(mask: Tensor, env: EnvBase, inherited: Collection[str]) -> Iterator[None]:
    """What the block does to the task's rows holds only for the envs in the mask.

    Args:
        mask: One flag for each env.
        env: The task.
        inherited: The attributes that are not the task's own.
    """
    count = len(mask)
    before = {p: x for p, x in _leaves(env, inherited).items() if _has_rows(x, count)}
    if not before:
        yield
        return
    with _CopyOnUse(before) as used:
        yield
    after = _leaves(env, inherited)
    unused = {path: leaf for path, leaf in before.items() if path not in used.copies}
    # Where two share memory, the earlier copy is the true one, and so is written last.
    for path, old in (*unused.items(), *reversed(used.copies.items())):
        new = after.get(path)
        is_in_place = new is before[path]
        if new is old or (isinstance(old, np.ndarray) and is_in_place and same(old, new)):
            continue  # For an array, reading the mask would keep the step from fusing.
        if new is None or getattr(new, "shape", ()) not in ((), old.shape):
            if mask.all():
                continue
            raise UsageError(
                f"A reset of some envs removes {dotted(path)} or changes its shape, so the other "
                "envs would lose their rows of it. In randomize, give it new values of the same "
                "shape, such as zeros."
            )
        merged = _where(mask, new, old)
        if is_in_place:
            _write(new, merged)
        elif not _is_same_view(new, before[path]):
            put(vars(env), path, merged)


def rehearse(
    reset: Callable[[], Any], env: EnvBase, inherited: Collection[str], generator: torch.Generator
) -> Any:
    """The result of a trial reset, which uses up no random numbers of torch's.

    It warns of values that a reset changes but that all envs share.
    """
    count, state = env.batch_size[0], generator.get_state()
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        reset()  # It makes what is None at first.
        shared = {p: copied(x) for p, x in _leaves(env, inherited).items() if _shared(x, count)}
        result = reset()
    generator.set_state(state)
    after = _leaves(env, inherited)
    changed = [path for path, old in shared.items() if not same(old, after.get(path, old))]
    if changed and count > 1:
        warnings.warn(
            f"torchrl_ext: randomize or observe changes {dotted(changed[0])}, which has no row for "
            "each env. So whenever one env resets, it changes for all in mid-episode. Keep it in "
            "a tensor with the envs first.",
            stacklevel=2,
        )
    return result


def _leaves(env: EnvBase, inherited: Collection[str]) -> dict[Path, Any]:
    members = vars(env)
    names = [*sorted(members.keys() - inherited), *(name for name in REGISTRIES if members[name])]
    return numeric_leaves({name: members[name] for name in names}, _is_helper) if names else {}


def _is_helper(kind: type) -> bool:
    """Whether the task may keep state in such an object."""
    if issubclass(kind, EnvBase | type) or kind.__module__.partition(".")[0] in ENGINES:
        return False
    is_holder = issubclass(kind, SimpleNamespace | torch.nn.Module) or is_tensorclass(kind)
    return is_holder or not is_library(kind.__module__)


def _base_id(tensor: Tensor) -> int:
    return id(tensor if tensor._base is None else tensor._base)


def _shared(leaf: Any, count: int) -> bool:
    return getattr(leaf, "shape", ())[:1] != (count,)


def _has_rows(leaf: Any, count: int) -> bool:
    """A network's weights may have as many rows as there are envs."""
    return not _shared(leaf, count) and not getattr(leaf, "requires_grad", False)


def _is_same_view(new: Any, old: Any) -> bool:
    """Such as a slice of the simulator's state that is taken anew. It has to stay a view."""
    if not (isinstance(new, Tensor) and isinstance(old, Tensor)) or new._base is None:
        return False
    same_place = (new.storage_offset(), new.stride()) == (old.storage_offset(), old.stride())
    return new._base is old._base and same_place


def _where(mask: Tensor, new: Any, old: Any) -> Any:
    rows = mask.reshape(-1, *[1] * (old.ndim - 1))
    if isinstance(new, np.ndarray) or isinstance(old, np.ndarray):
        merged = np.where(rows.cpu().numpy(), new, old)
        return torch.from_numpy(merged) if isinstance(new, Tensor) else merged
    return torch.where(rows.to(old.device), new, old)


def _write(leaf: Any, values: Any) -> None:
    """Nothing can be written into an expanded tensor, so the block has not done so either."""
    if isinstance(leaf, np.ndarray):
        leaf[...] = values
    elif all(stride or size < 2 for stride, size in zip(leaf.stride(), leaf.shape, strict=True)):
        leaf.copy_(values)
