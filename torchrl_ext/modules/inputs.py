"""Which observations the networks see, and how each is encoded."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import torch
from torchrl.data import Bounded, Categorical, MultiCategorical, NonTensor
from torchrl.envs import EnvBase, TransformedEnv

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.errors import UsageError, nearest
from torchrl_ext.modules.images import guess_layout, uint8_layout

# The names in envs/extras.py, which this package may not import.
ACTION_MASKS = "action_masks()"
EXTRAS = (ACTION_MASKS, "torchrl_ext_reward", "torchrl_ext_done")
# What TorchRL's transforms and the trainer add for the record. A policy sees them only if asked to.
BOOKKEEPING = {"step_count", "episode_reward", "is_init", "traj_count", *EXTRAS}
INFO = ("info.", "has_info.")
MOST_PEAK = 2**16  # An image whose bounds are wider is taken to have none.


class Observed(NamedTuple):
    """One entry of the observations.

    Attributes:
        key: Where it lies in a TensorDict.
        spec: Its spec, for all envs.
        entry: The adapter's description, if the simulator itself gives it.
    """

    key: Any
    spec: Any
    entry: Any

    @property
    def peak(self) -> float:
        """The largest absolute value."""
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
        return int(self.spec.n) if discrete else 0


class Encoding(NamedTuple):
    """How one observation reaches a network.

    Attributes:
        layout: For an image, a letter for each dimension.
        divisor: What an image's values are divided by.
        options: For a one-hot encoding, its width.
        normalized: Whether it is scaled by its running mean and standard deviation.
    """

    layout: str | None = None
    divisor: float = 1
    options: int = 0
    normalized: bool = False

    def describe(self) -> str:
        if self.options:
            return f"one-hot of {self.options}"
        if self.layout is None:
            return "normalised" if self.normalized else "as it is"
        scaling = "normalised" if self.normalized else f"over {self.divisor:g}"
        return f"{self.layout} image, {scaling}"


class Inputs(NamedTuple):
    """The names of the observations in each role, in their order, and the encoding of each."""

    actor: list[str]
    critic: list[str]
    mask: list[str]
    encodings: dict[str, Encoding]

    def state_dict(self) -> dict[str, Any]:
        encodings = {name: each._asdict() for name, each in self.encodings.items()}
        return self._asdict() | {"encodings": encodings}

    @classmethod
    def from_state_dict(cls, state: dict[str, Any]) -> Inputs:
        encodings = {name: Encoding(**each) for name, each in state["encodings"].items()}
        return cls(state["actor"], state["critic"], state["mask"], encodings)


def observed_by(env: EnvBase) -> dict[str, Observed]:
    """By dotted name: the simulator's own, or "observation" if it gives only one entry."""
    base = env
    while isinstance(base, TransformedEnv):
        base = base.base_env
    # Not by `getattr`, which a ParallelEnv passes on to its workers, who die of it.
    entries = {entry.key: entry for entry in vars(base).get("observation_entries", ())}
    found: dict[str, Observed] = {}
    for key, spec in env.observation_spec.items(True, True):
        parts = (key,) if isinstance(key, str) else key
        entry = entries.get(parts)
        name = entry.name if entry is not None and len(entries) > 1 else ".".join(parts)
        if name in found and entry is not None:
            raise UsageError(f"Two observations have the dotted name {name!r}. Rename one of them.")
        if not isinstance(spec, NonTensor):
            found.setdefault(name, Observed(key, spec, entry))
    return found


def is_bookkeeping(name: str) -> bool:
    return name.rpartition(".")[2] in BOOKKEEPING or name.startswith(INFO)


def _choose_names(
    observed: dict[str, Observed], config: ModelConfig
) -> tuple[list[str], list[str]]:
    """The names that the actor sees, and those that the critic does."""
    usual = [n for n, each in observed.items() if each.entry is not None or not is_bookkeeping(n)]
    public = [name for name in usual if name.partition(".")[0] != "critic"] or usual
    if not usual and not (config.actor_keys and config.critic_keys):
        raise UsageError("The env has no observation that is a tensor.")
    return (
        _select(config.actor_keys, observed, "model.actor_keys") or public,
        _select(config.critic_keys, observed, "model.critic_keys") or usual,
    )


def choose_inputs(
    observed: dict[str, Observed], config: ModelConfig, discrete: bool, guess: bool = True
) -> Inputs:
    """The inputs that the `model` keys choose.

    Args:
        observed: What the env gives.
        config: The keys.
        discrete: Whether there are discrete actions, which a mask could rule out.
        guess: Whether to find images by their shapes. If not, and for the user's own networks,
            only uint8 arrays of two or three dimensions are images, unless a layout is stated.
    """
    actor, critic = _choose_names(observed, config)
    mask = _mask_names(observed, config.action_mask) if discrete else []
    guess = guess and (config.factory is None or config.shared_cnn)
    names = dict.fromkeys([*actor, *critic, *mask])
    encodings = {name: _encoding(name, observed[name], config, guess) for name in names}
    if isinstance(config.image_layout, dict):
        _select(list(config.image_layout), observed, "model.image_layout")
    return Inputs(actor, critic, mask, encodings)


def with_action_masks(inputs: Inputs, env: EnvBase, config: ModelConfig) -> Inputs:
    """For a new run from weights that were learnt unmasked. The env's method needs no weights."""
    if inputs.mask or ACTION_MASKS not in env.observation_spec:
        return inputs
    if _mask_names(observed_by(env), config.action_mask) != [ACTION_MASKS]:
        return inputs
    encodings = inputs.encodings | {ACTION_MASKS: Encoding()}
    return inputs._replace(mask=[ACTION_MASKS], encodings=encodings)


def _encoding(name: str, observed: Observed, config: ModelConfig, guess: bool) -> Encoding:
    if name == ACTION_MASKS:
        return Encoding()
    shape, dtype = tuple(observed.spec.shape[1:]), observed.spec.dtype
    normalized = config.normalize_observations
    flat = Encoding(options=observed.options, normalized=normalized and not observed.options)
    if observed.options and dtype is not torch.uint8:
        return flat
    layout = _stated_layout(name, observed, config)
    if layout is None and not guess:
        is_image = dtype is torch.uint8 and len(shape) in (2, 3)
        return Encoding(uint8_layout(shape), 255) if is_image else flat
    layout = layout or guess_layout(name, shape, dtype)
    if layout == "flat":
        return flat
    if dtype is torch.uint8:
        return Encoding(layout, min(observed.peak, 255) or 255)
    if 0 < observed.peak < MOST_PEAK:
        return Encoding(layout, observed.peak)
    return Encoding(layout, normalized=normalized)


def _stated_layout(name: str, observed: Observed, config: ModelConfig) -> str | None:
    """One layout for all observations holds for those with as many dimensions."""
    stated, shape = config.image_layout, tuple(observed.spec.shape[1:])
    if not isinstance(stated, dict):
        return stated if stated in (None, "flat") or len(stated) == len(shape) else None
    layout = stated.get(name) or stated.get(getattr(observed.entry, "name", name))
    if layout not in (None, "flat") and len(layout) != len(shape):
        raise UsageError(
            f"model.image_layout gives {layout} for {name!r}, which has the shape {shape}. "
            "A layout has one letter for each dimension."
        )
    return layout


def _mask_names(observed: dict[str, Observed], word: str | None) -> list[str]:
    """The default name is looked for in any group. Without it, the env's method serves, if any."""
    if word != ModelConfig().action_mask:
        return _select([] if word is None else [word], observed, "model.action_mask")
    found = [
        name
        for name, each in observed.items()
        if word in (name if each.entry is None else each.entry.name).split(".")
        and (each.entry is not None or not name.startswith(INFO))
    ]
    groups = {name.partition(str(word))[0] for name in found}
    if len(groups) > 1:
        raise UsageError(f"The env has several masks: {found}. Name one with model.action_mask.")
    return [ACTION_MASKS] if not found and ACTION_MASKS in observed else found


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
