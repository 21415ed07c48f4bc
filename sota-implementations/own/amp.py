"""PPO with a learnt reward for style: adversarial motion priors (Peng et al., 2021).

torchrl-ext train sac/pendulum run_dir=runs/expert
torchrl-ext eval runs/expert --record motions.npz
torchrl-ext train ppo/pendulum algo.name=py:amp.py:AMP algo.motions=motions.npz
"""

import numpy as np
import torch
from torch import nn
from torchrl.modules import MLP

from torchrl_ext import Algorithm


class AMP(Algorithm):
    extends = "ppo"

    class Config:
        motions: str = "motions.npz"
        task_weight: float = 0.0  # Of the env's own reward.
        style_weight: float = 1.0
        discriminator_lr: float = 1e-3
        gradient_penalty: float = 0.1

    def setup(self):
        with np.load(self.config.motions) as file:
            steps = np.concatenate([file["observations"], file["next_observations"]], -1)
        self.motions = torch.tensor(steps, dtype=torch.float32, device=self.device)
        self.mean, self.std = self.motions.mean(0), self.motions.std(0) + 1e-3
        self.discriminator = MLP(steps.shape[1], 1, num_cells=[64, 64], activation_class=nn.ReLU)
        self.optimizer = self.adam(self.discriminator, self.config.discriminator_lr)

    def scaled_steps(self, frames):
        steps = torch.cat([frames["observation"], frames["next", "observation"]], -1)
        return (steps.float() - self.mean) / self.std

    def reward(self, batch):
        score = self.discriminator(self.scaled_steps(batch))
        style = (1 - 0.25 * (score - 1).square()).clamp_min(0)
        return self.config.task_weight * batch["next", "reward"] + self.config.style_weight * style

    def update(self, batch):
        return self.fit(self.learn, batch, minibatches=8)

    def learn(self, frames):
        """The expert's steps are to score 1, and the policy's -1."""
        rows = torch.randint(len(self.motions), frames.shape, device=self.device)
        expert = ((self.motions[rows] - self.mean) / self.std).requires_grad_()
        real, fake = self.discriminator(expert), self.discriminator(self.scaled_steps(frames))
        (slope,) = torch.autograd.grad(real.sum(), expert, create_graph=True)
        loss = (real - 1).square().mean() + (fake + 1).square().mean()
        self.step(
            self.optimizer, loss + self.config.gradient_penalty * slope.square().sum(-1).mean()
        )
        return {"expert_score": real.mean(), "policy_score": fake.mean()}
