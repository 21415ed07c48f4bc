"""Envs with Isaac Lab's interface, which mjlab shares."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Mapping
from contextlib import redirect_stdout
from io import StringIO
from numbers import Number
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from torchrl_ext.devices import Device, resolve_device
from torchrl_ext.envs.adapter import Adapter, InfoKeys, take
from torchrl_ext.envs.spaces import box_like, info_shapes, space_of
from torchrl_ext.errors import UsageError, nearest


class LabEnv(Adapter):
    """A batched env on tensors that resets in the step that ends an episode.

    The numbers in `extras["log"]` are means over the episodes that ended in a step. Each is
    stored as the info "log.NAME" of those envs.
    """

    def __init__(self, env: Any, device: Device | None = None, info_keys: InfoKeys = ()) -> None:
        base = env.unwrapped
        home = resolve_device(str(base.device))
        # mjlab can leave the reset to us, and so show the final observation.
        manual = hasattr(base.cfg, "auto_reset")
        if manual:
            base.cfg.auto_reset = False
        actions = base.single_action_space
        actions = actions if isinstance(actions, spaces.Space) else box_like(actions)
        with home.activate():
            observation, extras = env.reset()
            logs = _log_names(extras)
            idle = torch.zeros(base.num_envs, *(actions.shape or (1,)), device=home.torch)
            logs |= _log_names(env.step(idle)[4])
        names = {**dict.fromkeys(sorted(logs), ()), **info_shapes(info_keys)}
        super().__init__(base.num_envs, device or home, space_of(observation), actions, names, home)
        self.env, self._manual = env, manual
        self._has_final = manual or getattr(base.cfg, "compute_final_obs", False)
        if not self._has_final:
            warnings.warn(
                "torchrl_ext: this env shows no final observation, so NaN is stored for it. "
                "Set cfg.compute_final_obs=True where Isaac Lab has that.",
                stacklevel=2,
            )

    def advance(self, action: Tensor) -> tuple[Any, Any, Any]:
        with self.home.activate():
            results = self.env.step(action.reshape(len(action), -1).clone())
            observation, *outcome, extras = results
            reward, terminated, truncated = (value.clone() for value in outcome)
            ended, info = terminated | truncated, {**extras, "log": {}}
            if not ended.any():
                self.store(observation, info)
            elif self._manual:
                self.store(observation, info)
                logs = dict(extras.get("log", {}))
                starts, extras = self.env.unwrapped.reset(env_ids=ended.nonzero()[:, 0])
                self.keep_starts(starts, {}, ended)
                self._store_logs({**logs, **extras.get("log", {})}, ended)
            else:
                self.store_autoreset(observation, info, ended)
                final = extras["final_obs"] if self._has_final else self._unknown()
                self.store(take(final, ended), extras, ended)
        return reward, terminated, truncated

    def restart(self, mask: Tensor, seeds: list[int | None]) -> None:
        base, seed = self.env.unwrapped, next((s for s in seeds if s is not None), None)
        with self.home.activate(), redirect_stdout(StringIO()):  # It prints the seed.
            if mask.all():
                observation, extras = self.env.reset(seed=seed)
            elif "env_ids" in inspect.signature(base.reset).parameters:
                observation, extras = base.reset(seed=seed, env_ids=mask.nonzero()[:, 0])
            else:
                raise UsageError(
                    f"{type(base).__name__} cannot reset some envs alone. Set the time limit in "
                    "its config, and not with a transform or max_frames_per_traj."
                )
        self.store(take(observation, mask), {**extras, "log": {}}, mask)

    def look_up(self, info: Any, name: str) -> tuple[Any, Any] | None:
        if not name.startswith("log."):
            return super().look_up(info, name)
        return super().look_up(info.get("log", {}), name.removeprefix("log."))

    def release(self) -> None:
        self.env.close()

    def _store_logs(self, logs: dict[str, Any], ended: Tensor) -> None:
        for name in _log_names({"log": logs}) & self.info_shapes.keys():
            self.put(self._observed["info", name], ended, logs[name.removeprefix("log.")])
            self._observed["has_info", name][ended] = True

    def _unknown(self) -> Any:
        """NaN for a final observation, or the one before where the dtype has no NaN."""
        final: dict[str, Any] = {}
        for key, path, _ in self._parts:
            group, last = final, self._observed[key]
            for name in path[:-1]:
                group = group.setdefault(name, {})
            group[path[-1]] = last * torch.nan if last.is_floating_point() else last
        return final


def _log_names(extras: Mapping[str, Any]) -> set[str]:
    return {
        f"log.{name}"
        for name, value in extras.get("log", {}).items()
        if isinstance(value, Number) or (isinstance(value, Tensor) and value.ndim == 0)
    }


def configure(config: Any, settings: Mapping[str, Any], prefix: str = "") -> None:
    """Set fields of a task's config, given as nested dicts or by dotted names."""
    for dotted, value in settings.items():
        name, _, rest = dotted.partition(".")
        fields = config if isinstance(config, dict) else vars(config)
        if name not in fields:
            raise UsageError(f"The task's config has no {prefix + name!r}.{nearest(name, fields)}")
        if rest or isinstance(value, Mapping):
            configure(fields[name], {rest: value} if rest else value, f"{prefix}{name}.")
        else:
            fields[name] = tuple(value) if isinstance(fields[name], tuple) else value
