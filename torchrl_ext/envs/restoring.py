"""Makes other envs like those of a run: for evaluating, for a student, and for fine-tuning.

A run's *saved env* has the "state" that `save_state` gave, and the "settings" of `set_env`.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torchrl.envs import EnvBase

from torchrl_ext.envs import scaling
from torchrl_ext.envs.state import load_state, plain, restored, save_state, set_attribute
from torchrl_ext.envs.unwrapping import innermost
from torchrl_ext.errors import UsageError


def resume_env(env: EnvBase, saved: dict[str, Any], frozen: bool) -> None:
    """For the same envs as before. With `frozen`, their running statistics then stay."""
    for name, value in restored(saved["settings"]).items():
        set_attribute(env, name, value)
    load_state(env, saved["state"], frozen)


def restore_env(
    env: EnvBase,
    saved: dict[str, Any],
    count: int,
    *,
    frozen: bool,
    given: Mapping[str, bool] | None = None,
    is_same: bool = True,
) -> dict[str, Any]:
    """Give new envs what training had made of its own. Returns the settings that they got.

    Args:
        env: The new ones, of any number.
        saved: The saved env.
        count: How many envs it had. A value with a row for each is repeated or cut.
        frozen: Whether running statistics then stay as they are.
        given: The arguments that the user has given the new envs, which win, and whether
            each differs from the run's own.
        is_same: Whether it is the same env, which has to have each of the settings.
    """
    given = {name.lstrip("_"): differs for name, differs in (given or {}).items()}
    wanted, size = set(given), env.batch_size.numel()
    settings = {}
    for name, value in restored(saved["settings"]).items():
        if name.lstrip("_") not in wanted:
            if _has_row_for_each(env, name, value, count):
                value = _with_rows(value, size)
            with suppress(*(() if is_same else (UsageError,))):
                set_attribute(env, name, value)
                settings[name] = value
    state = restored(saved["state"])
    if "envs" in state:
        state["envs"] = scaling.pooled(state["envs"])
    taken: set[str] = set()
    if _has_own(state) and (wanted or size != count):
        state = _fitted(state, restored(save_state(env)), wanted, taken, (count, size))
    load_state(env, plain(state, "the env"), frozen)
    scaling.pool_transforms(env)
    taken |= {name.lstrip("_") for name in saved["settings"]}
    kept = [f"{name!r} from set_env" for name in settings]
    if _has_own(state):
        kept.append("its state_dict")
    if kept and (others := [name for name in wanted - taken if given[name]]):
        warnings.warn(
            f"torchrl_ext: env.kwargs.{min(others)} is given, and the env still gets "
            f"{' and '.join(kept)} as the run left it. Give an argument of the same name to "
            "overrule that.",
            stacklevel=2,
        )
    return plain(settings, "the env")


def statistics_only(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved env without its curriculum, for an env of another kind."""
    return {"state": _without_own(saved["state"]), "settings": {}}


def curriculum_of(saved: dict[str, Any]) -> dict[str, Any]:
    """A saved env without its running statistics."""
    return {"settings": saved["settings"], "own": _own_states(saved["state"])}


def with_statistics(saved: dict[str, Any], other: dict[str, Any]) -> dict[str, Any]:
    """A saved env with the running statistics of an earlier one of the same run."""
    state = plain(restored(saved["state"]), "the env") | {
        "transforms": other["state"]["transforms"]
    }
    pooled = plain(scaling.pooled(restored(other["state"].get("envs", []))), "the env")
    for each in state.get("envs", []):
        for wrapper, earlier in zip(*map(scaling.holders, (each, pooled)), strict=False):
            wrapper[scaling.STATISTICS] = earlier[scaling.STATISTICS]
    return saved | {"state": state}


def _has_row_for_each(env: EnvBase, name: str, value: Any, count: int) -> bool:
    """A single env's value has no rows. Nor has one that is as long as what it replaces."""
    base = innermost(env)
    simulators = base.simulators() if hasattr(type(base), "simulators") else []
    batched = [
        each for each in simulators if hasattr(type(each), "num_envs") or "num_envs" in vars(each)
    ]
    if _rows(value) != count or not (batched or hasattr(base, name)):
        return False
    return _rows(getattr([*batched, base][0], name, None)) != count


def _rows(value: Any) -> int | None:
    is_array = isinstance(value, np.ndarray | torch.Tensor) and value.ndim > 0
    return len(value) if is_array or isinstance(value, list | tuple) else None


def _with_rows(value: Any, size: int) -> Any:
    rows = [index % len(value) for index in range(size)]
    return [value[index] for index in rows] if isinstance(value, list | tuple) else value[rows]


def _fitted(saved: Any, fresh: Any, wanted: set[str], taken: set[str], sizes: Any) -> Any:
    """A state with the fresh env's entries of the wanted names, and with its number of rows."""
    if isinstance(saved, dict) and isinstance(fresh, dict):
        result = {}
        for name, item in saved.items():
            if str(name).lstrip("_") in wanted and name in fresh:
                taken.add(name.lstrip("_"))
                result[name] = fresh[name]
            elif name == "envs" and fresh.get(name) and isinstance(item, list):
                result[name] = [_fitted(x, fresh[name][0], wanted, taken, sizes) for x in item]
            else:
                result[name] = _fitted(item, fresh.get(name), wanted, taken, sizes)
        return result
    return _with_rows(saved, sizes[1]) if (_rows(saved), _rows(fresh)) == sizes else saved


def _own_states(state: Any) -> list[Any]:
    if isinstance(state, dict):
        own = [state["own"]] if "own" in state else []
        return own + _own_states([item for name, item in state.items() if name != "own"])
    return [own for item in state for own in _own_states(item)] if isinstance(state, list) else []


def _has_own(state: Any) -> bool:
    return bool(_own_states(state))


def _without_own(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _without_own(item) for name, item in state.items() if name != "own"}
    return list(map(_without_own, state)) if isinstance(state, list) else state
