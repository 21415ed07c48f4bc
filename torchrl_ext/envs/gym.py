"""`gym:` envs: single Gymnasium envs, batched here."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.envs.adapter import ArrayAdapter, InfoKeys
from torchrl_ext.errors import UsageError
from torchrl_ext.functions import load_function


class GymnasiumEnv(ArrayAdapter):
    """Some Gymnasium envs, stepped one after the other. None of them ever resets itself."""

    def __init__(self, envs: Sequence[Any], device: Device, info_keys: InfoKeys = ()) -> None:
        first = envs[0]
        super().__init__(len(envs), device, first.observation_space, first.action_space, info_keys)
        self.envs = list(envs)

    def advance(self, action: np.ndarray) -> tuple[Any, Any, Any]:
        pairs = zip(self.envs, self.encode(action), strict=True)
        results = [env.step(each) for env, each in pairs]
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        self.store(gather(self.spaces[0], observations), infos)
        return rewards, terminated, truncated

    def restart(self, mask: np.ndarray, seeds: list[int | None]) -> None:
        observations = []
        infos: list[Any] = [{}] * len(self.envs)
        for i in np.flatnonzero(mask):
            observation, infos[i] = self.envs[i].reset(seed=seeds[i])
            observations.append(observation)
        self.store(gather(self.spaces[0], observations), infos, mask)

    def look_up(self, info: Any, name: str) -> tuple[Any, Any] | None:
        found = [ArrayAdapter.look_up(self, each, name) for each in info]
        if (some := next(filter(None, found), None)) is None:
            return None
        values = [entry[0] if entry else np.zeros_like(some[0]) for entry in found]
        return np.array(values), [entry is not None for entry in found]

    def release(self) -> None:
        for env in self.envs:
            env.close()


def gather(space: spaces.Space, observations: Sequence[Any]) -> Any:
    """One observation that holds those of several envs."""
    if not isinstance(space, spaces.Dict):
        return observations
    return {name: gather(part, [o[name] for o in observations]) for name, part in space.items()}


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    return portable(name, **kwargs)(num_envs, device)


def portable(
    name: str,
    /,
    info_keys: InfoKeys = (),
    wrappers: Sequence[str | Callable[..., Any]] = (),
    **kwargs: Any,
) -> Callable[[int, Device], GymnasiumEnv]:
    """What builds the envs in any process, also if they were registered only in this one."""
    functions = [load_function(each) if isinstance(each, str) else each for each in wrappers]
    return partial(_build, gymnasium.registry.get(name, name), name, functions, info_keys, kwargs)


@contextmanager
def _quiet_mujoco(spec: Any) -> Iterator[None]:
    """For each env, MuJoCo would print and log to a file what is deprecated in Gymnasium's XML."""
    entry_point = str(getattr(spec, "entry_point", ""))
    if not ("gymnasium.envs.mujoco" in entry_point and find_spec("mujoco")):
        yield
        return
    import mujoco

    said: list[str] = []
    before = mujoco.get_mju_user_warning()
    mujoco.set_mju_user_warning(before or said.append)
    try:
        yield
    finally:
        mujoco.set_mju_user_warning(before)
    for message in dict.fromkeys(said):
        if "deprecated" not in message:
            warnings.warn(f"MuJoCo: {message}", stacklevel=2)


def _build(
    spec: Any,
    name: str,
    wrappers: list[Callable[..., Any]],
    info_keys: InfoKeys,
    kwargs: dict[str, Any],
    num_envs: int,
    device: Device,
) -> GymnasiumEnv:
    try:
        with _quiet_mujoco(spec):
            envs = [gymnasium.make(spec, **kwargs) for _ in range(num_envs)]
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"gym:{name} needs another package. {error}") from None
    except (gymnasium.error.Error, ImportError) as error:
        raise UsageError(f"Gymnasium cannot make {name!r}. {error}") from None
    except TypeError as error:
        if not kwargs:
            raise
        raise UsageError(
            f"gym:{name} does not take {kwargs}: {str(error).split(' was raised')[0]}."
        ) from None
    for wrapper in wrappers:
        envs = list(map(wrapper, envs))
    return GymnasiumEnv(envs, device, info_keys)
