"""PQN (Gallici et al., 2025): Q(lambda) on many envs, with LayerNorm and no buffer or target.

torchrl-ext train algo.name=py:pqn.py:PQN env.num_envs=32 rollout_steps=64 total_frames=3e5
"""

import torch
from torch import nn

from torchrl_ext import Actor, Algorithm


class QNetwork(Actor):
    def setup(self):
        layers, width = [], self.sizes.actor_inputs
        for size in self.sizes.hidden:
            layers += [nn.Linear(width, size), nn.LayerNorm(size), nn.ReLU()]
            width = size
        (options,) = self.sizes.discrete
        self.layers = nn.Sequential(*layers, nn.Linear(width, options))
        self.register_buffer("epsilon", torch.ones(()))

    def forward(self, observation):
        return self.layers(observation)

    def act(self, values, explore):
        best = values.argmax(-1)
        if not explore:
            return best
        is_random = torch.rand_like(values[:, 0]) < self.epsilon
        return torch.where(is_random, torch.rand_like(values).argmax(-1), best)


class PQN(Algorithm):
    Actor = QNetwork

    class Config:
        lr: float = 1e-3
        gamma: float = 0.99
        q_lambda: float = 0.95
        epochs: int = 4
        minibatches: int = 16
        epsilon_end: float = 0.1
        exploring_share: float = 0.2
        reward_scale: float = 0.1

    def setup(self):
        self.optimizer = self.adam(self.actor, self.config.lr)

    def update(self, batch):
        config = self.config
        self.optimizer.lr = config.lr * (1 - self.progress)
        self.actor.epsilon.fill_(
            max(config.epsilon_end, 1 - self.progress / config.exploring_share)
        )
        batch["next", "reward"] = batch["next", "reward"] * config.reward_scale
        with torch.no_grad():
            values = [self.outputs(frames).amax(-1) for frames in (batch, batch["next"])]
        batch["target"] = self.advantages(batch, config.gamma, config.q_lambda, *values).target
        return self.fit(self.learn, batch, config.epochs, config.minibatches)

    def learn(self, frames):
        value = self.outputs(frames).gather(-1, frames["sample"]).squeeze(-1)
        loss = (value - frames["target"]).square().mean()
        self.step(self.optimizer, loss, max_grad_norm=10)
        return {"value_loss": loss, "q_value": value.mean()}
