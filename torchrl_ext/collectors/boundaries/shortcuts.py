"""Calls TorchRL's envs without building a TensorDict. Uses GymWrapper's private names.

Each shortcut takes only the usual step. Anything else goes through the env's own code.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor
from torchrl.data import Categorical, OneHot
from torchrl.envs import EnvBase, GymEnv, GymWrapper, Transform
from torchrl.envs.batched_envs import BatchedEnvBase
from torchrl.envs.libs.gym import terminal_obs_reader

from torchrl_ext.collectors.boundaries.arguments import Call
from torchrl_ext.collectors.boundaries.parallel import parallel_shortcut
from torchrl_ext.devices import CPU
from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.envs.gym.provenance import is_gymnasiums_own
from torchrl_ext.envs.spaces import FLAGS
from torchrl_ext.fusion import Key, Shortcut, UnguardedCall

_GYM_METHODS = ("_step", "read_action", "read_obs", "read_reward", "read_done", "_output_transform")


def fingerprint(env: EnvBase) -> Hashable:
    """Changes when a shortcut for the env has to be made again."""
    if not isinstance(env, GymWrapper):
        names = ("_step", "_reset", "step_and_maybe_reset")
        own = vars(env)  # A `ParallelEnv` that is started again has other buffers and pipes.
        workers = (id(own.get(name)) for name in ("shared_tensordict_parent", "parent_channels"))
        unguarded = isinstance(env, Adapter) and env.is_unguarded()
        return *(name in own for name in names), *workers, own.get("is_closed"), unguarded
    readers, patched = len(env.info_dict_reader), _is_patched(env)
    return id(env._env), env.wrapper_frame_skip, readers, patched, is_gymnasiums_own(env._env)


def _is_patched(env: GymWrapper) -> bool:
    methods = (vars(env)[name] for name in _GYM_METHODS if name in vars(env))
    return not all(getattr(method, "__module__", "").startswith("torchrl.") for method in methods)


def find_shortcut(
    env: EnvBase,
    method: str,
    helper: Transform | None,
    inputs: dict[Key, Tensor],
    outputs: dict[Key, Tensor],
    plain: Call,
) -> Shortcut | None:
    """A quicker way to call a method of the env, if there is one."""
    if isinstance(env, BatchedEnvBase):
        return parallel_shortcut(env, method, inputs, outputs)
    if isinstance(env, Adapter):
        return env.shortcut(method, inputs, outputs)
    given = inputs.get(("action",))
    if method != "_step" or given is None:
        return None
    on_host = all(tensor.device == CPU.torch for tensor in (given, *outputs.values()))
    if on_host and _is_stock_gym(env, helper, outputs):
        shortcut = _GymShortcut(env, helper, given, outputs, plain)
        step: Any = shortcut.step if helper is not None or env.batch_size else shortcut.step_one
        return UnguardedCall(step) if is_gymnasiums_own(env._env) else step
    return None


def _is_stock_gym(env: EnvBase, helper: Transform | None, outputs: dict[Key, Tensor]) -> bool:
    if type(env) not in (GymEnv, GymWrapper) or _is_patched(env):
        return False
    readers = [type(reader) for reader in env.info_dict_reader]
    return (
        env.get_library_name(env._env) == "gymnasium"
        and env.wrapper_frame_skip == 1
        and env._convert_actions_to_numpy
        and env.action_keys == ["action"]
        and type(env._env.observation_space).__name__ == "Box"
        and all(len(key) == 1 for key in outputs)
        and all((name,) in outputs for name in ("observation", "reward", *FLAGS))
        and readers == ([] if helper is None else [terminal_obs_reader])
        and (helper is None or not helper.native_autoreset)
    )


class _GymShortcut:
    """`GymLikeEnv._step` and, for a vector env that resets itself, `VecGymEnvTransform._step`."""

    def __init__(
        self,
        env: GymWrapper,
        helper: Transform | None,
        action: Tensor,
        outputs: dict[Key, Tensor],
        plain: Call,
    ) -> None:
        self._env, self._helper, self._action, self._plain = env, helper, action, plain
        self._simulator = env._env
        arrays = {key[0]: tensor.numpy() for key, tensor in outputs.items()}
        self._observation = arrays.pop("observation")
        self._reward = arrays.pop("reward").reshape(-1)
        self._done, self._terminated, self._truncated = (arrays.pop(n).reshape(-1) for n in FLAGS)
        self._infos = arrays
        self._none_done = torch.zeros_like(outputs["done",])
        spec = env.action_spec
        self._encode: Callable[[], Any] = lambda: spec.to_numpy(action.clone(), safe=False)
        if action.is_floating_point() and not isinstance(spec, OneHot | Categorical):
            self._encode = action.numpy().copy
        elif isinstance(spec, OneHot | Categorical) and not env._is_batched:
            self._encode = lambda: env.read_action(action.clone())

    def step_one(self) -> TensorDictBase | None:
        """`step` for a single env. Most give an array and two bools, which are quicker to store."""
        result, edited = self._advance()
        observation, reward, terminated, truncated, _ = result
        if not (
            edited is None
            and type(observation) is np.ndarray
            and observation.shape == self._observation.shape
            and isinstance(reward, float)
            and type(terminated) is type(truncated) is bool
        ):
            return self._store(result, edited)
        self._observation[...], self._reward[0] = observation, reward
        self._terminated[0], self._truncated[0] = terminated, truncated
        self._done[0] = terminated or truncated
        return None

    def step(self) -> TensorDictBase | None:
        return self._store(*self._advance())

    def _advance(self) -> tuple[Any, np.ndarray | None]:
        """The simulator's result, and its action if it has written into that."""
        action = self._encode()
        if type(action) is not np.ndarray:
            return self._simulator.step(action), None
        before = action.tobytes()
        result = self._simulator.step(action)
        return result, None if action.tobytes() == before else action

    def _store(self, result: Any, edited: np.ndarray | None) -> TensorDictBase | None:
        if edited is not None:
            return self._finish_plainly(result, edited)
        observation, reward, terminated, truncated, info = result
        if getattr(observation, "shape", None) != self._observation.shape or reward is None:
            return self._finish_plainly(result)
        self._terminated[:], self._truncated[:] = terminated, truncated
        np.logical_or(self._terminated, self._truncated, out=self._done)
        if self._helper is not None:
            # Bytes are searched more quickly than NumPy sets up a reduction.
            if 1 in self._done.tobytes() or not self._copy_infos(info):
                return self._finish_plainly(result)
            self._helper._memo.update(done=self._none_done, saved_next=None)
        self._observation[...], self._reward[:] = observation, reward
        return None

    def _copy_infos(self, info: dict[str, Any]) -> bool:
        for name, array in self._infos.items():
            value: Any = info.get(name)
            is_array = type(value) is np.ndarray
            if not (is_array and value.dtype == array.dtype and value.shape == array.shape):
                return False
            array[...] = value
        return len(self._infos) == len(self._env.info_dict_reader[0].keys)

    def _finish_plainly(self, result: Any, edited: np.ndarray | None = None) -> TensorDictBase:
        """Let the wrapper's own code read the result of a step that has already been taken."""

        def step(action: Any) -> Any:
            if edited is not None:
                action.flat = edited
            return result

        own = vars(self._simulator)
        earlier = own.get("step")
        own["step"] = step
        try:
            return self._plain(TensorDict({"action": self._action.clone()}, self._env.batch_size))
        finally:
            del own["step"]
            if earlier is not None:
                own["step"] = earlier
