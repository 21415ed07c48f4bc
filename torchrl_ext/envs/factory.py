"""`py:` envs: the user's own factory."""

from __future__ import annotations

from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.errors import UsageError, check_call
from torchrl_ext.functions import load_function


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    factory = load_function(name)
    check_call(f"py:{name}", factory, num_envs, device.torch, **kwargs)
    env = factory(num_envs, device.torch, **kwargs)
    if not isinstance(env, EnvBase):
        raise UsageError(f"py:{name} returned a {type(env).__name__}, not a TorchRL EnvBase.")
    if tuple(env.batch_size) != (num_envs,):
        raise UsageError(
            f"py:{name} returned an env of batch size {list(env.batch_size)}. "
            f"It must batch the num_envs that it is given: [{num_envs}]."
        )
    return env
