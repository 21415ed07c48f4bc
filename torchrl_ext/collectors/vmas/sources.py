"""The parts of VMAS that tracing relies on, and whether an env has those of version 1.5.2."""

from __future__ import annotations

import functools
import hashlib
import inspect
from types import CodeType
from typing import Any

# Each method of the world with a digest of its source.
WORLD = {
    "collides": "8fffb0b5c457a434",
    "update_env_forces": "43ab76dfeb3a53ff",
    "get_distance": "4cf541fff195d05c",
    "_apply_vectorized_enviornment_force": "d69325c7e02b07ff",
    "_vectorized_joint_constraints": "5cccef14097774ee",
    "_get_constraint_forces": "66f4f4fbf405fa03",
    "_sphere_sphere_vectorized_collision": "130e39cd54e6bbb9",
    "_sphere_line_vectorized_collision": "ce7e9781a274f585",
    "_line_line_vectorized_collision": "53e31e7e438da948",
    "_box_sphere_vectorized_collision": "9e0061e0dd93de69",
    "_box_line_vectorized_collision": "f0581aeb2efb28db",
    "_box_box_vectorized_collision": "6d66497818b2e644",
}
LOCAL_SEED = "f843daee94921927"


SEEDED = ("step", "get_from_scenario", "reset_at")  # The methods that it has to be around.
WRAPPER_RESET = "7060d55973af7a6b"  # TorchRL 0.15's.


class Sources:
    """Those of one of VMAS's `Environment`s."""

    def __init__(self, simulator: Any) -> None:
        self._simulator, self._world = simulator, simulator.world
        self._found = self._find()

    def obstacle(self) -> str | None:
        for name, method in self._found.items():
            if name in WORLD:
                code = getattr(method, "__code__", None)
            else:
                code = _local_seed_around(method, self._simulator)
            if code is None or _digest(code) != WORLD.get(name, LOCAL_SEED):
                return f"VMAS's {name} is not that of version 1.5.2"
        return None

    def are_unchanged(self) -> bool:
        return self._simulator.world is self._world and self._find() == self._found

    def _find(self) -> dict[str, Any]:
        if "reset" in vars(self._simulator):
            return {"reset": None}
        found = {name: _method(self._world, name) for name in WORLD}
        return found | {name: _method(self._simulator, name) for name in SEEDED}


def is_known_reset(method: Any) -> bool:
    """Whether a wrapper's `_reset` calls `reset_at` for each env in turn, then only observes."""
    return inspect.isfunction(method) and _digest(method.__code__) == WRAPPER_RESET


def _method(owner: object, name: str) -> Any:
    return None if name in vars(owner) else getattr(type(owner), name, None)


def _local_seed_around(method: Any, simulator: Any) -> CodeType | None:
    """The context manager that a method is decorated with, if that swaps VMAS's states in."""
    if not inspect.isfunction(method) or not hasattr(method, "__wrapped__"):
        return None
    manager = inspect.getclosurevars(method).nonlocals.get("self")
    states = getattr(simulator, "vmas_random_state", None)
    if list(map(id, getattr(manager, "args", ()))) != [id(states)]:
        return None
    return getattr(getattr(manager, "func", None), "__code__", None)


@functools.cache
def _digest(code: CodeType) -> str | None:
    try:
        return hashlib.sha256(inspect.getsource(code).encode()).hexdigest()[:16]
    except OSError:
        return None
