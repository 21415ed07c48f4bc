"""Keeps the `parent` of TorchRL's common transforms out of the state that is watched.

A parent is a cached env made of copies of all earlier transforms, each with a parent of its own.
So they are most of the objects in a `TransformedEnv`. The transforms listed here only ask theirs
for keys, shapes and the device, and TorchRL makes a new parent when those change.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from multiprocessing.synchronize import Lock
from typing import Any

from torchrl import envs
from torchrl.envs import EnvBase, SerialEnv, Transform, TransformedEnv

from torchrl_ext.envs.unwrapping import innermost, transforms_of

_SCALING = ("ObservationNorm", "RewardClipping", "RewardScaling", "VecNorm", "VecNormV2")
_CONVERTING = ("CatFrames", "CatTensors", "ClipTransform", "DoubleToFloat")
_TRACKING = ("InitTracker", "RewardSum", "StepCounter")
_KINDS = frozenset(getattr(envs, name, None) for name in _SCALING + _CONVERTING + _TRACKING)


def idle_parents(env: EnvBase) -> Callable[[object], bool]:
    """A test for whether an object is the parent of such a transform of this env."""
    members = [vars(each) for each in _transforms(env) if type(each) in _KINDS]
    return lambda value: (
        type(value) is TransformedEnv and any(each.get("_parent") is value for each in members)
    )


def is_statistics_lock(env: EnvBase, value: object) -> bool:
    """Whether it is the lock that a `VecNorm` of this env takes in every step.

    That guards statistics which other processes share, and a step that writes those is refused.
    """
    return type(value) is Lock and any(lock is value for lock in _locks(env))


def release_statistics_locks(env: EnvBase) -> None:
    """A dry run may be broken off inside a `VecNorm`, which then keeps its lock for good."""
    for lock in _locks(env):
        if lock._semlock._is_mine():
            lock.release()


def _locks(env: EnvBase) -> list[Any]:
    found = (vars(each).get("lock") for each in _transforms(env) if type(each) in _KINDS)
    return [lock for lock in found if type(lock) is Lock]


def _transforms(env: EnvBase) -> Iterator[Transform]:
    yield from transforms_of(env)
    base = innermost(env)
    if type(base) is SerialEnv:
        for member in vars(base).get("_envs", ()):
            yield from _transforms(member)
