"""Curiosity by random network distillation (Burda et al., 2019)."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.algorithms.adam import FlatAdam
from torchrl_ext.algorithms.base import RunContext
from torchrl_ext.algorithms.batch_graph import BatchGraph
from torchrl_ext.algorithms.memory import (
    BYTES_PER_WEIGHT,
    SMALLER_BATCH,
    Need,
    count_weights,
)
from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.extension import Extension
from torchrl_ext.config.ppo import RNDConfig
from torchrl_ext.distributed.collectives import adopt_rank_zero
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError
from torchrl_ext.modules.layers import initialised
from torchrl_ext.modules.normalizer import Normalizer
from torchrl_ext.modules.observations import Observations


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
        self, observations: Observations, config: RNDConfig, ranks: Ranks, run: RunContext
    ) -> None:
        self._observations, self._config, self._ranks = observations, config, ranks
        self._names, self._frames_seen = _chosen(config, observations), 0
        self.networks = _networks(observations, config).to(ranks.device.torch)
        self.networks["target"].requires_grad_(False)
        self.optimizer = FlatAdam(self.networks["predictor"].parameters(), config.lr, None)
        for tensor in self.networks.parameters():
            ranks.broadcast_(tensor.data)
        state = {"networks": self.networks, "optimizer": self.optimizer}
        written = self.optimizer.written()
        self._graph = BatchGraph(self._learn, state, written, ranks, run.fuse, run.total_updates)

    @staticmethod
    def memory_need(observations: Observations, config: RNDConfig, frames: int) -> Need:
        predictor = _networks(observations, config)["predictor"]
        widest = max(max(weight.shape) for weight in predictor.parameters())
        size = BYTES_PER_WEIGHT * count_weights([predictor]) + 4 * frames * widest
        return Need("Curiosity takes", size, f"lower algo.rnd.hidden, or {SMALLER_BATCH}")

    def rewarded(self, batch: TensorDictBase, progress: float) -> TensorDictBase:
        after = self._observations.read_next(batch, self._names)
        features = _features(self._observations, {k: v.flatten(0, 1) for k, v in after.items()})
        inputs: Any = self.networks["inputs"]
        inputs.update(features, self._ranks)
        results = self._graph({"features": features})
        adopt_rank_zero(self._ranks, [x for x in self.optimizer.written() if x.is_floating_point()])
        self._error = results[-1]
        self._weight = weight_at(self._config, self._frames_seen, progress)
        self._frames_seen += batch.numel() * self._ranks.world_size
        reward = batch.get(("next", "reward"))
        bonus = self._weight * results[:-1].view_as(reward)
        return batch.copy().set(("next", "reward"), reward + bonus)

    def metrics(self) -> dict[str, float]:
        return {"rnd_error": float(self._error), "rnd_weight": self._weight}

    def state_dict(self) -> dict[str, Any]:
        state = {"networks": self.networks.state_dict(), "optimizer": self.optimizer.state_dict()}
        return {**state, "frames": self._frames_seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.networks.load_state_dict(state["networks"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._frames_seen = state["frames"]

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


def _features(observations: Observations, raw: dict[str, Tensor]) -> Tensor:
    """Raw values side by side, but one-hot where they are discrete."""
    columns = []
    for name, value in raw.items():
        if observations.inputs.encodings[name].options:
            value = observations.part(name)(value)
        columns.append(value.unsqueeze(-1).flatten(1).float())
    return torch.cat(columns, 1)


def _networks(observations: Observations, config: RNDConfig) -> nn.ModuleDict:
    zeros = {name: observations.raw[name][None] for name in _chosen(config, observations)}
    width = _features(observations, zeros).shape[1]
    widths = [width, *config.hidden, config.outputs]
    networks = {role: _network(widths) for role in ("target", "predictor")}
    return nn.ModuleDict(networks | {"inputs": Normalizer((width,), bounded=True)})


def _network(widths: list[int]) -> nn.Module:
    layers: list[nn.Module] = []
    for fan_in, size in pairwise(widths):
        layers += [initialised(nn.Linear(fan_in, size)), nn.ELU()]
    return nn.Sequential(*layers[:-1])


def _chosen(config: RNDConfig, observations: Observations) -> list[str]:
    chosen, names = [], observations.names
    for word in config.keys or ():
        found = [name for name in names if f"{name}.".startswith(f"{word}.")]
        if not found:
            raise UsageError(
                f"algo.rnd.keys names {word!r}, which neither network sees. They see "
                f"{', '.join(names)}; model.critic_keys can add to those."
            )
        chosen += found
    return list(dict.fromkeys(chosen)) or observations.inputs.critic
