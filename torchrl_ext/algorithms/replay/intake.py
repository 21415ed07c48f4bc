"""From single steps to the frames that a buffer stores."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.replay.goal_rewards import GoalRewards
from torchrl_ext.algorithms.replay.hindsight import Hindsight
from torchrl_ext.algorithms.replay.n_step import NStep
from torchrl_ext.config.replay import ReplayConfig


class Intake:
    """Takes some envs' steps, env after env. Gives their n-step sums, and then any copies."""

    def __init__(
        self,
        frame: Data,
        num_envs: int,
        config: ReplayConfig,
        device: torch.device,
        rewards: GoalRewards | None,
    ) -> None:
        self._n_step = NStep(frame, num_envs, config, device) if config.n_step > 1 else None
        self._hindsight = None if rewards is None else Hindsight(frame, num_envs, config, rewards)

    def __call__(self, steps: Data) -> list[Data]:
        copies = self._hindsight and self._hindsight(steps)
        real = steps if self._n_step is None else self._n_step(steps)
        return [real, copies] if copies else [real]

    def finish(self) -> list[Data]:
        """The frames that still wait, after the end of the last episode."""
        return [] if self._n_step is None else [self._n_step.finish()]

    def state_dict(self) -> dict[str, Tensor]:
        state = {} if self._n_step is None else self._n_step.state_dict()
        return state if self._hindsight is None else state | self._hindsight.state_dict()
