"""From an env's observations to what networks take."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor, nn
from torchrl.data import Bounded, Categorical, MultiCategorical, NonTensor
from torchrl.envs import EnvBase

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError, nearest
from torchrl_ext.modules.images import Image, image_for
from torchrl_ext.modules.layers import cnn, cnn_plan
from torchrl_ext.modules.normalizer import Normalizer

# What TorchRL's transforms add for the record. A policy sees them only if asked to.
BOOKKEEPING = {"step_count", "episode_reward", "is_init", "traj_count"}


class Observed(NamedTuple):
    """One entry of the observations.

    Attributes:
        key: In a TensorDict.
        spec: Of all envs.
        entry: The adapter's description, if the simulator itself gives it.
    """

    key: Any
    spec: Any
    entry: Any

    @property
    def peak(self) -> float:
        """The largest size of a value."""
        if self.entry is not None and self.entry.shape == self.spec.shape[1:]:
            return self.entry.peak
        if isinstance(self.spec, Bounded):
            return max(abs(float(self.spec.low.min())), abs(float(self.spec.high.max())))
        return 1 if self.spec.dtype is torch.bool else math.inf

    @property
    def options(self) -> int:
        """How many values a discrete entry can have, or else 0."""
        if isinstance(self.spec, MultiCategorical):
            return int(self.spec.nvec.max())
        discrete = isinstance(self.spec, Categorical) and self.spec.dtype is not torch.bool
        return self.spec.n if discrete else 0


def observed_by(env: EnvBase) -> dict[str, Observed]:
    """By dotted name: the simulator's own, or "observation" if it gives only one entry."""
    entries = {entry.key: entry for entry in getattr(env, "observation_entries", ())}
    found: dict[str, Observed] = {}
    for key, spec in env.observation_spec.items(True, True):
        entry = entries.get(parts := (key,) if isinstance(key, str) else key)
        name = entry.name if entry is not None and len(entries) > 1 else ".".join(parts)
        if name in found and entry is not None:
            raise UsageError(f"Two observations have the dotted name {name!r}. Rename one of them.")
        if not isinstance(spec, NonTensor):
            found.setdefault(name, Observed(key, spec, entry))
    return found


def choose_inputs(observed: dict[str, Observed], config: ModelConfig) -> list[list[str]]:
    """The names that the actor sees, and those that the critic does."""
    usual = [
        name
        for name, each in observed.items()
        if (each.entry is not None and config.version > 1)
        or not (name.rpartition(".")[2] in BOOKKEEPING or name.startswith(("info.", "has_info.")))
    ]
    public = [name for name in usual if name.partition(".")[0] != "critic"] or usual
    if not usual and not (config.actor_keys and config.critic_keys):
        raise UsageError("The env has no observation that is a tensor.")
    return [
        _select(config.actor_keys, observed, "model.actor_keys") or public,
        _select(config.critic_keys, observed, "model.critic_keys") or usual,
    ]


class OneHot(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, index: Tensor) -> Tensor:
        return (index.unsqueeze(-1) == torch.arange(self.count, device=index.device)).float()


class Observations(nn.Module):
    """Preprocesses each observation that the actor or the critic sees. Nested keys are dotted.

    Args:
        env: Has the specs.
        config: Chooses among them.
        discrete: Whether the action has choices that a mask could rule out.

    Attributes:
        raw: One zero observation for each name, without a batch dimension.
        shapes: Those of the preprocessed observations.
        images: The names of those that are still images, and need a CNN in each network.
        mask_names: The names that make up the action mask, if there is one.
    """

    def __init__(self, env: EnvBase, config: ModelConfig, discrete: bool = False) -> None:
        super().__init__()
        observed = observed_by(env)
        self.actor_names, self.critic_names = choose_inputs(observed, config)
        self.mask_names = _mask_names(observed, config.action_mask) if discrete else []
        self.names = list(dict.fromkeys([*self.actor_names, *self.critic_names, *self.mask_names]))
        self.keys = {name: observed[name].key for name in self.names}
        self.raw = {
            name: torch.zeros(observed[name].spec.shape[1:], dtype=observed[name].spec.dtype)
            for name in self.names
        }
        self.parts = nn.ModuleList(_preprocessor(n, observed[n], config) for n in self.names)
        if isinstance(config.image_layout, dict):
            _select(list(config.image_layout), observed, "model.image_layout")
        preprocessed = self({name: value.unsqueeze(0) for name, value in self.raw.items()})
        self.shapes = {name: tuple(value.shape[1:]) for name, value in preprocessed.items()}
        self.images = {
            n for n, part in zip(self.names, self.parts, strict=True) if isinstance(part, Image)
        }
        self._normalizers = {
            name: module
            for name, part in zip(self.names, self.parts, strict=True)
            for module in part.modules()
            if isinstance(module, Normalizer)
        }

    def read(self, data: TensorDictBase, names: list[str] | None = None) -> dict[str, Tensor]:
        return {name: data.get(self.keys[name]) for name in names or self.names}

    def forward(self, raw: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: self.parts[self.names.index(name)](raw[name]).float() for name in raw}

    def allowed(self, raw: Mapping[str, Tensor]) -> Tensor:
        """The action mask of a batch, flat."""
        parts = [raw[name].unsqueeze(-1).flatten(1) != 0 for name in self.mask_names]
        return torch.cat(parts, 1) if parts[1:] else parts[0]

    def normalizers(self) -> dict[str, Normalizer]:
        return self._normalizers

    def update(self, raw: Mapping[str, Tensor], ranks: Ranks) -> None:
        for name, normalizer in self._normalizers.items():
            normalizer.update(raw[name], ranks)

    def describe(self, name: str, with_cnn: bool) -> str:
        """Its name, its shape, and how it is encoded."""
        part = self.parts[self.names.index(name)]
        if isinstance(image := part[0] if isinstance(part, nn.Sequential) else part, Image):
            scaled = f"over {image.peak:g}" if image.normalizer is None else "normalised"
            network = " into a shared CNN" if image is not part else " into a CNN" * with_cnn
            how = f"{image.layout} image, {scaled},{network}".rstrip(",")
        elif isinstance(part, OneHot):
            how = f"one-hot of {part.count}"
        else:
            how = "normalised" if isinstance(part, Normalizer) else "as it is"
        return f"{name} {list(self.raw[name].shape)} {how}"


def encoded_size(name: str, observed: Observed, config: ModelConfig) -> tuple[int, int]:
    """How many numbers it becomes, and how many weights its CNN has. Nothing is allocated."""
    shape = tuple(observed.spec.shape[1:])
    with warnings.catch_warnings(action="ignore"):
        image = _image(name, observed, config)
    if image is None or (config.factory and not config.shared_cnn):
        return math.prod(shape) * (observed.options or 1), 0
    _, features, outputs = cnn_plan(image.planes(shape))
    return outputs, features * outputs


def _image(name: str, observed: Observed, config: ModelConfig) -> Image | None:
    if observed.options and observed.spec.dtype is not torch.uint8:
        return None
    if isinstance(layouts := config.image_layout, dict) and name not in layouts:
        name = getattr(observed.entry, "name", "") or name
    return image_for(name, observed.spec, observed.peak, config)


def _preprocessor(name: str, observed: Observed, config: ModelConfig) -> nn.Module:
    shape = tuple(observed.spec.shape[1:])
    if (image := _image(name, observed, config)) is not None:
        return nn.Sequential(image, cnn(image.planes(shape))) if config.shared_cnn else image
    if observed.options:
        return OneHot(observed.options)
    if not config.normalize_observations:
        return nn.Identity()
    return Normalizer(shape, bounded=config.version > 1)


def _mask_names(observed: dict[str, Observed], word: str | None) -> list[str]:
    """The default name is looked for in any group, and need not be there."""
    if word != ModelConfig().action_mask:
        return _select([] if word is None else [word], observed, "model.action_mask")
    found = [
        name
        for name, each in observed.items()
        if word in (name if each.entry is None else each.entry.name).split(".")
        and (each.entry is not None or not name.startswith(("info.", "has_info.")))
    ]
    groups = {name.partition(str(word))[0] for name in found}
    if len(groups) > 1:
        raise UsageError(f"The env has several masks: {found}. Name one with model.action_mask.")
    return found


def _select(wanted: list[str] | None, observed: dict[str, Observed], setting: str) -> list[str]:
    """The names that are wanted, or that lie in a wanted group."""
    chosen = []
    for word in wanted or ():
        found = [
            name
            for name, each in observed.items()
            if any(
                f"{n}.".startswith(f"{word}.") for n in (name, getattr(each.entry, "name", name))
            )
        ]
        if not found:
            raise UsageError(
                f"{setting} names {word!r}, which the env does not observe."
                f"{nearest(word, observed)} It has {', '.join(observed)}."
            )
        chosen += found
    return list(dict.fromkeys(chosen))
