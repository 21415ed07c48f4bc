"""From an env's name to the adapter that builds it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from enum import Enum, auto
from importlib import import_module
from typing import Any, NamedTuple

import gymnasium
import torch
from torchrl.envs import EnvBase

from torchrl_ext.devices import CPU, Device, interop, resolve_device
from torchrl_ext.envs import factory, workers
from torchrl_ext.envs.adapter import checked_seed
from torchrl_ext.envs.gym import single
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.wrapping import ONLY_GYMNASIUM
from torchrl_ext.errors import UsageError, nearest, require


class Runs(Enum):
    """Where a simulator runs."""

    ON_HOST = auto()  # As Python objects, which workers can share among them.
    ON_THREADS = auto()
    IN_WARP_OR_JAX = auto()
    IN_TORCH = auto()


class Family(NamedTuple):
    """A module with `make(name, num_envs, device, **kwargs)`, imported only when asked for.

    Attributes:
        runs: Where it simulates. One that does so on the host also has `portable`, for workers.
        package: What it needs. The extra of the same name installs it.
        takes_render_mode: Whether it draws only if it is made with that argument.
    """

    module: str
    runs: Runs
    package: str | None = None
    takes_render_mode: bool = False


ADAPTERS = {
    "gym": Family("gym.single", Runs.ON_HOST, takes_render_mode=True),
    "envpool": Family("envpool", Runs.ON_HOST, "envpool", takes_render_mode=True),
    "mujoco": Family("mujoco.tasks", Runs.ON_THREADS, "mujoco"),
    "torch": Family("torch_tasks", Runs.IN_TORCH),
    "py": Family("factory", Runs.IN_TORCH),
    "newton": Family("newton.tasks", Runs.IN_WARP_OR_JAX, "newton"),
    "gymnax": Family("gymnax", Runs.IN_WARP_OR_JAX, "gymnax"),
    "isaaclab": Family("lab.isaaclab", Runs.IN_WARP_OR_JAX, "isaaclab", takes_render_mode=True),
    "mjlab": Family("lab.mjlab", Runs.IN_WARP_OR_JAX, "mjlab", takes_render_mode=True),
    "vmas": Family("multi_agent.vmas", Runs.IN_TORCH, "vmas"),
    "pettingzoo": Family(
        "multi_agent.pettingzoo", Runs.ON_HOST, "pettingzoo", takes_render_mode=True
    ),
}

WorkerFactory = Callable[[int], list[workers.Worker]]  # Starts so many env workers.


def make_env(
    name: str,
    num_envs: int = 1,
    device: str | torch.device | Device = "cpu",
    seed: int | None = None,
    *,
    info_keys: InfoKeys = (),
    num_workers: int = 0,
    leave_out: Sequence[str] = (),
    **kwargs: Any,
) -> EnvBase:
    """Build a TorchRL env with the batch size `[num_envs]`.

    Args:
        name: "KIND:ID", where KIND is gym (the default), envpool, mujoco, torch, newton, gymnax,
            isaaclab, mjlab, vmas or pettingzoo; or "py:MODULE_OR_FILE:NAME" for an env's class, a
            function that returns one env, or a `factory(num_envs, device, **kwargs)`.
        num_envs: How many envs step together.
        device: Where its tensors lie.
        seed: Passed to `set_seed`, unless None.
        info_keys: Entries of the simulator's `info` to store under "info": their dotted names
            if each is one number, or else their shapes by name.
        num_workers: Processes that share the stepping of Gymnasium's or EnvPool's envs.
        leave_out: Dotted names of entries of a Gymnasium env's observation to drop, such as text.
        **kwargs: For the simulator or the factory.

    Raises:
        UsageError: An argument is wrong, a space is not supported, or a package is missing.

    Examples:
        >>> from torchrl_ext import make_env
        >>> env = make_env("gym:Pendulum-v1", num_envs=4, seed=0, g=9.81)
        >>> env.rollout(10)["observation"].shape
        torch.Size([4, 10, 3])
    """
    if info_keys:
        kwargs["info_keys"] = info_keys
    if leave_out:
        kwargs["leave_out"] = leave_out
    return build(name, num_envs, resolve_device(device), seed, kwargs, num_workers)


def compile_env(
    env: str | Callable[..., Any],
    num_envs: int = 1,
    device: str | torch.device | Device = "cpu",
    seed: int | None = None,
    *,
    info_keys: InfoKeys = (),
    leave_out: Sequence[str] = (),
    **kwargs: Any,
) -> EnvBase:
    """Compile a plain Gymnasium env into a batched one that fuses, and that runs on any device.

    It has the specs of `make_env`'s, and is compared with the real env before and while it runs.

    Args:
        env: A "gym:" or "py:" name as for `make_env`, an env's class, or a function that makes one.
        num_envs: How many envs step together.
        device: Where it runs.
        seed: Passed to `set_seed`, unless None. It also seeds what the envs draw in `__init__`.
        info_keys: As for `make_env`.
        leave_out: Likewise.
        **kwargs: For the env, or `wrappers` and `max_episode_steps` as for `make_env`.

    Raises:
        UsageError: It cannot be compiled. The message has the line, and what to write there.

    Examples:
        >>> from torchrl_ext import compile_env
        >>> env = compile_env("gym:Pendulum-v1", num_envs=4, seed=0, g=9.81)
        >>> env.rollout(10)["observation"].shape
        torch.Size([4, 10, 3])
    """
    kwargs |= {"info_keys": info_keys, "leave_out": leave_out}
    return build_compiled(env, num_envs, resolve_device(device), seed, kwargs)


def build_compiled(
    env: str | Callable[..., Any],
    num_envs: int,
    device: Device,
    seed: int | None,
    kwargs: dict[str, Any],
    for_training: bool = False,
) -> EnvBase:
    from torchrl_ext.envs.compiled import making

    _check_count("num_envs", num_envs, 1)
    seed = None if seed is None else checked_seed(seed)
    if callable(env):
        build, is_gymnasiums = factory.batcher_of(env, **kwargs), False
    elif isinstance(env, gymnasium.Env):
        raise UsageError(
            "compile_env makes many envs. Give it the class, or a function that makes one."
        )
    else:
        kind, rest = split_name(env)
        if kind != "gym" and not (kind == "py" and factory.makes_one(rest, kwargs)):
            raise UsageError(
                f"Only single Gymnasium envs can be compiled, not {env}. Use it as it is: with "
                "make_env, or env.compile=false."
            )
        build = (single if kind == "gym" else factory).portable(rest, **kwargs)
        entry_point = getattr(gymnasium.registry.get(rest), "entry_point", None)
        is_gymnasiums = str(entry_point).startswith("gymnasium.envs.") and not kwargs.get(
            "wrappers"
        )
    with device.activate():
        given = [env, *kwargs.values()]
        compiled = making.make(build, num_envs, device, seed, given, is_gymnasiums, for_training)
        if seed is not None:
            compiled.set_seed(seed)
    return compiled


def _check_count(label: str, count: Any, least: int) -> None:
    if isinstance(count, bool) or not isinstance(count, int) or count < least:
        raise UsageError(f"{label} must be a whole number of at least {least}, not {count!r}.")


def where_it_runs(name: str, kwargs: dict[str, Any]) -> Runs:
    """The `runs` of its family. Single envs of the user's run as those of `gym:` do."""
    kind, rest = split_name(name)
    return ADAPTERS["gym" if kind == "py" and factory.makes_one(rest, kwargs) else kind].runs


def home_for(name: str, kwargs: dict[str, Any], device: Device) -> Device:
    """The device, if this env can simulate there, or else the host."""
    runs = where_it_runs(name, kwargs)
    if runs is Runs.IN_WARP_OR_JAX:
        return interop.simulation_device(device)
    return device if runs is Runs.IN_TORCH else CPU


def build(
    name: str,
    num_envs: int,
    device: Device,
    seed: int | None,
    kwargs: dict[str, Any],
    num_workers: int = 0,
    start_workers: WorkerFactory = workers.spawn,
) -> EnvBase:
    _check_count("num_envs", num_envs, 1)
    _check_count("num_workers", num_workers, 0)
    check_workers(name, kwargs, num_envs, num_workers)
    kind, rest = split_name(name)
    if "leave_out" in kwargs and kind not in ("gym", "py", "pettingzoo"):
        raise UsageError(ONLY_GYMNASIUM)
    if package := ADAPTERS[kind].package:
        require(package, package, f"{kind}:{rest}")
    adapter = import_module(f"{__package__}.{ADAPTERS[kind].module}")
    with device.activate():
        if num_workers:
            portable = adapter.portable(rest, **kwargs)
            env = workers.DividedEnv(portable, num_envs, device, start_workers(num_workers))
        else:
            env = adapter.make(rest, num_envs, device, **kwargs)
        if seed is not None:
            env.set_seed(seed)
    return env


def check_workers(name: str, kwargs: dict[str, Any], num_envs: int, count: int) -> None:
    if count and where_it_runs(name, kwargs) is not Runs.ON_HOST:
        raise UsageError(
            "Only gym:, envpool: and pettingzoo: envs, and single ones of py:, can be stepped by "
            f"workers, not {name}."
        )
    if count > num_envs:
        raise UsageError(f"{count} workers cannot share {num_envs} envs. Ask for fewer workers.")


def split_name(name: str) -> tuple[str, str]:
    if not isinstance(name, str) or not name.strip():
        raise UsageError(f"An env's name is text such as 'gym:CartPole-v1', not {name!r}.")
    family, colon, rest = name.strip().partition(":")
    if not colon:
        return "gym", family
    if family.lower() not in ADAPTERS:
        raise UsageError(
            f"Unknown kind of env {family!r} in {name!r}.{nearest(family, ADAPTERS)} "
            f"The kinds are {', '.join(ADAPTERS)}; an ID from a package is gym:package:ID."
        )
    return family.lower(), rest.strip()
