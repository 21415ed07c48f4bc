"""Our settings, from the RSL-RL config that an Isaac Lab or mjlab task comes with."""

from __future__ import annotations

import dataclasses
import math
import re
import warnings
from collections.abc import Iterator, Mapping, Set
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from typing import Any

from torchrl_ext.config.run import Config
from torchrl_ext.errors import UsageError, nearest, require

RENAMED = {
    "seed": "seed",
    "num_steps_per_env": "rollout_steps",
    "init_at_random_ep_len": "env.random_first_lengths",
    "clip_actions": "model.action_range",
    "obs_groups.actor": "model.actor_keys",
    "obs_groups.critic": "model.critic_keys",
    "actor.hidden_dims": "model.hidden",
    "critic.hidden_dims": "model.critic_hidden",
    "actor.distribution_cfg.std_type": "model.std_type",
    "algorithm.num_learning_epochs": "algo.epochs",
    "algorithm.num_mini_batches": "algo.minibatches",
    "algorithm.learning_rate": "algo.lr",
    "algorithm.desired_kl": "algo.target_kl",
    "algorithm.gamma": "algo.gamma",
    "algorithm.lam": "algo.gae_lambda",
    "algorithm.clip_param": "algo.clip",
    "algorithm.entropy_coef": "algo.entropy_coef",
    "algorithm.value_loss_coef": "algo.value_coef",
    "algorithm.max_grad_norm": "algo.max_grad_norm",
    "algorithm.share_cnn_encoders": "model.shared_cnn",
}
# RSL-RL sets these for each network, and we for both.
OF_BOTH = {
    "activation": "model.activation",
    "obs_normalization": "model.normalize_observations",
    "rnn_type": "model.recurrent",
    "rnn_hidden_dim": "model.recurrent_size",
}
# What RSL-RL does where its config is silent.
ALWAYS = {
    "algo.normalize_rewards": False,
    "algo.separate_grad_norms": True,
    "algo.adam_eps": 1e-8,
    "env.random_first_lengths": True,
    "model.scale_actions": False,
    "model.init": "uniform",
    "model.std_type": "scalar",
}
# Earlier versions' names, which Isaac Lab still takes.
FORMERLY = {
    "obs_groups.policy": ["obs_groups.actor"],
    "empirical_normalization": ["actor.obs_normalization", "critic.obs_normalization"],
    "policy.init_noise_std": ["actor.distribution_cfg.init_std"],
    "policy.noise_std_type": ["actor.distribution_cfg.std_type"],
    "policy.state_dependent_std": ["actor.state_dependent_std"],
    **{
        f"policy.{role}_{name}": [f"{role}.{name}"]
        for role in ("actor", "critic")
        for name in ("hidden_dims", "obs_normalization")
    },
    **{f"policy.{name}": [f"actor.{name}", f"critic.{name}"] for name in OF_BOTH},
}
# By the last part of a field's name: the values with which we do as RSL-RL does.
AS_WE_DO: dict[str, Any] = {
    "class_name": ["OnPolicyRunner", "PPO", "MLPModel", "RNNModel", "GaussianDistribution"],
    "optimizer": ["adam"],
    "rnn_num_layers": [1],
    "learn_std": [True],
    "std_range": [[1e-6, 1e6]],
}
AS_WE_DO["class_name"] += ["ActorCritic", "ActorCriticRecurrent"]
# These do not bear on what is learnt.
BOOKKEEPING = re.compile(
    "device|experiment_name|run_name|logger|wandb_|neptune_|resume|load_|upload_model"
    "|check_for_nan|torch_compile_mode"
)


def settings_of_task(config: Config, given: Set[str]) -> dict[str, Any]:
    """The keys that are not given. A warning names the fields that have no equal."""
    kind, _, task = config.env.name.strip().partition(":")
    if kind.lower() not in ("isaaclab", "mjlab") or config.algo.name != "ppo":
        raise UsageError("settings_from=rsl_rl is for ppo on an isaaclab: or mjlab: task.")
    require(kind.lower(), kind.lower(), config.env.name)
    with redirect_stdout(StringIO()):
        overrides = config.env.kwargs.get("overrides", [])
        theirs = _from_mjlab(task) if kind.lower() == "mjlab" else _from_isaac_lab(task, overrides)
    steps = config.rollout_steps if "rollout_steps" in given else None
    settings, left = translate(theirs, config.env.num_envs, steps)
    if left:
        warnings.warn(
            f"torchrl_ext: these fields of the task's RSL-RL config have no equal, and are left "
            f"out: {', '.join(f'{name}={value}' for name, value in left.items())}.",
            stacklevel=2,
        )
    return {name: value for name, value in settings.items() if name not in given}


def translate(
    theirs: Any, num_envs: int, steps: int | None = None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our keys for a runner's config, as objects or dicts, and its fields that have no equal."""
    fields = dict(_fields(theirs, ""))
    for old, names in FORMERLY.items():
        if old in fields:
            fields = dict.fromkeys(names, fields.pop(old)) | fields
    if fields.get("algorithm.class_name", "PPO") != "PPO":
        raise UsageError(
            f"The task's RSL-RL config is for {fields['algorithm.class_name']}, not PPO. Leave "
            "settings_from out."
        )
    ours: dict[str, Any] = ALWAYS | {"model.actor_keys": ["policy"]}
    ours |= {key: fields.pop(name) for name, key in RENAMED.items() if name in fields}
    for name, key in OF_BOTH.items():
        if f"actor.{name}" in fields:
            ours[key] = fields.pop(f"actor.{name}")
            if fields.get(f"critic.{name}") == ours[key]:
                del fields[f"critic.{name}"]
    ours |= _converted(fields, ours, num_envs * (steps or ours.get("rollout_steps", 24)))
    return ours, {
        name: value
        for name, value in fields.items()
        if value not in (None, False, *AS_WE_DO.get(name.rpartition(".")[2], ()))
        and not BOOKKEEPING.match(name)
    }


def _converted(fields: dict[str, Any], ours: dict[str, Any], batch: int) -> dict[str, Any]:
    """Takes out the fields whose values mean something else here."""
    rules: dict[str, tuple[str, Any]] = {
        "max_iterations": ("total_frames", lambda count: count * batch),
        "save_interval": ("checkpoint.every_frames", lambda count: count * batch),
        "algorithm.schedule": ("algo.lr_schedule", lambda word: word.replace("fixed", "constant")),
        "algorithm.use_clipped_value_loss": (
            "algo.value_clip",
            lambda used: ours.get("algo.clip", 0.2) if used else None,
        ),
        "algorithm.use_mixed_precision": ("precision", ["float32", "bfloat16"].__getitem__),
        "actor.distribution_cfg.init_std": ("model.log_std_init", math.log),
        "actor.state_dependent_std": ("model.state_dependent_std", bool),
    }
    found = {key: rule(fields.pop(name)) for name, (key, rule) in rules.items() if name in fields}
    if fields.get("actor.distribution_cfg.class_name") == "HeteroscedasticGaussianDistribution":
        found["model.state_dependent_std"] = bool(fields.pop("actor.distribution_cfg.class_name"))
    activation = ours.get("model.activation", "elu").replace("swish", "silu")
    if activation not in ("tanh", "relu", "elu", "silu"):
        fields["actor.activation"], activation = activation, "elu"
    return found | {"model.activation": activation}


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """By dotted name, without those that Isaac Lab leaves MISSING."""
    if name.endswith(("rnd_cfg", "symmetry_cfg", "cnn_cfg")):
        yield name, value and "..."
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        for inner, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _fields(item, f"{name}.{inner}".lstrip("."))
    elif not isinstance(value, type(dataclasses.MISSING)):
        yield name, list(value) if isinstance(value, tuple) else value


def _from_mjlab(task: str) -> Any:
    registry = import_module("mjlab.tasks.registry")
    if task not in (known := registry.list_tasks()):
        raise UsageError(f"mjlab has no {task!r}.{nearest(task, known)}")
    return registry.load_rl_cfg(task)


def _from_isaac_lab(name: str, overrides: list[str]) -> Any:
    package, _, task = name.rpartition(":")
    for module in filter(None, ["isaaclab_tasks", package]):  # Importing registers the tasks.
        import_module(module)
    if task not in (known := import_module("gymnasium").registry):
        raise UsageError(f"Isaac Lab has no {task!r}.{nearest(task, known)}")
    resolve = import_module("isaaclab_tasks.utils").resolve_task_config
    try:
        return resolve(task, "rsl_rl_cfg_entry_point", overrides=list(overrides))[1]
    except ValueError as error:
        raise UsageError(f"Isaac Lab gives no RSL-RL config for {task}. {error}") from None
