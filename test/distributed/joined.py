"""Run by test_torchrun.py on two ranks."""

import gc

import torch
from torch.nn.parallel import DistributedDataParallel

from torchrl_ext import make_env
from torchrl_ext.algorithms.ppo.algorithm import PPO
from torchrl_ext.collectors.resumable import ResumableCollector
from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.distributed import Ranks, join_ranks
from torchrl_ext.distributed.collectives import check_equal


def learner(num_envs, ranks, fuse):
    torch.manual_seed(ranks.rank)
    env = make_env("torch:Pendulum", num_envs, seed=ranks.rank, max_episode_steps=7)
    config = PPOConfig(epochs=3, minibatches=1, lr_schedule="adaptive")
    return env, PPO.for_run(
        env, config, ModelConfig(hidden=[16]), ranks, total_updates=1, fuse=fuse
    )


with join_ranks("cpu") as ranks:
    env, ppo = learner(4, ranks, fuse=True)
    _, alone = learner(8, Ranks(ranks.device), fuse=False)
    collector = ResumableCollector(env, ppo.policy, ranks.device, 10, fuse=False)
    for _ in range(3):
        batches = [None, None]
        torch.distributed.all_gather_object(batches, batch := collector.rollout())
        ppo.learn_from(batch, 0)
        alone.learn_from(torch.cat(batches), 0)

    seen, network = batch["observation"], DistributedDataParallel(torch.nn.Linear(3, 2))
    with network.no_sync():
        network(seen).square().mean().backward()
    averaged = ranks.average_(torch.cat([p.grad.flatten() for p in network.parameters()]))
    network.zero_grad()
    network(seen).square().mean().backward()
    ddp = torch.cat([p.grad.flatten() for p in network.parameters()])
    del network  # It would keep Gloo's threads beyond Python's end, where they can abort.
    gc.collect()

    try:
        check_equal(ranks, [ppo.optimizer.weights + 1e-7 * ranks.rank], "weights")
    except RuntimeError as error:
        drift = str(error)
    states = {"state": ppo.state_dict(), "alone": alone.state_dict()}
    report = {**states, "averaged": averaged, "ddp": ddp, "observation": seen, "drift": drift}
    torch.save(report, f"rank{ranks.rank}.pt")
