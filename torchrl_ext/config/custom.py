"""The `algo` keys of an algorithm of the user's."""

from __future__ import annotations

import copy
import dataclasses
from contextlib import suppress
from functools import partial
from typing import Any, get_type_hints

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.run import ALGORITHM_CONFIGS
from torchrl_ext.config.schema import assign, key, untyped
from torchrl_ext.errors import UsageError
from torchrl_ext.functions import load_function

EXTENSIBLE = ("ppo", "sac", "crossq", "td3", "dqn")
# Keys that only say what the class is, so that a policy can be loaded without asking it.
OF_THE_CLASS = {
    "extends": "The built-in algorithm that the class adds to",
    "own_actor": "Whether the class brings its own Actor",
}


@dataclasses.dataclass(kw_only=True)
class CustomConfig:
    """What the trainer asks of any `algo` section. A subclass adds the user's keys."""

    name: str = key("", "The algorithm")

    def updates_per_batch(self, batch_frames: int) -> float:
        return 1

    def minibatch_frames(self, batch_frames: int) -> float:
        return 1  # Unknown, so the least that it can be.

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        if hasattr(self, "own_actor") and (model.recurrent or model.factory or model.shared_cnn):
            raise UsageError(
                f"The Actor of {self.name} builds its own network. Leave out model.recurrent, "
                "model.factory and model.shared_cnn."
            )


def custom_config(name: str) -> Any:
    """The section for "py:FILE:CLASS", with a key for each attribute of the class's `Config`."""
    kind = load_function(name[len("py:") :])
    declared = getattr(kind, "Config", None)
    if not isinstance(declared, type):
        raise UsageError(
            f"{name} is no algorithm. It has to be a subclass of torchrl_ext.Algorithm."
        )
    kinds = get_type_hints(declared)
    try:
        defaults = {field: getattr(declared(), field) for field in kinds}
    except (AttributeError, TypeError):
        raise UsageError(f"Every key in the Config of {name} needs a default.") from None
    bare = {n for n, v in vars(declared).items() if n[0] != "_" and not callable(v)} - {*kinds}
    if bare:
        raise UsageError(f"In the Config of {name}, {min(bare)} needs a type, as in lr: float.")
    for field, value in defaults.items():
        untyped(f"In the Config of {name}, {field}", value)
    facts = _facts_of(kind, name)
    base = _base_section(name, facts)
    methods = {each for each in dir(base) if callable(getattr(base, each))}
    if taken := {*kinds} & {"name", *OF_THE_CLASS, *methods}:
        raise UsageError(f"In the Config of {name}, the key {min(taken)!r} is taken. Rename it.")
    return section_with(name, defaults | facts, kinds)


def section_with(name: str, defaults: dict[str, Any], kinds: dict[str, Any]) -> Any:
    """A section of these keys. Its class refers to no code of the user's, so it goes anywhere.

    A key that the extended algorithm has too keeps its type and its bounds.
    """
    base = _base_section(name, defaults)
    inherited = {each.name: each.metadata for each in dataclasses.fields(base)}
    kinds, fields = kinds | get_type_hints(base), []
    for field, value in defaults.items():
        metadata: Any = inherited.get(field, {})
        if field in OF_THE_CLASS:
            metadata = {"meaning": OF_THE_CLASS[field], "fixed": True}
        made = partial(copy.deepcopy, value)
        declared = dataclasses.field(default_factory=made, metadata=metadata)
        fields.append((field, kinds.get(field, Any), declared))
    return dataclasses.make_dataclass("Keys", fields, bases=(base,), kw_only=True)(name=name)


def take_saved(section: Any, values: dict[str, Any]) -> None:
    """Give a section these values in the types that it declares, as a file has no tuples."""
    for name in values.keys() & vars(section).keys():
        setattr(section, name, copy.deepcopy(values[name]))
        with suppress(UsageError):  # A default need not be of its key's type.
            assign(section, name, values[name])


def built_in_keys(name: str, values: dict[str, Any]) -> set[str]:
    """Those of a saved section that belong to the algorithm which it extends."""
    return {each.name for each in dataclasses.fields(_base_section(name, values))}


def _facts_of(kind: Any, name: str) -> dict[str, Any]:
    facts: dict[str, Any] = {}
    if getattr(kind, "extends", None) is not None:
        facts["extends"] = kind.extends
    if getattr(getattr(kind, "Actor", None), "is_actor_of_an_algorithm", False):
        facts["own_actor"] = True
    if len(facts) > 1:
        raise UsageError(
            f"{name} extends {kind.extends}, which has its own way of acting. Leave out its Actor; "
            "model.factory gives it other networks."
        )
    return facts


def _base_section(name: str, values: dict[str, Any]) -> Any:
    if "extends" not in values:
        return CustomConfig
    if values["extends"] not in EXTENSIBLE:
        raise UsageError(
            f"{name} extends {values['extends']!r}. That has to be one of {', '.join(EXTENSIBLE)}."
        )
    return ALGORITHM_CONFIGS[values["extends"]]
