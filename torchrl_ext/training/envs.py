"""Builds the envs that a config names."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase, InitTracker, TransformedEnv

from torchrl_ext.collectors.simulator import innermost
from torchrl_ext.config.run import Config
from torchrl_ext.devices import Device
from torchrl_ext.envs import registry
from torchrl_ext.envs.lab import LabEnv
from torchrl_ext.envs.workers import spawn


def build_env(
    config: Config,
    num_envs: int,
    device: Device,
    seed: int,
    num_workers: int = 0,
    start_workers: registry.WorkerFactory = spawn,
    **kwargs: Any,
) -> EnvBase:
    """An env that lies on the policy's device if it can simulate there, or else on the host."""
    name, keys = config.env.name, config.env.info_keys
    kwargs = {**config.env.kwargs, **kwargs, **({"info_keys": keys} if keys else {})}
    home = registry.home_for(name, device)
    env = registry.build(name, num_envs, home, seed, kwargs, num_workers, start_workers)
    if isinstance(base := innermost(env)[0], LabEnv):
        base.logs.totalled = True
    if config.model.recurrent and "is_init" not in env.observation_spec:
        if isinstance(env, LabEnv):
            env.track_starts()
        else:
            env = TransformedEnv(env, InitTracker(), auto_unwrap=True)
    return env
