"""Names the entry in which a user's TorchRL env differs from its specs."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.data import Composite, NonTensor
from torchrl.envs import EnvBase, SerialEnv

from torchrl_ext.envs.spaces import FLAGS, Key, as_key
from torchrl_ext.envs.unwrapping import innermost, overrides, transforms_of
from torchrl_ext.errors import UsageError, nearest

_OURS = ("torchrl.", "torchrl_ext.")


def check_specs(env: EnvBase) -> None:
    """From now on, compare what each reset and step gives with the specs.

    It reads no values and takes no steps of its own. A fused step runs it only while it is traced.
    """
    base = innermost(env)
    if type(base) is SerialEnv:
        if base.is_closed:
            base.start()  # As its first reset would.
        for member in base._envs:
            check_specs(member)
    methods = type(base)._reset, type(base)._step
    is_users = not all(method.__module__.startswith(_OURS) for method in methods)
    if is_users and base is not env:
        _Check.install(base, is_outermost=False)
    if is_users or not all(type(x).__module__.startswith(_OURS) for x in transforms_of(env)):
        _Check.install(env, is_outermost=True)


class _Entry(NamedTuple):
    role: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class _Check:
    """Stands in for an env's `_reset` and `_step`.

    Args:
        env: The env.
        is_outermost: If not, a transform may yet take an entry that has no spec.
    """

    def __init__(self, env: EnvBase, is_outermost: bool) -> None:
        self._env, self._is_outermost, self._is_running = env, is_outermost, False
        self._plain = {name: getattr(env, name) for name in ("_reset", "_step")}
        self._entries = {
            **_entries(env.full_observation_spec, "observation"),
            **_entries(env.full_reward_spec, "reward"),
            **_entries(env.full_done_spec, "done"),
        }
        specs = env.full_observation_spec, env.full_state_spec, env.full_action_spec
        self._known = {as_key(key) for spec in specs for key in spec.keys(True, True)}

    @classmethod
    def install(cls, env: EnvBase, is_outermost: bool) -> None:
        """An env with a `reset` or a `step` of its own may complete its results there."""
        is_checked = isinstance(getattr(env._step, "__self__", None), cls)
        if not (is_checked or env._has_dynamic_specs or overrides(env, EnvBase, "reset", "step")):
            check = cls(env, is_outermost)
            vars(env).update(_reset=check.reset, _step=check.step)

    def reset(self, tensordict: TensorDictBase | None = None, **kwargs: Any) -> TensorDictBase:
        """One of only some envs may leave entries as they are."""
        is_partial = tensordict is not None and "_reset" in tensordict
        needed = () if is_partial else ("observation",)
        return self._run("_reset", needed, tensordict, **kwargs)

    def step(self, tensordict: TensorDictBase) -> TensorDictBase:
        return self._run("_step", ("observation", "reward"), tensordict)

    def _run(self, method: str, needed: tuple[str, ...], data: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = self._plain[method]
        if self._is_running:  # The env calls itself, and may do so for a part of its batch.
            return call(data, **kwargs)
        self._is_running = True
        try:
            result = call(data, **kwargs)
        finally:
            self._is_running = False
        if (problem := self._problem(result, needed, is_reset=method == "_reset")) is not None:
            raise UsageError(f"{self._subject(method)} {problem}")
        if self._is_outermost:
            self._warn_of_unlisted(method, data, result)
        return result

    def _subject(self, method: str) -> str:
        base = innermost(self._env)
        whose = "" if self._env is base else ", after its transforms,"
        return f"The {method} of {type(base).__name__}{whose}"

    def _warn_of_unlisted(self, method: str, data: Any, result: TensorDictBase) -> None:
        """Such an entry does no harm, unless the policy was meant to see it."""
        unlisted = _tensors(result).keys() - self._entries.keys() - self._known
        new = {key for key in unlisted if data is None or key not in data.keys(True)}
        if names := sorted(_name(key) for key in new if not _needs_no_spec(key)):
            self._known |= new
            warnings.warn(
                f"torchrl_ext: {self._subject(method)} gives {', '.join(map(repr, names))}, which "
                "no spec lists. The policy sees only what is in the observation_spec.",
                stacklevel=2,
            )

    def _problem(self, result: Any, needed: tuple[str, ...], is_reset: bool) -> str | None:
        if not isinstance(result, TensorDictBase):
            return f"returns a {type(result).__name__}. Return a TensorDict."
        given = _tensors(result)
        for key, entry in self._entries.items():
            if key in given:
                if (misfit := _misfit(given[key], entry)) is not None:
                    return f"gives {_name(key)!r} {misfit}"
            elif entry.role in needed and not (is_reset and key[0] == "info"):
                hint = nearest(_name(key), list(map(_name, given)))
                return (
                    f"gives no {_name(key)!r}, which its {entry.role}_spec lists.{hint} Return it, "
                    "or correct the spec."
                )
        return None


def _tensors(data: TensorDictBase) -> dict[Key, Tensor]:
    return {as_key(key): x for key, x in data.items(True, True) if isinstance(x, Tensor)}


def _entries(spec: Composite, role: str) -> dict[Key, _Entry]:
    return {
        as_key(key): _Entry(role, tuple(leaf.shape), leaf.dtype)
        for key, leaf in spec.items(True, True)
        if not (leaf is None or isinstance(leaf, NonTensor))
    }


def _misfit(value: Tensor, entry: _Entry) -> str | None:
    """TorchRL reshapes rewards and flags, and a batch casts each entry to its spec's dtype."""
    spec, shape = f"its {entry.role}_spec", tuple(value.shape)
    reshapes = entry.role != "observation" and value.numel() == torch.Size(entry.shape).numel()
    if shape != entry.shape and not reshapes:
        return f"the shape {shape}, and {spec} has {entry.shape}. Correct the one or the other."
    if entry.role == "done" and value.dtype is not torch.bool:
        return f"as {value.dtype}. Return it as torch.bool."
    if not torch.can_cast(value.dtype, entry.dtype):
        return (
            f"as {value.dtype}, which the {entry.dtype} of {spec} cannot hold. Correct the one or "
            "the other."
        )
    return None


def _needs_no_spec(key: Key) -> bool:
    return key[0] == "info" or key[-1] in FLAGS or any(part.startswith("_") for part in key)


def _name(key: Key) -> str:
    return ".".join(key)
