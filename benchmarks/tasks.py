"""What the training rows train on, for every contender."""

from typing import NamedTuple

import torch
import wide
import workloads
from tensordict import TensorDict

STEPS, EPOCHS, MINIBATCHES, TIME_LIMIT = 32, 4, 4, 200


class Task(NamedTuple):
    factory: object  # Gives the TorchRL env.
    dynamics: type
    observations: int
    actions: int
    hidden: list


PENDULUM = Task(workloads.pendulum, workloads.Pendulum, 3, 1, [64, 64])
WIDE = Task(wide.wide, wide.Wide, 48, 12, wide.HIDDEN)

BATCH_SIZE, OFF_POLICY_ENVS, OFF_POLICY_STEPS, BUFFER_FRAMES = 256, 4, 16, 100_000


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
