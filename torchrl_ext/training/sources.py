"""The other runs that a run takes weights from: `init_from`, and those that its algorithm names."""

from __future__ import annotations

import warnings
from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.algorithms import algorithm_class
from torchrl_ext.config import saved, yaml_text
from torchrl_ext.config.run import Config
from torchrl_ext.deployment.saved_policy import SavedPolicy, save_policies
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import Device
from torchrl_ext.envs.state import has_statistics
from torchrl_ext.errors import UsageError


def initial_weights(config: Config) -> dict[str, Any]:
    """The checkpoint of `init_from`. The config takes over the keys that go with its weights."""
    source = TrainedRun(Path(str(config.init_from)))
    theirs, ours = source.config.algo, config.algo
    if len({algorithm_class(algo.name).weights_kind(algo) for algo in (theirs, ours)}) > 1:
        raise UsageError(
            f"init_from={config.init_from} holds weights of {theirs.name}, which {ours.name} "
            f"cannot start from. Train {theirs.name}, or leave init_from out."
        )
    if source.config.model.activation != config.model.activation:
        raise UsageError(
            f"The weights of init_from={config.init_from} were trained with model.activation="
            f"{source.config.model.activation}, not {config.model.activation}. Set that."
        )
    saved.inherit(config, source.config)
    return {part: source.state[part] for part in ("config", "policies", "algorithm")}


def read_source(config: Config, key: str, kept: dict[str, Any] | None) -> dict[str, Any]:
    """The "config", "policies" and "env" of the run that `algo.KEY` names.

    A run that is resumed has `kept` them. But code is never imported on a checkpoint's word, so a
    config that names networks of the user's is read from its own run again. A new run that names
    no env takes the source's.
    """
    if kept is not None and saved.read_saved(kept["config"], key).model.factory is None:
        return kept
    path = getattr(config.algo, key)
    if path is None or f"algo.{key}" not in config.given:
        raise UsageError(f"{config.algo.name} needs a {key}. Add algo.{key}=RUN_OR_CHECKPOINT.")
    source = TrainedRun(Path(path))
    source.refuse_code("model.")
    text = yaml_text.dump(source.config)
    if kept is not None:
        return kept | {"config": text}
    if "env.name" not in config.given:
        source.refuse_code("env.")
        saved.take_env(config, source.config)
    if has_statistics(source.state["env"]["state"]):
        warnings.warn(
            f"torchrl_ext: the {key}'s env scaled observations by running statistics of its own, "
            "which start again here. Train it with model.normalize_observations instead.",
            stacklevel=2,
        )
    return {"config": text, "policies": source.state["policies"], "env": source.state["env"]}


class Source:
    """What `read_source` gave, as an `agent` that acts in this env and does not learn."""

    def __init__(self, saved: dict[str, Any], env: EnvBase, device: Device, label: str) -> None:
        try:
            policy = SavedPolicy(saved, env)
            agent = policy.untrained(env, policy.config.algo, policy.config.model)
        except UsageError as error:
            raise UsageError(f"The {label} cannot act in this env. {error}") from None
        policy.load(agent, f"The {label} does not fit")
        self.agent = agent.to(device.torch).requires_grad_(False)
        self._config, self._env = saved["config"], saved["env"]

    def state_dict(self, description: dict[str, Any]) -> dict[str, Any]:
        policies = save_policies(self.agent, description)
        return {"config": self._config, "policies": policies, "env": self._env}
