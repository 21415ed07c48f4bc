"""The statistics and the `state_dict` of the envs inside an `AsyncVectorEnv`.

Its workers only get and set attributes, so their wrappers are examined on one more env, built here.
"""

from __future__ import annotations

from contextlib import closing
from copy import copy
from functools import cached_property, partial
from typing import Any

from gymnasium.vector import AsyncVectorEnv

from torchrl_ext.envs.scaling import STATISTICS
from torchrl_ext.envs.state import load_own_state, own_state, plain, restored, save_layers

_ATTRIBUTES = (STATISTICS, "return_rms")


class WorkerState:
    def __init__(self, env: AsyncVectorEnv) -> None:
        self._env = env

    def save(self) -> list[dict[str, Any]]:
        saved: list[dict[str, Any]] = [{} for _ in range(self._env.num_envs)]
        for name in filter(self._has, _ATTRIBUTES):
            for each, statistics in zip(saved, self._env.get_attr(name), strict=True):
                vars(statistics).pop("update", None)
                each[name] = {name: plain(vars(statistics), name)}
                if name == STATISTICS:
                    each[name]["scaling"] = self._scaling
        if self._has("state_dict"):
            for each, state in zip(saved, self._env.call("state_dict"), strict=True):
                each["worker"] = {"own": own_state(partial(copy, state), "the env")}
        return saved

    def load(self, saved: list[dict[str, Any]], frozen: bool) -> None:
        env = self._env
        for name in filter(self._has, saved[0].keys() & _ATTRIBUTES):
            statistics = env.get_attr(name)
            for each, state in zip(statistics, saved, strict=True):
                vars(each).update(restored(state[name][name]))
                if frozen:  # `update_running_mean` would reach only the outermost wrapper.
                    each.update = _ignore
            env.set_attr(name, statistics)
        if "worker" in saved[0] and self._has("load_state_dict"):
            load_own_state(partial(env.call, "load_state_dict"), saved[0]["worker"]["own"])

    @cached_property
    def _scaling(self) -> dict[str, Any]:
        with closing(self._env.env_fns[0]()) as twin:
            return next(x["scaling"] for x in save_layers(twin).values() if "scaling" in x)

    def _has(self, name: str) -> bool:
        return all(self._env.call("has_wrapper_attr", name))


def _ignore(frames: Any) -> None:
    pass
