"""Curiosity by random network distillation (Burda et al., 2019)."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.algorithms.adam import FlatAdam
from torchrl_ext.algorithms.batch_graph import BatchGraph
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.extension import Extension
from torchrl_ext.config.ppo import RNDConfig
from torchrl_ext.distributed.collectives import adopt_rank_zero
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.layers import initialised
from torchrl_ext.modules.normalizer import Normalizer
from torchrl_ext.modules.observations import OneHot


def weight_at(config: RNDConfig, frames: int, progress: float) -> float:
    """On a straight line between the schedule's two ends, or after a step if they are the same."""
    if config.final_weight is None or frames < config.from_frames:
        return config.weight
    until = config.until_frames
    if until is None:
        until = round(frames / progress) if progress else 1 + frames
    share = 1 if frames >= until else (frames - config.from_frames) / (until - config.from_frames)
    return config.weight + share * (config.final_weight - config.weight)


class Curiosity(Extension):
    """A predictor learns to imitate a fixed random network, so it errs on what is new.

    The bonus is the size of its error on the next observation, over the mean of that in the batch.
    So `weight` is what a frame gets on average, however far the predictor has come.
    """

    def __init__(
        self, agent: Any, config: RNDConfig, ranks: Ranks, fuse: bool | str, total_updates: int
    ) -> None:
        self._observations = observations = agent.observations
        self._config, self._ranks, self._frames_seen = config, ranks, 0
        self._names = _chosen(config.keys, observations.names) or observations.critic_names
        zeros = {name: observations.raw[name][None] for name in self._names}
        width = self._features(zeros).shape[1]
        networks = {
            role: _network([width, *config.hidden, config.outputs])
            for role in ("target", "predictor")
        }
        networks["inputs"] = Normalizer((width,), bounded=True)
        self.networks = nn.ModuleDict(networks).to(ranks.device.torch)
        self.networks["target"].requires_grad_(False)
        self.optimizer = FlatAdam(self.networks["predictor"].parameters(), config.lr, None)
        self._written = [self.optimizer.weights, *self.optimizer.state().values()]
        for tensor in self.networks.parameters():
            ranks.broadcast_(tensor.data)
        state = {"networks": self.networks, "optimizer": self.optimizer}
        self._graph = BatchGraph(self._learn, state, self._written, ranks, fuse, total_updates)

    def rewarded(self, batch: TensorDictBase, progress: float) -> TensorDictBase:
        now, after = (self._observations.read(x, self._names) for x in (batch, batch.get("next")))
        # An env that has no final observation gives NaN. The last one before it stands in.
        seen = {name: now[name].where(x.isnan(), x).flatten(0, 1) for name, x in after.items()}
        inputs: Any = self.networks["inputs"]
        inputs.update(features := self._features(seen), self._ranks)
        results = self._graph({"features": features})
        adopt_rank_zero(self._ranks, [x for x in self._written if x.is_floating_point()])
        self._error, self._weight = (
            results[-1],
            weight_at(self._config, self._frames_seen, progress),
        )
        self._frames_seen += batch.numel() * self._ranks.world_size
        reward = batch.get(("next", "reward"))
        return batch.copy().set(
            ("next", "reward"), reward + self._weight * results[:-1].view_as(reward)
        )

    def metrics(self) -> dict[str, float]:
        return {"rnd_error": float(self._error), "rnd_weight": self._weight}

    def state_dict(self) -> dict[str, Any]:
        state = {"networks": self.networks.state_dict(), "optimizer": self.optimizer.state()}
        return {**state, "frames": self._frames_seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        for name, tensor in self.optimizer.state().items():
            tensor.copy_(state["optimizer"][name])
        self._frames_seen = state["frames"]

    def _features(self, raw: dict[str, Tensor]) -> Tensor:
        parts = dict(zip(self._observations.names, self._observations.parts, strict=True))
        coded = (parts[n](x) if isinstance(parts[n], OneHot) else x for n, x in raw.items())
        return torch.cat([x.unsqueeze(-1).flatten(1).float() for x in coded], 1)

    def _learn(self, data: Data) -> Tensor:
        """The bonus of each frame, and then the mean error. After that the predictor learns."""
        networks, optimizer, count = self.networks, self.optimizer, self._config.updates
        inputs = networks["inputs"](data["features"])
        targets = networks["target"](inputs)
        errors = (networks["predictor"](inputs) - targets).square().mean(1).sqrt()
        mean = self._graph.average(errors.mean()[None])
        for first in range(count):
            with torch.enable_grad():
                missed = networks["predictor"](inputs[first::count]) - targets[first::count]
                gradients = optimizer.gradients(missed.square().mean())
            optimizer.step(self._graph.average(torch.cat(gradients)))
        return torch.cat([errors / (mean + 1e-8), mean])


def _network(widths: list[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, size in pairwise(widths):
        layers += [initialised(nn.Linear(fan_in, size)), nn.ELU()]
    return nn.Sequential(*layers[:-1])


def _chosen(wanted: list[str] | None, names: list[str]) -> list[str]:
    chosen = []
    for word in wanted or ():
        if not (found := [name for name in names if f"{name}.".startswith(f"{word}.")]):
            raise UsageError(
                f"algo.rnd.keys names {word!r}, which neither network sees. They see "
                f"{', '.join(names)}; model.critic_keys can add to those."
            )
        chosen += found
    return list(dict.fromkeys(chosen))
