"""A trained policy, read back from a run directory or from one checkpoint."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import closing
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.algorithms import algorithm_class
from torchrl_ext.config import saved, yaml_text
from torchrl_ext.deployment.saved_policy import GROUP, SavedPolicy
from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs import state as env_state
from torchrl_ext.envs.from_config import build_env
from torchrl_ext.errors import UsageError, expand
from torchrl_ext.modules.agent import Agent
from torchrl_ext.runs.checkpoints import Checkpoint, Checkpoints
from torchrl_ext.runs.env_description import DescribedEnv, describe
from torchrl_ext.runs.files import argument


class TrainedRun:
    """A config and a checkpoint: the one that is named, or a run's newest. The run may be live.

    A config can name Python to import. That is taken from a run's `config.yaml`, which anyone can
    read, or from the overrides, and never from inside a checkpoint.

    Args:
        path: A run directory, or a checkpoint.
        overrides: Config keys and their values.

    Attributes:
        path: The run directory, or for a lone checkpoint the folder that it lies in.
        stem: The name for files that are made from it.
    """

    def __init__(self, path: Path, overrides: Iterable[tuple[str, Any]] = ()) -> None:
        given, overrides = expand(path).absolute(), list(overrides)
        checkpoint: Checkpoint | None
        if given.is_file():
            checkpoint, self.stem = Checkpoint(given), f"policy-{given.stem}"
            in_run = given.parent.name == "checkpoints"
            self.path = given.parent.parent if in_run else given.parent
        elif not given.exists():
            raise UsageError(f"There is no run or checkpoint at {path}.")
        elif not (given / "config.yaml").is_file():
            raise UsageError(f"{path} is not a run directory: it has no config.yaml.")
        else:
            checkpoint, self.stem = Checkpoints(given).newest(), "policy"
            self.path, in_run = given, True
        if checkpoint is None:
            raise UsageError(f"{path} has no checkpoint yet. Let the run go on, or train again.")
        self.state = checkpoint.state
        self._unvouched: dict[str, str] = {}
        file = self.path / "config.yaml"
        if in_run and file.is_file():
            self.config = saved.read_saved(yaml_text.read_bytes(file), str(file), overrides)
            return
        self.config = saved.read_saved(self.state["config"], str(path), overrides)
        named = {key for key, _ in overrides}
        self._unvouched = {k: v for k, v in saved.code_in(self.config).items() if k not in named}

    def env(self, num_envs: int, device: Device, seed: int, rendering: bool = False) -> EnvBase:
        """Fresh envs, in the state that training left its own in."""
        self.refuse_code("env.")
        config = self.config
        env = build_env(config.env, num_envs, device, seed, rendering=rendering)
        env = algorithm_class(config.algo.name).prepare_env(env, config.model)
        restore_env(env, self.state["env"], frozen=True)
        return env

    def agent(self, env: EnvBase, device: Device) -> Agent:
        """An agent for this env, with the checkpoint's weights."""
        self.refuse_code("model.")
        policy, config = SavedPolicy(self.state, env), self.config
        agent = policy.untrained(env, config.algo, config.model)
        policy.load(agent, "The checkpoint does not fit")
        return agent.to(device.torch)

    def described_env(self) -> EnvBase:
        """An env with the specs and spaces of the real one. That is built only if need be."""
        description = self.state["policies"][GROUP]["env"]
        if description is None:
            with closing(self.env(1, CPU, 0)) as real:
                description = describe(real)
        if env_state.has_statistics(self.state["env"]["state"]):
            warnings.warn(
                "torchrl_ext: this run's env scales observations by running statistics of its own, "
                "as NormalizeObservation does, and the policy takes them so scaled. To deploy it "
                "on raw ones, train with model.normalize_observations instead.",
                stacklevel=3,
            )
        return DescribedEnv(description)

    def refuse_code(self, *sections: str) -> None:
        """Stop if keys of these sections name code, and only the checkpoint says so."""
        for key, value in self._unvouched.items():
            if key.startswith(sections):
                raise UsageError(
                    "This checkpoint names code to import, and a checkpoint is never trusted to. "
                    f"Put it into its run directory, or give {argument(key, value)} yourself."
                )


def restore_env(env: EnvBase, saved: dict[str, Any], frozen: bool) -> None:
    """Give an env what training had made of its own. With `frozen`, its statistics then stay."""
    for name, value in env_state.restored(saved["settings"]).items():
        env_state.set_attribute(env, name, value)
    env_state.load_state(env, saved["state"], frozen)
