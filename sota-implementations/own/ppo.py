"""PPO, written as an algorithm of one's own. It also takes model.recurrent.

torchrl-ext train algo.name=py:ppo.py:PPO total_frames=1e5
"""

import torch

from torchrl_ext import Algorithm


class PPO(Algorithm):
    class Config:
        lr: float = 1e-3
        gamma: float = 0.98
        gae_lambda: float = 0.95
        epochs: int = 10
        minibatches: int = 8
        clip: float = 0.2
        reward_scale: float = 0.05

    def setup(self):
        self.optimizer = self.adam(self.agent, self.config.lr, eps=1e-5)

    def update(self, batch):
        config = self.config
        self.optimizer.lr = config.lr * (1 - self.progress)
        batch["next", "reward"] = batch["next", "reward"] * config.reward_scale
        advantage, target = self.advantages(batch, config.gamma, config.gae_lambda, batch["value"])
        batch["advantage"] = (advantage - advantage.mean()) / (advantage.std() + 1e-8)
        batch["target"] = target
        return self.fit(self.learn, batch, config.epochs, config.minibatches)

    def learn(self, frames):
        log_prob, entropy, value = self.predict(frames)
        ratio, advantage = (log_prob - frames["log_prob"]).exp(), frames["advantage"]
        clipped = ratio.clamp(1 - self.config.clip, 1 + self.config.clip)
        policy_loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
        value_loss = (value - frames["target"]).square().mean()
        self.step(self.optimizer, policy_loss + 0.5 * value_loss, max_grad_norm=0.5)
        return {"policy_loss": policy_loss, "value_loss": value_loss, "entropy": entropy}
