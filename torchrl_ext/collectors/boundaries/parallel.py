"""Steps the workers of a `ParallelEnv` without building a TensorDict. Uses its private names."""

from __future__ import annotations

from typing import Any

from tensordict import TensorDict
from torch import Tensor
from torchrl.envs import EnvBase, ParallelEnv

from torchrl_ext import upstream
from torchrl_ext.devices import CPU
from torchrl_ext.envs.spaces import as_key
from torchrl_ext.fusion import Key, Shortcut, UnguardedCall, flatten

_check_workers = upstream.find("torchrl._utils:_check_for_faulty_process")

_COMMANDS = {"_step": "step", "step_and_maybe_reset": "step_and_maybe_reset"}
_NAMES = ("_env_input_keys", "_worker_indices", "parent_channels", "_workers")


def parallel_shortcut(
    env: EnvBase, method: str, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]
) -> Shortcut | None:
    """The method as copies into and out of the workers' shared memory, if that is all it is."""
    unusual = any(key[0] in ("_step", "next") for key in inputs)
    if unusual or method not in _COMMANDS or method in vars(env) or not _is_plain(env):
        return None
    buffer = env.shared_tensordict_parent
    spec, tensors = flatten(buffer)
    shared = dict(zip(spec.leaves, tensors, strict=True))
    keys = map(as_key, env._env_input_keys)
    inward = [(shared.get(key), inputs[key]) for key in keys if key in inputs]
    outward = [(tensor, _source(key, method, shared, inputs)) for key, tensor in outputs.items()]
    copies_in, copies_out = _as_arrays(inward), _as_arrays(outward)
    if copies_in is None or copies_out is None:
        return None
    workers = vars(env)["_workers"]
    message: Any = _COMMANDS[method], {}

    def call() -> None:
        if env.is_closed or env.shared_tensordict_parent is not buffer:
            raise RuntimeError("The ParallelEnv was closed while it was being stepped.")
        _check_workers(workers)
        for target, source in copies_in:
            target[...] = source
        for channel in env.parent_channels:
            channel.send(message)
        env._wait_for_workers(range(env.num_workers))
        for target, source in copies_out:
            target[...] = source

    return UnguardedCall(call)


def _is_plain(env: EnvBase) -> bool:
    """Whether it has workers of its own, and exchanges all data with them in one buffer."""
    own = vars(env)
    return (
        type(env) is ParallelEnv
        and _check_workers is not None
        and all(name in own for name in _NAMES)
        and own.get("_owns_workers", True)
        and own.get("_use_buffers", False)
        and not own.get("_non_tensor_keys", True)
        and own.get("event") is None
        and type(own.get("shared_tensordict_parent")) is TensorDict
        and env.device in (None, CPU.torch)
    )


def _source(
    key: Key, method: str, shared: dict[Key, Tensor], inputs: dict[Key, Tensor]
) -> Tensor | None:
    """Where an entry of the result comes from."""
    if method == "_step":
        return shared.get(("next", *key))
    part, rest = key[0], key[1:]
    if part == "following" or (part == "stepped" and rest[0] == "next"):
        return shared.get(rest)
    return inputs.get(rest) if part == "stepped" else None


def _as_arrays(pairs: list[tuple[Any, Any]]) -> list[tuple[Any, Any]] | None:
    """NumPy's views of each target and its source. None unless all pairs match and have views."""
    for target, source in pairs:
        if target is None or source is None:
            return None
        if target.dtype != source.dtype or target.shape != source.shape:
            return None
    try:
        return [(target.numpy(), source.numpy()) for target, source in pairs]
    except TypeError:  # NumPy lacks the dtype, or the tensor is on an accelerator.
        return None
