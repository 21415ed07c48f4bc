"""The policies of all groups of agents, as a checkpoint holds them."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from torchrl.envs import EnvBase

from torchrl_ext.algorithms.multi_agent.team import SINGLE, Team
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.run import Config
from torchrl_ext.deployment.saved_policy import SavedPolicy
from torchrl_ext.envs.multi_agent.roster import Roster, roster_of
from torchrl_ext.envs.state import plain
from torchrl_ext.errors import UsageError
from torchrl_ext.runs.env_description import describe


def is_team(checkpoint: dict[str, Any]) -> bool:
    return any("agents" in each for each in checkpoint["policies"].values())


def describe_groups(env: EnvBase) -> dict[str, dict[str, Any]]:
    """What each of a checkpoint's "policies" says about this env."""
    if (roster := roster_of(env)) is None:
        return {SINGLE: {"env": describe(env)}}
    return {
        name: {
            "env": describe(group.env(1)),
            "agents": list(group.agents),
            "paths": plain(group.paths, "the env's spaces"),
        }
        for name, group in roster.groups.items()
    }


def saved_policy(checkpoint: dict[str, Any], env: EnvBase) -> Any:
    """Its `SavedPolicy`, or its `SavedTeam`."""
    if is_team(checkpoint) != (roster_of(env) is not None):
        there, here = ("several agents", "one") if is_team(checkpoint) else ("one agent", "several")
        raise UsageError(f"The saved policy is for an env of {there}, and this env has {here}.")
    return SavedTeam(checkpoint) if is_team(checkpoint) else SavedPolicy(checkpoint, env)


class SavedTeam:
    """Does for each group what `SavedPolicy` does. The number of agents in one may have changed."""

    def __init__(self, checkpoint: dict[str, Any]) -> None:
        self.policies = {
            name: SavedPolicy(checkpoint, None, name) for name in checkpoint["policies"]
        }
        self.config = next(iter(self.policies.values())).config

    def agent(self, config: Config, env: EnvBase, problem: str) -> Team:
        agents = {
            name: policy.agent(config, own, f"{problem} the group {name} of")
            for name, policy, own in self._groups(env)
        }
        return Team(self._roster(env), agents)

    def inputs_for(self, env: EnvBase, model: ModelConfig, is_new: bool) -> dict[str, Any]:
        return {name: x.inputs_for(own, model, is_new) for name, x, own in self._groups(env)}

    def start(
        self, agent: Team, env: EnvBase, given: Collection[str], problem: str, is_clone: bool
    ) -> None:
        for name, policy, own in self._groups(env):
            policy.start(agent.agents[name], own, given, problem, is_clone)

    def resume(self, agent: Team, env: EnvBase) -> None:
        for name, policy, own in self._groups(env):
            before, now = policy.state["agents"], self._roster(env).groups[name].agents
            if before != now:
                raise UsageError(
                    f"The env has changed since this run was saved: the group {name} had {before} "
                    f"and now has {now}. Restore the env, or choose another run_dir."
                )
            policy.resume(agent.agents[name], own)

    def _groups(self, env: EnvBase) -> Iterator[tuple[str, SavedPolicy, EnvBase]]:
        for name, group in self._roster(env).groups.items():
            yield name, self.policies[name], group.env(1)

    def _roster(self, env: EnvBase) -> Roster:
        roster = roster_of(env)
        assert roster is not None
        if roster.groups.keys() != self.policies.keys():
            raise UsageError(
                f"The saved policies are for the groups {', '.join(self.policies)}, and this env "
                f"has {', '.join(roster.groups)}. Give it those, with env.groups."
            )
        return roster
