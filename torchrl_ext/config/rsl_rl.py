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
ROLES = ("actor", "critic")
RECURRENT_CLASSES = ("RNNModel", "ActorCriticRecurrent")
# A model's own fields for what is now in its `distribution_cfg`.
FORMER_DISTRIBUTION = {
    "init_noise_std": "init_std",
    "noise_std_type": "std_type",
    "state_dependent_std": "state_dependent_std",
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
# Earlier versions' names, which Isaac Lab still takes. Of two for one field, the first counts.
FORMERLY = {
    "obs_groups.policy": ["obs_groups.actor"],
    **{
        f"policy.{role}_{name}": [f"{role}.{name}"]
        for role in ROLES
        for name in ("hidden_dims", "obs_normalization")
    },
    **{
        f"policy.{name}": [f"{role}.{name}" for role in ROLES]
        for name in (*OF_BOTH, "rnn_num_layers", "class_name")
    },
    "empirical_normalization": ["actor.obs_normalization", "critic.obs_normalization"],
    **{
        f"{owner}.{name}": [f"actor.distribution_cfg.{new}"]
        for owner in ("actor", "policy")
        for name, new in FORMER_DISTRIBUTION.items()
    },
}
# By the last part of a field's name: the values with which we do as RSL-RL does.
AS_WE_DO: dict[str, Any] = {
    "class_name": ["OnPolicyRunner", "PPO", "MLPModel", "GaussianDistribution", "ActorCritic"],
    "optimizer": ["adam"],
    "normalize_advantage_per_mini_batch": [False],
    "rnn_num_layers": [1],
    "learn_std": [True],
    "std_range": [[1e-6, 1e6]],
}
# These do not bear on what is learnt.
BOOKKEEPING = re.compile(
    r"(algorithm\.)?(device|multi_gpu(_cfg)?|grad_reduce_bucket_mb)\b|logger\b|wandb_|neptune_"
    r"|(experiment_name|run_name|resume|load_run|load_checkpoint|upload_model|store_code_state"
    r"|check_for_nan|torch_compile_mode)$"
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
    fields = _modernised(dict(_fields(theirs, "")))
    if fields.get("algorithm.class_name", "PPO") != "PPO":
        raise UsageError(
            f"The task's RSL-RL config is for {fields['algorithm.class_name']}, not PPO. Leave "
            "settings_from out."
        )
    if fields.get("algorithm.desired_kl", 0) is None:
        del fields["algorithm.desired_kl"]
        fields["algorithm.schedule"] = "fixed"
    ours: dict[str, Any] = ALWAYS | {"model.actor_keys": ["policy"]}
    ours |= {key: fields.pop(name) for name, key in RENAMED.items() if name in fields}
    shared, left = _of_both(fields)
    ours |= shared | _converted(fields, ours, num_envs * (steps or ours.get("rollout_steps", 24)))
    for name, value in fields.items():
        as_we_do = value is None or value in AS_WE_DO.get(name.rpartition(".")[2], ())
        if not as_we_do and not BOOKKEEPING.match(name):
            left[name] = value
    return ours, left


def _modernised(fields: dict[str, Any]) -> dict[str, Any]:
    """Under today's names. As in Isaac Lab, a former field counts only without its successor."""
    ignored = ["actor.stochastic", *(f"critic.{n}" for n in (*FORMER_DISTRIBUTION, "stochastic"))]
    if any(name.startswith("actor.") for name in fields):
        ignored += [name for name in fields if name.startswith("policy.")]
    if any(name.startswith("actor.distribution_cfg.") for name in fields):
        ignored += [f"actor.{name}" for name in FORMER_DISTRIBUTION]
    fields = {name: value for name, value in fields.items() if name not in ignored}
    for old, names in FORMERLY.items():
        value = fields.pop(old, None)
        if value is not None:
            fields = dict.fromkeys(names, value) | fields
    return fields


def _of_both(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Our keys, which follow the actor, and the fields in which a network differs from them."""
    networks = {role: _network(fields, role) for role in ROLES}
    shared = dict(networks["actor"])
    if shared["activation"] not in ("tanh", "relu", "elu", "silu"):
        shared["activation"] = "elu"
    left = {
        f"{role}.{name}": value
        for role, network in networks.items()
        for name, value in network.items()
        if value != shared.get(name, value)
    }
    return {OF_BOTH[name]: value for name, value in shared.items()}, left


def _network(fields: dict[str, Any], role: str) -> dict[str, Any]:
    """Takes out one network's `OF_BOTH`, with RSL-RL's defaults for those that are not set."""
    stated = {name: fields.pop(f"{role}.{name}", None) for name in OF_BOTH}
    network = {
        "activation": (stated["activation"] or "elu").lower().replace("swish", "silu"),
        "obs_normalization": bool(stated["obs_normalization"]),
        "rnn_type": stated["rnn_type"] and stated["rnn_type"].lower(),
    }
    if fields.get(f"{role}.class_name") in RECURRENT_CLASSES:
        del fields[f"{role}.class_name"]
        network["rnn_type"] = network["rnn_type"] or "lstm"
    if network["rnn_type"]:
        network["rnn_hidden_dim"] = stated["rnn_hidden_dim"] or 256
    else:
        fields.pop(f"{role}.rnn_num_layers", None)
    return network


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
        "actor.distribution_cfg.state_dependent_std": ("model.state_dependent_std", bool),
    }
    stated = [name for name in rules if fields.get(name) is not None]
    found = {rules[name][0]: rules[name][1](fields.pop(name)) for name in stated}
    if fields.get("actor.distribution_cfg.class_name") == "HeteroscedasticGaussianDistribution":
        found["model.state_dependent_std"] = bool(fields.pop("actor.distribution_cfg.class_name"))
    return found


def _fields(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    """By dotted name, without those that Isaac Lab leaves MISSING."""
    if isinstance(value, type(dataclasses.MISSING)):
        return
    if name.endswith(("rnd_cfg", "symmetry_cfg", "cnn_cfg")):
        yield name, "..." if value else None
    elif name.endswith("class_name"):  # A class, or its name with or without its module.
        path = f"{value.__module__}:{value.__name__}" if isinstance(value, type) else str(value)
        yield name, re.sub(r"^rsl_rl\b.*[.:]", "", path)
    elif isinstance(value, Mapping) or dataclasses.is_dataclass(value):
        for inner, item in (value if isinstance(value, Mapping) else vars(value)).items():
            yield from _fields(item, f"{name}.{inner}".lstrip("."))
    else:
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
        env, runner = resolve(task, "rsl_rl_cfg_entry_point", overrides=list(overrides))
    except ValueError as error:
        raise UsageError(f"Isaac Lab gives no RSL-RL config for {task}. {error}") from None
    return {"obs_groups.critic": [default_critic_group(env)], **dict(_fields(runner, ""))}


def default_critic_group(env: Any) -> str:
    """What RSL-RL's critic sees where `obs_groups` is silent, by an Isaac Lab env's config."""
    managed = getattr(getattr(env, "observations", None), "critic", None)
    return "critic" if managed or getattr(env, "state_space", None) else "policy"
