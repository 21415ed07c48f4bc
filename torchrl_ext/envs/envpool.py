"""`envpool:` envs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import envpool
import numpy as np
import torch
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.envs.adapter import ArrayAdapter
from torchrl_ext.envs.extras import OWN_REWARD, Extra, one_life
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.errors import UsageError, nearest


class EnvPoolEnv(ArrayAdapter):
    """A pool. It would spend a step on each reset, so ended envs are reset before that."""

    def __init__(self, pool: Any, device: Device, info_keys: InfoKeys = ()) -> None:
        if not hasattr(type(pool), "single_action_space"):
            raise UsageError("Make the pool with env_type='gymnasium'.")
        if pool.is_async or pool.config["max_num_players"] != 1:
            raise UsageError("A pool needs one player, and a batch_size equal to its num_envs.")
        with warnings.catch_warnings():  # EnvPool gives its float32 spaces float64 bounds.
            warnings.filterwarnings("ignore", ".*precision lowered")
            spaces = pool.observation_space, pool.action_space
        super().__init__(len(pool), device, *spaces, info_keys)
        self.pool = pool
        self._is_unpatched = getattr(pool.step, "__module__", "").startswith("envpool.")
        *_, (self._action_name, spec) = pool.spec.action_array_spec.items()
        self._action_dtype, self._ids = spec.dtype, np.arange(len(pool), dtype=np.int32)

    def advance(self, action: np.ndarray) -> tuple[Any, Any, Any]:
        given: Any = self.encode(action)
        if self._is_unpatched:  # Without the players' ids, it rebuilds its config to find them.
            given = given.astype(self._action_dtype, order="C", copy=False)
            given = {self._action_name: given, "players.env_id": self._ids}
        observation, reward, terminated, truncated, info = self.pool.step(given)
        self.store(observation, info)
        if OWN_REWARD in self.extras:
            self._observed[OWN_REWARD,][:, 0] = info["reward"]
        return reward, terminated, truncated

    def restart(self, mask: np.ndarray, seeds: list[int | None]) -> None:
        if seeds.count(None) < len(seeds):
            self._reseed(seeds)
        observation, info = self.pool.reset(np.flatnonzero(mask).astype(np.int32))
        self.store(observation, _spread(info, mask) if self.info_shapes else {}, mask)

    def track_own_returns(self) -> list[str]:
        """A reset that is asked for begins a new game, so with `episodic_life` none is whole."""
        config, problems = self.pool.config, []
        if config.get("reward_clip"):
            self.set_extra(OWN_REWARD, Extra(1, torch.float32))
        if config.get("episodic_life"):
            problems.append(one_life("EnvPool's episodic_life"))
        return problems

    def is_unguarded(self) -> bool:
        return self._is_unpatched

    def render(self) -> Any:
        return self.pool.render()

    def release(self) -> None:
        self.pool.close()
        self.pool = None  # Its threads end with it.

    def _reseed(self, seeds: list[int | None]) -> None:
        """EnvPool takes seeds only when a pool is built."""
        if None in seeds:
            raise UsageError("After set_seed, all envs of a pool have to be reset together.")
        old, spec = self.pool, self.pool.spec
        settings = {**old.config, "env_seed": seeds}
        self.pool = type(old)(type(spec)(spec.gen_config(**settings)))
        kept = ("_render", "_gym_")  # How it renders, and its spaces.
        vars(self.pool).update({n: v for n, v in vars(old).items() if n.startswith(kept)})


def _spread(info: Any, mask: np.ndarray) -> Any:
    """From the info of the envs in the mask to one with a row for every env."""
    if isinstance(info, dict):
        return {name: _spread(value, mask) for name, value in info.items()}
    whole = np.zeros_like(info, shape=(len(mask), *info.shape[1:]))
    whole[mask] = info
    return whole


def make(
    name: str, num_envs: int, device: Device, /, info_keys: InfoKeys = (), **kwargs: Any
) -> EnvBase:
    if name not in (known := envpool.list_all_envs()):
        raise UsageError(f"EnvPool has no {name!r}.{nearest(name, known)}")
    try:
        pool = envpool.make(name, "gymnasium", num_envs=num_envs, **kwargs)
    except (TypeError, AssertionError) as error:
        raise UsageError(f"envpool:{name} does not take {kwargs}: {error}") from None
    return EnvPoolEnv(pool, device, info_keys)


def portable(name: str, /, **kwargs: Any) -> Callable[[int, Device], EnvBase]:
    return partial(make, name, **kwargs)
