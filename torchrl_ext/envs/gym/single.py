"""`gym:` envs: single Gymnasium envs, batched here."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from importlib.util import find_spec
from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.envs import infos
from torchrl_ext.envs.adapter import ArrayAdapter, Columns, described
from torchrl_ext.envs.conversion import as_array, fitted, from_env, pick, take
from torchrl_ext.envs.extras import ACTION_MASKS
from torchrl_ext.envs.first_lengths import no_time_limit
from torchrl_ext.envs.gym import own_returns
from torchrl_ext.envs.gym.masks import ask_singles, find_masks
from torchrl_ext.envs.gym.provenance import is_gymnasiums_own
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.state import layers
from torchrl_ext.errors import UsageError
from torchrl_ext.functions import load_function, not_training, search_working_directory

Wrappers = Sequence[str | Callable[..., Any]]
# How the old Gym API fails in our calls, or in those of Gymnasium's wrappers.
_OLD_API = re.compile(r"unpack \(expected 5, got 4|reset\(\) got an unexpected .* '(seed|options)'")


class GymnasiumEnv(ArrayAdapter):
    """Some Gymnasium envs, stepped one after the other. None of them ever resets itself.

    What one returns is copied before the next runs, so they may even share an array.
    """

    def __init__(
        self,
        envs: Sequence[Any],
        device: Device,
        info_keys: InfoKeys = (),
        leave_out: Sequence[str] = (),
    ) -> None:
        observations, actions = envs[0].observation_space, envs[0].action_space
        super().__init__(len(envs), device, observations, actions, info_keys, leave_out)
        self.envs = list(envs)
        self._outcome = np.zeros(len(envs)), np.zeros(len(envs), bool), np.zeros(len(envs), bool)
        self._in_parts = isinstance(actions, spaces.Dict | spaces.Tuple) or self.encode.scalars
        # An observation of this shape and dtype needs no further look.
        entry, self._usual = self.observation_entries[0], None
        if not (entry.path or self.info_shapes or entry.start is not None):
            self._usual = entry.shape, entry.space.dtype

    def advance(self, action: Any) -> tuple[Any, Any, Any]:
        actions = self.encode(action)
        rewards, terminations, truncations = self._outcome
        if self._in_parts:
            actions = [self.encode.single(take(actions, i)) for i in range(len(self.envs))]
        usual, column = self._usual, self._observed[self.observation_entries[0].key]
        try:
            for i, env in enumerate(self.envs):
                seen, reward, terminated, truncated, info = env.step(actions[i])
                if type(seen) is np.ndarray and (seen.shape, seen.dtype) == usual:
                    column[i] = seen
                else:
                    self._store_one(i, seen, info)
                rewards[i] = reward if isinstance(reward, float) else _number(reward, "a reward")
                terminations[i] = terminated is not False and _number(terminated, "a terminated")
                truncations[i] = truncated is not False and _number(truncated, "a truncated")
        except ValueError as error:
            name_old_api(error)
            raise
        return self._outcome

    def store_outcome(self, results: tuple[Any, Any, Any], out: Columns) -> None:
        """`advance` has checked each number."""
        out["reward",][:, 0], out["terminated",][:, 0], out["truncated",][:, 0] = results

    def restart(self, mask: np.ndarray, seeds: list[int | None]) -> None:
        for i in np.flatnonzero(mask).tolist():
            self._store_one(i, *reset(self.envs[i], seed=seeds[i]))

    def age_episodes(self, shares: Any) -> None:
        for env, share in zip(self.envs, shares.tolist(), strict=True):
            limits: Any = [x for x in layers(env) if isinstance(x, gymnasium.wrappers.TimeLimit)]
            if not limits:
                raise no_time_limit(env.unwrapped)
            for limit in limits:
                limit._elapsed_steps = int(share * limit._max_episode_steps)

    def track_masks(self) -> None:
        self.set_extra(ACTION_MASKS, find_masks(self.action_entries, ask_singles(self.envs)))

    def track_own_returns(self) -> list[str]:
        return own_returns.track(self, self.envs)

    def is_unguarded(self) -> bool:
        """To look at many envs at each batch would cost more than it saves."""
        return len(self.envs) == 1 and is_gymnasiums_own(self.envs[0])

    def simulators(self) -> list[Any]:
        return self.envs

    def release(self) -> None:
        for env in self.envs:
            env.close()

    def _store_one(self, i: int, observation: Any, info: Any) -> None:
        for entry in self.observation_entries:
            column, what = self._observed[entry.key], described(entry)
            values = as_array(pick(observation, entry.path), what)
            self.put(column, i, from_env(entry, fitted(values, column.shape[1:], 0, what)))
        for name, shape in self.info_shapes.items():
            found = infos.look_up(info, name) if info else None
            value = None if found is None else infos.read_one(name, found[0], shape)
            self._observed["info", name][i] = 0 if value is None else value
            self._observed["has_info", name][i] = value is not None


def _number(value: Any, what: str) -> Any:
    if isinstance(value, int | np.generic):
        return value
    return fitted(as_array(value, what), (), 0, what).item()


def reset(env: Any, **arguments: Any) -> tuple[Any, Any]:
    """The observation and the info that an env or a vector env begins with."""
    try:
        result = env.reset(**arguments)
    except TypeError as error:
        name_old_api(error)
        raise
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if not (is_pair and isinstance(result[1], Mapping | None)):
        raise old_api("Its reset returns no (observation, info).")
    return result[0], result[1] or {}


def name_old_api(error: Exception) -> None:
    if _OLD_API.search(str(error)):
        raise old_api(f"({error}.)") from None


def old_api(symptom: str) -> UsageError:
    return UsageError(
        f"This env follows the old Gym API. {symptom} In Gymnasium's, reset(seed=, options=) "
        "returns (observation, info), and step returns (observation, reward, terminated, "
        "truncated, info). Update it, or wrap it in shimmy.GymV21CompatibilityV0."
    )


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    return portable(name, **kwargs)(num_envs, device)


def portable(
    name: str,
    /,
    info_keys: InfoKeys = (),
    leave_out: Sequence[str] = (),
    wrappers: Wrappers = (),
    **kwargs: Any,
) -> Callable[[int, Device], GymnasiumEnv]:
    """What builds the envs in any process, also if they were registered only in this one."""
    if ":" in name:
        search_working_directory()
    one = partial(_make_one, gymnasium.registry.get(name, name), name, kwargs)
    return batcher(one, wrappers, info_keys, leave_out)


def batcher(
    make_one: Callable[[], Any],
    wrappers: Wrappers,
    info_keys: InfoKeys,
    leave_out: Sequence[str],
    adapt: Callable[..., GymnasiumEnv] = GymnasiumEnv,
) -> Callable[[int, Device], GymnasiumEnv]:
    """What builds a batch of the envs that a function makes, each in these wrappers."""
    if isinstance(wrappers, str) or callable(wrappers):
        raise UsageError(f"wrappers is a list, such as [{wrappers}].")
    functions = [load_function(each) if isinstance(each, str) else each for each in wrappers]

    def build(num_envs: int, device: Device) -> GymnasiumEnv:
        with ExitStack() as made:  # If one cannot be built, those before it are closed.
            envs = [made.enter_context(closing(make_one())) for _ in range(num_envs)]
            if len({id(getattr(env, "unwrapped", env)) for env in envs}) < num_envs:
                raise UsageError(
                    "The function returns the same env each time. Make a new one in it."
                )
            for wrapper in functions:
                envs = list(map(wrapper, envs))
            batch = adapt(envs, device, info_keys, leave_out)
            made.pop_all()
        return batch

    return build


@contextmanager
def quiet_mujoco() -> Iterator[None]:
    """For each env, MuJoCo would print and log to a file what is deprecated in Gymnasium's XML."""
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


def _make_one(spec: Any, name: str, kwargs: dict[str, Any]) -> Any:
    on_mujoco = "gymnasium.envs.mujoco" in str(getattr(spec, "entry_point", ""))
    try:
        with (
            not_training(name),
            quiet_mujoco() if on_mujoco and find_spec("mujoco") else nullcontext(),
        ):
            return gymnasium.make(spec, **kwargs)
    except gymnasium.error.DependencyNotInstalled as error:
        raise UsageError(f"gym:{name} needs another package. {error}") from None
    except (gymnasium.error.Error, ImportError) as error:
        hint = " If a module of yours registers it, name it gym:MODULE:ID."
        is_unknown = isinstance(error, gymnasium.error.UnregisteredEnv) and ":" not in name
        raise UsageError(f"Gymnasium cannot make {name!r}. {error}{hint * is_unknown}") from None
    except TypeError as error:
        if "gym.Env" in str(error) or "inherit from the gymnasium.Env" in str(error):
            raise old_api("It is no gymnasium.Env.") from None
        if not kwargs:
            raise
        raise UsageError(
            f"gym:{name} does not take {kwargs}: {str(error).split(' was raised')[0]}."
        ) from None
