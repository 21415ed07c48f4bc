"""What an env would have given for other goals, and the check that it can tell."""

from __future__ import annotations

import warnings

import torch
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.envs.adapter import SpacesEnv
from torchrl_ext.envs.goals import ACHIEVED, DESIRED, failed
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.agent import Agent

REWARD, TERMINATED = "compute_reward", "compute_terminated"
ROUNDING = 1e-6  # Of a goal, relative to its size. An env may keep it in float64.
TOLERANCE = 1e-4  # Of a reward: this much, and this share of its size.


class GoalRewards:
    """It takes goals as [pairs, ...] and gives [pairs, 1], all on the host."""

    def __init__(self, agent: Agent, env: EnvBase) -> None:
        self._env, raw = innermost(env), agent.observations.raw
        if not (ACHIEVED in raw and DESIRED in raw and raw[ACHIEVED].shape == raw[DESIRED].shape):
            seen = ", ".join(f"{name} {list(value.shape)}" for name, value in raw.items())
            raise UsageError(
                f"algo.hindsight needs the observations {ACHIEVED} and {DESIRED}, as two arrays of "
                f"one shape, and the networks see {seen}. Let the env give both in a dict, and "
                "keep them in model.actor_keys or model.critic_keys."
            )
        self._has_terminated: bool | None = None  # An env may answer only once it has been reset.
        self._has_warned = False

    def _meet(self, goal: Tensor) -> None:
        if self._call(REWARD, goal, goal) is None:
            raise UsageError(
                f"algo.hindsight needs the env's {REWARD}(achieved_goal, desired_goal, info), and "
                "finds none. Give the env or a wrapper that method."
            )
        self._has_terminated = self._call(TERMINATED, goal, goal) is not None

    def reward(self, achieved: Tensor, desired: Tensor) -> Tensor:
        rewards = self._call(REWARD, achieved, desired)
        if rewards is None or not rewards.isfinite().all():
            raise UsageError(
                f"The env's {REWARD} gives no finite number for a goal that was achieved. For "
                "algo.hindsight it has to, also where both goals are the same."
            )
        return rewards

    def terminated(self, achieved: Tensor, desired: Tensor) -> Tensor:
        ends = self._call(TERMINATED, achieved, desired) if self._has_terminated else None
        return torch.zeros(len(achieved), 1, dtype=torch.bool) if ends is None else ends != 0

    def check(self, frames: Data) -> tuple[Tensor, Tensor]:
        """Refuse real frames that the env's methods do not explain.

        Returns which of them have terminated for some other cause than their goal, and any
        penalty that came with that, as for a crash.
        """
        given, ended, achieved = frames["reward"], frames["terminated"], frames[f"next.{ACHIEVED}"]
        goal = frames[f"next.{DESIRED}"]
        if self._has_terminated is None:
            self._meet(goal[:1])
        rewards, ends = self.reward(achieved, goal), self.terminated(achieved, goal)
        slack = TOLERANCE * (1 + given.abs())
        odd = (((rewards - given).abs() > slack) | (ends != ended)).flatten()
        if not odd.any():
            return torch.zeros_like(ended), torch.zeros_like(given)
        pairs = _readings({name: value[odd] for name, value in frames.items()})
        low, high = torch.stack([self.reward(*pair) for pair in pairs]).aminmax(dim=0)
        could_end = torch.stack([self.terminated(*pair) for pair in pairs])
        otherwise, penalty = torch.zeros_like(ended), torch.zeros_like(given)
        otherwise[odd] = ended[odd] & ~could_end.any(0)
        is_less = given[odd] < low - slack[odd]
        penalty[odd] = (given - rewards)[odd] * is_less
        wrong = (is_less & ~otherwise[odd]) | (given[odd] > high + slack[odd])
        if wrong.any():
            raise UsageError(
                f"algo.hindsight cannot relabel this env: a step had the reward "
                f"{given[odd][wrong][0]:g}, and {REWARD} gives {rewards[odd][wrong][0]:g} for its "
                "goals. Leave out what scales or shapes rewards or goals, or give that wrapper a "
                f"{REWARD} of its own. A reward may depend only on the two goals."
            )
        if (could_end.all(0) & ~ended[odd]).any():
            raise UsageError(
                f"algo.hindsight cannot relabel this env: an episode went on where {TERMINATED} "
                f"says that it ends. Correct that, or give a wrapper a {TERMINATED} of its own."
            )
        if otherwise.any() and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"torchrl_ext: an episode has terminated, and no {TERMINATED} of the env says so. "
                "algo.hindsight takes such an end to come whatever the goal, as a fall does. If "
                f"success ends episodes, add {TERMINATED}(achieved_goal, desired_goal, info).",
                stacklevel=2,
            )
        return otherwise, penalty

    def _call(self, method: str, achieved: Tensor, desired: Tensor) -> Tensor | None:
        env = self._env
        # Not by the env's own `getattr`, which a ParallelEnv passes on to its workers.
        if hasattr(type(env), method):
            try:
                goals = (each.to(env.device, copy=True) for each in (achieved, desired))
                return getattr(env, method)(*goals, {}).reshape(len(achieved), 1).cpu().float()
            except Exception as error:
                raise failed(method, error) from error
        if not isinstance(env, SpacesEnv):
            return None
        results = env.judge_goals(method, achieved.numpy(), desired.numpy())
        return None if results is None else torch.tensor(results).unsqueeze(1)


def _readings(frames: Data) -> list[tuple[Tensor, Tensor]]:
    """The goals that the env may have compared.

    A step may change the goal before or after its reward, and rounding may cross a threshold.
    """
    achieved, pairs = frames[f"next.{ACHIEVED}"], []
    for desired in (frames[f"now.{DESIRED}"], frames[f"next.{DESIRED}"]):
        pairs.append((achieved, desired))
        if achieved.is_floating_point():
            away = ROUNDING * (achieved.abs() + desired.abs()) * (achieved - desired).sign()
            pairs += [(achieved + away, desired), (achieved - away, desired)]
    return pairs
