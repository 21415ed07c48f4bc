"""One rank of a run of several agents."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Self

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.base import AlgorithmBase
from torchrl_ext.algorithms.memory import Need
from torchrl_ext.algorithms.multi_agent.ppo import GroupPPO
from torchrl_ext.algorithms.multi_agent.self_play import Pool, sampling_policy, training_seats
from torchrl_ext.algorithms.multi_agent.team import Team, TeamPolicy
from torchrl_ext.algorithms.multi_agent.transitions import Transitions, stream
from torchrl_ext.algorithms.off_policy.algorithm import OffPolicy
from torchrl_ext.algorithms.off_policy.crossq import CrossQ
from torchrl_ext.algorithms.off_policy.dqn import DQN
from torchrl_ext.algorithms.off_policy.sac import SAC
from torchrl_ext.algorithms.off_policy.td3 import TD3
from torchrl_ext.algorithms.replay.buffer import Buffer
from torchrl_ext.algorithms.returns import running_sums
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.multi_agent.roster import Group, Roster, roster_of
from torchrl_ext.errors import UsageError
from torchrl_ext.fusion import Plan

GROUP_ALGORITHMS: dict[str, type[AlgorithmBase]] = {
    "ppo": GroupPPO,
    "sac": SAC,
    "crossq": CrossQ,
    "td3": TD3,
    "dqn": DQN,
}


class MultiAgent(AlgorithmBase):
    """Each group has an instance of a built-in algorithm, which takes its agents for single envs.

    What an algorithm gets once for a single agent, such as its `inputs`, is here a dict by group.
    """

    agent: Team
    _roster: Roster
    _members: dict[str, Any]
    _pool: Pool | None
    _returns: Tensor  # Of each group's running episodes, as [groups, envs].

    @classmethod
    def make_agent(cls, env: EnvBase, config: Any, model: ModelConfig, inputs: Any = None) -> Any:
        roster, kind, agents = _roster(env), _kind(config), {}
        for name, group in roster.groups.items():
            try:
                agents[name] = kind.make_agent(group.env(1), config, model, inputs and inputs[name])
            except UsageError as error:
                raise UsageError(f"For the group {name}: {error}") from None
        return Team(roster, agents)

    @classmethod
    def memory_needs(
        cls, agent: Any, config: Any, model: ModelConfig, num_envs: int, steps: int
    ) -> Iterator[Need]:
        for name, each in agent.agents.items():
            shape = _shape(config, agent.roster, agent.roster.groups[name], num_envs, steps)
            yield from _kind(config).memory_needs(each, config, model, *shape)
            size = 3 * sum(x.nbytes for x in each.observations.raw.values()) * shape[0] * shape[1]
            yield Need(f"The transitions of {name} take", size, "lower env.num_envs")

    @classmethod
    def for_run(
        cls, env: EnvBase, config: Any, model: ModelConfig, ranks: Ranks, **options: Any
    ) -> Self:
        algorithm, roster, (num_envs,) = cls(), _roster(env), env.batch_size
        inputs, steps = options.pop("inputs", None), options.pop("rollout_steps", 1)
        options.pop("load_weights", None)  # Only a user's algorithm calls it.
        members: dict[str, Any] = {}
        for name, group in roster.groups.items():
            rows, length = _shape(config, roster, group, num_envs, steps)
            own = {"inputs": inputs and inputs[name], "rollout_steps": length}
            members[name] = _kind(config).for_run(
                group.env(rows), config, model, ranks, **own, **options
            )
        algorithm.config, algorithm.ranks, algorithm._roster = config, ranks, roster
        algorithm.agent = team = Team(roster, {name: x.agent for name, x in members.items()})
        algorithm._members = members
        algorithm._pool = Pool(team, roster.pool, ranks.rank) if roster.pool else None
        algorithm._returns = torch.zeros(len(members), num_envs, device=ranks.device.torch)
        return algorithm

    def start_warnings(self, total_frames: int, batch_frames: int) -> Iterator[str]:
        return next(iter(self._members.values())).start_warnings(total_frames, batch_frames)

    def collector_policy(self, env: EnvBase) -> TeamPolicy:
        roster, pool, (num_envs,) = self._roster, self._pool, env.batch_size
        policies = {name: each.collector_policy(env) for name, each in self._members.items()}
        opponents = seats = None
        if pool is not None:
            pool.begin()
            seats = training_seats(num_envs).to(self.ranks.device.torch)
            opponents = {
                name: sampling_policy(agent, num_envs * roster.groups[name].size)
                for name, agent in pool.opponent.agents.items()
            }
        self._policy = TeamPolicy(roster, policies, opponents, seats)
        self._transitions = {
            name: Transitions(each, self.agent.agents[name].observations.keys.values())
            for name, each in self._policy.groups.items()
        }
        return self._policy

    @torch.no_grad()
    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        metrics = {name: self._teach(name, batch, progress) for name in self._members}
        row = {"updates": sum(each.pop("updates", 0) for each in metrics.values())}
        if self._pool is not None:
            self._pool.advance()
            row["opponents"] = len(self._pool)
        if len(metrics) == 1:
            return next(iter(metrics.values())) | row
        named = {f"{key}/{name}": x for name, own in metrics.items() for key, x in own.items()}
        return self._episode_returns(batch.get("next")) | named | row

    def update_plan(self) -> Plan:
        plans = [each.update_plan() for each in self._members.values()]
        return next((plan for plan in plans if plan.path != "fused"), plans[0])

    def count_trained_weights(self) -> int:
        return sum(each.count_trained_weights() for each in self._members.values())

    def state_dict(self) -> dict[str, Any]:
        groups = {name: each.state_dict() for name, each in self._members.items()}
        return {"groups": groups, "pool": None if self._pool is None else self._pool.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, each in self._members.items():
            each.load_state_dict(state["groups"][name])
        if self._pool is not None:
            self._pool.load_state_dict(state["pool"])

    def load_initial_state(self, state: dict[str, Any], given: frozenset[str]) -> None:
        for name, each in self._members.items():
            each.load_initial_state(state["groups"][name], given)

    def rank_state_dict(self) -> dict[str, Tensor]:
        state = {"returns": self._returns}
        for name, member in self._members.items():
            state |= {f"{name}/{key}": x for key, x in member.rank_state_dict().items()}
            hidden_states = getattr(self._policy.groups[name].opponent, "hidden_states", {})
            state |= {f"{name}/opponent/{role}": x for role, x in hidden_states.items()}
        return state

    def load_rank_state_dict(self, state: dict[str, Tensor]) -> None:
        super().load_rank_state_dict(state)
        for name, each in self._members.items():
            each.load_rank_state_dict({k: state[f"{name}/{k}"] for k in each.rank_state_dict()})

    def replay_buffers(self) -> dict[str, Buffer]:
        members = self._members.items()
        return {name: each for name, x in members for each in x.replay_buffers().values()}

    def _teach(self, name: str, batch: TensorDictBase, progress: float) -> dict[str, Any]:
        """Ranks learn together, so what needs the group's transitions needs some on every rank."""
        member, transitions = self._members[name], self._transitions[name](batch)
        has_any = 0 not in transitions.shape
        all_have = self._on_all_ranks(has_any)
        if not isinstance(member, OffPolicy):
            return member.learn_from(transitions, progress) if all_have else {}
        if all_have:
            member.take_in(stream(transitions))
        elif has_any:
            member.replay.add(stream(transitions))
        return member.learn_for(
            batch.numel(), progress, self._on_all_ranks(member.replay.count > 0)
        )

    def _on_all_ranks(self, holds: bool) -> bool:
        return not self.ranks.sum(torch.tensor(float(not holds)))

    def _episode_returns(self, after: TensorDictBase) -> dict[str, float | None]:
        """The mean return of each group's agents, in the episodes that end here on any rank."""
        groups, done = self._roster.groups, after.get("done").reshape(after.shape)
        rewards = torch.stack([group.rewards(after).mean(-1) for group in groups.values()])
        ended = (running_sums(rewards, done, self._returns) * done).sum((1, 2))
        *sums, count = self.ranks.sum(torch.cat([ended, done.sum()[None]]).cpu()).tolist()
        pairs = zip(groups, sums, strict=True)
        return {f"episode_return/{name}": total / count if count else None for name, total in pairs}


def _roster(env: EnvBase) -> Roster:
    roster = roster_of(env)
    assert roster is not None
    return roster


def _kind(config: Any) -> type[AlgorithmBase]:
    if config.name not in GROUP_ALGORITHMS:
        raise UsageError(
            f"This env has several agents, and {config.name} trains one. Use "
            f"{', '.join(GROUP_ALGORITHMS)}."
        )
    for key in ("hindsight", "demonstrations"):
        if getattr(config, key, None):
            raise UsageError(f"This env has several agents, and algo.{key} is for one.")
    return GROUP_ALGORITHMS[config.name]


def _shape(config: Any, roster: Roster, group: Group, num_envs: int, steps: int) -> tuple[int, int]:
    """Of the batches that a group's algorithm is built for, with room for all that it can do."""
    most = steps if roster.takes_turns else steps * group.size
    if issubclass(_kind(config), OffPolicy):
        return 1, num_envs * most
    return num_envs * group.size, -(-most // group.size)
