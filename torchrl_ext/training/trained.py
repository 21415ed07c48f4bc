"""A finished or stopped run, read back from its directory."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.algorithms import ALGORITHMS
from torchrl_ext.config.loading import load_config
from torchrl_ext.devices import Device
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent
from torchrl_ext.training import checkpoints


class TrainedRun:
    """The config of a run directory and its newest checkpoint. It can be read while it trains."""

    def __init__(self, path: Path, overrides: Iterable[tuple[str, Any]] = ()) -> None:
        self.path = path.expanduser()
        if not (self.path / "config.yaml").is_file():
            raise UsageError(f"{path} is not a run directory: it has no config.yaml.")
        self.config = load_config(self.path / "config.yaml", overrides)
        if (content := checkpoints.Checkpoints(self.path).newest()) is None:
            raise UsageError(f"{path} has no checkpoint yet. Let the run go on, or train again.")
        self._weights = checkpoints.decode(content)["algorithm"]["agent"]

    def agent(self, env: EnvBase, device: Device) -> Agent:
        """An agent for this env, with the checkpoint's weights."""
        config = self.config
        agent = ALGORITHMS[config.algo.name].make_agent(env, config.algo, config.model)
        try:
            agent.load_state_dict(self._weights)
        except RuntimeError as error:
            raise UsageError(f"The checkpoint does not fit this env and model. {error}") from None
        return agent.to(device.torch)
