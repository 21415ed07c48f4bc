"""Builds the env anew for each experiment, and steps it with random actions that repeat."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.config.run import Config
from torchrl_ext.devices import Device
from torchrl_ext.envs import factory, registry
from torchrl_ext.envs.from_config import build_env
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.seeds import keeping_generators, seed_everything
from torchrl_ext.training.random_actions import random_policy

MOST_SINGLE_ENVS = 8  # Single envs are independent, so more of them would show nothing new.

Outcome = dict[str, Tensor]  # What a reset or a step gave, by dotted name.


@dataclass
class Subject:
    """The env that is checked.

    Attributes:
        steps: How many steps an experiment may take. The first check lowers it for a slow env.
        ends_apart: Whether the first check saw some envs end while others went on.
    """

    config: Config
    device: Device
    steps: int = 100
    ends_apart: bool = False

    @property
    def is_single(self) -> bool:
        """Whether it is one env of Gymnasium or PettingZoo, which `make_env` batches."""
        kind, rest = registry.split_name(self.config.env.name)
        if kind == "py":
            return factory.makes_one(rest, self.config.env.kwargs)
        return kind in ("gym", "pettingzoo")

    @contextmanager
    def built(self, global_seed: int = 0) -> Iterator[Player]:
        """A new env in this process. The global generators are seeded before it is built."""
        count = self.config.env.num_envs
        if self.is_single:
            count = min(count, MOST_SINGLE_ENVS)
        seed_everything(global_seed)
        env = build_env(self.config.env, count, self.device, 0)
        try:
            yield Player(env, self)
        finally:
            env.close(raise_if_closed=False)


class Player:
    """Steps an env as a collector does. Its actions take nothing from the env's random numbers.

    Attributes:
        carry: What the next step starts from.
        ended: Which envs ended in the last step.
    """

    carry: TensorDictBase
    ended: Tensor

    def __init__(self, env: EnvBase, subject: Subject) -> None:
        self.env, self.actions = env, random_policy(env, subject.config.model)
        self.num_envs = env.batch_size.numel()
        self._generator = subject.device.default_generator()
        self._seed, self._steps = 0, 0

    def start(self, seed: int) -> Outcome:
        self._seed, self._steps = seed, 0
        self.env.set_seed(seed)
        self.carry = self.env.reset().clone()
        return _outcome(self.carry)

    def step(self, deviating: Tensor | None = None) -> Outcome:
        """Step, and reset the envs that end. The `deviating` envs take other actions than usual."""
        self._steps += 1
        data = self._with_actions(stream=0)
        if deviating is not None:
            other = self._with_actions(stream=1)
            for key in self.env.action_keys:
                data.get(key)[deviating] = other.get(key)[deviating]
        stepped, following = self.env.step_and_maybe_reset(data)
        result, self.carry = stepped.get("next"), following.clone()
        flags = [result.get(key).reshape(self.num_envs, -1).any(1) for key in self.env.done_keys]
        self.ended = torch.stack(flags).any(0).cpu()
        return _outcome(result)

    def reset(self, mask: Tensor | None) -> None:
        """Reset the envs in the mask as if they had ended, or with None make a first reset."""
        if mask is None:
            self.carry = self.env.reset().clone()
            return
        for key, group in zip(self.env.reset_keys, self.env.done_keys_groups, strict=True):
            flags = torch.zeros_like(self.carry.get(group[0]))
            flags[mask] = True
            self.carry.set(key, flags)
        self.carry = self.env.reset(self.carry, select_reset_only=True).clone()

    def observed(self) -> Outcome:
        """What the next step starts from, including the first observations of new episodes."""
        return _outcome(self.carry)

    def _with_actions(self, stream: int) -> TensorDictBase:
        with keeping_generators(self._generator):
            seed = hash((self._seed, self._steps, stream)) % 2**31
            torch.default_generator.manual_seed(seed)
            self._generator.manual_seed(seed)
            return self.actions(self.carry.copy())


def dotted(key: Any) -> str:
    return ".".join(as_key(key))


def unequal(first: Tensor, second: Tensor) -> Tensor:
    """Element by element. NaN equals NaN."""
    return (first != second) & ~(first.isnan() & second.isnan())


def differing_entry(first: Outcome, second: Outcome, rows: Tensor | None = None) -> str | None:
    """The name of an entry in which two outcomes differ, in these envs or in any."""
    for name, value in first.items():
        other = second.get(name)
        if other is None or other.shape != value.shape:
            return name
        differs = unequal(value, other)
        if (differs if rows is None else differs[rows]).any():
            return name
    return None


def _outcome(data: TensorDictBase) -> Outcome:
    tensors = {key: x for key, x in data.items(True, True) if isinstance(x, Tensor)}
    return {dotted(key): x.detach().to("cpu", copy=True) for key, x in tensors.items()}
