"""The other runs that a run takes weights from: `init_from`, and those that its algorithm names."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.algorithms import algorithm_class
from torchrl_ext.algorithms.multi_agent.team import SINGLE
from torchrl_ext.config import saved, yaml_text
from torchrl_ext.config.run import Config
from torchrl_ext.deployment.saved_policy import SavedPolicy
from torchrl_ext.deployment.saved_team import is_team
from torchrl_ext.deployment.statistics import refuse_other_scaling
from torchrl_ext.deployment.trained_run import TrainedRun
from torchrl_ext.devices import Device
from torchrl_ext.envs.restoring import restore_env, statistics_only
from torchrl_ext.envs.scaling import is_scaled
from torchrl_ext.errors import UsageError
from torchrl_ext.runs.origin import Origin

# A student reads what its teacher's actor did, and tries no action that its teacher could not.
OF_THE_TEACHER = ("actor_keys", "action_mask", "action_range", "image_layout")
# These change what a network computes, and no shape of its weights.
OF_THE_OUTPUTS = ("activation", "squash_mean")


def initial_weights(config: Config) -> dict[str, Any]:
    """What a run needs of `init_from`. The config takes over its env and its model keys."""
    source = TrainedRun(Path(str(config.init_from)), trust=config.trust)
    theirs, ours = source.config.algo, config.algo
    is_other_kind = len({algorithm_class(algo).weights_kind(algo) for algo in (theirs, ours)}) > 1
    is_clone = is_other_kind and algorithm_class(theirs).makes_clones
    if is_clone:
        _take_clone_defaults(config)
    elif is_other_kind:
        raise UsageError(
            f"init_from={config.init_from} holds weights of {theirs.name}, which {ours.name} "
            f"cannot start from. Train {theirs.name}, or leave init_from out."
        )
    saved.inherit(config, source.config, saved.keys_of_weights(config, source.config))
    for key in OF_THE_OUTPUTS:
        before, now = (getattr(each.model, key) for each in (source.config, config))
        if before != now:
            before, now = str(before).lower(), str(now).lower()
            raise UsageError(
                f"The weights of init_from={config.init_from} were trained with model.{key}="
                f"{before}, not {now}. Set that."
            )
    given = sorted(saved.keys_given(config, source.config))
    own = {"algorithm": source.state["algorithm"], "given": given, "is_clone": is_clone}
    return _take(config, source) | own


def _take_clone_defaults(config: Config) -> None:
    defaults = algorithm_class(config.algo).clone_defaults
    if defaults is None:
        raise UsageError(
            f"init_from={config.init_from} holds a clone, which {config.algo.name} cannot start "
            "from. Go on with ppo, sac or td3. A replay buffer can also take the clone's episodes, "
            "by algo.demonstrations."
        )
    saved.adopt(config, {key: value for key, value in defaults.items() if key not in config.given})


def read_source(config: Config, key: str) -> dict[str, Any]:
    """What a new run needs of the run that `algo.KEY` names. The config takes over its env."""
    path = getattr(config.algo, key)
    if path is None:
        raise UsageError(f"{config.algo.name} needs a {key}. Add algo.{key}=RUN_OR_CHECKPOINT.")
    source = TrainedRun(Path(path), trust=config.trust)
    if is_team(source.state):
        raise UsageError(
            f"algo.{key}={path} holds several agents, and {config.algo.name} takes one."
        )
    saved.refuse_untrusted(source.config, "model.")
    if config.init_from is None:
        saved.inherit(config, source.config, (f"model.{name}" for name in OF_THE_TEACHER))
    return _take(config, source)


def read_opponent(config: Config) -> dict[str, Any] | None:
    """What evaluations need of `eval.opponent`."""
    if config.eval.opponent is None:
        return None
    source = TrainedRun(Path(config.eval.opponent), trust=config.trust)
    saved.refuse_untrusted(source.config, "model.")
    policies = source.state["policies"]
    epsilons = {group: source.epsilon(group) for group in policies}
    return {"config": yaml_text.dump(source.config), "policies": policies, "epsilons": epsilons}


def kept_source(kept: dict[str, Any], origin: Origin, key: str) -> dict[str, Any]:
    """The same for a run that is resumed, from the copy in its checkpoint."""
    config = origin.read(kept["config"], f"the copy of the {key}")
    saved.refuse_untrusted(config, "model.")
    return kept | {"config": yaml_text.dump(config)}


def _take(config: Config, source: TrainedRun) -> dict[str, Any]:
    env = source.state["env"]
    if not saved.take_env(config, source.config):
        env = statistics_only(env)
    given = saved.arguments_given(config, source.config)
    return {
        "config": yaml_text.dump(source.config),
        "policies": source.state["policies"],
        "env": env | {"count": source.config.env.num_envs, "given": given},
    }


def is_frozen(sources: dict[str, Any]) -> bool:
    """Whether the env's statistics have to stay as they are, as a source's policy reads them."""
    scalings = (each["env"]["state"].get("scaling", {}) for each in sources.values())
    return any(scaling is None or (scaling and is_scaled(scaling)) for scaling in scalings)


def take_over_env(env: EnvBase, sources: dict[str, Any], frozen: bool) -> dict[str, Any]:
    """Make a new run's envs like those of its last source. Returns the settings that they got.

    Args:
        env: The new run's.
        sources: What `initial_weights` or `read_source` gave, by the words that name each.
        frozen: Whether the running statistics then stay as they are.
    """
    last = list(sources.values())[-1]["env"]
    settings = restore_env(env, last, last["count"], frozen=frozen, given=last["given"])
    for label, source in sources.items():
        refuse_other_scaling(env, source["env"], f"The {label} does not fit")
    return settings


class Source:
    """What `read_source` gave, as an `agent` that acts in this env and does not learn."""

    def __init__(self, saved: dict[str, Any], env: EnvBase, device: Device, label: str) -> None:
        policy = SavedPolicy(saved, env)
        agent = policy.agent(policy.config, env, f"The {label} does not fit")
        self.agent = agent.to(device.torch).requires_grad_(False)
        self.state = saved | {"policies": {SINGLE: policy.state}}
