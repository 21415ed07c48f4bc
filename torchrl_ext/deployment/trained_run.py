"""A trained policy, read back from a run directory or from one checkpoint."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.algorithms import algorithm_class
from torchrl_ext.algorithms.multi_agent.team import SINGLE
from torchrl_ext.config import saved
from torchrl_ext.config.places import is_same
from torchrl_ext.deployment.saved_policy import SavedPolicy
from torchrl_ext.deployment.saved_team import is_team, saved_policy
from torchrl_ext.deployment.statistics import refuse_other_scaling, take_over_scaling
from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs.from_config import build_env, fewest_envs
from torchrl_ext.envs.restoring import restore_env, statistics_only
from torchrl_ext.envs.scaling import is_scaled
from torchrl_ext.envs.state import restored, save_state
from torchrl_ext.errors import UsageError, expand
from torchrl_ext.modules.agent import Agent
from torchrl_ext.runs import config_file
from torchrl_ext.runs.checkpoints import Checkpoint, Checkpoints
from torchrl_ext.runs.origin import Origin

# The keys that can change what a trained policy does, or how it is evaluated.
OF_A_POLICY = ("env", "model", "eval", "device", "seed", "fuse", "algo.name", "algo.exploration")
MISFIT = "The checkpoint does not fit"


class TrainedRun:
    """A checkpoint with its own config: the one that is named, or a run's newest.

    Args:
        path: A run directory, which may be live, or a checkpoint.
        overrides: Config keys and their values. They win over the checkpoint.
        trust: Whether a run from elsewhere may import the code that it names.

    Attributes:
        path: The run directory, or for a lone checkpoint the folder that it lies in.
        stem: The name for files that are made from it.
    """

    def __init__(
        self, path: Path, overrides: Iterable[tuple[str, Any]] = (), trust: bool = False
    ) -> None:
        given = expand(path).absolute()
        if given.name == config_file.NAME:
            given = given.parent
        checkpoint: Checkpoint | None
        if given.is_file():
            checkpoint, self.stem = Checkpoint(given), f"policy-{given.stem}"
            self.path = given.parent.parent if given.parent.name == "checkpoints" else given.parent
        elif not given.exists():
            raise UsageError(f"There is no run or checkpoint at {path}.")
        else:
            checkpoint, self.stem, self.path = Checkpoints(given).newest(), "policy", given
        if checkpoint is None:
            if not (given / config_file.NAME).is_file():
                raise UsageError(f"{path} is not a run directory: it has no config.yaml.")
            raise UsageError(f"{path} has no checkpoint yet. Let the run go on, or train again.")
        self.state, origin = checkpoint.state, Origin(checkpoint.state, self.path, trust)
        self._trained = origin.read(self.state["config"], str(path))
        self.config = origin.read(self.state["config"], str(path), overrides)
        if idle := sorted(key for key in self.config.given if not key.startswith(OF_A_POLICY)):
            raise UsageError(
                f"{idle[0]} is a key of training, and has no effect here. Leave it out."
            )
        if given.is_dir():
            self._warn_of_edits()

    def env(self, num_envs: int, device: Device, seed: int, rendering: bool = False) -> EnvBase:
        """Fresh envs, in the state that training left its own in."""
        config, trained = self.config, self._trained.env
        saved.refuse_untrusted(config, "env.")
        env = build_env(config.env, num_envs, device, seed, rendering=rendering)
        env = algorithm_class(config.algo).prepare_env(env, config.model)
        left = self.state["env"]
        restore_env(
            env,
            statistics_only(left) if saved.wants_plain_env(config) else left,
            trained.num_envs,
            frozen=True,
            given=saved.arguments_given(config, self._trained),
            is_same=is_same(trained.name, config.env.name),
        )
        refuse_other_scaling(env, self.state["env"], MISFIT)
        return env

    def agent(self, env: EnvBase, device: Device) -> Any:
        """The agent or the team, to act in this env."""
        saved.refuse_untrusted(self.config, "model.")
        return saved_policy(self.state, env).agent(self.config, env, MISFIT).to(device.torch)

    def deployed(self, device: Device, group: str = SINGLE) -> tuple[Agent, EnvBase]:
        """The agent, to act on raw observations, and an env that only describes those.

        The simulator is built only for an earlier format, which does not say enough about it.
        """
        saved.refuse_untrusted(self.config, "model.")
        scaling = self.state["env"]["state"].get("scaling", {})
        if scaling is None or self.state["policies"][group]["env"] is None:
            saved.refuse_untrusted(self.config, "env.")
            with closing(self.env(fewest_envs(self.config.env), CPU, 0)) as real:
                policy = SavedPolicy(self.state, real)
                scaling = save_state(real)["scaling"] if scaling is None else scaling
        else:
            policy = SavedPolicy(self.state, None, group)
        if scaling and is_team(self.state) and is_scaled(scaling):
            raise UsageError(
                "These agents cannot act without their env, which scales their observations. "
                "`torchrl-ext eval` still works. Train with model.normalize_observations instead."
            )
        agent = policy.agent(self.config, policy.env, MISFIT)
        if scaling:
            take_over_scaling(agent, restored(scaling))
        return agent.to(device.torch), policy.env

    def epsilon(self, group: str = SINGLE) -> float:
        """The probability of a random action, when it was saved."""
        algo, state = self.config.algo, self.state["algorithm"]
        own = state["groups"][group] if is_team(self.state) else state
        return algorithm_class(algo).saved_epsilon(algo, own)

    def _warn_of_edits(self) -> None:
        with suppress(UsageError):  # No config.yaml is needed.
            if config_file.is_untouched(self.path, self.state["config"]):
                return
            before = saved.values_of(saved.read_saved(self.state["config"], "the checkpoint"))
            for key, value in saved.values_of(config_file.read(self.path)).items():
                is_given = any(f"{each}.".startswith(f"{key}.") for each in self.config.given)
                if key.startswith(OF_A_POLICY) and value != before.get(key) and not is_given:
                    warnings.warn(
                        f"torchrl_ext: {key} was edited in config.yaml, but a policy goes by its "
                        "checkpoint alone. Give the key with this command.",
                        stacklevel=2,
                    )
