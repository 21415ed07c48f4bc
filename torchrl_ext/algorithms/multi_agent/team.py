"""The agents of all groups, and the policy that lets them act in their env."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor, nn

from torchrl_ext.envs.multi_agent.roster import IS_ACTING, IS_FIRST, Group, Roster
from torchrl_ext.envs.spaces import Key, as_key
from torchrl_ext.modules.agent import Agent

SINGLE = "main"  # A checkpoint has a policy for each group of agents. A single agent is this one.
MOST_NAMED = 4  # Of a group's agents, where the model is described.


class Team(nn.Module):
    """An `Agent` for each group."""

    def __init__(self, roster: Roster, agents: Mapping[str, Agent]) -> None:
        super().__init__()
        self.agents, self._modules_of_agents = dict(agents), nn.ModuleList(agents.values())
        self.roster = roster

    def describe(self, weights: int) -> list[str]:
        lines = []
        for group, agent in self.agents.items():
            names = self.roster.groups[group].agents
            named = names if len(names) <= MOST_NAMED else [names[0], "...", names[-1]]
            lines.append(f"group {group}: {', '.join(named)}")
            lines += [f"  {line}" for line in agent.describe(0)[:-1]]
        return [*lines, f"weights: {weights:,}"]


def agents_of(agent: Agent | Team) -> dict[str, Agent]:
    """By group."""
    return agent.agents if isinstance(agent, Team) else {SINGLE: agent}


class GroupPolicy(nn.Module):
    """Runs a policy of single agents on a group's rows.

    Every row gets an action, and the env takes those of the agents whose turn it is.

    Args:
        group: The agents.
        policy: For all their rows.
        opponent: Another such, for the rows that are not `own`.
        own: Which rows the policy plays, if there is an opponent.

    Attributes:
        records: For each of the policy's other outputs, its key in the env's TensorDict.
    """

    def __init__(self, group: Group, policy: Any, opponent: Any, own: Tensor | None) -> None:
        super().__init__()
        self.group, self.policy, self.opponent, self.own = group, policy, opponent, own
        others = (key for key in policy.out_keys if as_key(key) not in group.actions)
        self.records = {key: f"{group.name}:{key}" for key in others}
        players = [policy] if opponent is None else [policy, opponent]
        self.reads = list(dict.fromkeys(as_key(key) for x in players for key in x.in_keys))

    def forward(self, data: TensorDictBase) -> None:
        group = self.group
        seen = group.observe(data, self.reads)
        rows = self._run(self.policy, seen, data)
        actions = {key: rows.get(key) for key in group.actions}
        if self.own is not None:
            theirs = self._run(self.opponent, seen, data)
            actions = {key: _where(self.own, x, theirs.get(key)) for key, x in actions.items()}
        for key, action in actions.items():
            data.set(group.actions[key], action.unflatten(0, (-1, group.size)))
        for key, name in self.records.items():
            data.set(name, rows.get(key).unflatten(0, (-1, group.size)))

    def _run(self, policy: Any, seen: dict[Key, Tensor], data: TensorDictBase) -> TensorDictBase:
        """A hidden state begins with an agent's first action, and moves only when that acts."""
        group, states = self.group, getattr(policy, "hidden_states", {})
        rows, before = TensorDict(seen, [len(data) * group.size]), dict(states)
        if states:
            rows.set("is_init", group.flag(data, IS_FIRST).unsqueeze(-1))
        rows = policy(rows)
        if states and group.has_flags:
            is_acting = group.flag(data, IS_ACTING)
            states.update({role: _where(is_acting, states[role], x) for role, x in before.items()})
        return rows


class TeamPolicy(TensorDictModuleBase):
    """For a collector.

    Args:
        roster: The env's.
        policies: That of each group, for all of its rows.
        opponents: Likewise, for the agents that those do not play.
        seats: With opponents, which agents the policies play, as [envs, agents].
    """

    def __init__(
        self,
        roster: Roster,
        policies: Mapping[str, Any],
        opponents: Mapping[str, Any] | None = None,
        seats: Tensor | None = None,
    ) -> None:
        super().__init__()
        self._roster = roster
        own = {} if seats is None else roster.by_group(seats)
        self.groups = {
            name: GroupPolicy(
                group,
                policies[name],
                opponents and opponents[name],
                own[name].flatten().clone() if own else None,
            )
            for name, group in roster.groups.items()
        }
        self._modules_of_groups = nn.ModuleList(self.groups.values())
        parts = self.groups.values()
        self.in_keys = list({key: 0 for x in parts for key in x.group.sources(x.reads)})
        self.observed_keys = list(self.in_keys)
        self.out_keys = [k for x in parts for k in (*x.group.actions.values(), *x.records.values())]

    def seat(self, seats: Tensor) -> None:
        """Let the policies play other agents."""
        for name, own in self._roster.by_group(seats).items():
            mask = self.groups[name].own
            assert mask is not None
            mask.copy_(own.flatten())

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        for policy in self.groups.values():
            policy(data)
        return data


def _where(rows: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return torch.where(rows.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)
