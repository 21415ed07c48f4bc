"""Refuses a run that cannot fit in memory, before it starts."""

from __future__ import annotations

import math

from torchrl.envs import EnvBase

from torchrl_ext.config.run import Config
from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs.registry import ADAPTERS, split_name
from torchrl_ext.errors import TooLarge

LEAST_FRAME_BYTES = 64
LEAST_SIMULATOR_BYTES = 4096  # Of one env that is a Python object.
REMEDY = "Lower env.num_envs or rollout_steps, or make the minibatches smaller."


def check_memory(config: Config, device: Device, env: EnvBase | None) -> None:
    """Go by a lower bound: of the config alone, or with the env's real observations."""
    frames = config.env.num_envs * config.rollout_steps
    frame = LEAST_FRAME_BYTES
    if env is not None:
        specs = [*env.observation_spec.values(True, True), *env.full_action_spec.values(True, True)]
        sizes = (math.prod(s.shape[1:]) * s.dtype.itemsize for s in specs if s.dtype is not None)
        frame += 3 * sum(sizes)  # Before the step, after it, and the update's copy.
    need = frames * (frame + 4 * max(config.model.hidden, default=0))
    need += config.algo.minibatch_frames(frames) * 8 * sum(config.model.hidden)
    if ADAPTERS[split_name(config.env.name)[0]].runs == "on the host" and device == CPU:
        need += config.env.num_envs * LEAST_SIMULATOR_BYTES
    if need > (have := device.total_memory()):
        raise TooLarge(
            f"A batch of {frames:,} frames needs at least {need / 2**30:,.1f} GiB of memory, and "
            f"{device} has {have / 2**30:,.1f} GiB. {REMEDY}"
        )
