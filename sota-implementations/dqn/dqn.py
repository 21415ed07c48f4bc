"""Double DQN from TorchRL's modules, loss and replay buffer.

python dqn.py [FRAMES]
"""

import argparse

import torch
from tensordict.nn import TensorDictSequential
from torch import nn
from torchrl.collectors import Collector
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import LazyTensorStorage
from torchrl.envs import EnvBase, RewardSum
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, HardUpdate

import torchrl_ext
from torchrl_ext import make_env, resolve_device

NEXT_KEYS = ("observation", "reward", "done", "terminated")


def run(options):
    collect, fuse, rollout = torchrl_ext.SyncDataCollector, torchrl_ext.fuse, torchrl_ext.rollout
    if options.stock:
        collect, fuse, rollout = Collector, lambda function: function, EnvBase.rollout

    torch.manual_seed(options.seed)
    device = resolve_device(options.device).torch
    env = make_env(options.env, options.num_envs, device, seed=options.seed)
    env, spec = env.append_transform(RewardSum()), env.action_spec_unbatched
    inputs = env.observation_spec["observation"].shape[-1]
    network = MLP(inputs, spec.n, num_cells=[120, 84], activation_class=nn.ReLU, device=device)
    values = QValueActor(network, spec=spec, action_space="categorical")
    explore = EGreedyModule(spec, 1.0, 0.05, options.frames // 4, device=device)
    loss = DQNLoss(values, loss_function="smooth_l1", double_dqn=True, action_space="categorical")
    targets = HardUpdate(loss.to(device), value_network_update_interval=50)
    optimizer = torch.optim.Adam(loss.parameters(), options.lr)
    storage = LazyTensorStorage(options.buffer_size, device=device)
    buffer = ReplayBuffer(storage=storage, batch_size=128)

    @fuse
    def update(batch):
        optimizer.zero_grad()
        loss(batch)["loss"].backward()
        nn.utils.clip_grad_norm_(loss.parameters(), 10.0)
        optimizer.step()
        targets.step()

    collector = collect(
        env,
        TensorDictSequential(values, explore),
        frames_per_batch=options.frames_per_batch,
        total_frames=options.frames,
        device=device,
        auto_register_policy_transforms=False,
    )
    keys = ["observation", "action", *(("next", key) for key in NEXT_KEYS)]
    for iteration, batch in enumerate(collector, 1):
        buffer.extend(batch.reshape(-1).select(*keys))
        explore.step(options.frames_per_batch)
        for _ in range(options.updates):
            update(buffer.sample())
        returns = batch["next", "episode_reward"][batch["next", "done"]].cpu()
        if len(returns):
            frames = iteration * options.frames_per_batch
            print(f"{frames} frames: episode return {returns.mean():.1f}")
    collector.shutdown()

    env = make_env(options.env, 1, device, seed=options.seed + 10_000)
    with torch.no_grad():
        episodes = [rollout(env, 1000, values)["next", "reward"].sum().item() for _ in range(5)]
    print(f"evaluation return {sum(episodes) / len(episodes):.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("frames", nargs="?", type=int, default=40_000)
    parser.add_argument("--env", default="torch:CartPole", help="a name that make_env takes")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--num-envs", type=int, default=8)
    parser.add_argument("--frames-per-batch", type=int, default=200)
    parser.add_argument("--updates", type=int, default=50, help="after each batch")
    parser.add_argument("--buffer-size", type=int, default=50_000)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--stock", action="store_true", help="TorchRL's collector, and no fuse")
    run(parser.parse_args())
