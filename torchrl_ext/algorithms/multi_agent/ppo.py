"""PPO for a group, whose rows may hold the transitions of one agent after another's."""

from __future__ import annotations

from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.base import RunContext
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.multi_agent.centering import Centering
from torchrl_ext.algorithms.multi_agent.transitions import fitted
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.algorithms.ppo.extension import Extension
from torchrl_ext.modules.agent import Agent, Policy


class RecordingPolicy(Policy):
    """It also writes each hidden state that a step begins with."""

    def __init__(self, agent: Agent, rows: int) -> None:
        super().__init__(agent, rows)
        self.labels = {_before(role): _before(role) for role in self.hidden_states}
        self.out_keys = [*self.out_keys, *self.labels]

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        for role, hidden_state in self.hidden_states.items():
            data.set(_before(role), hidden_state.masked_fill(data.get("is_init"), 0))
        return super().forward(data)


class GroupPPO(PPO):
    """Where a row goes on with another agent, a recurrent network takes up that one's state."""

    def begin_run(self, run: RunContext) -> None:
        self._shape = run.env.batch_size[0], run.rollout_steps
        super().begin_run(run)

    def learn_from(self, batch: TensorDictBase, progress: float) -> dict[str, object]:
        return super().learn_from(fitted(batch, self._shape), progress)

    def _make_policy(self, run: RunContext) -> Policy:
        return RecordingPolicy(self.agent, run.env.batch_size[0])

    def _make_extensions(self, run: RunContext) -> dict[str, Extension]:
        """The others see the centred targets."""
        return {"centering": Centering(self.config, self.ranks), **super()._make_extensions(run)}

    def _unroll(self, role: str, inputs: dict[str, Tensor], data: Data) -> Tensor:
        states = data[_before(role)].unbind(1)
        return getattr(self.agent, role).unroll(inputs, states[0], data["starts"], states)


def _before(role: str) -> str:
    return f"{role}_hidden_state_before"
