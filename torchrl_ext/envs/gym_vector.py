"""Gymnasium's vector envs, in each autoreset mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
from gymnasium.envs.classic_control.cartpole import CartPoleVectorEnv
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorWrapper
from gymnasium.wrappers import vector as wrappers

from torchrl_ext.devices import Device
from torchrl_ext.envs.adapter import ArrayAdapter, InfoKeys, take
from torchrl_ext.envs.gym import gather
from torchrl_ext.errors import RunError, UsageError

# These reset every env's state, whatever the mask. It lies in arrays whose last axis is the env.
_FORGETFUL = (CartPoleVectorEnv, wrappers.NormalizeReward, wrappers.RecordEpisodeStatistics)


class GymnasiumVectorEnv(ArrayAdapter):
    """A vector env. One that would reset on the next step is reset before it, by a mask."""

    def __init__(self, env: Any, device: Device, info_keys: InfoKeys = ()) -> None:
        single = env.single_observation_space, env.single_action_space
        super().__init__(env.num_envs, device, *single, info_keys)
        self.env, self._layers, self._broken = env, [env], False
        while isinstance(self._layers[-1], VectorWrapper):
            self._layers.append(self._layers[-1].env)
        base = self._layers[-1]
        self._batches_envs = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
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
        known = self._batches_envs or isinstance(base, _FORGETFUL)
        self._takes_masks = known or _honours_masks(base)
        if not (self._takes_masks or self._same_step):
            raise self._cannot_mask()

    def advance(self, action: np.ndarray) -> tuple[Any, Any, Any]:
        with self._watching_workers():
            observation, reward, terminated, truncated, info = self.env.step(self.encode(action))
        if self._same_step and (ended := terminated | truncated).any():
            if "final_obs" not in info:
                raise UsageError(f"{self.env} resets in the same step, but gives no 'final_obs'.")
            self.store_autoreset(observation, info, ended)
            final = take(info["final_obs"], ended)
            if getattr(final, "dtype", None) == np.object_:
                final = gather(self.spaces[0], list(final))
            # What vector wrappers add to the step lies beside the envs' own final info.
            own = {name: info[name] for name in ("episode", "_episode") if name in info}
            self.store(final, {**own, **info.get("final_info", {})}, ended)
        else:
            self.store(observation, info)
        return reward, terminated, truncated

    def restart(self, mask: np.ndarray, seeds: list[int | None]) -> None:
        seed = seeds if self._batches_envs else next((s for s in seeds if s is not None), None)
        with self._watching_workers(), ExitStack() as stack:
            options = None if mask.all() else {"reset_mask": mask.copy()}
            if options and not self._takes_masks:
                raise self._cannot_mask()
            for layer in self._layers if options else ():
                if isinstance(layer, _FORGETFUL):
                    stack.enter_context(_keeping(layer, ~mask))
                elif isinstance(layer, wrappers.NormalizeObservation):
                    stack.enter_context(_frozen(layer))
            observation, info = self.env.reset(seed=seed, options=options)
        self.store(take(observation, mask), info, mask)

    def release(self) -> None:
        if self._broken:  # A plain close would wait for the worker that died.
            for process in self._layers[-1].processes:
                process.kill()
                process.join()
            self._layers[-1].closed = True
        else:
            self.env.close()

    @contextmanager
    def _watching_workers(self) -> Iterator[None]:
        try:
            yield
        except (EOFError, ConnectionError) as error:
            if not isinstance(self._layers[-1], AsyncVectorEnv):
                raise
            self._broken = True
            self.close()
            raise RunError("A worker process of the vector env has died.") from error

    def _cannot_mask(self) -> UsageError:
        return UsageError(
            f"{type(self._layers[-1]).__name__} cannot reset some envs alone: it ignores "
            "options['reset_mask']. Make it with vectorization_mode='sync' or 'async'."
        )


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
