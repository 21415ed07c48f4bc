"""`vmas:` envs: a scenario of VMAS, or one of the user's, in TorchRL's own wrapper."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torchrl.envs import EnvBase, StepCounter, TransformedEnv

from torchrl_ext.devices import Device
from torchrl_ext.envs.infos import InfoKeys
from torchrl_ext.envs.multi_agent.grouping import group_agents
from torchrl_ext.envs.multi_agent.roster import Teaming
from torchrl_ext.envs.multi_agent.torchrl_groups import with_roster
from torchrl_ext.envs.state import set_on_layers
from torchrl_ext.errors import UsageError, nearest

MAX_STEPS = 100  # Most scenarios never end by themselves. TorchRL's examples take this limit.
# TorchRL's wrapper takes none of these.
_OF_OTHER_WRAPPERS = (
    "wrapper",
    "dict_spaces",
    "terminated_truncated",
    "num_envs",
    "device",
    "seed",
)


def make(name: str, num_envs: int, device: Device, /, **kwargs: Any) -> EnvBase:
    import vmas

    known = sorted({*vmas.scenarios, *vmas.mpe_scenarios, *vmas.debug_scenarios})
    if name not in known:
        raise UsageError(
            f"VMAS has no scenario {name!r}.{nearest(name, known)} It has {', '.join(known)}. "
            "One of your own is py:FILE:CLASS."
        )
    return build(name, num_envs, device, **kwargs)


def build(
    scenario: Any,
    num_envs: int,
    device: Device,
    /,
    teaming: Teaming = Teaming(),  # noqa: B008
    info_keys: InfoKeys = (),
    max_steps: int | None = MAX_STEPS,
    **kwargs: Any,
) -> EnvBase:
    """The time limit is not left to VMAS, as TorchRL would then report it as a termination."""
    import vmas
    from torchrl.envs.libs.vmas import VmasWrapper

    if taken := [name for name in _OF_OTHER_WRAPPERS if name in kwargs]:
        raise UsageError(f"A VMAS env's {taken[0]} is not yours to give here. Leave it out.")
    max_steps = kwargs.pop("max_episode_steps", max_steps)
    if max_steps is not None and (type(max_steps) is not int or max_steps < 1):
        raise UsageError(f"max_steps is a whole number above 0, or null, not {max_steps!r}.")
    simulator = vmas.make_env(scenario, num_envs, device.torch, **kwargs)
    own = zip(simulator.observation_space, simulator.action_space, strict=True)
    spaces = dict(zip((agent.name for agent in simulator.agents), own, strict=True))
    groups = group_agents(spaces, teaming.groups)
    env = VmasWrapper(simulator, group_map=groups)
    vars(env)["render"] = partial(_picture, simulator)
    vars(env)["set_on_envs"] = partial(set_on_layers, simulator.scenario)
    limited = env if max_steps is None else TransformedEnv(env, StepCounter(max_steps))
    return with_roster(limited, teaming, list(info_keys))


def is_scenario(factory: Any) -> bool:
    module = sys.modules.get("vmas.simulator.scenario")
    return bool(module and isinstance(factory, type) and issubclass(factory, module.BaseScenario))


@contextmanager
def keeping_generator() -> Iterator[None]:
    """All VMAS envs of a process share a generator. It goes on as if nothing inside had used it."""
    module = sys.modules.get("vmas.simulator.environment.environment")
    shared = module.Environment.vmas_random_state if module else []
    before = list(shared)
    try:
        yield
    finally:
        shared[:] = before


def _picture(simulator: Any) -> Any:
    try:
        return simulator.render(mode="rgb_array")
    except Exception as error:
        raise UsageError(
            f"VMAS cannot draw here: {error!r}. It needs OpenGL and GLU, and either EGL or a "
            "display, such as that of xvfb-run."
        ) from error
