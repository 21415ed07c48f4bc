"""Double DQN in a loop of one's own: TorchRL's loss and buffer, and torchrl_ext's collector.

python dqn.py [FRAMES]
"""

import sys

import torch
from tensordict.nn import TensorDictSequential
from torchrl.data import ReplayBuffer
from torchrl.data.replay_buffers import LazyTensorStorage
from torchrl.envs import RewardSum
from torchrl.modules import MLP, EGreedyModule, QValueActor
from torchrl.objectives import DQNLoss, SoftUpdate

from torchrl_ext import SyncDataCollector, make_env, resolve_device

BATCH = 200


def main(frames):
    torch.manual_seed(0)
    device = resolve_device("auto").torch
    env = make_env("torch:CartPole", 8, device, seed=0).append_transform(RewardSum())
    network = MLP(4, 2, num_cells=[64, 64], activation_class=torch.nn.ReLU, device=device)
    values = QValueActor(network, spec=env.action_spec_unbatched, action_space="categorical")
    explore = EGreedyModule(env.action_spec_unbatched, 1.0, 0.05, frames // 4, device=device)
    loss = DQNLoss(values, loss_function="smooth_l1", double_dqn=True, action_space="categorical")
    targets, optimizer = SoftUpdate(loss, tau=0.02), torch.optim.Adam(loss.parameters(), 1e-3)
    buffer = ReplayBuffer(storage=LazyTensorStorage(frames, device=device), batch_size=128)

    policy = TensorDictSequential(values, explore)
    options = {"total_frames": frames, "auto_register_policy_transforms": False}
    for batch in SyncDataCollector(env, policy, frames_per_batch=BATCH, **options):
        buffer.extend(batch.reshape(-1))
        explore.step(BATCH)
        for _ in range(BATCH // 4):
            optimizer.zero_grad()
            loss(buffer.sample())["loss"].backward()
            optimizer.step()
            targets.step()
        if len(returns := batch["next", "episode_reward"][batch["next", "done"]]):
            print(f"{len(buffer)} frames: episode return {returns.mean():.1f}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 40_000)
