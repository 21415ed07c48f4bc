"""Centred values (Naik et al., 2024): the critic need not learn what all states have in common."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.extension import Extension
from torchrl_ext.algorithms.ppo.preparation import explained_variance
from torchrl_ext.algorithms.returns import advantages
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.modules.normalizer import EPSILON, moments, pooled_moments


class Centering(Extension):
    """A state's value is the critic's plus one offset, which makes a batch's mean advantage zero.

    Bootstrapping finds that offset only over dozens of iterations. Until then, every TD error is
    off by the same amount, and an advantage sums fewer of them the nearer its time limit is. In
    episodes as short as those of MPE, the policy then learns to look as if it were late.

    Advantages are linear in the values, so the offset has a closed form, and no state.
    """

    def __init__(self, config: PPOConfig, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._metrics: dict[str, float] = {}

    def rewarded(self, batch: TensorDictBase, progress: float) -> TensorDictBase:
        config = self._config
        done, terminated = (batch.get(("next", name)) for name in ("done", "terminated"))
        ones = torch.ones_like(done, dtype=torch.float32)
        # What each advantage gains if all values are higher by 1.
        self._slopes = advantages(
            0 * ones, ones, ones, terminated, done, config.gamma, config.gae_lambda
        )
        return batch

    def prepare(self, data: Data) -> None:
        value = data["value"]
        gae, slopes = data["target"] - value, self._slopes.reshape(value.shape)
        (mean, slope), _ = self._moments(gae, slopes)
        offset = -mean / slope if slope else 0.0  # Without discount or ends, it changes nothing.
        gae = gae + offset * slopes
        data["target"].copy_(gae + value)
        _, variances = self._moments(gae, data["target"])
        scale = variances[0] ** 0.5 + EPSILON if self._config.normalize_advantages else 1
        data["advantage"].copy_(gae / scale)
        self._metrics = {
            "explained_variance": explained_variance(*variances),
            "value_offset": offset,
        }

    def metrics(self) -> dict[str, float]:
        return self._metrics

    def _moments(self, *values: torch.Tensor) -> tuple[list[float], list[float]]:
        """Their means and their variances, over all ranks."""
        columns = torch.stack([each.flatten() for each in values], 1)
        _, means, variances = pooled_moments(moments(columns), len(columns), self._ranks)
        return means.tolist(), variances.tolist()
