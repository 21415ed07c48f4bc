"""`py:` envs: the user's own factory."""

from __future__ import annotations

import inspect
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.envs.wrapping import wrap_env
from torchrl_ext.errors import UsageError, check_call
from torchrl_ext.functions import load_function


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    factory = load_function(name)
    # A TorchRL env's metaclass hides the arguments of its class.
    described = factory.__init__.__get__(factory) if isinstance(factory, type) else factory  # type: ignore[misc]
    takes_keys = "info_keys" in inspect.signature(described).parameters
    info_keys = () if takes_keys else kwargs.pop("info_keys", ())
    check_call(f"py:{name}", described, num_envs, device.torch, **kwargs)
    env = factory(num_envs, device.torch, **kwargs)
    try:
        return wrap_env(env, num_envs, device, info_keys=info_keys)
    except UsageError as error:
        raise UsageError(f"From py:{name}: {error}") from None
