"""From an env that the user has made to its adapter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import gymnasium
import torch
from torchrl.envs import EnvBase

from torchrl_ext.devices import CPU, Device, resolve_device
from torchrl_ext.envs.gym.single import GymnasiumEnv, old_api
from torchrl_ext.envs.gym.vector import GymnasiumVectorEnv
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.lab.env import LabEnv
from torchrl_ext.envs.multi_agent.games import is_pettingzoo
from torchrl_ext.envs.multi_agent.joint import batch_jointly
from torchrl_ext.envs.multi_agent.roster import Teaming
from torchrl_ext.errors import UsageError

ONLY_GYMNASIUM = "leave_out is for Gymnasium's envs. Choose with model.actor_keys instead."


def wrap_env(
    env: Any,
    num_envs: int | None = None,
    device: str | torch.device | Device | None = None,
    seed: int | None = None,
    *,
    info_keys: InfoKeys = (),
    leave_out: Sequence[str] = (),
) -> EnvBase:
    """Make a batched TorchRL env of a simulator's own, as `make_env` would. Closing it closes both.

    Args:
        env: A Gymnasium env, a list of them or a vector env; an EnvPool; an Isaac Lab or mjlab
            env; or the `(env, params)` of gymnax. A TorchRL env is given back as it is.
        num_envs: The batch size for gymnax. For the others it is only checked.
        device: Where the tensors lie. By default that of an Isaac Lab env, or else the CPU.
        seed: Passed to `set_seed`, unless None.
        info_keys: Entries of the simulator's `info` to store under "info", as for `make_env`.
        leave_out: Dotted names of entries of a Gymnasium env's observation to drop.

    Raises:
        UsageError: The env or one of its spaces is not supported.

    Examples:
        >>> import gymnasium
        >>> from torchrl_ext import wrap_env
        >>> wrap_env(gymnasium.make_vec("CartPole-v1", 4), seed=0).batch_size
        torch.Size([4])
    """
    handle = None if device is None else resolve_device(device)
    wrapped = _adapt(env, num_envs, handle, info_keys, leave_out)
    if leave_out and not isinstance(wrapped, GymnasiumEnv | GymnasiumVectorEnv):
        raise UsageError(ONLY_GYMNASIUM)
    if num_envs is not None and tuple(wrapped.batch_size) != (num_envs,):
        raise UsageError(
            f"The env has the batch size {list(wrapped.batch_size)}. "
            f"It must batch the num_envs that is asked for: [{num_envs}]."
        )
    if seed is not None:
        wrapped.set_seed(seed)
    return wrapped


def _adapt(
    env: Any,
    num_envs: int | None,
    device: Device | None,
    info_keys: InfoKeys,
    leave_out: Sequence[str],
) -> EnvBase:
    if isinstance(env, EnvBase):
        if info_keys:
            raise UsageError("A TorchRL env chooses its own entries. Leave info_keys out.")
        return env
    if all(hasattr(getattr(env, "unwrapped", None), name) for name in ("cfg", "scene", "device")):
        return LabEnv(env, device, info_keys)
    device = device or CPU
    if hasattr(env, "all_env_ids"):
        from torchrl_ext.envs.envpool import EnvPoolEnv

        return EnvPoolEnv(env, device, info_keys)
    if isinstance(env, gymnasium.vector.VectorEnv):
        return GymnasiumVectorEnv(env, device, info_keys, leave_out)
    parts = list(env) if isinstance(env, list | tuple) else [env]
    if parts and all(isinstance(part, gymnasium.Env) for part in parts):
        if len({id(part.unwrapped) for part in parts}) < len(parts):
            raise UsageError("The list holds the same env twice. Make one env for each place.")
        return GymnasiumEnv(parts, device, info_keys, leave_out)
    if (
        len(parts) == 2
        and not is_pettingzoo(parts[0])
        and callable(getattr(parts[0], "action_space", None))
    ):
        from torchrl_ext.envs.gymnax import GymnaxEnv

        return GymnaxEnv(parts[0], parts[1], num_envs or 1, device, info_keys)
    if parts and all(map(is_pettingzoo, parts)):
        return batch_jointly(parts, Teaming(), None, device, info_keys, leave_out)
    if parts and all(hasattr(parts[0], name) for name in ("step", "reset", "action_space")):
        raise old_api(f"{type(parts[0]).__name__} is no gymnasium.Env.")
    raise UsageError(
        f"A {type(env).__name__} is not an env of TorchRL, Gymnasium, EnvPool, Isaac Lab or mjlab, "
        "nor the (env, params) of gymnax."
    )
