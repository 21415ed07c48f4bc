"""`isaaclab:` envs, for Isaac Lab 3.0.

The task's config comes first, because it decides whether Kit, the app of Isaac Sim, has to start.
The env's own code may be imported only after that. torch may be imported at any time.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from importlib import import_module
from io import StringIO
from typing import Any

import gymnasium
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device, interop
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.lab.env import LabEnv, configure
from torchrl_ext.errors import UsageError, nearest

# Leaving a launch closes Kit, which ends the process. So none is left: Kit closes itself at exit.
_launches = ExitStack()
_kit_device: list[Device] = []  # Where we have started Kit, if we have.


def make(
    name: str,
    num_envs: int,
    device: Device,
    /,
    info_keys: InfoKeys = (),
    app: dict[str, Any] | None = None,
    overrides: Sequence[str] = (),
    render_mode: str | None = None,
    **settings: Any,
) -> EnvBase:
    home = interop.simulation_device(device)
    package, _, task = name.rpartition(":")
    for module in filter(None, ["isaaclab_tasks", package]):  # Importing registers the tasks.
        import_module(module)
    if task not in gymnasium.registry:
        raise UsageError(f"Isaac Lab has no {task!r}.{nearest(task, gymnasium.registry)}")
    config = _load_config(task, num_envs, home, overrides)
    config.compute_final_obs = True
    configure(config, settings)
    _launch(config, home, app or {})
    if import_module("isaaclab.sim").SimulationContext.instance() is not None:
        raise UsageError("Isaac Lab simulates one env at a time in a process. Close the other one.")
    with home.activate(), redirect_stdout(StringIO()):  # It prints pages of tables.
        rendering: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
        env = gymnasium.make(task, cfg=config, **rendering)
        try:
            return LabEnv(env, device, info_keys)
        except BaseException:
            env.close()  # Or else the process could make no other.
            raise


def _load_config(task: str, num_envs: int, device: Device, overrides: Sequence[str]) -> Any:
    if isinstance(overrides, str):
        raise UsageError(f"overrides is a list, such as [{overrides!r}].")
    parse = import_module("isaaclab_tasks.utils").parse_env_cfg
    try:
        with redirect_stdout(StringIO()):
            return parse(task, device=str(device), num_envs=num_envs, overrides=list(overrides))
    except (ValueError, SystemExit) as error:  # Hydra prints its complaint, and exits.
        cause = error if isinstance(error, ValueError) else "See its message above."
        raise UsageError(f"Isaac Lab cannot configure {task} with {overrides}. {cause}") from error


def _launch(config: Any, device: Device, options: dict[str, Any]) -> None:
    """Start what the config needs, unless it runs already. It also settles the config's physics."""
    if _kit_device and device not in _kit_device:
        raise UsageError(f"Isaac Sim already runs on {_kit_device[0]} in this process.")
    has_kit = import_module("isaaclab.utils").has_kit
    had_kit = has_kit()
    # Not "distributed", with which it would choose the GPU itself.
    defaults = {"multi_gpu": False, "require_kit": had_kit}
    if options.get("headless") is False:  # Only Kit's visualizer opens a window.
        defaults["visualizer"] = "kit"
    launch = import_module("isaaclab.app").launch_simulation
    arguments, stdout = sys.argv, sys.stdout
    sys.argv = arguments[:1]  # Kit would read ours.
    try:
        _launches.enter_context(launch(config, {**defaults, **options, "device": str(device)}))
    except ValueError as error:
        raise UsageError(f"Isaac Lab cannot launch this task. {error}") from error
    except SystemExit as error:
        raise UsageError(
            "Isaac Sim did not start. Install it with pip install 'isaaclab[isaacsim]', or choose "
            "physics that needs none, as with overrides=['physics=newton_mjwarp']."
        ) from error
    finally:
        sys.argv, sys.stdout = arguments, stdout
    if has_kit() and not had_kit:
        _kit_device.append(device)
