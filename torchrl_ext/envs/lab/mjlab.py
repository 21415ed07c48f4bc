"""`mjlab:` envs."""

from __future__ import annotations

from contextlib import redirect_stdout
from io import StringIO
from typing import Any

from mjlab.envs import ManagerBasedRlEnv
from mjlab.tasks import registry
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device, interop
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.lab.env import LabEnv, configure
from torchrl_ext.errors import UsageError, nearest


def make(
    name: str,
    num_envs: int,
    device: Device,
    /,
    info_keys: InfoKeys = (),
    render_mode: str | None = None,
    **settings: Any,
) -> EnvBase:
    if name not in (known := registry.list_tasks()):
        raise UsageError(f"mjlab has no {name!r}.{nearest(name, known)}")
    config = registry.load_env_cfg(name)
    configure(config, settings)
    config.scene.num_envs = num_envs
    with interop.compiling_warp(), redirect_stdout(StringIO()):  # It prints pages of tables.
        env = ManagerBasedRlEnv(config, str(interop.simulation_device(device)), render_mode)
        return LabEnv(env, device, info_keys)
