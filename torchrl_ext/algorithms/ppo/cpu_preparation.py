"""The preparation of PPO's minibatches on the CPU."""

from __future__ import annotations

import numpy as np
import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.cpu_statistics import moments, sums_so_far, sums_to_come
from torchrl_ext.algorithms.ppo.preparation import Preparation, explained_variance
from torchrl_ext.modules.normalizer import CLIP, EPSILON, pooled_moments


class CpuPreparation(Preparation):
    """Reads values as it goes, and works in NumPy.

    A run that diverges is reported by its metrics, so NumPy's own warnings are switched off.
    """

    def begin(self, batch: TensorDictBase) -> None:
        data, outcomes = self._read(batch)
        with np.errstate(all="ignore"):
            estimates, self._variances = self._estimate(data | outcomes)
        config = self._config
        self.minibatches.shuffle(self._rows(data | estimates), config.epochs, config.minibatches)

    def finish(self, batch: TensorDictBase, metrics: Tensor) -> list[float]:
        observations = self._agent.observations
        observations.update(observations.read(batch), self._ranks)
        return [*metrics.tolist(), explained_variance(*self._variances)]

    def _estimate(self, frames: Data) -> tuple[Data, list[float]]:
        """The advantages and the critic's targets, and their two variances before any scaling."""
        config = self._config
        reward, value = frames["reward"].float().numpy(), frames["value"].float().numpy()
        done, terminated = frames["done"].numpy(), frames["terminated"].numpy()
        goes_on = (~done).astype(np.float32)
        if config.normalize_rewards:
            reward = self._scaled(reward, goes_on)
        next_value = self._next_values(frames, value, done & ~terminated)
        next_value[terminated] = 0
        errors = reward + config.gamma * next_value - value
        gae = sums_to_come(errors, goes_on * (config.gamma * config.gae_lambda))
        target = gae + value
        local = np.array([moments(gae), moments(target)]).T
        _, means, variances = pooled_moments(local, gae.size, self._ranks)
        if config.normalize_advantages:
            gae = (gae - float(means[0])) / (float(variances[0]) ** 0.5 + EPSILON)
        estimates = {"advantage": torch.from_numpy(gae), "target": torch.from_numpy(target)}
        return estimates, variances.tolist()

    def _scaled(self, reward: np.ndarray, goes_on: np.ndarray) -> np.ndarray:
        """The rewards over the standard deviation of the discounted return, up to this batch."""
        gamma, carried = self._config.gamma, self.carried["return"].numpy()
        continued = reward.copy()
        continued[:, 0] += gamma * carried
        discounted = sums_so_far(continued, goes_on * gamma)
        carried[:] = discounted[:, -1] * goes_on[:, -1]
        self.return_scale.absorb(moments(discounted), discounted.size, self._ranks)
        return (reward * self.return_scale.scale.item()).clip(-CLIP, CLIP)

    def _next_values(self, frames: Data, value: np.ndarray, truncated: np.ndarray) -> np.ndarray:
        """The value after each step. Only time limits and the last step need the critic again."""
        truncated[:, -1] = True
        rows = np.flatnonzero(truncated)
        following = np.empty(value.size, value.dtype)
        following[:-1] = value.ravel()[1:]
        following[rows] = self._final_values(frames, torch.from_numpy(rows)).float().numpy()
        return following.reshape(value.shape)
