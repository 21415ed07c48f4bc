"""SAC from TorchRL's modules, loss and replay buffer.

python sac.py [FRAMES]
torchrun --nproc_per_node 2 sac.py --env HalfCheetah-v5 --width 256 --lr 3e-4 1000000
"""

import argparse

import torch
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import LazyTensorStorage
from torchrl.envs import EnvBase, ExplorationType, RewardSum, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal, ValueOperator
from torchrl.objectives import SACLoss, SoftUpdate

import torchrl_ext
from torchrl_ext import make_env
from torchrl_ext.distributed import join_ranks

NEXT_KEYS = ("observation", "reward", "done", "terminated")


def make_networks(env, width):
    (inputs,), spec = env.observation_spec["observation"].shape[1:], env.action_spec_unbatched
    (actions,), hidden = spec.shape, {"num_cells": [width, width], "activation_class": nn.ReLU}
    network = nn.Sequential(MLP(inputs, 2 * actions, **hidden), NormalParamExtractor())
    actor = ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        ["loc", "scale"],
        spec=spec,
        distribution_class=TanhNormal,
        distribution_kwargs={"low": spec.space.low, "high": spec.space.high},
        default_interaction_type=ExplorationType.RANDOM,
    )
    return actor, ValueOperator(MLP(inputs + actions, 1, **hidden), ["observation", "action"])


def descend(optimizer, ranks):
    """One step on the mean of the ranks' gradients."""
    if ranks.world_size > 1:
        gradients = [parameter.grad for parameter in optimizer.param_groups[0]["params"]]
        flat = ranks.average_(nn.utils.parameters_to_vector(gradients))
        nn.utils.vector_to_parameters(flat, gradients)
    optimizer.step()


def run(options, ranks):
    collect, fuse, rollout = torchrl_ext.SyncDataCollector, torchrl_ext.fuse, torchrl_ext.rollout
    if options.stock:
        collect, fuse, rollout = Collector, lambda function: function, EnvBase.rollout

    device, seed = ranks.device.torch, options.seed * ranks.world_size + ranks.rank
    env = make_env(options.env, 1, device).append_transform(RewardSum())
    torch.manual_seed(options.seed)  # The same weights on every rank.
    actor, critic = (network.to(device) for network in make_networks(env, options.width))
    loss = SACLoss(actor, critic, loss_function="l2").to(device)
    targets = SoftUpdate(loss, eps=0.995)
    optimizer = torch.optim.Adam([p for p in loss.parameters() if p.requires_grad], options.lr)
    storage = LazyTensorStorage(min(options.frames, 1_000_000), device=device)
    buffer = ReplayBuffer(storage=storage, batch_size=options.batch_size)

    @fuse
    def update(batch):
        terms = loss(batch)
        optimizer.zero_grad()
        (terms["loss_actor"] + terms["loss_qvalue"] + terms["loss_alpha"]).backward()
        descend(optimizer, ranks)
        targets.step()

    collector = collect(
        env,
        actor,
        frames_per_batch=options.frames_per_batch,
        total_frames=options.frames,
        init_random_frames=options.random_frames,
        device=device,
        auto_register_policy_transforms=False,
    )
    collector.set_seed(seed)  # Other data on each rank.
    keys = ["observation", "action", *(("next", key) for key in NEXT_KEYS)]
    for iteration, batch in enumerate(collector, 1):
        buffer.extend(batch.reshape(-1).select(*keys))
        frames = iteration * options.frames_per_batch
        for _ in range(options.frames_per_batch if frames >= options.random_frames else 0):
            update(buffer.sample())
        returns = batch["next", "episode_reward"][batch["next", "done"]].cpu()
        if ranks.rank == 0 and len(returns):
            print(f"{frames} frames: episode return {returns.mean():.1f}")
    collector.shutdown()

    with torch.no_grad(), set_exploration_type(ExplorationType.DETERMINISTIC):
        episodes = [rollout(env, 1000, actor)["next", "reward"].sum().item() for _ in range(5)]
    if ranks.rank == 0:
        print(f"evaluation return {sum(episodes) / len(episodes):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("frames", nargs="?", type=int, default=20_000, help="on each rank")
    parser.add_argument("--env", default="Pendulum-v1", help="a name that make_env takes")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=64)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--frames-per-batch", type=int, default=200, help="and as many updates")
    parser.add_argument("--random-frames", type=int, default=1000)
    parser.add_argument("--stock", action="store_true", help="TorchRL's collector, and no fuse")
    arguments = parser.parse_args()
    with join_ranks(arguments.device) as joined:
        run(arguments, joined)
