"""Tells Gymnasium's own envs from those that run code of the user's."""

from __future__ import annotations

from types import FunctionType
from typing import Any

from torchrl_ext.fusion import is_library

_PLAIN_WRAPPERS = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")  # As `make` adds them.
_PLAIN_ENVS = ("gymnasium.envs.mujoco.", "gymnasium.envs.classic_control.")


def is_gymnasiums_own(simulator: Any) -> bool:
    """Whether a step runs only Gymnasium's code, which knows nothing of torch or of the user."""
    kinds: set[type] = set()
    pending = [simulator]
    for each in pending:  # It grows.
        kind = type(each)
        kinds.add(kind)
        if kind.__module__ == "gymnasium.wrappers.common" and kind.__name__ in _PLAIN_WRAPPERS:
            pending.append(each.env)
        elif kind.__module__ == "gymnasium.vector.sync_vector_env":
            pending += each.envs
        elif not kind.__module__.startswith(_PLAIN_ENVS):
            return False
        if any(map(callable, vars(each).values())):
            return False
    classes = {cls for kind in kinds for cls in kind.__mro__}
    members = (member for cls in classes for member in vars(cls).values())
    functions = (each for each in members if type(each) is FunctionType)
    modules = {each.__globals__.get("__name__", "") for each in functions}
    return all(module.startswith("gymnasium.") or is_library(module) for module in modules)
