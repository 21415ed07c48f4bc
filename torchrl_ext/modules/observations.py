"""From an env's observations to what networks take."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import Categorical, MultiCategorical, NonTensor
from torchrl.envs import EnvBase

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError, nearest
from torchrl_ext.modules.layers import cnn
from torchrl_ext.modules.normalizer import Normalizer

# What TorchRL's transforms add for the record. A policy sees them only if asked to.
BOOKKEEPING = {"step_count", "episode_reward", "is_init", "traj_count"}


class Image(nn.Module):
    """From 0..255 to 0..1, with the channels first."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.flat, self.channels_last = len(shape) == 2, len(shape) == 3 and shape[-1] < shape[0]

    def forward(self, pixels: Tensor) -> Tensor:
        pixels = pixels.unsqueeze(-3) if self.flat else pixels
        if self.channels_last:
            pixels = pixels.movedim(-1, -3)
        elif pixels.is_cpu:  # Its convolutions are faster if a pixel's channels are adjacent.
            pixels = pixels.movedim(-3, -1).contiguous().movedim(-1, -3)
        return pixels.float() / 255


class OneHot(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, index: Tensor) -> Tensor:
        return (index.unsqueeze(-1) == torch.arange(self.count, device=index.device)).float()


class Observations(nn.Module):
    """Preprocesses each observation that the actor or the critic sees. Nested keys are dotted.

    Attributes:
        raw: One zero observation for each name, without a batch dimension.
        shapes: Those of the preprocessed observations.
        images: The names of those that are still images, and need a CNN in each network.
    """

    def __init__(self, env: EnvBase, config: ModelConfig) -> None:
        super().__init__()
        specs = {
            key if isinstance(key, str) else ".".join(key): (key, spec)
            for key, spec in env.observation_spec.items(True, True)
            if not isinstance(spec, NonTensor)
        }
        usual = [
            name
            for name in specs
            if name.rpartition(".")[2] not in BOOKKEEPING
            and not name.startswith(("info.", "has_info."))
        ]
        public = [name for name in usual if name.partition(".")[0] != "critic"] or usual
        self.actor_names = _select(config.actor_keys or public, list(specs), "model.actor_keys")
        self.critic_names = _select(config.critic_keys or usual, list(specs), "model.critic_keys")
        self.names = list(dict.fromkeys([*self.actor_names, *self.critic_names]))
        self.keys = {name: specs[name][0] for name in self.names}
        self.raw = {
            name: torch.zeros(specs[name][1].shape[1:], dtype=specs[name][1].dtype)
            for name in self.names
        }
        self.parts = nn.ModuleList(_preprocessor(specs[name][1], config) for name in self.names)
        preprocessed = self({name: value.unsqueeze(0) for name, value in self.raw.items()})
        self.shapes = {name: tuple(value.shape[1:]) for name, value in preprocessed.items()}
        self.images = {
            n for n, part in zip(self.names, self.parts, strict=True) if isinstance(part, Image)
        }

    def read(self, data: TensorDictBase, names: list[str] | None = None) -> dict[str, Tensor]:
        return {name: data.get(self.keys[name]) for name in names or self.names}

    def forward(self, raw: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.parts[self.names.index(name)](raw[name]).float() for name in raw}

    def normalizers(self) -> dict[str, Normalizer]:
        parts = zip(self.names, self.parts, strict=True)
        return {name: part for name, part in parts if isinstance(part, Normalizer)}

    def update(self, raw: Mapping[str, Tensor], ranks: Ranks) -> None:
        for name, normalizer in self.normalizers().items():
            normalizer.update(raw[name], ranks)


def _preprocessor(spec: Any, config: ModelConfig) -> nn.Module:
    shape = tuple(spec.shape[1:])
    if spec.dtype is torch.uint8 and len(shape) in (2, 3):
        image = Image(shape)
        if not config.shared_cnn:
            return image
        return nn.Sequential(image, cnn(image(torch.zeros(shape)).shape))
    if isinstance(spec, MultiCategorical):
        return OneHot(int(spec.nvec.max()))
    if isinstance(spec, Categorical) and spec.dtype is not torch.bool:
        return OneHot(spec.n)
    return Normalizer(shape) if config.normalize_observations else nn.Identity()


def _select(wanted: list[str], names: list[str], setting: str) -> list[str]:
    """The names that are wanted, or that lie in a wanted group."""
    chosen = []
    for word in wanted:
        found = [name for name in names if f"{name}.".startswith(f"{word}.")]
        if not found:
            raise UsageError(
                f"{setting} names {word!r}, which the env does not observe.{nearest(word, names)} "
                f"It has {', '.join(names)}."
            )
        chosen += found
    if not chosen:
        raise UsageError("The env has no observation that is a tensor.")
    return list(dict.fromkeys(chosen))
