"""Batched envs in torch.

The trainer loads this file by its path, as `py:FILE:NAME`, in processes that may not find the other
benchmark modules. So it imports none of them.
"""

from __future__ import annotations

import math

import torch
from tensordict import TensorDict, TensorDictBase
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import Compose, EnvBase, RewardSum, StepCounter, TransformedEnv


class StatefulEnv(EnvBase):
    """A batched env that keeps its state in an attribute and honours partial resets."""

    def __init__(self, num_envs: int, obs_size: int, device: str) -> None:
        super().__init__(batch_size=[num_envs], device=device)
        self.observation_spec = Composite(
            observation=Unbounded((num_envs, obs_size)), shape=(num_envs,)
        )
        self.reward_spec = Unbounded((num_envs, 1))
        self.state = self.draw_state()

    def draw_state(self) -> torch.Tensor:
        raise NotImplementedError

    def observe(self) -> torch.Tensor:
        raise NotImplementedError

    def _set_seed(self, seed: int | None) -> None:
        torch.manual_seed(seed or 0)

    def _reset(self, tensordict: TensorDictBase | None = None) -> TensorDictBase:
        fresh = self.draw_state()
        if tensordict is not None and "_reset" in tensordict:
            fresh = torch.where(tensordict["_reset"], fresh, self.state)
        self.state = fresh
        return TensorDict(observation=self.observe(), batch_size=self.batch_size)

    def transition(self, reward: torch.Tensor, terminated: torch.Tensor) -> TensorDictBase:
        return TensorDict(
            observation=self.observe(),
            reward=reward.unsqueeze(-1),
            terminated=terminated.unsqueeze(-1),
            done=terminated.unsqueeze(-1).clone(),
            batch_size=self.batch_size,
        )


class CartPole(StatefulEnv):
    """Cart-pole balancing: discrete actions, episodes that end at different times."""

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        super().__init__(num_envs, 4, device)
        self.action_spec = Categorical(2, shape=(num_envs,))

    def draw_state(self) -> torch.Tensor:
        return torch.rand(*self.batch_size, 4, device=self.device) * 0.1 - 0.05

    def observe(self) -> torch.Tensor:
        return self.state.clone()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        x, speed, angle, spin = self.state.unbind(-1)
        cos, sin = angle.cos(), angle.sin()
        push = (tensordict["action"] * 20.0 - 10.0 + 0.05 * spin * spin * sin) / 1.1
        spin_rate = (9.8 * sin - cos * push) / (0.5 * (4 / 3 - 0.1 * cos * cos / 1.1))
        speed_rate = push - 0.05 * spin_rate * cos / 1.1
        self.state = self.state + 0.02 * torch.stack([speed, speed_rate, spin, spin_rate], -1)
        fallen = (self.state[:, 0].abs() > 2.4) | (self.state[:, 2].abs() > 0.2094)
        return self.transition(torch.ones_like(x), fallen)


class Pendulum(StatefulEnv):
    """Pendulum swing-up: continuous actions, episodes that end only by the time limit."""

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        super().__init__(num_envs, 3, device)
        self.action_spec = Bounded(-2.0, 2.0, (num_envs, 1))

    def draw_state(self) -> torch.Tensor:
        angle, spin = (torch.rand(2, *self.batch_size, device=self.device) * 2 - 1).unbind()
        return torch.stack([angle * math.pi, spin], -1)

    def observe(self) -> torch.Tensor:
        angle, spin = self.state.unbind(-1)
        return torch.stack([angle.cos(), angle.sin(), spin], -1)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        angle, spin = self.state.unbind(-1)
        torque = tensordict["action"].squeeze(-1).clamp(-2, 2)
        offset = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = offset**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = (spin + 0.05 * (15 * angle.sin() + 3 * torque)).clamp(-8, 8)
        self.state = torch.stack([angle + 0.05 * spin, spin], -1)
        return self.transition(-cost, torch.zeros_like(cost, dtype=torch.bool))


class Wide(StatefulEnv):
    """48 observations and 12 actions, as of a robot. It is cheap, so networks decide the speed."""

    def __init__(self, num_envs: int, device: str = "cpu") -> None:
        super().__init__(num_envs, 48, device)
        self.action_spec = Bounded(-1.0, 1.0, (num_envs, 12))

    def draw_state(self) -> torch.Tensor:
        return torch.rand(*self.batch_size, 48, device=self.device) - 0.5

    def observe(self) -> torch.Tensor:
        return self.state.clone()

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.state = 0.95 * self.state + 0.05 * torch.cat([tensordict["action"]] * 4, -1)
        cost = self.state.square().mean(-1)
        return self.transition(-cost, torch.zeros_like(cost, dtype=torch.bool))


def with_episode_stats(env: EnvBase, max_steps: int | None) -> TransformedEnv:
    return TransformedEnv(env, Compose(StepCounter(max_steps), RewardSum()))


def cartpole(num_envs: int, device: str = "cpu") -> TransformedEnv:
    return with_episode_stats(CartPole(num_envs, device), 500)


def pendulum(num_envs: int, device: str = "cpu") -> TransformedEnv:
    return with_episode_stats(Pendulum(num_envs, device), 200)


def wide(num_envs: int, device: str = "cpu") -> TransformedEnv:
    return with_episode_stats(Wide(num_envs, device), 200)
