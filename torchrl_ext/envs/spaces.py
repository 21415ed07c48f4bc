"""Gymnasium spaces as flat lists of entries, and TorchRL specs for those."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torchrl.data import Bounded, Categorical, Composite, MultiCategorical, TensorSpec, Unbounded

from torchrl_ext.errors import UsageError, nearest

FLAGS = ("done", "terminated", "truncated")
# TorchRL or the adapter would overwrite an entry of such a name, or drop a private one.
RESERVED = {"action", "reward", "next", "collector", "info", "has_info", "is_init", *FLAGS}
_FIXED = spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary

Key = tuple[str, ...]
Path = tuple[Any, ...]


class Entry(NamedTuple):
    """One array of an observation or an action.

    Attributes:
        key: Where it lies in a TensorDict.
        path: The keys and indices that lead to it in the simulator's dicts and tuples.
        space: Its own space.
    """

    key: Key
    path: Path
    space: Any

    @property
    def name(self) -> str:
        return ".".join(map(str, self.path))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.space.shape)

    @property
    def start(self) -> Any:
        """Specs count from 0, where a discrete space may start anywhere. None if it does at 0."""
        start = getattr(self.space, "start", None)
        if start is None or not np.count_nonzero(start):  # Read at every step: np.any is too slow.
            return None
        return np.asarray(start, np.int64)

    @property
    def peak(self) -> float:
        """The largest absolute value, which may be infinite."""
        if not isinstance(self.space, spaces.Box):
            return 1.0
        return float(np.abs(np.array([self.space.low, self.space.high], float)).max(initial=0))


def as_key(key: str | Key) -> Key:
    """TensorDict gives a key at the top level as a bare name."""
    return (key,) if isinstance(key, str) else key


def observation_entries(space: spaces.Space, leave_out: Sequence[str] = ()) -> list[Entry]:
    """The entries that are not left out. A single one gets the key "observation"."""
    entries = [Entry((), path, leaf) for path, leaf in leaves_of(space, ())]
    if isinstance(leave_out, str):
        raise UsageError(f"leave_out is a list of names, such as [{leave_out!r}].")
    for word in leave_out:
        if not any(f"{entry.name}.".startswith(f"{word}.") for entry in entries):
            names = [entry.name for entry in entries if entry.path]
            raise UsageError(
                f"leave_out names {word!r}, which the env does not observe.{nearest(word, names)}"
            )
    groups = tuple(f"{word}." for word in leave_out)
    entries = [entry for entry in entries if not f"{entry.name}.".startswith(groups)]
    if ragged := [entry for entry in entries if not isinstance(entry.space, _FIXED)]:
        listed = ",".join([*leave_out, *(entry.name for entry in ragged)])
        remedy = f"Leave it out with env.leave_out=[{listed}] (leave_out= in make_env), or turn"
        raise UsageError(
            f"The observation {ragged[0].name or 'space'} is a {type(ragged[0].space).__name__}, "
            f"which has no fixed shape. {remedy if len(ragged) < len(entries) else 'Turn'} it into "
            "an array with a wrapper."
        )
    if not entries:
        raise UsageError(f"Nothing is left of the observation space {space}.")
    if len(entries) == 1:
        return [entries[0]._replace(key=("observation",))]
    paths = [entry.path for entry in entries]
    return [entry._replace(key=_key(entry.path, paths, RESERVED)) for entry in entries]


def action_entries(space: spaces.Space) -> list[Entry]:
    """An action of several arrays lies in a group called "action"."""
    leaves = dict(leaves_of(space, ()))
    for path, leaf in leaves.items() or [((), space)]:
        if not isinstance(leaf, _FIXED):
            raise UsageError(
                f"The action {'.'.join(map(str, path)) or 'space'} is a {type(leaf).__name__}, "
                "which has no fixed shape. Give the env an action of arrays with a wrapper."
            )
    paths = list(leaves)
    return [Entry(("action", *_key(path, paths, set())), path, leaves[path]) for path in paths]


def observation_spec(
    entries: list[Entry], infos: Mapping[str, Any], num_envs: int, device: torch.device
) -> Composite:
    """Entries are float32, but for images, which stay uint8, and discrete ones, which are int64."""
    spec = Composite(shape=(num_envs,), device=device)
    for key, _, part in entries:
        if isinstance(part, spaces.Box | spaces.MultiBinary):
            image = part.dtype == np.uint8 and len(part.shape) >= 2
            dtype = torch.uint8 if image else torch.float32
            spec[key] = Unbounded((num_envs, *part.shape), device, dtype)
        else:
            spec[key] = _discrete_spec(part, num_envs, device)
    for name, shape in infos.items():
        spec["info", name] = Unbounded((num_envs, *(shape or (1,))), device, torch.float32)
        spec["has_info", name] = Categorical(2, (num_envs, 1), device, torch.bool)
    return spec


def action_spec(entries: list[Entry], num_envs: int, device: torch.device) -> Composite:
    """Floats are float32, and all else is int64."""
    spec = Composite(shape=(num_envs,), device=device)
    for key, _, space in entries:
        shape = (num_envs, *space.shape)
        if not isinstance(space, spaces.Box):
            spec[key] = _discrete_spec(space, num_envs, device)
        elif space.dtype.kind == "f" and not (space.bounded_below | space.bounded_above).any():
            spec[key] = Unbounded(shape, device, torch.float32)
        else:
            dtype = torch.float32 if space.dtype.kind == "f" else torch.int64
            bounds = (space.low, space.high)
            if space.dtype == np.uint64:
                bounds = tuple(np.minimum(x, 2**63 - 1).astype(np.int64) for x in bounds)  # type: ignore[assignment]
            low, high = (torch.tensor(x, device="cpu").to(dtype).expand(shape) for x in bounds)
            spec[key] = Bounded(low, high, shape, device, dtype)
    return spec


def flag_specs(num_envs: int, device: torch.device) -> Composite:
    flags = {name: Categorical(2, (num_envs, 1), device, torch.bool) for name in FLAGS}
    return Composite(flags, shape=(num_envs,), device=device)


def box_like(space: Any) -> spaces.Space:
    """Gymnasium's form of another library's Box."""
    low, high = (np.full(space.shape, bound, np.float32) for bound in (space.low, space.high))
    return spaces.Box(low, high)


def space_of(batch: Any) -> spaces.Space:
    """The space of one env, from a batch of observations as tensors."""
    if isinstance(batch, Mapping):
        return spaces.Dict([(name, space_of(part)) for name, part in batch.items()])
    if not isinstance(batch, torch.Tensor):
        raise UsageError(
            f"An observation of type {type(batch).__name__} is not supported. It has to be a "
            "tensor, or a dict of them."
        )
    if batch.dtype is torch.uint8:
        return spaces.Box(0, 255, batch.shape[1:], np.uint8)
    return spaces.Box(-math.inf, math.inf, batch.shape[1:])


def children(space: spaces.Space) -> list[tuple[Any, spaces.Space]] | None:
    """The parts of a Dict or a Tuple, each with its key or index. None for any other space."""
    if isinstance(space, spaces.Dict):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else None


def leaves_of(space: spaces.Space, path: Path) -> Iterator[tuple[Path, spaces.Space]]:
    if (parts := children(space)) is None:
        yield path, space
    else:
        for name, part in parts:
            yield from leaves_of(part, (*path, name))


def _key(path: Path, paths: list[Path], reserved: set[str]) -> Key:
    """The path as text, with "env_" before each name that cannot stay as it is."""
    key = []
    for depth, name in enumerate(map(str, path)):
        if name[:1] in "_" or (depth == 0 and name in reserved):
            siblings = {str(other[depth]) for other in paths if len(other) > depth}
            while name in siblings:
                name = f"env_{name}"
        key.append(name)
    return tuple(key)


def _discrete_spec(space: Any, num_envs: int, device: torch.device) -> TensorSpec:
    shape = (num_envs, *space.shape)
    if not isinstance(space, spaces.MultiDiscrete):
        return Categorical(int(space.n) if isinstance(space, spaces.Discrete) else 2, shape, device)
    if not space.shape:
        return Categorical(int(space.nvec), shape, device)
    counts = torch.tensor(space.nvec, dtype=torch.int64, device="cpu").expand(shape)
    return MultiCategorical(counts, shape, device, remove_singleton=False)
