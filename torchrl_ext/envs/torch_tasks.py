"""`torch:` envs: Gymnasium's CartPole-v1 and Pendulum-v1, written in torch so that they fuse."""

from __future__ import annotations

import math
from typing import Any, ClassVar

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Bounded, Categorical, Composite, Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.envs.spaces import flag_specs
from torchrl_ext.errors import UsageError, check_call, nearest


class TensorTask(EnvBase):
    """A batch of envs whose state is one tensor, with a time limit and a generator of its own."""

    observation_size: ClassVar[int]
    time_limit: ClassVar[int]
    state: Tensor
    steps: Tensor

    def __init__(self, num_envs: int, device: torch.device, max_episode_steps: int | None = None):
        super().__init__(batch_size=[num_envs], device=device)
        self.max_episode_steps = self.time_limit if max_episode_steps is None else max_episode_steps
        observation = Unbounded((num_envs, self.observation_size), device=device)
        self.observation_spec = Composite(observation=observation, shape=(num_envs,))
        self.action_spec = self._make_action_spec()
        self.reward_spec = Unbounded((num_envs, 1), device=device)
        self.done_spec = flag_specs(num_envs, device)
        self.generator = torch.Generator(device)
        self.generator.manual_seed(int(torch.randint(1 << 62, (), device="cpu")))
        self.register_buffer("state", self._draw())
        self.register_buffer("steps", torch.zeros(num_envs, 1, dtype=torch.int64, device=device))

    def _make_action_spec(self) -> Any:
        raise NotImplementedError

    def _draw(self) -> Tensor:
        """A first state for every env."""
        raise NotImplementedError

    def _observe(self) -> Tensor:
        raise NotImplementedError

    def _advance(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The next state, the reward and whether the episode has terminated."""
        raise NotImplementedError

    def _uniform(self, size: int) -> Tensor:
        """Numbers between -1 and 1."""
        unit = torch.rand(*self.batch_size, size, generator=self.generator, device=self.device)
        return unit * 2 - 1

    def age_episodes(self, shares: Tensor) -> None:
        self.steps.copy_(shares[:, None] * self.max_episode_steps)

    def to(self, device: Any) -> EnvBase:
        env = super().to(device)
        old = self.generator
        if env.device != old.device:
            seed = torch.randint(1 << 62, (), generator=old, device=old.device)
            self.generator = torch.Generator(env.device).manual_seed(int(seed))
        return env

    def _set_seed(self, seed: int | None) -> None:
        if seed is not None:
            self.generator.manual_seed(seed)

    def _reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        mask = None if tensordict is None else tensordict.get("_reset", None)
        if mask is None:
            mask = torch.ones_like(self.steps, dtype=torch.bool)
        self.state = torch.where(mask, self._draw(), self.state)
        self.steps = torch.where(mask, 0, self.steps)
        return TensorDict({"observation": self._observe()}, self.batch_size, self.device)

    def _step(self, tensordict: TensorDictBase) -> TensorDictBase:
        self.state, reward, terminated = self._advance(tensordict["action"])
        self.steps = self.steps + 1
        terminated, truncated = terminated.unsqueeze(-1), self.steps >= self.max_episode_steps
        data = {
            "observation": self._observe(),
            "reward": reward.unsqueeze(-1),
            "terminated": terminated,
            "truncated": truncated,
            "done": terminated | truncated,
        }
        return TensorDict(data, self.batch_size, self.device)


class CartPole(TensorTask):
    """Balance a pole on a cart by pushing it left (0) or right (1)."""

    observation_size = 4
    time_limit = 500

    def _make_action_spec(self) -> Categorical:
        return Categorical(2, shape=self.batch_size, device=self.device)

    def _draw(self) -> Tensor:
        return self._uniform(4) * 0.05

    def _observe(self) -> Tensor:
        return self.state.clone()

    def _advance(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gravity, pole_mass, total_mass, half_length, seconds = 9.8, 0.1, 1.1, 0.5, 0.02
        _, speed, angle, spin = self.state.unbind(-1)
        cos, sin, force = angle.cos(), angle.sin(), action * 20.0 - 10.0
        push = (force + pole_mass * half_length * spin**2 * sin) / total_mass
        inertia = half_length * (4 / 3 - pole_mass / total_mass * cos**2)
        spin_rate = (gravity * sin - cos * push) / inertia
        speed_rate = push - pole_mass * half_length / total_mass * spin_rate * cos
        state = self.state + seconds * torch.stack([speed, speed_rate, spin, spin_rate], -1)
        fallen = (state[:, 0].abs() > 2.4) | (state[:, 2].abs() > math.radians(12))
        return state, torch.ones_like(speed), fallen


class Pendulum(TensorTask):
    """Swing a pendulum up with a torque between -2 and 2."""

    observation_size = 3
    time_limit = 200

    def _make_action_spec(self) -> Bounded:
        return Bounded(-2.0, 2.0, (*self.batch_size, 1), device=self.device)

    def _draw(self) -> Tensor:
        angle, spin = self._uniform(2).unbind(-1)
        return torch.stack([angle * math.pi, spin], -1)

    def _observe(self) -> Tensor:
        angle, spin = self.state.unbind(-1)
        return torch.stack([angle.cos(), angle.sin(), spin], -1)

    def _advance(self, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        gravity, seconds, max_spin = 10.0, 0.05, 8.0
        angle, spin = self.state.unbind(-1)
        torque = action.squeeze(-1).clamp(-2, 2)
        from_top = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = from_top**2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = spin + seconds * (1.5 * gravity * angle.sin() + 3 * torque)
        spin = spin.clamp(-max_spin, max_spin)
        state = torch.stack([angle + seconds * spin, spin], -1)
        return state, -cost, torch.zeros_like(cost, dtype=torch.bool)


TASKS: dict[str, type[TensorTask]] = {"CartPole": CartPole, "Pendulum": Pendulum}


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    if name not in TASKS:
        raise UsageError(
            f"Unknown torch env {name!r}.{nearest(name, TASKS)} There are {', '.join(TASKS)}."
        )
    check_call(f"torch:{name}", TASKS[name].__init__, None, num_envs, device.torch, **kwargs)
    return TASKS[name](num_envs, device.torch, **kwargs)
