"""The `algo` keys of an algorithm of the user's."""

from __future__ import annotations

import copy
import dataclasses
from functools import partial
from typing import Any, get_type_hints

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.schema import key
from torchrl_ext.errors import UsageError
from torchrl_ext.functions import load_function


@dataclasses.dataclass(kw_only=True)
class CustomConfig:
    """What the trainer asks of any `algo` section. A subclass adds the user's keys."""

    name: str = key("", "The algorithm")

    def updates_per_batch(self, batch_frames: int) -> float:
        return 1

    def minibatch_frames(self, batch_frames: int) -> float:
        return 1  # Unknown, so the least that it can be.

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        if model.recurrent:
            raise UsageError(f"{self.name} sees single frames, so model.recurrent needs ppo.")


def custom_config(name: str) -> CustomConfig:
    """The section for "py:FILE:CLASS", with a key for each attribute of the class's `Config`."""
    declared = getattr(load_function(name[len("py:") :]), "Config", None)
    if not isinstance(declared, type):
        raise UsageError(
            f"{name} is no algorithm. It has to be a subclass of torchrl_ext.Algorithm."
        )
    kinds = get_type_hints(declared)
    try:
        defaults = {field: getattr(declared(), field) for field in kinds}
    except (AttributeError, TypeError):
        raise UsageError(f"Every key in the Config of {name} needs a default.") from None
    untyped = {n for n, v in vars(declared).items() if n[0] != "_" and not callable(v)} - {*kinds}
    if untyped:
        raise UsageError(f"In the Config of {name}, {min(untyped)} needs a type, as in lr: float.")
    if taken := {*kinds} & {*vars(CustomConfig(name=name)), *dir(CustomConfig)}:
        raise UsageError(f"In the Config of {name}, the key {min(taken)!r} is taken. Rename it.")
    return section_with(name, defaults, kinds)


def section_with(name: str, defaults: dict[str, Any], kinds: dict[str, Any]) -> CustomConfig:
    """A section of these keys. Its class refers to no code of the user's, so it goes anywhere."""
    fields = [
        (field, kind, dataclasses.field(default_factory=partial(copy.deepcopy, defaults[field])))
        for field, kind in kinds.items()
    ]
    section = dataclasses.make_dataclass("Keys", fields, bases=(CustomConfig,), kw_only=True)
    return section(name=name)
