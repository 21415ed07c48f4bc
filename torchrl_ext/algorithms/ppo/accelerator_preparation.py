"""The preparation of PPO's minibatches as one device graph."""

from __future__ import annotations

import torch
from tensordict import TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.base import RunContext
from torchrl_ext.algorithms.batch_graph import BatchGraph
from torchrl_ext.algorithms.minibatches import Data, draw_order_
from torchrl_ext.algorithms.ppo.preparation import Preparation, explained_variance
from torchrl_ext.algorithms.returns import advantages, running_sums
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.devices.host_copies import upload_
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.modules.agent import Policy
from torchrl_ext.modules.normalizer import CLIP, EPSILON, merged, moments

# Without gradients, the critic takes this many minibatches in about the memory of one update.
MINIBATCHES_PER_PASS = 4
MAX_PASSES = 32  # Each makes the graph longer.


class AcceleratorPreparation(Preparation):
    """Reads nothing until `finish`, which gets the metrics and all moments in one download.

    The running statistics stay on the host in float64, so their rounding does not add up. The
    graph works out this batch's reward scale from a float32 copy of them.
    """

    def __init__(self, policy: Policy, config: PPOConfig, ranks: Ranks, run: RunContext) -> None:
        super().__init__(policy, config, ranks, run)
        self._return_totals = self.return_scale.scale.new_zeros(3)
        self._return_moments = self.return_scale.scale.new_zeros(2)
        self._results: Data = {}
        state = {
            "agent": self._agent,
            "results": self._results,
            "return_totals": self._return_totals,
            "return_moments": self._return_moments,
        }
        carried = [self.carried["return"]]
        self._graph = BatchGraph(self._prepare, state, carried, ranks, run.fuse, run.total_updates)

    def begin(self, batch: TensorDictBase) -> None:
        config, results = self._config, self._results
        data, outcomes = self._read(batch)
        first = not results
        if first:
            value, rows = data["value"], len(self._rows(data)["value"])
            size = (config.epochs * config.minibatches, rows // config.minibatches)
            results["order"] = value.new_zeros(size, dtype=torch.int64)
            results |= {name: value.new_zeros(value.shape) for name in ("advantage", "target")}
        upload_(self._return_totals, self.return_scale.get_extra_state(), self._ranks.device)
        self._measured = self._graph(data | outcomes)
        if first:  # Updates read the graph's own inputs, which saves a copy of the observations.
            kept = {key: self._graph.inputs[key] for key in data}
            kept |= {name: results[name] for name in ("advantage", "target")}
            self.minibatches.adopt(self._rows(kept), results["order"])

    def finish(self, batch: TensorDictBase, metrics: Tensor) -> list[float]:
        normalizers = self._agent.observations.normalizers.values()
        sizes = [len(metrics), 2, 2, *(2 * each.mean.numel() for each in normalizers)]
        metrics, variances, returns, *seen = torch.cat([metrics, self._measured]).cpu().split(sizes)
        if self._config.normalize_rewards:
            self.return_scale.absorb(returns, batch.numel(), self._ranks)
        for normalizer, local in zip(normalizers, seen, strict=True):
            normalizer.absorb(local.view(2, *normalizer.mean.shape), batch.numel(), self._ranks)
        return [*metrics.tolist(), explained_variance(*variances.tolist())]

    def _prepare(self, frames: Data) -> Tensor:
        """The graph. It writes the results, and returns what `finish` needs on the host."""
        estimates, variances = self._estimate(frames)
        for name, values in estimates.items():
            self._results[name].copy_(values)
        draw_order_(self._results["order"], len(self._rows(frames)["value"]), self._config.epochs)
        normalizers = self._agent.observations.normalizers.items()
        seen = [each.measure(frames["observation", name]).flatten() for name, each in normalizers]
        return torch.cat([variances, self._return_moments, *seen])

    def _estimate(self, frames: Data) -> tuple[Data, Tensor]:
        """The advantages and the critic's targets, and their two variances before any scaling."""
        config, reward = self._config, frames["reward"].float()
        value, done, terminated = frames["value"], frames["done"], frames["terminated"]
        if config.normalize_rewards:
            discounted = running_sums(reward, done, self.carried["return"], config.gamma)
            reward = (reward * self._reward_scale(discounted)).clamp(-CLIP, CLIP)
        next_value = self._next_values(frames, done & ~terminated)
        gae = advantages(
            reward, value, next_value, terminated, done, config.gamma, config.gae_lambda
        )
        target = gae + value
        mean, variance = self._over_ranks(moments(torch.stack([gae, target]).flatten(1).t()))
        if config.normalize_advantages:
            gae = (gae - mean[0]) / (variance[0] ** 0.5 + EPSILON)
        return {"advantage": gae, "target": target}, variance

    def _reward_scale(self, discounted: Tensor) -> Tensor:
        local = self.return_scale.measure(discounted)
        self._return_moments.copy_(local)
        mean, variance = self._over_ranks(local.view(2, 1))
        count = discounted.numel() * self._ranks.world_size
        return (merged(self._return_totals[:, None], count, mean, variance)[2] + EPSILON).rsqrt()

    def _over_ranks(self, local: Tensor) -> tuple[Tensor, Tensor]:
        """All ranks have as many frames. In float32, one sum of squares would lose the variance."""
        mean = self._graph.average(local[0])
        return mean, self._graph.average(local[1] + (local[0] - mean).square())

    def _next_values(self, frames: Data, truncated: Tensor) -> Tensor:
        """The critic sees every frame, because picking those at a time limit needs a host read."""
        passes = min(MAX_PASSES, -(-self._config.minibatches // MINIBATCHES_PER_PASS))
        size = -(-truncated.numel() // passes)
        parts = (slice(start, start + size) for start in range(0, truncated.numel(), size))
        final = torch.cat([self._final_values(frames, part) for part in parts]).view_as(truncated)
        return torch.where(truncated, final, torch.cat([frames["value"][:, 1:], final[:, -1:]], 1))
