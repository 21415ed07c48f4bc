"""`gym:` envs: Gymnasium."""

from __future__ import annotations

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from torchrl.data import Unbounded
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.envs import spaces as specs
from torchrl_ext.envs.arrays import ArrayEnv, Arrays
from torchrl_ext.errors import UsageError


class GymnasiumEnv(ArrayEnv):
    """Some Gymnasium envs, stepped one after the other. None of them ever resets itself."""

    def __init__(self, envs: list[gymnasium.Env[Any, Any]], device: Device) -> None:
        count, at = len(envs), device.torch
        super().__init__(batch_size=[count], device=at)
        self.envs = envs
        self._observation_space = envs[0].observation_space
        self._action_space = envs[0].action_space
        self.observation_spec = specs.observation_spec(self._observation_space, count, at)
        self.action_spec = specs.action_spec(self._action_space, count, at)
        self.reward_spec = Unbounded((count, 1), device=at)
        self.done_spec = specs.flag_specs(count, at)
        self.first_action = specs.first_value(self._action_space)
        self._seeds: list[int | None] = [None] * count
        self.is_closed = False

    def step_into(self, action: np.ndarray, out: Arrays) -> None:
        if np.any(self.first_action):
            action = action + self.first_action
        action = action.astype(self._action_space.dtype, copy=False)
        results = [env.step(each) for env, each in zip(self.envs, action, strict=True)]
        observations, rewards, terminated, truncated, _ = zip(*results, strict=True)
        _write(self._observation_space, observations, out, slice(None))
        out["reward",][:, 0] = rewards
        out["terminated",][:, 0], out["truncated",][:, 0] = terminated, truncated
        np.logical_or(out["terminated",], out["truncated",], out=out["done",])

    def reset_into(self, mask: np.ndarray, out: Arrays) -> None:
        observations = []
        for i in np.flatnonzero(mask):
            observations.append(self.envs[i].reset(seed=self._seeds[i])[0])
            self._seeds[i] = None
        if observations:
            _write(self._observation_space, observations, out, mask)

    def _set_seed(self, seed: int | None) -> None:
        # Hashed, so that the envs of neighbouring seeds share no stream.
        if seed is not None:
            self._seeds = np.random.SeedSequence(seed).generate_state(len(self.envs)).tolist()

    def close(self, *, raise_if_closed: bool = True) -> None:
        if not self.is_closed:
            for env in self.envs:
                env.close()
        self.is_closed = True


def _write(
    space: spaces.Space, values: Any, out: Arrays, rows: Any, key: tuple[str, ...] = ()
) -> None:
    if isinstance(space, spaces.Dict):
        for name, part in space.spaces.items():
            _write(part, [value[name] for value in values], out, rows, (*key, name))
    elif isinstance(space, spaces.Box):
        out[key or ("observation",)][rows] = values
    else:
        out[key or ("observation",)][rows] = np.asarray(values) - specs.first_value(space)


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    try:
        first = gymnasium.make(name, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"gym:{name} needs another package. {error}") from None
    except (gymnasium.error.Error, ImportError) as error:
        raise UsageError(f"Gymnasium cannot make {name!r}. {error}") from None
    except TypeError as error:
        if not kwargs:
            raise
        raise UsageError(
            f"gym:{name} does not take {kwargs}: {str(error).split(' was raised')[0]}."
        ) from None
    return GymnasiumEnv(
        [first, *(gymnasium.make(name, **kwargs) for _ in range(num_envs - 1))], device
    )
