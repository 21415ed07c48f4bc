"""The settings that a run was trained with, and whether a config goes on with them."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from torchrl_ext.config import yaml_text
from torchrl_ext.config.custom import section_with
from torchrl_ext.config.loading import build_config, flat
from torchrl_ext.config.run import FREE_ON_RESUME, Config
from torchrl_ext.config.schema import Typed, assign, leaves, untyped
from torchrl_ext.errors import UsageError
from torchrl_ext.functions import UNNAMED_PARTIAL

# Keys that format 1 lacks, and the values by which its runs behave as they did. Weights mean
# something else under other values, so these follow a run and its weights unless they are given.
BEFORE_THE_KEY = {"version": 1, "model.scale_actions": False, "model.action_mask": None}
BEFORE_THE_KEY |= {"model.action_scale": 1}

# Values that presets once had. A run that has one goes on with it, under the same command.
FORMER_PRESETS: dict[str, dict[str, Any]] = {
    "dqn/cartpole": {
        "algo.lr": 2e-3,
        "algo.gamma": 0.99,
        "algo.n_step": 1,
        "algo.updates_per_frame": 0.5,
        "algo.epsilon_end": 0.04,
        "model.hidden": [128, 128],
        "model.normalize_observations": False,
    },
    "ppo/halfcheetah": {
        "algo.lr": 3e-4,
        "algo.minibatches": 16,
        "algo.gamma": 0.98,
        "algo.gae_lambda": 0.92,
        "model.activation": "relu",
        "model.log_std_init": -1.5,
    },
    "ppo/walker2d": {
        "algo.lr": 3e-4,
        "algo.gamma": 0.995,
        "algo.gae_lambda": 0.95,
        "algo.entropy_coef": 0.003,
        "model.log_std_init": -0.7,
    },
}


def read_saved(text: str | bytes, origin: str, overrides: Iterable[tuple[str, Any]] = ()) -> Config:
    """The config that a run has written. Reading it imports no code of the user's."""
    if not isinstance(parsed := yaml_text.parse(text, origin), dict):
        raise UsageError(f"{origin} does not hold a run's settings.")
    layer, algo = flat(parsed.items(), origin), None
    if (name := str(layer.get("algo.name"))).lower().startswith("py:"):
        keys = [key for key in layer if key.startswith("algo.") and key != "algo.name"]
        values = {key.removeprefix("algo."): untyped(key, layer.pop(key)) for key in keys}
        algo = section_with(name, values, dict.fromkeys(values, Any))
    return build_config([BEFORE_THE_KEY, layer, flat(overrides, "the overrides")], algo)


def values_of(config: Config) -> dict[str, Any]:
    return {name: value for name, value, _ in leaves(config)}


def inherited(config: Config, earlier: Config) -> dict[str, Any]:
    """What a config takes over from the run whose weights it starts from."""
    before = values_of(earlier)
    return {name: before[name] for name in BEFORE_THE_KEY if name not in config.given}


def env_of(teacher: Config, config: Config) -> dict[str, Any]:
    """For a student that names no env: that of its teacher, with any arguments that it gives.

    The range of actions goes with the env, as the teacher was never tried beyond it.
    """
    if config.algo.name != "distill" or "env.name" in config.given:
        return {}
    kept = {
        "env.leave_out": teacher.env.leave_out,
        "model.action_range": teacher.model.action_range,
    }
    kept = {name: value for name, value in kept.items() if name not in config.given}
    return {
        "env.name": teacher.env.name,
        "env.kwargs": teacher.env.kwargs | config.env.kwargs,
        **kept,
    }


def to_resume(config: Config, saved: Config, where: object) -> dict[str, Any]:
    """The values that a config has to take over, to go on with a run as that was trained.

    Raises:
        UsageError: It differs in a key that changes what is learnt.
    """
    before, now, taken = values_of(saved), values_of(config), inherited(config, saved)
    former = FORMER_PRESETS.get(config.preset or "", {}).items()
    taken |= {n: value for n, value in former if n not in config.given and before.get(n) == value}
    if "init_from" not in config.given:
        taken["init_from"] = saved.init_from
    if saved.version == 1:
        if config.env.kwargs in (saved.env.kwargs, _as_read_now(saved.env.kwargs)):
            taken["env.kwargs"] = saved.env.kwargs
        if _was_named(config.model.factory, saved.model.factory):
            before["model.factory"] = config.model.factory
    for name, value in (now | taken).items():
        if not name.startswith(FREE_ON_RESUME) and value != before.get(name, value):
            raise UsageError(
                f"{where} holds a run with {name}={before[name]}, not {value}. Resume it with the "
                "same settings, or choose another run_dir; init_from starts one from its weights."
            )
    return taken


def adopt(config: Config, values: dict[str, Any]) -> None:
    for name, value in values.items():
        assign(config, name, value)
    config.check()


def code_in(config: Config) -> dict[str, str]:
    """The keys that name Python to import, and their values."""
    names = {
        "model.factory": config.model.factory,
        "env.kwargs.wrappers": config.env.kwargs.get("wrappers"),
    }
    if re.match(r"\s*py:|.*:.*:", config.env.name, re.IGNORECASE | re.DOTALL):
        names["env.name"] = config.env.name
    given = {name: value for name, value in names.items() if value}
    return {
        n: value if isinstance(value, str) else yaml_text.flow(value) for n, value in given.items()
    }


def _as_read_now(value: Any) -> Any:
    """Version 1 took `no` and `None` among an env's arguments for text, and made no merges."""
    if isinstance(value, list):
        return list(map(_as_read_now, value))
    if not isinstance(value, dict):
        word = Typed(value).parsed() if isinstance(value, str) else value
        return word if isinstance(word, bool | None) else value
    mapping = {name: _as_read_now(item) for name, item in value.items()}
    sources = mapping.pop("<<", [])
    for source in sources if isinstance(sources, list) else [sources]:
        mapping = source | mapping if isinstance(source, dict) else mapping
    return mapping


def _was_named(name: str | None, then: str | None) -> bool:
    """Whether version 1 would have called this function so."""
    if name is None:
        return False
    return then == (UNNAMED_PARTIAL if name.endswith(")") else re.sub(r":<(\w+)>$", r":\1", name))
