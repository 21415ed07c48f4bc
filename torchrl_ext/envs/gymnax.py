"""`gymnax:` envs, and others with gymnax's functional interface."""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device, interop
from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.envs.conversion import take
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.spaces import box_like
from torchrl_ext.errors import UsageError, nearest


class GymnaxEnv(Adapter):
    """One jitted call steps the whole batch. Arrays cross by DLPack."""

    def __init__(
        self, env: Any, params: Any, num_envs: int, device: Device, info_keys: InfoKeys = ()
    ) -> None:
        home = interop.simulation_device(device)
        theirs = interop.jax_device(home)
        with jax.default_device(theirs):
            single = _space(env.observation_space(params)), _space(env.action_space(params))
        super().__init__(num_envs, device, *single, info_keys, home=home)
        self._jax_device, self._state = theirs, None
        self._action_dtype = torch.float32 if isinstance(single[1], spaces.Box) else torch.int32
        self._keys = self._make_keys(np.random.SeedSequence().generate_state(num_envs))
        wanted = {name.split(".")[0] for name in self.info_shapes} | set(self.info_shapes)

        def step(key: Any, state: Any, action: Any) -> Any:
            key, used = jax.random.split(key)
            results = env.step(used, state, action, params)
            if len(results) != 6 or "final_observation" not in results[5]:
                raise UsageError(
                    f"{type(env).__name__}.step has to return observation, state, reward, "
                    "terminated, truncated and an info with 'final_observation', as in gymnax 1.1."
                )
            observation, state, reward, terminated, truncated, info = results
            kept = {name: value for name, value in info.items() if name in wanted}
            outcome = (observation, info["final_observation"], kept, reward, terminated, truncated)
            return key, state, outcome

        def reset(key: Any, state: Any, due: Any) -> Any:
            following, used = jax.random.split(key)
            observation, fresh = env.reset(used, params)
            if state is not None:
                fresh = jax.tree.map(lambda new, old: jax.numpy.where(due, new, old), fresh, state)
            return jax.numpy.where(due, following, key), fresh, observation

        self._step_all, self._reset_some = (jax.jit(jax.vmap(f)) for f in (step, reset))

    def advance(self, action: Tensor) -> tuple[Any, Any, Any]:
        given = self._to_jax(action.to(self._action_dtype))
        self._keys, self._state, outcome = self._step_all(self._keys, self._state, given)
        start, final, info, reward, *flags = jax.tree.map(torch.from_dlpack, outcome)
        terminated, truncated = (flag.bool().reshape(-1) for flag in flags)
        if (ended := terminated | truncated).any():
            self.keep_starts(start, {}, ended)
        self.store(final, info)
        return reward.reshape(-1), terminated, truncated

    def restart(self, mask: Tensor, seeds: list[int | None]) -> None:
        given = [seed is not None for seed in seeds]
        if any(given):
            fresh = self._make_keys([seed or 0 for seed in seeds])
            self._keys = jax.numpy.where(np.array(given)[:, None], fresh, self._keys)
        due = self._to_jax(mask)
        self._keys, self._state, observation = self._reset_some(self._keys, self._state, due)
        self.store(take(jax.tree.map(torch.from_dlpack, observation), mask), {}, mask)

    def _make_keys(self, seeds: Any) -> Any:
        return jax.vmap(jax.random.PRNGKey)(jax.device_put(np.uint32(seeds), self._jax_device))

    def _to_jax(self, tensor: Tensor) -> Any:
        # A copy, as the env may keep it in its state, and the collector writes the original again.
        return jax.dlpack.from_dlpack(tensor.clone(memory_format=torch.contiguous_format))


def _space(space: Any) -> spaces.Space:
    if isinstance(getattr(space, "spaces", None), dict):
        return spaces.Dict({name: _space(part) for name, part in space.spaces.items()})
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        if np.dtype(space.dtype) == np.uint8:
            return spaces.Box(0, 255, tuple(space.shape), np.uint8)
        return box_like(space)
    raise UsageError(
        f"The space {type(space).__name__} is not supported. Wrap the env so that it has Box or "
        "Discrete spaces, or a Dict of them as its observation."
    )


def make(
    name: str,
    num_envs: int,
    device: Device,
    /,
    info_keys: InfoKeys = (),
    params: dict[str, Any] | None = None,
    **kwargs: Any,
) -> EnvBase:
    home = interop.simulation_device(device)
    interop.confine_jax(home)
    import gymnax  # It makes arrays when it is imported.

    if name not in gymnax.registered_envs:
        raise UsageError(f"gymnax has no {name!r}.{nearest(name, gymnax.registered_envs)}")
    try:
        with jax.default_device(interop.jax_device(home)):
            env, defaults = gymnax.make(name, **kwargs)
        chosen = defaults.replace(**(params or {}))
    except TypeError as error:
        raise UsageError(f"gymnax:{name} does not take these arguments: {error}") from None
    return GymnaxEnv(env, chosen, num_envs, device, info_keys)
