"""Hindsight experience replay with the strategy "future" (Andrychowicz et al., 2017)."""

from __future__ import annotations

import torch
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.replay.goal_rewards import GoalRewards
from torchrl_ext.algorithms.replay.n_step import STEPS, summed
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.envs.goals import ACHIEVED, DESIRED
from torchrl_ext.errors import UsageError

WAITS = "waits"  # Whether a step's copies are still to be made.


def waiting_steps(config: ReplayConfig) -> int:
    """How many of each env's last steps are kept."""
    return max(config.hindsight_steps, config.n_step) - 1


class Hindsight:
    """Makes copies of each frame, with goals that its episode achieved in that step or later.

    A step waits until its episode has ended, or until all that it may look ahead to is there. Its
    copies are then frames like any other, so nothing that draws or saves frames knows of episodes.
    It works on the host, where the env's rewards are computed.

    Args:
        frame: Zeros like one frame, by name.
        num_envs: The envs of each batch.
        config: The number of copies, how far they look ahead, and their n-step sums.
        rewards: The env's.
    """

    def __init__(
        self, frame: Data, num_envs: int, config: ReplayConfig, rewards: GoalRewards
    ) -> None:
        self._num_envs, self._config, self._rewards = num_envs, config, rewards
        self._kept = {
            name: value.new_zeros((num_envs, waiting_steps(config), *value.shape), device="cpu")
            for name, value in (frame | {WAITS: torch.tensor(False)}).items()
        }

    def __call__(self, frames: Data) -> Data:
        """From a batch's single steps, env after env, to the copies that can now be made."""
        frames = {name: value.cpu() for name, value in frames.items()}
        # Only the terminations and the penalties that hold for any goal are kept.
        try:
            frames["terminated"], frames["reward"] = self._rewards.check(frames)
        except UsageError:
            self._kept[WAITS].zero_()  # No later batch continues them.
            raise
        frames[WAITS] = torch.ones(len(frames["done"]), dtype=torch.bool)
        joined = {
            name: torch.cat([kept, frames[name].unflatten(0, (self._num_envs, -1))], 1)
            for name, kept in self._kept.items()
        }
        length, wait = joined[WAITS].shape[1], waiting_steps(self._config)
        times = torch.arange(length)
        ends = times.where(joined["done"].squeeze(2), length).flip(1).cummin(1).values.flip(1)
        ready = joined[WAITS] & ((ends < length) | (times < length - wait))
        joined[WAITS] &= ~ready
        for name, kept in self._kept.items():
            kept.copy_(joined[name][:, length - wait :])
        steps = {name: value.flatten(0, 1) for name, value in joined.items() if name != WAITS}
        places = ready.flatten().nonzero().flatten()
        if not len(places):
            return {}
        places = places.repeat_interleave(self._config.hindsight_goals)
        following = (ends.clamp(max=length - 1) - times).flatten()[places]
        return self._copies(steps, places, following)

    def state_dict(self) -> dict[str, Tensor]:
        return {f"hindsight.{name}": value for name, value in self._kept.items()}

    def _copies(self, steps: Data, places: Tensor, following: Tensor) -> Data:
        """Of the steps at these places, after each of which its episode has so many more."""
        config, achieved = self._config, steps[f"next.{ACHIEVED}"]
        options = (following + 1).clamp(max=config.hindsight_steps)
        goals = achieved[places + (torch.rand(len(places)) * options).long()]
        spans = places.unsqueeze(1) + torch.arange(config.n_step).minimum(following.unsqueeze(1))
        pairs = achieved[spans.flatten()], goals.repeat_interleave(config.n_step, 0)
        reached = self._rewards.terminated(*pairs).view(*spans.shape, 1)
        terminated = reached | steps["terminated"][spans]
        outcomes = {
            "reward": self._rewards.reward(*pairs).view_as(terminated) + steps["reward"][spans],
            "terminated": terminated,
            "done": steps["done"][spans] | terminated,
        }
        sums = summed(outcomes, 1, config.n_step, config.gamma)
        outcomes = {name: value[:, 0] for name, value in sums.items()}
        lasts = places + outcomes[STEPS].flatten().long() - 1
        if config.n_step == 1:
            del outcomes[STEPS]
        copies = {
            name: x[lasts if name.startswith("next.") else places] for name, x in steps.items()
        }
        goals = goals.to(copies[f"now.{DESIRED}"].dtype)
        return copies | outcomes | {f"now.{DESIRED}": goals, f"next.{DESIRED}": goals}
