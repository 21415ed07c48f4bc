"""The tasks and settings that every contender in a training benchmark trains with."""

from typing import NamedTuple

import torch
from tensordict import TensorDict

from workloads import policies, torch_envs

# PPO.
STEPS = 32
EPOCHS = 4
MINIBATCHES = 4
TIME_LIMIT = 200

# SAC and DQN.
BATCH_SIZE = 256
OFF_POLICY_ENVS = 4
OFF_POLICY_STEPS = 16
BUFFER_FRAMES = 100_000


class Task(NamedTuple):
    factory: object  # Gives the TorchRL env.
    dynamics: type
    observations: int
    actions: int
    hidden: list


PENDULUM = Task(torch_envs.pendulum, torch_envs.Pendulum, 3, 1, policies.HIDDEN)
WIDE = Task(torch_envs.wide, torch_envs.Wide, 48, 12, policies.WIDE_HIDDEN)


class OffPolicyTask(NamedTuple):
    algorithm: str
    env: str
    observations: int
    actions: int
    updates_per_frame: float


SAC = OffPolicyTask("sac", "Pendulum-v1", 3, 1, 1.0)
DQN = OffPolicyTask("dqn", "CartPole-v1", 4, 2, 0.5)


class Bare:
    """A task's dynamics without TorchRL's checks and transforms, for peers that need neither."""

    def __init__(self, task, num_envs, device):
        self.env, self.steps = task.dynamics(num_envs, device), 0

    def step(self, action):
        """The observation, the reward, and whether every env has just been reset."""
        data = self.env._step(TensorDict(action=action, batch_size=self.env.batch_size))
        self.steps += 1
        if self.steps % TIME_LIMIT:
            return data["observation"], data["reward"][:, 0], False
        return self.env._reset()["observation"], data["reward"][:, 0], True

    def flags(self, value):
        return torch.full(self.env.batch_size, value, device=self.env.device)
