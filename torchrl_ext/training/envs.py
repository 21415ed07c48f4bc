"""Builds the envs that a config names."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase, InitTracker, TransformedEnv

from torchrl_ext.collectors.simulator import innermost
from torchrl_ext.config.run import Config
from torchrl_ext.devices import Device
from torchrl_ext.envs import factory, registry
from torchrl_ext.envs.lab import LabEnv
from torchrl_ext.envs.workers import spawn


def fewest_envs(config: Config) -> int:
    """One, but for a factory of the user's, which may know no other number than training's."""
    kind, rest = registry.split_name(config.env.name)
    batched = kind == "py" and not factory.makes_one(rest, config.env.kwargs)
    return config.env.num_envs if batched else 1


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
    kind, rest = registry.split_name(name)
    if isinstance(keys, list) and not (kind == "py" and factory.takes(rest, "info_keys")):
        keys = dict.fromkeys(keys)  # type: ignore[assignment]  # An array gives its mean.
    ours = {"info_keys": keys, "leave_out": config.env.leave_out}
    kwargs = {**config.env.kwargs, **kwargs, **{key: value for key, value in ours.items() if value}}
    home = registry.home_for(name, config.env.kwargs, device)
    env = registry.build(name, num_envs, home, seed, kwargs, num_workers, start_workers)
    if isinstance(base := innermost(env)[0], LabEnv):
        base.logs.totalled = True
    remembers = config.model.recurrent or config.algo.name == "distill"  # Its teacher may.
    if remembers and "is_init" not in env.observation_spec:
        if isinstance(env, LabEnv):
            env.track_starts()
        else:
            env = TransformedEnv(env, InitTracker(), auto_unwrap=True)
    return env
