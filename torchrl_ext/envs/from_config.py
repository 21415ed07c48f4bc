"""Builds the envs that the `env` keys describe, and asks of them what the trainer needs."""

from __future__ import annotations

import torch
from torchrl.envs import EnvBase, InitTracker, TransformedEnv

from torchrl_ext.config.run import EnvConfig
from torchrl_ext.devices import Device
from torchrl_ext.envs import factory, registry
from torchrl_ext.envs.adapter import Adapter, SpacesEnv
from torchrl_ext.envs.extras import ACTION_MASKS, refresh_specs
from torchrl_ext.envs.multi_agent.roster import Teaming, roster_of
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.envs.workers import spawn
from torchrl_ext.errors import UsageError

_OF_SEVERAL_AGENTS = ("vmas", "pettingzoo", "py")


def fewest_envs(config: EnvConfig) -> int:
    """One, but for a factory of the user's, which may know no other number than training's."""
    kind, rest = registry.split_name(config.name)
    batched = kind == "py" and not factory.makes_one(rest, config.kwargs)
    return config.num_envs if batched else 1


def build_env(
    config: EnvConfig,
    num_envs: int,
    device: Device,
    seed: int,
    num_workers: int = 0,
    start_workers: registry.WorkerFactory = spawn,
    rendering: bool = False,
    for_training: bool = False,
) -> EnvBase:
    """An env that lies on the policy's device if it can simulate there, or else on the host.

    Only the envs that are trained on are ever compiled.
    """
    kwargs = dict(config.kwargs)
    if config.info_keys:
        kwargs["info_keys"] = config.info_keys
        if isinstance(config.info_keys, list) and not _factory_takes(config, "info_keys"):
            kwargs["info_keys"] = dict.fromkeys(config.info_keys)  # An array gives its mean.
    if config.leave_out:
        kwargs["leave_out"] = config.leave_out
    pool = config.self_play_pool if config.self_play else 0
    groups = {name: list(map(str, agents)) for name, agents in config.groups.items()}
    teaming = Teaming(groups, config.agent_id, config.global_state, pool)
    if teaming != Teaming():
        if config.compile or registry.split_name(config.name)[0] not in _OF_SEVERAL_AGENTS:
            raise _only_for_several(config)
        kwargs["teaming"] = teaming
    if config.compile and for_training:
        # What envs draw in `__init__` does not follow `seed`, which a resumed run changes.
        drawn = int(torch.randint(1 << 31, (), device="cpu"))
        env = registry.build_compiled(config.name, num_envs, device, drawn, kwargs, True)
        env.set_seed(seed)
        return env
    family = registry.ADAPTERS[registry.split_name(config.name)[0]]
    if rendering and (family.takes_render_mode or _factory_takes(config, "render_mode")):
        kwargs["render_mode"] = "rgb_array"
    home = registry.home_for(config.name, config.kwargs, device)
    env = registry.build(config.name, num_envs, home, seed, kwargs, num_workers, start_workers)
    if "teaming" in kwargs and roster_of(env) is None:
        env.close(raise_if_closed=False)
        raise _only_for_several(config)
    if config.random_first_lengths and roster_of(env) is not None:
        env.close(raise_if_closed=False)
        raise UsageError("env.random_first_lengths is for an env of one agent. Leave it out.")
    if isinstance(base := innermost(env), Adapter):
        base.keep_log_totals()
        base.track_masks()
        if base.extras:
            refresh_specs(env)
    return env


def drop_action_masks(env: EnvBase) -> None:
    """For a policy that reads none: the env's `action_masks()` is then never called."""
    base = innermost(env)
    if isinstance(base, SpacesEnv) and ACTION_MASKS in base.extras:
        base.set_extra(ACTION_MASKS, None)
        refresh_specs(env)


def with_episode_starts(env: EnvBase) -> EnvBase:
    """The env with the observation "is_init", by which a recurrent policy resets its state."""
    if "is_init" in env.observation_spec or (isinstance(env, Adapter) and env.track_starts()):
        return env
    return TransformedEnv(env, InitTracker(), auto_unwrap=True)


def _only_for_several(config: EnvConfig) -> UsageError:
    return UsageError(
        "env.groups, env.agent_id, env.global_state and env.self_play are for an env of several "
        f"agents, which cannot be compiled. Leave them out for {config.name}."
    )


def _factory_takes(config: EnvConfig, argument: str) -> bool:
    kind, rest = registry.split_name(config.name)
    return kind == "py" and factory.takes(rest, argument)
