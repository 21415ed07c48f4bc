"""Evaluates several agents: the return of each group, or how a game of two ends."""

from __future__ import annotations

from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.multi_agent.self_play import sampling_policy
from torchrl_ext.algorithms.multi_agent.team import Team, TeamPolicy
from torchrl_ext.algorithms.returns import running_sums
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.deployment.saved_team import saved_policy
from torchrl_ext.envs.multi_agent.roster import Roster, roster_of
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Policy
from torchrl_ext.training.evaluation.evaluator import Evaluator, Summing
from torchrl_ext.training.random_actions import RandomActions


def make_evaluator(
    agent: Any, env: EnvBase, *arguments: Any, opponent: dict[str, Any] | None = None
) -> Evaluator:
    """Takes the arguments of `Evaluator`, and the checkpoint of `eval.opponent`."""
    roster = roster_of(env)
    if roster is None:
        return Evaluator(agent, env, *arguments)
    if roster.pool:
        return MatchEvaluator(roster, opponent, agent, env, *arguments)
    return TeamEvaluator(roster, agent, env, *arguments)


def check_opponent(opponent: dict[str, Any] | None, env: EnvBase) -> None:
    """Refuse one that cannot play in this env, before anything is trained or played."""
    if opponent is None:
        return
    roster = roster_of(env)
    if roster is None or not roster.pool:
        raise UsageError("eval.opponent is for a game of two with env.self_play=true.")
    _team_of(opponent, env)


def _team_of(opponent: dict[str, Any], env: EnvBase) -> Team:
    saved = saved_policy(opponent, env)
    return saved.agent(saved.config, env, "eval.opponent does not fit")


class TeamEvaluator(Evaluator):
    """A return is the mean over the agents. The further sums of an episode are each agent's own."""

    def __init__(self, roster: Roster, *arguments: Any) -> None:
        self._roster = roster
        super().__init__(*arguments)

    def _make_policy(self, agent: Any, env: EnvBase) -> Any:
        return TeamPolicy(self._roster, self._policies(agent))

    def _policies(self, team: Team) -> dict[str, Policy]:
        return {
            name: Policy(team.agents[name], self._count * group.size, deterministic=True)
            for name, group in self._roster.groups.items()
        }

    def _begin_round(self, first: int) -> Summing:
        carried = torch.zeros(2 + len(self._roster.agents), self._count, device=self._device.torch)

        def advance(batch: TensorDictBase) -> tuple[Tensor, Tensor]:
            after = batch.get("next")
            rewards, done = self._roster.rewards(after), after.get("done").reshape(batch.shape)
            counted = self._counted(rewards)
            values = torch.stack([counted, torch.ones_like(counted), *rewards.unbind(-1)])
            return running_sums(values, done, carried), done

        return advance

    def _counted(self, rewards: Tensor) -> Tensor:
        return rewards.mean(-1)

    def _further_figures(self, sums: Tensor) -> dict[str, Any]:
        groups = self._roster.by_group(sums.t())
        if len(groups) == 1:
            return {}
        return {f"eval_return/{name}": float(returns.mean()) for name, returns in groups.items()}


class MatchEvaluator(TeamEvaluator):
    """The policy plays each side in turn. It wins if its return is above its opponent's."""

    def __init__(self, roster: Roster, opponent: dict[str, Any] | None, *arguments: Any) -> None:
        self._opponent = opponent
        super().__init__(roster, *arguments)

    def _make_policy(self, agent: Any, env: EnvBase) -> Any:
        groups, at = self._roster.groups, self._device.torch
        rows, opponents = (
            {name: self._count * x.size for name, x in groups.items()},
            dict[str, Any](),
        )
        if self._opponent is None:
            for name, each in agent.agents.items():
                mask = each.observations.inputs.mask  # If it ignores the env's, that still counts.
                model = ModelConfig(action_mask=mask[0]) if len(mask) == 1 else ModelConfig()
                opponents[name] = RandomActions(groups[name].env(rows[name], self._device), model)
        else:
            for name, each in _team_of(self._opponent, env).to(at).agents.items():
                opponents[name] = sampling_policy(
                    each, rows[name], self._opponent["epsilons"][name]
                )
        self._seats = _seats(0, self._count).to(at)
        self._policy = TeamPolicy(self._roster, self._policies(agent), opponents, self._seats)
        return self._policy

    def _begin_round(self, first: int) -> Summing:
        self._seats = _seats(first, self._count).to(self._device.torch)
        self._policy.seat(self._seats)
        return super()._begin_round(first)

    def _counted(self, rewards: Tensor) -> Tensor:
        return rewards.where(self._seats.unsqueeze(1), 0).sum(-1)

    def _further_figures(self, sums: Tensor) -> dict[str, Any]:
        seats = _seats(0, sums.shape[1]).t()
        lead = (sums[0] - sums[1]).where(seats[0], sums[1] - sums[0])
        outcomes = {"win": lead > 0, "draw": lead == 0, "loss": lead < 0}
        sides = {"": seats.any(0)}
        sides |= {f"/{name}": own for name, own in zip(self._roster.agents, seats, strict=True)}
        return {
            f"eval_{name}_rate{side}": int(games[own].sum()) / int(own.sum()) if own.any() else None
            for side, own in sides.items()
            for name, games in outcomes.items()
        }


def _seats(first: int, count: int) -> Tensor:
    """Which player the policy is in each of these episodes, as [episodes, 2]."""
    return (torch.arange(first, first + count) % 2).unsqueeze(1) == torch.arange(2)
