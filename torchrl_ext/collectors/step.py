"""One step of collection, as TorchRL's `Collector.rollout` takes it, in a form that traces."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Protocol

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.collectors.stops import STOP

TRAJ_IDS = ("collector", "traj_ids")


class EnvStep(Protocol):
    """A step that a `Planner` can run."""

    env: EnvBase

    @property
    def policy(self) -> object: ...

    @property
    def resets(self) -> bool:
        """Whether it calls `step_and_maybe_reset`. If not, it calls `step`."""

    @property
    def masks(self) -> bool:
        """Whether it may step only some envs of the batch."""

    def __call__(self, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]: ...

    def resume(self, carry: TensorDictBase) -> TensorDictBase | None:
        """The carry to go on with after one that has a stop, or None if the run is over."""


@dataclass(eq=False)
class CollectorStep:
    """Acts, steps the env, resets what has ended and numbers new trajectories.

    Attributes:
        policy_device: Where the policy's input has to be moved, if anywhere.
        env_device: Where the env's input has to be moved, if anywhere.
        deviceless: Whether the carry mixes devices, and so has none of its own.
        dropped: Keys to leave out of the row.
        next_id: The id for the next trajectory that begins; None if they are not numbered.
        random: Draw actions from the spec instead of asking the policy.
    """

    env: EnvBase
    policy: Callable[[TensorDictBase], TensorDictBase]
    policy_keys: list[Any]
    policy_device: torch.device | None
    env_device: torch.device | None
    deviceless: bool
    dropped: tuple[Any, ...]
    next_id: Tensor | None
    random: bool = False
    done_keys: list[Any] = field(init=False)
    resets: bool = field(default=True, init=False)
    masks: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.done_keys = list(self.env.done_keys)

    def __call__(self, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        if self.random:
            self.env.rand_action(carry)
        else:
            output = self.policy(_moved(carry, self.policy_device))
            if output is not carry:
                carry.update(output, keys_to_update=self.policy_keys)
        given = _moved(carry, self.env_device)
        row = carry if given is carry else _row_from(given, carry)
        stepped, following = self.env.step_and_maybe_reset(given)
        if stepped is not row:
            row.set("next", stepped.get("next"))
        if self.next_id is not None:
            following.set("collector", row.get("collector").copy())
            following.set(TRAJ_IDS, self._renumber(row.get(TRAJ_IDS), row.get("next")))
        if self.deviceless:
            following.clear_device_()
        return (row.exclude(*self.dropped) if self.dropped else row), following

    def resume(self, carry: TensorDictBase) -> TensorDictBase:
        """Make the reset that a step has left out. The trajectories have their numbers already."""
        data = carry.exclude(STOP).copy()
        following = self.env.maybe_reset(_moved(data, self.env.device))
        if self.next_id is not None:
            following.set("collector", carry.get("collector").copy())
        return following.clear_device_() if self.deviceless else following

    def then_reset(self, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        """A step after which the first env is reset, whether or not it has ended."""
        row, following = self(carry)
        data = _moved(following, self.env_device)
        for key, group in zip(self.env.reset_keys, self.env.done_keys_groups, strict=True):
            mask = torch.zeros_like(data.get(group[0]))
            mask[(0,) * len(self.env.batch_size)] = True
            data.set(key, mask)
        following = self.env.reset(data, select_reset_only=True)
        return row, following.clear_device_() if self.deviceless else following

    def _renumber(self, ids: Tensor, outcome: TensorDictBase) -> Tensor:
        assert self.next_id is not None
        flags = [outcome.get(key).reshape(ids.numel(), -1).any(-1) for key in self.done_keys]
        ended = reduce(operator.or_, flags).to(ids.device)
        counts = ended.cumsum(0)
        fresh = counts + (self.next_id - 1)
        self.next_id += counts[-1]
        return torch.where(ended, fresh, ids.reshape(-1)).view(ids.shape)


def _row_from(given: TensorDictBase, carry: TensorDictBase) -> TensorDictBase:
    """The carry's values where the env has them, so that a step downloads them only once.

    An env's writes reach the carry only in those entries that did not have to move.
    """
    row = given.copy().clear_device_()
    for key, value in given.items(True, True):
        if isinstance(value, Tensor) and value.device != carry.get(key).device:
            row.set(key, value.clone())
    return row


def _moved(data: TensorDictBase, device: torch.device | None) -> TensorDictBase:
    return data if device is None else data.to(device, non_blocking=False)
