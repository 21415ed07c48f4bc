"""The roster of a TorchRL env that keeps its agents in groups, as `VmasEnv` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import (
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    StackedComposite,
    Unbounded,
)
from torchrl.envs import EnvBase, Transform, TransformedEnv

from torchrl_ext.envs.multi_agent.roster import Column, HasRoster, Members, Roster, Teaming
from torchrl_ext.envs.spaces import FLAGS, Key, as_key
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import UsageError, nearest

_UNSEEN = ("info", "episode_reward", "step_count", "is_init")  # What TorchRL adds for the record.


class MeanOverAgents(Transform, HasRoster):
    """Gives the env a "reward" of its own, and each of these entries under "info"."""

    def __init__(self, roster: Roster, infos: dict[str, list[Key]]) -> None:
        super().__init__()
        self.roster, self._infos = roster, infos

    def _step(self, _: TensorDictBase, outcome: TensorDictBase) -> TensorDictBase:
        outcome.set("reward", self.roster.rewards(outcome).mean(-1, keepdim=True))
        return self._reset(_, outcome)

    def _reset(self, _: TensorDictBase, outcome: TensorDictBase) -> TensorDictBase:
        for name, keys in self._infos.items():
            values = torch.cat([outcome.get(key).flatten(1) for key in keys], 1)
            outcome.set(("info", name), values.float().mean(1, keepdim=True))
        return outcome

    def transform_reward_spec(self, spec: Composite) -> Composite:
        return spec.set("reward", Unbounded((*spec.shape, 1), spec.device))

    def transform_observation_spec(self, spec: Composite) -> Composite:
        for name in self._infos:
            spec["info", name] = Unbounded((*spec.shape, 1), spec.device)
        return spec


def has_groups(env: Any) -> bool:
    """Whether it is a TorchRL env in which groups have actions and rewards of their own."""
    return isinstance(env, EnvBase) and bool(_groups_of(env))


def with_roster(env: EnvBase, teaming: Teaming, info_keys: Sequence[str] = ()) -> EnvBase:
    names = _groups_of(env)
    others = [key for key in map(as_key, env.action_keys) if key[0] not in names]
    if others or "done" not in env.done_keys:
        raise UsageError(
            "An env of several agents needs a 'done' at the top level, and a reward in each group "
            f"that has an action. This one has {env.action_keys} and {env.reward_keys}."
        )
    listed = vars(innermost(env)).get("group_map") or {}
    if teaming.groups and teaming.groups != listed:
        raise UsageError("A TorchRL env has its own groups. Give it a group_map, not env.groups.")
    groups = {name: _members(env, name, listed.get(name)) for name in names}
    state = env.observation_spec.get("state", None)
    column = None if state is None else Column(("state",), _space(state.unsqueeze(1), "state"))
    observed = list(map(as_key, env.observation_spec.keys(True, True)))
    known = [key for key in observed if key[0] in names and key[1:2] == ("info",)]
    infos = {name: [key for key in known if ".".join(key[2:]) == name] for name in info_keys}
    for name, keys in infos.items():
        if not keys:
            hint = nearest(name, (".".join(key[2:]) for key in known))
            raise UsageError(f"info_keys names {name!r}, which no agent's info has.{hint}")
    transform = MeanOverAgents(Roster(groups, column, teaming), infos)
    return TransformedEnv(env, transform, auto_unwrap=True)


def _groups_of(env: EnvBase) -> list[str]:
    acting = dict.fromkeys(key[0] for key in map(as_key, env.action_keys) if key[1:])
    return [name for name in acting if (name, "reward") in env.reward_keys]


def _members(env: EnvBase, group: str, agents: list[str] | None) -> Members:
    observed, acted = env.observation_spec.get(group, None), env.full_action_spec[group]
    if any((group, flag) in env.done_keys for flag in FLAGS):
        raise UsageError(
            f"The agents of {group!r} have done flags of their own, which training takes only from "
            "a PettingZoo env. Name that itself, as pettingzoo:MODULE or py:FILE:NAME."
        )
    if isinstance(observed, StackedComposite) or isinstance(acted, StackedComposite):
        raise _unlike(group)
    if observed is None or acted.ndim != 2:
        raise UsageError(
            f"The specs of the group {group!r} need observations, and the shape [envs, agents]."
        )
    keys = [key for key in map(as_key, observed.keys(True, True)) if key[0] not in _UNSEEN]
    skip = int(
        {key[0] for key in keys} == {"observation"}
    )  # That is TorchRL's word, not the env's.
    observations = {
        ".".join(key[skip:]) or "observation": Column(
            (group, *key), _space(observed[key], group), key[skip:]
        )
        for key in keys
    }
    actions = {as_key(key): _space(spec, group) for key, spec in acted.items(True, True)}
    parts = [(".".join(key), space) for key, space in actions.items()]
    return Members(
        agents or [f"{group}_{place}" for place in range(acted.shape[1])],
        observations,
        spaces.Dict(parts) if parts[1:] else parts[0][1],
        [(group, *key) for key in actions],
        (group, "reward"),
        {},
    )


def _space(spec: Any, group: str) -> spaces.Space:
    """That of one agent, from a spec of [envs, agents, ...]."""

    def first(values: torch.Tensor) -> np.ndarray:
        each = values.expand(spec.shape)[0].cpu().numpy()
        if (each != each[0]).any():
            raise _unlike(group)
        return np.array(each[0])

    shape, dtype = (
        tuple(spec.shape[2:]),
        torch.zeros(0, dtype=spec.dtype, device="cpu").numpy().dtype,
    )
    if isinstance(spec, MultiCategorical):
        return spaces.MultiDiscrete(first(spec.nvec))
    if isinstance(spec, Categorical) and spec.dtype is torch.bool:
        return spaces.MultiBinary(shape or (1,))
    if isinstance(spec, Categorical):
        return spaces.MultiDiscrete(np.full(shape, spec.n)) if shape else spaces.Discrete(spec.n)
    if isinstance(spec, Bounded):
        return spaces.Box(first(spec.low), first(spec.high), shape, dtype.type)
    if isinstance(spec, Unbounded):
        is_image = spec.dtype is torch.uint8
        return (
            spaces.Box(0, 255, shape, np.uint8) if is_image else spaces.Box(-np.inf, np.inf, shape)
        )
    raise UsageError(
        f"The group {group!r} has a {type(spec).__name__} spec. Training takes Bounded, Unbounded "
        "and Categorical ones: for VMAS, leave categorical_actions on."
    )


def _unlike(group: str) -> UsageError:
    return UsageError(
        f"The agents of {group!r} have different spaces, so they cannot share a policy. Give the "
        "env a group_map that keeps them apart."
    )
