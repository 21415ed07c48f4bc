"""`py:` envs: the user's own factory of a batch, or their class or function for one env."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gymnasium
from torchrl.envs import EnvBase

from torchrl_ext.devices import Device
from torchrl_ext.envs.gym.single import GymnasiumEnv, Wrappers, batcher, old_api
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.multi_agent import vmas
from torchrl_ext.envs.multi_agent.games import is_pettingzoo
from torchrl_ext.envs.multi_agent.joint import batch_jointly
from torchrl_ext.envs.multi_agent.roster import Teaming
from torchrl_ext.envs.multi_agent.torchrl_groups import has_groups, with_roster
from torchrl_ext.envs.wrapping import wrap_env
from torchrl_ext.errors import UsageError, check_call
from torchrl_ext.functions import GIVEN, load_function


def makes_one(name: str, kwargs: dict[str, Any]) -> bool:
    """Whether it makes a single env, or else is a `factory(num_envs, device, **kwargs)`."""
    factory = load_function(name)
    if isinstance(factory, type) and issubclass(factory, gymnasium.Env):
        return True
    if vmas.is_scenario(factory):
        return False
    first = [p for p in _parameters(factory).values() if p.kind < p.KEYWORD_ONLY][:2]
    if not first or first[0].name in kwargs:
        return True
    named = first[0].name == "num_envs" or first[-1].name == "device"
    return not (named or first[0].default is first[0].empty)


def takes(name: str, argument: str) -> bool:
    return argument in _parameters(load_function(name))


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    if makes_one(name, kwargs):
        return portable(name, **kwargs)(num_envs, device)
    factory = load_function(name)
    if vmas.is_scenario(factory):
        return vmas.build(factory(), num_envs, device, **kwargs)
    teaming = kwargs.pop("teaming", Teaming())
    ours = {"info_keys", "leave_out"} - _parameters(factory).keys()
    options = {key: kwargs.pop(key) for key in ours & kwargs.keys()}
    check_call(f"py:{name}", _described(factory), num_envs, device.torch, **kwargs)
    env = factory(num_envs, device.torch, **kwargs)
    try:
        if has_groups(env):
            env = with_roster(env, teaming, list(options.pop("info_keys", ())))
        return wrap_env(env, num_envs, device, **options)
    except UsageError as error:
        raise UsageError(f"From py:{name}: {error}") from None


def portable(name: str, /, **kwargs: Any) -> Callable[[int, Device], EnvBase]:
    """What builds a batch of single envs in any process. It takes the arguments of `gym:` envs."""
    factory = load_function(name)
    # A worker cannot import a file's module, so it loads the file itself.
    return _batcher(factory, factory if name in GIVEN else name, f"py:{name}", **kwargs)


def batcher_of(factory: Callable[..., Any], /, **kwargs: Any) -> Callable[[int, Device], EnvBase]:
    """Likewise in this process, for an env's class or a function that makes one."""
    return _batcher(factory, factory, getattr(factory, "__name__", "The function"), **kwargs)


def _batcher(
    factory: Callable[..., Any],
    source: Callable[..., Any] | str,
    label: str,
    /,
    info_keys: InfoKeys = (),
    leave_out: Sequence[str] = (),
    wrappers: Wrappers = (),
    teaming: Teaming = Teaming(),  # noqa: B008
    **kwargs: Any,
) -> Callable[[int, Device], EnvBase]:
    limit = None
    if "max_episode_steps" in kwargs.keys() - _parameters(factory).keys():
        limit = kwargs.pop("max_episode_steps")
        wrappers = [partial(_limited, limit), *wrappers]
    check_call(label, _described(factory), **kwargs)
    one, adapt = partial(_make_one, source, label, kwargs), partial(_adapt, teaming, limit)
    return batcher(one, wrappers, info_keys, leave_out, adapt)


def _limited(limit: int, env: Any) -> Any:
    return gymnasium.wrappers.TimeLimit(env, limit) if isinstance(env, gymnasium.Env) else env


def _adapt(teaming: Teaming, limit: int | None, envs: list[Any], *options: Any) -> GymnasiumEnv:
    if isinstance(envs[0], gymnasium.Env):
        return GymnasiumEnv(envs, *options)
    return batch_jointly(envs, teaming, limit, *options)


def _make_one(source: Callable[..., Any] | str, label: str, kwargs: dict[str, Any]) -> Any:
    env = (load_function(source) if isinstance(source, str) else source)(**kwargs)
    if isinstance(env, gymnasium.Env) or (not isinstance(env, EnvBase) and is_pettingzoo(env)):
        return env
    if hasattr(env, "step") and not isinstance(env, EnvBase | gymnasium.vector.VectorEnv):
        raise old_api(f"{label} returns a {type(env).__name__}, which is no gymnasium.Env.")
    raise UsageError(
        f"{label} returns a {type(env).__name__}, not a gymnasium.Env. A function for any other "
        "env takes (num_envs, device), and makes the whole batch."
    )


def _described(factory: Callable[..., Any]) -> Callable[..., Any]:
    """A TorchRL env's metaclass hides the arguments of its class."""
    if isinstance(factory, type) and issubclass(factory, EnvBase):
        return factory.__init__.__get__(factory)  # type: ignore[misc]
    return factory


def _parameters(factory: Callable[..., Any]) -> Any:
    return inspect.signature(_described(factory)).parameters
