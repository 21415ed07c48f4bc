"""Builds the real envs, and from them the compiled one."""

from __future__ import annotations

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any
from unittest import mock

import gymnasium
import numpy as np
import torch

from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs.compiled.checks import assumptions
from torchrl_ext.envs.compiled.compilation import Compilation
from torchrl_ext.envs.compiled.env import CompiledEnv
from torchrl_ext.envs.compiled.state.differences import differences_of
from torchrl_ext.envs.compiled.state.world import World
from torchrl_ext.envs.gym.single import GymnasiumEnv
from torchrl_ext.envs.multi_agent.roster import roster_of
from torchrl_ext.errors import UsageError
from torchrl_ext.seeds import keeping_generators

ALIKE_ENVS = 4  # Of Gymnasium's own envs so many are built, and more only if those differ.


def make(
    build: Callable[[int, Device], Any],
    num_envs: int,
    device: Device,
    seed: int | None,
    given: Any,
    is_gymnasiums: bool,
    for_training: bool,
) -> CompiledEnv:
    """The compiled env of `compile_env`.

    Args:
        build: Makes `make_env`'s adapter around so many envs.
        given: The arguments of the envs.
        is_gymnasiums: Whether building one runs only Gymnasium's code, which counts no envs.
        for_training: Whether to give the masks and the unscaled rewards that the trainer reads.
    """
    problems: list[str] = []

    def one() -> GymnasiumEnv:
        adapter = build(1, CPU)
        if roster_of(adapter) is not None:
            adapter.close()
            raise UsageError("An env of several agents cannot be compiled. Use it as it is.")
        adapter.envs[0] = _without_checker(adapter.envs[0])
        adapter.envs[0].unwrapped.np_random  # noqa: B018  # It is made when first asked for.
        adapter.envs[0].unwrapped._np_random_seed = -1  # Or no two envs would be alike.
        if for_training:
            adapter.track_masks()
            problems[:] = adapter.track_own_returns()
        return adapter

    def own_values(other: GymnasiumEnv) -> Any:
        if other.spaces != first.spaces:
            raise UsageError("The envs have different spaces. Give all of them the same.")
        return differences_of(world, other.envs[0])

    with ExitStack() as opened, ExitStack() as spares:
        with nullcontext() if seed is None else _seeded(seed):
            first = opened.enter_context(_spare(one()))
            twin = spares.enter_context(_spare(one()))
            if twin.envs[0].unwrapped is first.envs[0].unwrapped:
                raise UsageError(
                    "The function returns the same env each time. Make a new one in it."
                )
            assumptions.check_numpy()
            world = World(first.envs[0], twin.envs[0], given)
            values: list[Any] = [[], own_values(twin)][:num_envs]
            while len(values) < num_envs and (
                not is_gymnasiums or len(values) < ALIKE_ENVS or any(values)
            ):
                with _spare(one()) as other:
                    values.append(own_values(other))
        compilation = Compilation(first, world, values, num_envs, device)
        with _seeded(0):
            assumptions.check_generators(twin.envs[0])
        opened.pop_all()
    if not device.supports_float64:
        message = f"torchrl_ext: {device} has no float64, so the compiled env computes in float32."
        warnings.warn(message, stacklevel=3)
    for problem in problems:
        warnings.warn(f"torchrl_ext: {problem}", stacklevel=3)
    return CompiledEnv(compilation, num_envs, device)


@contextmanager
def _spare(adapter: GymnasiumEnv) -> Iterator[GymnasiumEnv]:
    """Closes an env that was never used. Many fail at that, as they expect to have rendered."""
    try:
        yield adapter
    finally:
        with suppress(Exception):
            adapter.close()


def _without_checker(env: Any) -> Any:
    """Gymnasium's checker of an env's first step only warns."""
    if type(env) is gymnasium.wrappers.PassiveEnvChecker:
        return _without_checker(env.env)
    if isinstance(env, gymnasium.Wrapper):
        env.env = _without_checker(env.env)
    return env


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """So that what the envs draw in `__init__` repeats too, even from `default_rng()`."""
    entropy = random.Random(seed)
    unseeded = mock.patch.object(np.random.bit_generator, "randbits", entropy.getrandbits)
    with keeping_generators(), unseeded:
        random.seed(entropy.getrandbits(64))
        np.random.seed(entropy.getrandbits(32))
        torch.default_generator.manual_seed(entropy.getrandbits(63))
        yield
