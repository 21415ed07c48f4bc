"""From format 2 to 3. It kept the agent inside the algorithm, and went by attributes' names."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import torch

from torchrl_ext.config import yaml_text
from torchrl_ext.config.migrations import version_of
from torchrl_ext.envs.scaling import holders

State = dict[str, Any]

# A `MuJoCoEnv`'s rows, and their names in its `physics_state`.
PHYSICS = {"_first": "initial", "_rows_before": "before", "_rows": "now"}
BASE_ENV = re.compile(r"env(\.base_env)*\.")


def upgrade(state: State, chunks: Iterator[State]) -> tuple[State, Iterator[State]]:
    algorithm, ranks = state["algorithm"], state["ranks"]
    policies = _policies(state["config"], algorithm.pop("agent"), state.pop("interface"))
    sources = {}
    if (teacher := algorithm.pop("teacher", None)) is not None:
        sources["teacher"] = {
            "config": teacher["config"],
            "policies": _policies(teacher["config"], teacher["agent"], None),
            "env": {"state": {"transforms": []}, "settings": {}},
        }
    algo = yaml_text.parse(state["config"], "the checkpoint's config")["algo"]
    if "tensors" in algorithm and algo.get("atoms"):
        algorithm["value_range"] = {"ends": tuple(map(float, algo["value_range"]))}
    envs = list(map(_env, ranks))
    parts = {
        "format": 3,
        "policies": policies,
        "env": envs[0],
        "algorithm": _algorithm(algorithm),
        "sources": sources,
        "ranks": [  # best.pt has only its env.
            _rank(own, env) for own, env in zip(ranks, envs, strict=True) if "generators" in own
        ],
    }
    return state | parts, (chunk | {"buffer": "main"} for chunk in chunks)


def _policies(config: str, agent: State, description: State | None) -> State:
    """For `finish_policy`. The config's version is that of the release in which the run began."""
    return {"main": {"env": description, "by_position": agent, "version": version_of(config)}}


def _env(own: State) -> State:
    """A scaling of None is to be read off the env. Format 1 kept no statistics, and gets none."""
    state = own["env_state"]
    if not state.pop("of_format_1", False):
        state["scaling"] = None if _has_statistics(state) else {"entries": {}, "obstacle": None}
    return {"state": state, "settings": own["env_settings"]}


def _has_statistics(state: State) -> bool:
    keys = (key for each in state["transforms"] for key in each.get("_extra_state", each))
    scales = any("_extra_state" in key or key.rpartition(".")[2] == "loc" for key in keys)
    return scales or any(holders(state.get("envs", [])))


def _algorithm(state: State) -> State:
    if "own" in state:  # The user's.
        return {name: value for name, value in state["own"].items() if name != "_steps"}
    if "tensors" not in state:  # PPO.
        return state
    state |= {"weights": {}, "optimizers": {}}
    for name, tensor in state.pop("tensors").items():
        part, _, kind = name.partition(".")
        if kind in ("weights", "target"):
            state["weights"][name.removesuffix(".weights")] = tensor
        else:
            state["optimizers"].setdefault(part, {})[kind] = tensor
    return state


def _rank(own: State, env: State) -> State:
    carried, envs = own["carried"], own["envs"]
    if envs is not None and "policy.teacher_state" in envs["tensors"]:
        carried["teacher"] = envs["tensors"]["policy.teacher_state"]
    return {
        "env": env,
        "callbacks": {"names": [], "states": own["callbacks"]},
        "replay": {"main": own["experience"]} if own["experience"] else {},
        "episodes": carried.pop("episodes"),
        "algorithm": carried,
        "collector": None if envs is None else _collector(envs),
        "generators": own["generators"],
    }


def _collector(envs: State) -> State:
    """The policy's hidden states are in `carried` too, and its epsilon follows from the frames."""
    tensors = {path: x for path, x in envs["tensors"].items() if not path.startswith("policy.")}
    own = {BASE_ENV.sub("", path, 1): path for path in tensors if BASE_ENV.match(path)}
    physics = {}
    if PHYSICS.keys() <= own.keys():
        physics = {name: tensors.pop(own[old]) for old, name in PHYSICS.items()}
        zeros = torch.zeros(len(physics["now"]), dtype=torch.int64)
        physics |= {"clock": zeros, "diverged_at": zeros}
        for attribute, path in own.items():
            if attribute.startswith(("data.", "before.")):  # Views of those rows.
                del tensors[path]
    carrier = {
        tuple(re.sub(r"^critic_memory(_*)$", r"critic_hidden_state\1", key).split("/")): value
        for key, value in envs.pop("carrier").items()
    }
    found = {"numbers": [], **envs, "tensors": tensors}
    return {"carrier": carrier, "physics": physics, "found": found}
