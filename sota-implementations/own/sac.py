"""SAC, written as an algorithm of one's own, on the trainer's replay buffer.

torchrl-ext train algo.name=py:sac.py:SAC env.name=gym:Pendulum-v1 env.num_envs=4 \
    rollout_steps=16 model.normalize_observations=false total_frames=2e4
"""

import copy
import math

import torch
from torch import nn
from torchrl.modules import MLP

from torchrl_ext import Actor, Algorithm


def network(inputs, outputs, hidden):
    return MLP(inputs, outputs, num_cells=hidden, activation_class=nn.ReLU)


class SquashedGaussian(Actor):
    def setup(self):
        sizes = self.sizes
        self.layers = network(sizes.actor_inputs, 2 * sizes.continuous, sizes.hidden)

    def forward(self, observation):
        return self.layers(observation)

    def act(self, outputs, explore):
        return self.draw(outputs)[0] if explore else outputs.chunk(2, -1)[0].tanh()

    def draw(self, outputs):
        """An action, and its log probability."""
        mean, log_std = outputs.chunk(2, -1)
        log_std, noise = log_std.clamp(-10, 2), torch.randn_like(mean)
        action = (mean + noise * log_std.exp()).tanh()
        log_prob = -0.5 * (noise.square() + math.log(2 * math.pi)) - log_std
        return action, (log_prob - (1 + 1e-6 - action.square()).log()).sum(-1, keepdim=True)


class SAC(Algorithm):
    Actor = SquashedGaussian

    class Config:
        lr: float = 1e-3
        tau: float = 0.005
        first_frames: int = 2000
        # The replay buffer reads these.
        gamma: float = 0.98
        n_step: int = 1
        batch_size: int = 256
        buffer_frames: int = 100_000

    def setup(self):
        inputs = self.sizes.critic_inputs + self.sizes.continuous
        self.critics = nn.ModuleList(network(inputs, 1, self.sizes.hidden) for _ in range(2))
        self.targets = copy.deepcopy(self.critics)
        self.log_alpha = nn.Parameter(torch.zeros(()))
        self.critic_optimizer = self.adam(self.critics, self.config.lr)
        self.optimizer = self.adam([self.actor, self.log_alpha], self.config.lr)
        self.buffer = self.replay_buffer()

    def update(self, batch):
        self.buffer.add(batch)
        if len(self.buffer) >= self.config.first_frames:
            return self.buffer.fit(self.learn, updates=batch.numel())

    def q_values(self, critics, frames, action):
        inputs = torch.cat([self.observe(frames), action], -1)
        return [critic(inputs) for critic in critics]

    def learn(self, frames):
        after, alpha = frames["next"], self.log_alpha.detach().exp()
        with torch.no_grad():
            action, log_prob = self.actor.draw(self.outputs(after))
            value = torch.minimum(*self.q_values(self.targets, after, action)) - alpha * log_prob
            target = after["reward"] + frames["discount"] * value
        values = self.q_values(self.critics, frames, frames["sample"])
        value_loss = sum((value - target).square().mean() for value in values)
        self.step(self.critic_optimizer, value_loss)

        action, log_prob = self.actor.draw(self.outputs(frames))
        value = torch.minimum(*self.q_values(self.critics, frames, action))
        policy_loss, entropy = (alpha * log_prob - value).mean(), -log_prob.detach().mean()
        self.step(self.optimizer, policy_loss + self.log_alpha * (entropy + self.sizes.continuous))
        with torch.no_grad():
            targets, sources = list(self.targets.parameters()), list(self.critics.parameters())
            torch._foreach_lerp_(targets, sources, self.config.tau)
        return {"value_loss": value_loss, "policy_loss": policy_loss, "entropy": entropy}
