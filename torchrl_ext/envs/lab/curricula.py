"""How far the curricula of an Isaac Lab or mjlab env have come, for checkpoints and evaluation."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.envs.nested import Path, copied, dotted, numeric_leaves, put, same

COUNTER = "common_step_counter"
TERRAIN = ("terrain_levels", "terrain_types")
FAILURES = "bin_failed_count"  # By which mjlab's motion tracking chooses where episodes begin.
CONFIGURED = ("reward_manager", "termination_manager", "event_manager")


class Curricula:
    """Saves the step counter, the terrain levels, and the values that curricula have changed.

    Those are the attributes of curriculum terms, and the configs of commands, rewards, terminations
    and events. What is still as it began is left out, so that a resume may configure it anew.

    Args:
        env: The unwrapped env, before its first reset.
    """

    def __init__(self, env: Any) -> None:
        self._env = env
        self._initial = {name: copied(leaf) for name, (_, leaf) in _named(self._roots()).items()}
        self._held: dict[str, Any] | None = None
        self._frozen = False

    def save(self) -> dict[str, Any]:
        values = {}
        for name, (path, leaf) in _named(self._roots()).items():
            is_new = name not in self._initial or not same(self._initial[name], leaf)
            if is_new or path[0] == "terrain":
                values[name] = leaf
        counter = getattr(self._env, COUNTER, None)
        return {"num_envs": self._env.num_envs, COUNTER: counter, "values": values}

    def load(self, saved: dict[str, Any], frozen: bool) -> None:
        """Into an env of any size. With `frozen`, `holding` applies until the next load."""
        if saved[COUNTER] is not None:
            setattr(self._env, COUNTER, saved[COUNTER])
        self._write(self._initial, self._env.num_envs)
        self._write(saved["values"], saved["num_envs"])
        self._held, self._frozen = saved, frozen

    def note_step(self) -> None:
        if not self._frozen:
            self._held = None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Around a reset. One that follows a load ends no episode, so it must move no level.

        The terms still run, as those that go by the counter apply their stage only then.
        """
        manager, held = getattr(self._env, "curriculum_manager", None), self._held
        if held is not None:  # A direct env has no manager, and moves them within its reset.
            self._write(held["values"], held["num_envs"])
        if manager is None or held is None:
            yield
            return
        compute = manager.compute

        def compute_and_undo(*arguments: Any, **options: Any) -> None:
            compute(*arguments, **options)
            self._write(held["values"], held["num_envs"])

        manager.compute = compute_and_undo
        try:
            yield
        finally:
            manager.compute = compute

    def _write(self, values: dict[str, Any], saved_envs: int) -> None:
        roots = self._roots()
        for name, (path, own) in _named(roots).items():
            if name not in values:
                continue
            value = values[name]
            if not (isinstance(own, Tensor) and isinstance(value, Tensor)):
                if not same(own, value):
                    put(roots, path, _on(self._env.device, copied(value)))
                continue
            count = self._env.num_envs
            if own.shape[:1] == (count,) and value.shape[:1] == (saved_envs,):
                value = value[torch.arange(count, device=value.device) * saved_envs // count]
            if own.shape == value.shape and not same(own, value):
                own.detach().copy_(value)
        terrain = _terrain(self._env)
        if all(getattr(terrain, name, None) is not None for name in ("terrain_origins", *TERRAIN)):
            rows, columns = terrain.terrain_origins.shape[:2]
            levels = terrain.terrain_levels.clamp_(max=rows - 1)
            types = terrain.terrain_types.clamp_(max=columns - 1)
            terrain.env_origins[:] = terrain.terrain_origins[levels, types]

    def _roots(self) -> dict[str, Any]:
        """Tensors among these are written in place, so a dict may be a new one."""
        env = self._env
        levels = {name: getattr(_terrain(env), name, None) for name in TERRAIN}
        roots: dict[str, Any] = {"terrain": levels}
        commands: Any = getattr(env, "command_manager", None)
        for name in _term_names(commands):
            term = commands.get_term(name)
            roots[f"command.{name}"] = {"cfg": term.cfg, FAILURES: getattr(term, FAILURES, None)}
        curricula = getattr(env, "curriculum_manager", None)
        if not (names := _term_names(curricula)):
            return roots
        for kind in CONFIGURED:
            manager: Any = getattr(env, kind, None)
            roots[kind] = {name: manager.get_term_cfg(name) for name in _term_names(manager)}
        # Isaac Lab's has no `get_term_cfg`.
        for name, config in zip(names, getattr(curricula, "_term_cfgs", ()), strict=False):
            if not inspect.isroutine(config.func):
                roots[f"curriculum.{name}"] = getattr(config.func, "__dict__", None)
        return roots


def _named(roots: dict[str, Any]) -> dict[str, tuple[Path, Any]]:
    """Configs are dataclasses. Other objects lead to the whole simulator."""
    leaves = numeric_leaves(roots, dataclasses.is_dataclass)
    return {dotted(path): (path, leaf) for path, leaf in leaves.items()}


def _term_names(manager: Any) -> list[str]:
    """The event manager lists them by mode."""
    names = getattr(manager, "active_terms", [])
    return [name for each in names.values() for name in each] if isinstance(names, dict) else names


def _terrain(env: Any) -> Any:
    return getattr(getattr(env, "scene", None), "terrain", None)


def _on(device: Any, value: Any) -> Any:
    return value.to(device) if isinstance(value, Tensor) else value
