"""What `device=auto` means for a run, on a machine whose accelerator suits only large networks."""

from __future__ import annotations

from contextlib import closing
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from torchrl_ext.algorithms import algorithm_class, algorithm_for
from torchrl_ext.algorithms.multi_agent.team import agents_of
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.run import EnvConfig, Workload
from torchrl_ext.devices import CPU, Device
from torchrl_ext.envs.from_config import build_env, fewest_envs


def choose_device(
    wanted: str, work: Workload, first: Device, checkpoint: dict[str, Any] | None = None
) -> tuple[Device, str | None]:
    """The device to use, and if there was a choice to make, the reason for it.

    It goes by counts and never by a clock, so all ranks choose alike and runs reproduce.

    Args:
        wanted: The config's `device`.
        work: What is to run on it.
        first: What `resolve_device` makes of `wanted`.
        checkpoint: The one that is resumed. Its envs go on only on the same kind of device.
    """
    if wanted.strip().lower() != "auto" or not first.min_useful_flops:
        return first, None
    if checkpoint is not None and first.kind in checkpoint["ranks"][0]["generators"]:
        return first, "the run was saved there"
    flops = _forward_flops(*work)
    size = f"the actor takes {flops / 1e6:,.1f} MFLOP per minibatch"
    if flops >= first.min_useful_flops:
        return first, size
    return CPU, f"{size}, too little to gain from {first.kind}; set device={first.kind} to use it"


def _forward_flops(envs: EnvConfig, algo: Any, model: ModelConfig, steps: int) -> float:
    """The actor's, on a minibatch or on a step of all envs, whichever is larger."""
    with closing(build_env(envs, fewest_envs(envs), CPU, 0)) as env:
        prepared = algorithm_class(algo).prepare_env(env, model)
        agents = agents_of(algorithm_for(algo, prepared).make_agent(prepared, algo, model))
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        for agent in agents.values():
            raw = {name: agent.observations.raw[name].unsqueeze(0) for name in agent.actor.names}
            agent.actor(agent.preprocess(raw), agent.initial_hidden_states(1).get("actor"))
    minibatch = algo.minibatch_frames(envs.num_envs * steps)
    return counter.get_total_flops() * max(minibatch, envs.num_envs)
