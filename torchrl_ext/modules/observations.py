"""From an env's observations to what networks take."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn

from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.modules.images import Image
from torchrl_ext.modules.inputs import Encoding, Inputs, Observed
from torchrl_ext.modules.layers import cnn
from torchrl_ext.modules.normalizer import Normalizer


def final_or_last(final: Tensor, last: Tensor) -> Tensor:
    """The observation after a step. An env that has no final one gives NaN: then the one before."""
    return torch.where(final.isnan(), last, final)


class OneHot(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, index: Tensor) -> Tensor:
        return (index.unsqueeze(-1) == torch.arange(self.count, device=index.device)).float()


class Observations(nn.Module):
    """Preprocesses each observation that the actor or the critic sees. Nested keys are dotted.

    Args:
        observed: What the env gives.
        inputs: Which of that is used, and how.
        shared_cnn: Whether preprocessing includes the CNN of each image.

    Attributes:
        parts: The preprocessing of each of `names`.
        raw: One zero observation for each name, without a batch dimension.
        shapes: The shapes of the preprocessed observations.
        images: The names of those that are still images, and need a CNN in each network.
        normalizers: By name, for those that have one.
    """

    def __init__(self, observed: dict[str, Observed], inputs: Inputs, shared_cnn: bool) -> None:
        super().__init__()
        self.inputs, self.names = inputs, list(inputs.encodings)
        self.keys = {name: observed[name].key for name in self.names}
        specs = {name: observed[name].spec for name in self.names}
        self.raw = {name: torch.zeros(s.shape[1:], dtype=s.dtype) for name, s in specs.items()}
        parts = {
            name: _preprocessor(encoding, self.raw[name].shape, shared_cnn)
            for name, encoding in inputs.encodings.items()
        }
        self.parts = nn.ModuleList(parts.values())
        preprocessed = self({name: value.unsqueeze(0) for name, value in self.raw.items()})
        self.shapes = {name: tuple(value.shape[1:]) for name, value in preprocessed.items()}
        self.images = {name for name, part in parts.items() if isinstance(part, Image)}
        self.normalizers = {
            name: module
            for name, part in parts.items()
            for module in part.modules()
            if isinstance(module, Normalizer)
        }

    def part(self, name: str) -> nn.Module:
        return self.parts[self.names.index(name)]

    def read(self, data: TensorDictBase, names: list[str] | None = None) -> dict[str, Tensor]:
        return {name: data.get(self.keys[name]) for name in names or self.names}

    def read_next(self, batch: TensorDictBase, names: list[str] | None = None) -> dict[str, Tensor]:
        """The observations after each step of a batch."""
        now, after = self.read(batch, names), self.read(batch.get("next"), names)
        return {name: final_or_last(after[name], last) for name, last in now.items()}

    def forward(self, raw: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.part(name)(raw[name]).float() for name in raw}

    def allowed(self, raw: Mapping[str, Tensor]) -> Tensor:
        """The action mask of a batch, flat."""
        parts = [raw[name].unsqueeze(-1).flatten(1) != 0 for name in self.inputs.mask]
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    def update(self, raw: Mapping[str, Tensor], ranks: Ranks) -> None:
        for name, normalizer in self.normalizers.items():
            normalizer.update(raw[name], ranks)

    def describe(self, name: str, with_cnn: bool) -> str:
        """Its name, its shape, and how it is encoded."""
        encoding = self.inputs.encodings[name]
        how = encoding.describe()
        if encoding.layout is not None and name not in self.images:
            how += ", into a shared CNN"
        elif encoding.layout is not None and with_cnn:
            how += ", into a CNN"
        return f"{name} {list(self.raw[name].shape)} {how}"


def _preprocessor(encoding: Encoding, shape: tuple[int, ...], shared_cnn: bool) -> nn.Module:
    normalizer = Normalizer(shape, bounded=True) if encoding.normalized else None
    if encoding.layout is not None:
        image = Image(encoding.layout, encoding.divisor, normalizer)
        return nn.Sequential(image, cnn(image.planes(shape))) if shared_cnn else image
    return OneHot(encoding.options) if encoding.options else normalizer or nn.Identity()
