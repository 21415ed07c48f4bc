"""Gymnasium's vector envs, in each autoreset mode."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from gymnasium.wrappers import vector as wrappers

from torchrl_ext.devices import Device
from torchrl_ext.envs.adapter import ArrayAdapter, first_seed
from torchrl_ext.envs.conversion import assemble, pick, take
from torchrl_ext.envs.extras import ACTION_MASKS
from torchrl_ext.envs.gym import own_returns
from torchrl_ext.envs.gym.masks import Masks, ask_vector, find_masks
from torchrl_ext.envs.gym.single import name_old_api, reset
from torchrl_ext.envs.gym.worker_state import WorkerState
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.state import layers, load_layers, save_layers, set_on_layers
from torchrl_ext.errors import RunError, UsageError

# These reset every env's state, whatever the mask. It lies in arrays whose last axis is the env.
_FORGETFUL = (CartPoleVectorEnv, wrappers.NormalizeReward, wrappers.RecordEpisodeStatistics)


class GymnasiumVectorEnv(ArrayAdapter):
    """A vector env. One that would reset on the next step is reset before it, by a mask."""

    def __init__(
        self, env: Any, device: Device, info_keys: InfoKeys = (), leave_out: Sequence[str] = ()
    ) -> None:
        single = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, device, *single, info_keys, leave_out)
        self.env, self._layers, self._broken = env, list(layers(env)), False
        self._base_env = base = self._layers[-1]
        self._twin: Any = None
        self._batches_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        self._workers = WorkerState(base) if isinstance(base, AsyncVectorEnv) else None
        # Not the metadata first: Gymnasium keeps that in a dict that all envs of a class share.
        mode = getattr(base, "autoreset_mode", base.metadata.get("autoreset_mode", "NextStep"))
        self._same_step = AutoresetMode(mode) is AutoresetMode.SAME_STEP
        if any(isinstance(layer, wrappers.DictInfoToList) for layer in self._layers):
            raise UsageError("A vector env's info has to be a dict. Leave DictInfoToList out.")
        private = isinstance(base, AsyncVectorEnv) and not base.shared_memory
        if private and AutoresetMode(mode) is AutoresetMode.NEXT_STEP:
            raise UsageError(
                "An AsyncVectorEnv without shared memory resets twice in NextStep mode. "
                "Pass shared_memory=True, or another autoreset_mode."
            )
        if self._same_step and isinstance(base, AsyncVectorEnv) and self._reuses_arrays(base):
            raise UsageError(
                "This env reuses its observation's array, so in SameStep mode an AsyncVectorEnv "
                "overwrites 'final_obs' with the reset. Return a copy, or use NextStep mode."
            )
        known = self._batches_envs or isinstance(base, _FORGETFUL)
        self._takes_masks = known or _honours_masks(base)
        if not (self._takes_masks or self._same_step):
            raise self._cannot_mask()

    def advance(self, action: Any) -> tuple[Any, Any, Any]:
        with self._watching_workers(), self._copying_ends():
            observation, reward, terminated, truncated, info = self.env.step(self.encode(action))
        terminated = self.checked(terminated, (self.env.num_envs,), "a flag") != 0
        truncated = self.checked(truncated, (self.env.num_envs,), "a flag") != 0
        if self._same_step and (ended := terminated | truncated).any():
            if "final_obs" not in info:
                raise UsageError(f"{self.env} resets in the same step, but gives no 'final_obs'.")
            self.store_autoreset(observation, info, ended)
            final = take(info["final_obs"], ended)
            if getattr(final, "dtype", None) == np.object_:
                each = list(final)
                final = assemble(self.spaces[0], lambda path: self._column(each, path))
            # What vector wrappers add to the step lies beside the envs' own final info.
            own = {name: info[name] for name in ("episode", "_episode") if name in info}
            self.store(final, {**own, **info.get("final_info", {})}, ended)
        else:
            self.store(observation, info)
        return reward, terminated, truncated

    def restart(self, mask: np.ndarray, seeds: list[int | None]) -> None:
        seed = seeds if self._batches_envs else first_seed(seeds)
        with self._watching_workers(), ExitStack() as stack:
            options = None
            if not mask.all():
                if not self._takes_masks:
                    raise self._cannot_mask()
                options = {"reset_mask": mask.copy()}
                for layer in self._layers:
                    if isinstance(layer, _FORGETFUL):
                        stack.enter_context(_keeping(layer, ~mask))
                    elif isinstance(layer, wrappers.NormalizeObservation):
                        stack.enter_context(_frozen(layer))
            observation, info = reset(self.env, seed=seed, options=options)
        self.store(take(observation, mask), info, mask)

    def track_masks(self) -> None:
        masks = find_masks(self.action_entries, ask_vector(self.env), self._same_step)
        self.set_extra(ACTION_MASKS, masks)

    def track_own_returns(self) -> list[str]:
        base = self._base_env
        problems = own_returns.track(self, getattr(base, "envs", []), self.env)
        if isinstance(base, AsyncVectorEnv):
            printed = "".join(base.call("__str__"))
            problems += own_returns.unreachable(printed, "inside an AsyncVectorEnv")
        return problems

    def simulators(self) -> list[Any]:
        return [self.env]

    def first_simulator(self) -> Any:
        """That of an `AsyncVectorEnv` is one more env, as an error would end a worker."""
        base = self._base_env
        if not self._batches_envs:
            return self.env
        if isinstance(base, AsyncVectorEnv) and self._twin is None:
            self._twin = base.env_fns[0]()
        return base.envs[0] if self._twin is None else self._twin

    def save_envs(self) -> list[dict[str, Any]]:
        """The state of the vector wrappers, and beside it that of each env."""
        outer = save_layers(self.env)
        inner = self._workers.save() if self._workers else self._on_each(save_layers) or [{}]
        return [{"vector": outer, "env": each} for each in inner] if outer or any(inner) else []

    def load_envs(self, saved: list[dict[str, Any]], frozen: bool) -> None:
        load_layers(self.env, saved[0]["vector"], frozen)
        if self._workers:
            self._workers.load([each["env"] for each in saved], frozen)
        for env, each in zip(getattr(self._base_env, "envs", ()), saved, strict=False):
            load_layers(env, each["env"], frozen)

    def set_on_envs(self, name: str, value: Any) -> None:
        if not self._batches_envs or any(name in vars(layer) for layer in self._layers[:-1]):
            super().set_on_envs(name, value)
        elif not self._on_each(lambda env: set_on_layers(env, name, value)):
            self._base_env.set_attr(name, [value] * self.env.num_envs)

    def render(self) -> Any:
        frames = self.env.render()
        return frames[0] if isinstance(frames, list | tuple) else frames

    def release(self) -> None:
        if self._twin is not None:
            self._twin.close()
        if self._broken:  # A plain close would wait for the worker that died.
            for process in self._base_env.processes:
                process.kill()
                process.join()
            self._base_env.closed = True
        else:
            self.env.close()

    def _on_each(self, function: Any) -> list[Any]:
        """The results for each env that lies in this process."""
        return list(map(function, getattr(self._base_env, "envs", ())))

    def _column(self, observations: list[Any], path: Any) -> Any:
        kept = any(entry.path == path for entry in self.observation_entries)
        return [pick(each, path) for each in observations] if kept else None

    def _reuses_arrays(self, base: AsyncVectorEnv) -> bool:
        """Tried on one more env, because a worker resets before it hands a step over."""
        with closing(base.env_fns[0]()) as env:
            reset(env)
            stepped, begun = env.step(env.action_space.sample())[0], reset(env)[0]
        pairs = ((pick(stepped, e.path), pick(begun, e.path)) for e in self.observation_entries)
        same_dict = isinstance(stepped, dict) and stepped is begun
        return same_dict or any(np.may_share_memory(*pair) for pair in pairs)

    @contextmanager
    def _copying_ends(self) -> Iterator[None]:
        """A SyncVectorEnv keeps the final observation as it is while it resets the env."""
        base = self._base_env
        if not (self._same_step and isinstance(base, SyncVectorEnv)):
            yield
            return
        envs, masks = base.envs, self.extras.get(ACTION_MASKS)
        base.envs = [_CopiesEnds(env, i, masks) for i, env in enumerate(envs)]
        try:
            yield
        finally:
            base.envs = envs

    @contextmanager
    def _watching_workers(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            name_old_api(error)
            raise
        except (EOFError, ConnectionError) as error:
            if not isinstance(self._base_env, AsyncVectorEnv):
                raise
            self._broken = True
            self.close()
            raise RunError("A worker process of the vector env has died.") from error

    def _cannot_mask(self) -> UsageError:
        return UsageError(
            f"{type(self._base_env).__name__} cannot reset some envs alone: it ignores "
            "options['reset_mask']. Make it with vectorization_mode='sync' or 'async'."
        )


class _CopiesEnds(gymnasium.Wrapper):
    def __init__(self, env: Any, index: int, masks: object) -> None:
        super().__init__(env)
        self._index, self._masks = index, masks

    def step(self, action: Any) -> Any:
        result = self.env.step(action)
        if len(result) != 5 or not (result[2] or result[3]):
            return result
        result = copy.deepcopy(result)
        if isinstance(self._masks, Masks) and not result[2]:
            self._masks.keep_final(self._index)
        return result


def _honours_masks(env: Any) -> bool:
    """Whether the other envs stay as they are when the first is reset."""
    if env.num_envs == 1:
        return True
    env.reset()
    others = np.arange(env.num_envs) > 0
    before = take(env.step(env.action_space.sample())[0], others)
    try:
        np.testing.assert_equal(take(env.reset(options={"reset_mask": ~others})[0], others), before)
    except (AssertionError, ValueError, IndexError, TypeError):
        return False
    return True


@contextmanager
def _keeping(layer: Any, rows: np.ndarray) -> Iterator[None]:
    arrays = {
        name: value[..., rows]
        for name, value in vars(layer).items()
        if isinstance(value, np.ndarray) and value.shape[-1:] == rows.shape
    }
    yield
    for name, kept in arrays.items():
        getattr(layer, name)[..., rows] = kept


@contextmanager
def _frozen(layer: Any) -> Iterator[None]:
    """NormalizeObservation refuses a mask, as it would count the other envs again."""
    updates, layer.update_running_mean = layer.update_running_mean, False
    layer.reset = super(wrappers.NormalizeObservation, layer).reset
    try:
        yield
    finally:
        del layer.reset
        layer.update_running_mean = updates
