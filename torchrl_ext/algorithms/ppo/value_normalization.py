"""Normalised values that keep their meaning as the statistics move (van Hasselt et al., 2016)."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.extension import Extension
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.modules.normalizer import Normalizer


class ValueScale(Normalizer):
    """The critic's last module: from a normalised value to one in the rewards' units."""

    def __init__(self) -> None:
        super().__init__((), bounded=True)

    def forward(self, values: Tensor) -> Tensor:
        return values.float() / self.scale + self.mean


class ValueNormalization(Extension):
    changes_loss = True

    def __init__(self, agent: Any, ranks: Ranks) -> None:
        *_, self._layer, self._statistics = agent.critic.body
        self._ranks = ranks

    def prepare(self, data: Data) -> None:
        """Take in the new targets, and change the last layer so that no value changes."""
        layer, statistics = self._layer, self._statistics
        mean, scale = statistics.mean.clone(), statistics.scale.clone()
        statistics.update(data["target"], self._ranks)
        layer.weight.mul_(statistics.scale / scale)
        layer.bias.div_(scale).add_(mean - statistics.mean).mul_(statistics.scale)

    def adjust(self, terms: dict[str, Tensor], frames: Data, outputs: Tensor) -> None:
        terms["value_loss"] = terms["value_loss"] * self._statistics.scale.square()
