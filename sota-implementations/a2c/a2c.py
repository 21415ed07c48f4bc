"""Advantage actor-critic (Mnih et al., 2016), as an algorithm for the trainer.

torchrl-ext train algo.name=py:a2c.py:A2C rollout_steps=32 model.normalize_observations=false
"""

import torch

from torchrl_ext import Algorithm


class A2C(Algorithm):
    class Config:
        lr: float = 3e-3
        gamma: float = 0.99
        entropy_coef: float = 0.01
        reward_scale: float = 0.02

    def setup(self):
        self.optimizer = torch.optim.Adam(self.agent.parameters(), self.config.lr)

    def update(self, batch):
        self.optimizer.param_groups[0]["lr"] = self.config.lr * (1 - self.progress)
        log_prob, entropy, value = self.predict(batch)
        advantage = self.returns(batch["next"]) - value
        weight = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        policy_loss = -(log_prob * weight.detach()).mean()
        value_loss = advantage.square().mean()
        loss = policy_loss + 0.5 * value_loss - self.config.entropy_coef * entropy
        self.step(self.optimizer, loss)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}

    @torch.no_grad()
    def returns(self, after):
        """Discounted rewards. The critic stands in for what follows a time limit or the batch."""
        reward, done, terminated = (after[k].squeeze(-1) for k in ("reward", "done", "terminated"))
        reward, beyond = reward * self.config.reward_scale, self.value(after) * ~terminated
        returns, rest = torch.zeros_like(reward), beyond[:, -1]
        for step in reversed(range(reward.shape[1])):
            rest = torch.where(done[:, step], beyond[:, step], rest)
            returns[:, step] = rest = reward[:, step] + self.config.gamma * rest
        return returns
