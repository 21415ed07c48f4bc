"""Self-play: the earlier policies that the present one plays against."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.algorithms.multi_agent.team import Team
from torchrl_ext.envs.state import plain, restored
from torchrl_ext.modules.agent import ActorCritic, Agent, Explorer, Policy

# Which of the two players learn, in env after env. The other is played from the pool.
SEATS = ((True, False), (True, True), (False, True), (True, True))


def training_seats(num_envs: int) -> Tensor:
    return torch.tensor(SEATS)[torch.arange(num_envs) % len(SEATS)]


class _Sampler(Policy):
    """Only the actor runs, as when it is deterministic."""

    def _choose(self, outputs: Tensor) -> Tensor:
        return self.agent.head.sample(outputs)


def sampling_policy(agent: Agent, rows: int, epsilon: float = 0.0) -> Policy | Explorer:
    """It draws its actions as in training. Off-policy, `epsilon` of them are uniformly random."""
    if isinstance(agent, ActorCritic):
        return _Sampler(agent, rows, deterministic=True)
    policy = Explorer(agent)
    policy.epsilon.fill_(epsilon)
    return policy


class Pool:
    """Earlier weights of a team, spread evenly over the run so far, from its start.

    When it is full, every other one goes, and from then on they are taken half as often.

    Attributes:
        opponent: A team with the weights of one of them. Each iteration draws another.
    """

    def __init__(self, team: Team, size: int, rank: int) -> None:
        self._team, self._size, self._rank = team, size, rank
        self.opponent = copy.deepcopy(team).requires_grad_(False)
        self._weights: list[Any] = []
        self._iteration, self._interval = 0, 1

    def __len__(self) -> int:
        return len(self._weights)

    def begin(self) -> None:
        """Once the team has the weights that the run begins or goes on with."""
        self._weights = self._weights or [self._present()]
        self._choose()

    def advance(self) -> None:
        """After each iteration."""
        self._iteration += 1
        if self._iteration % self._interval == 0:
            self._weights.append(self._present())
        if len(self._weights) > self._size:
            self._weights, self._interval = self._weights[::2], 2 * self._interval
        self._choose()

    def state_dict(self) -> dict[str, Any]:
        return {"weights": self._weights, "iteration": self._iteration, "interval": self._interval}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._weights = plain(state["weights"], "the pool")
        self._iteration, self._interval = state["iteration"], state["interval"]

    def _present(self) -> Any:
        return plain(self._team.state_dict(), "the policy")

    def _choose(self) -> None:
        generator = torch.Generator().manual_seed(self._iteration << 16 | self._rank)
        place = int(torch.randint(len(self._weights), (), generator=generator))
        self.opponent.load_state_dict(restored(self._weights[place]))
