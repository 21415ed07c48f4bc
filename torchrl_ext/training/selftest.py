"""Checks, for `doctor`, that learning and collectives work on a device."""

from __future__ import annotations

import torch

from torchrl_ext.algorithms.ppo import PPO
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.devices import CPU, Device
from torchrl_ext.devices.selftest import expect
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs import make_env


def check_update(device: Device) -> None:
    """One fused update on the device must move the weights as a plain one on the CPU does."""
    env, config = make_env("torch:Pendulum", 4, seed=0), PPOConfig(epochs=2, minibatches=2, lr=1e-2)
    batch, weights = None, []
    for place, fuse in ((CPU, False), (device, True)):
        torch.manual_seed(0)
        with place.activate():
            ppo = PPO(
                env, config, ModelConfig(hidden=[16]), Ranks(place), total_updates=1, fuse=fuse
            )
            if batch is None:
                batch = ResumableCollector(env, ppo.policy, CPU, 16, fuse=False).rollout()
            assert batch is not None
            torch.manual_seed(0)
            ppo.update(batch.to(place.torch, non_blocking=False), 0)
        weights.append(ppo.optimizer.weights)
    expect(weights[1], weights[0], "the update's result", 2e-3)


def check_collectives(ranks: Ranks) -> None:
    mine = torch.full((100_000,), float(ranks.rank + 1), device=ranks.device.torch)
    expect(ranks.broadcast_(mine.clone()), torch.ones(100_000), "the result of a broadcast")
    mean = torch.full((100_000,), (ranks.world_size + 1) / 2)
    expect(ranks.average_(mine), mean, "the result of an all-reduce")
    expect(ranks.sum(torch.ones(1)), torch.tensor([ranks.world_size]), "a sum on the host")
