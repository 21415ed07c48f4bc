"""What a policy plays against in a game of two: its earlier selves, a fixed policy, or chance."""

from __future__ import annotations

import copy
from typing import Any

import torch
from tensordict import TensorDictBase
from tensordict.nn import TensorDictModuleBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.multi_agent.team import Team
from torchrl_ext.envs.multi_agent.roster import ACTION_MASK
from torchrl_ext.envs.state import plain, restored
from torchrl_ext.modules.actions import Parts, action_specs, choices, float_bounds
from torchrl_ext.modules.agent import ActorCritic, Agent, Explorer, Policy, with_action
from torchrl_ext.modules.heads.discrete import CategoricalHead
from torchrl_ext.modules.inputs import observed_by

# Which of the two players learn, in env after env. The other is played from the pool.
SEATS = ((True, False), (True, True), (False, True), (True, True))


def training_seats(num_envs: int) -> Tensor:
    return torch.tensor(SEATS)[torch.arange(num_envs) % len(SEATS)]


def sampling_policy(agent: Agent, rows: int) -> Policy | Explorer:
    """It draws its actions as in training, but for those that are uniformly random."""
    if isinstance(agent, ActorCritic):
        return Policy(agent, rows)
    policy = Explorer(agent)
    policy.epsilon.zero_()
    return policy


class Pool:
    """Earlier weights of a team, spread evenly over the run so far, from its start.

    When it is full, every other one goes, and from then on they are taken half as often.

    Attributes:
        opponent: A team with the weights of one of them. They take turns, an iteration each.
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


class RandomPlayer(TensorDictModuleBase):
    """Draws uniformly from the actions that a mask allows. Unbounded ones are standard normal.

    Args:
        env: Has the specs of a group's rows.
        mask: The names of the policy's mask. Without one, the env's "action_mask" still counts.
    """

    low: Tensor
    high: Tensor

    def __init__(self, env: EnvBase, mask: list[str]) -> None:
        super().__init__()
        specs, observed = action_specs(env), observed_by(env)
        discrete = {key: spec for key, spec in specs.items() if choices(spec)}
        continuous = {key: spec for key, spec in specs.items() if key not in discrete}
        self.head = CategoricalHead(discrete) if discrete else None
        self.parts = Parts(continuous, chosen=False) if continuous else None
        low, high = float_bounds(continuous) if continuous else torch.zeros(2, 0)
        self.register_buffer("low", low)
        self.register_buffer("high", high)
        mask = mask or [name for name in observed if ACTION_MASK in name.split(".")]
        self.in_keys = [observed[name].key for name in mask] if discrete else []
        self.out_keys = list(specs)

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        if self.head is not None:
            logits = self.low.new_zeros(len(data), self.head.inputs)
            if self.in_keys:
                masks = [data.get(key).reshape(len(data), -1) != 0 for key in self.in_keys]
                logits = self.head.masked(logits, torch.cat(masks, 1))
            with_action(data, self.head, self.head.sample(logits))
        if self.parts is not None:
            low, high = self.low.expand(len(data), -1), self.high
            uniform = low + (high - low) * torch.rand_like(low)
            values = uniform.where(uniform.isfinite(), torch.randn_like(low)).clamp(low, high)
            data.update(self.parts(values))
        return data
