"""A robot-sized workload: 48 observations, 12 actions and a 512x256x128 policy."""

import torch
import workloads
from tensordict.nn import NormalParamExtractor, TensorDictModule
from torch import nn
from torchrl.data import Bounded
from torchrl.modules import MLP, ProbabilisticActor, TanhNormal

HIDDEN = [512, 256, 128]


class Wide(workloads.StatefulEnv):
    """Dynamics that cost next to nothing, so that the networks decide the speed."""

    def __init__(self, num_envs, device="cpu"):
        super().__init__(num_envs, 48, device)
        self.action_spec = Bounded(-1.0, 1.0, (num_envs, 12))

    def draw_state(self):
        return torch.rand(*self.batch_size, 48, device=self.device) - 0.5

    def observe(self):
        return self.state.clone()

    def _step(self, tensordict):
        self.state = 0.95 * self.state + 0.05 * torch.cat([tensordict["action"]] * 4, -1)
        cost = self.state.square().mean(-1)
        return self.transition(-cost, torch.zeros_like(cost, dtype=torch.bool))


def wide(num_envs, device="cpu"):
    return workloads.with_episode_stats(Wide(num_envs, device), 200)


def policy(inputs=48, actions=12, hidden=HIDDEN):
    body = MLP(inputs, 2 * actions, num_cells=hidden, activation_class=nn.Tanh)
    network = nn.Sequential(body, NormalParamExtractor())
    return ProbabilisticActor(
        TensorDictModule(network, ["observation"], ["loc", "scale"]),
        in_keys=["loc", "scale"],
        distribution_class=TanhNormal,
        return_log_prob=True,
    )
