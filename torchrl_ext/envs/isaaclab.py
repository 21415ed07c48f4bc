"""`isaaclab:` envs."""

from __future__ import annotations

import sys
from importlib import import_module
from typing import Any

import gymnasium
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device, interop
from torchrl_ext.envs.adapter import InfoKeys
from torchrl_ext.envs.lab import LabEnv, configure
from torchrl_ext.errors import UsageError, nearest

_launched: dict[Device, Any] = {}  # A process has one app, for as long as it lives.


def make(
    name: str,
    num_envs: int,
    device: Device,
    /,
    info_keys: InfoKeys = (),
    app: dict[str, Any] | None = None,
    **settings: Any,
) -> EnvBase:
    _launch(home := interop.simulation_device(device), app or {})
    package, _, task = name.rpartition(":")
    for module in filter(None, ["isaaclab_tasks", package]):  # Importing registers the tasks.
        import_module(module)
    if task not in gymnasium.registry:
        raise UsageError(f"Isaac Lab has no {task!r}.{nearest(task, gymnasium.registry)}")
    parse = import_module("isaaclab_tasks.utils").parse_env_cfg
    config = parse(task, device=str(home), num_envs=num_envs)
    if hasattr(config, "compute_final_obs"):
        config.compute_final_obs = True
    configure(config, settings)
    return LabEnv(gymnasium.make(task, cfg=config), device, info_keys)


def _launch(device: Device, options: dict[str, Any]) -> None:
    """Start the app, before any other part of Isaac Lab is imported."""
    if _launched and device not in _launched:
        raise UsageError(f"Isaac Sim already runs on {next(iter(_launched))} in this process.")
    if _launched:
        import_module("omni.usd").get_context().new_stage()  # The last env's scene is still there.
    elif "omni.kit.app" not in sys.modules:  # Or else the user has started it.
        arguments = list(sys.argv)
        sys.argv[1:] = []  # The app would read ours.
        try:
            launcher = import_module("isaaclab.app").AppLauncher
            _launched[device] = launcher(
                {"headless": True, "multi_gpu": False, **options, "device": str(device)}
            )
        finally:
            sys.argv[:] = arguments
