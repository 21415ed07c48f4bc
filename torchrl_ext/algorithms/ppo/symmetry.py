"""A task's symmetry, as further frames and as a loss (Mittal et al., 2024; Yu et al., 2018)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.ppo.extension import Extension
from torchrl_ext.config.ppo import SymmetryConfig
from torchrl_ext.errors import UsageError, check_call
from torchrl_ext.functions import load_function


class Symmetry(Extension):
    """A mirrored frame keeps the advantage, the target and the probability of its original."""

    changes_loss = True
    loss_metrics = ("symmetry_loss",)

    def __init__(self, agent: Any, config: SymmetryConfig) -> None:
        self._agent, self._config = agent, config
        self._mirror = load_function(str(config.mirror))
        self._copies = 1 + self._count_images()

    def augmented(self, data: Data) -> Data:
        if not self._config.augment:
            return data
        images = self._images(data, data["sample"])
        return {k: torch.cat([v, *(image.get(k, v) for image in images)]) for k, v in data.items()}

    def adjust(self, terms: dict[str, Tensor], frames: Data, outputs: Tensor) -> None:
        """For continuous actions, the mean in the mirror is drawn to the mirror of the mean.

        A discrete action's options cannot be mirrored, but the one that was taken can. So there it
        is the probability of that in the mirror which is drawn to its probability here.
        """
        head, real = self._agent.head, len(outputs) // (self._copies if self._config.augment else 1)
        own, frames = outputs[:real].detach(), {key: value[:real] for key, value in frames.items()}
        images = self._images(frames, frames["sample"] if head.counts else head.mode(own))
        mirrored = {key: torch.cat([image[key] for image in images]) for key in images[0]}
        there = outputs[real:] if self._config.augment else self._act(mirrored)
        if head.counts:
            here = head.log_prob(own, frames["sample"]).detach().repeat(len(images))
            loss = (head.log_prob(there, mirrored["sample"]) - here).square().mean()
        else:
            loss = head.distance(there, mirrored["sample"])
        terms["symmetry_loss"] = loss.detach()
        if self._config.loss_coef:
            terms["loss"] = terms["loss"] + self._config.loss_coef * loss

    def _act(self, frames: Data) -> Tensor:
        agent = self._agent
        raw = {name: frames["observation", name] for name in agent.acting_names}
        inputs = agent.preprocess(raw)
        with agent.autocast():
            return agent.masked(agent.actor(inputs, None)[0], raw)

    def _call(self, frames: Data, samples: Tensor) -> list[Any]:
        """It gets copies, so it may write into them."""
        raw = {name: frames["observation", name].clone() for name in self._agent.observations.names}
        result = self._mirror(raw, samples.clone())
        return result if isinstance(result, list) else [result]

    def _images(self, frames: Data, samples: Tensor) -> list[Data]:
        names = self._agent.observations.names
        return [
            {"sample": actions, **{("observation", name): seen[name] for name in names}}
            for seen, actions in self._call(frames, samples)
        ]

    def _count_images(self) -> int:
        """Try the function on three frames of zeros, and name what is wrong with its result."""
        agent, label = self._agent, f"algo.symmetry.mirror {self._config.mirror}"
        device, raw = next(agent.parameters()).device, agent.observations.raw
        frames = {("observation", name): torch.stack([raw[name]] * 3).to(device) for name in raw}
        samples = agent.head.mode(torch.zeros(3, agent.head.inputs, device=device))
        check_call(label, self._mirror, raw, samples)
        results = self._call(frames, samples)
        for each in results or [None]:
            if not (isinstance(each, tuple) and len(each) == 2 and isinstance(each[0], dict)):
                raise UsageError(f"{label} has to return (observations by name, actions).")
            pairs = {name: (each[0].get(name), frames["observation", name]) for name in raw}
            for name, (given, wanted) in {**pairs, "the actions": (each[1], samples)}.items():
                if _form(given) != _form(wanted):
                    raise UsageError(
                        f"{label} gives {_form(given)} for {name}, not {_form(wanted)}."
                    )
        return len(results)


def _form(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else repr(value)
