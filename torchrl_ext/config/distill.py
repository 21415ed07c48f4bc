"""The `algo` keys of distillation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.ppo import PPOConfig
from torchrl_ext.config.schema import key, leaves


@dataclass(kw_only=True)
class DistillConfig:
    name: str = key("distill", "The algorithm")
    teacher: str | None = key(None, "The run or the checkpoint whose actions the student learns")
    lr: float = key(3e-3, "Adam's learning rate at the start", above=0)
    lr_schedule: Literal["linear", "constant"] = key("linear", "linear down to 0, or constant")
    epochs: int = key(8, "Passes over each batch", low=1, high=1000)
    minibatches: int = key(4, "Updates per pass", low=1)
    max_grad_norm: float | None = key(1.0, "Clips each network's gradient; null does not", above=0)
    gamma: float = key(0.99, "The discount of the critic that PPO can go on with", low=0, high=1)
    normalize_rewards: bool = key(True, "The critic learns from rewards that are scaled as in PPO")

    def as_ppo(self) -> PPOConfig:
        shared = {name: value for name, value, _ in leaves(self) if name not in ("name", "teacher")}
        return PPOConfig(**shared, separate_grad_norms=True)

    def updates_per_batch(self, batch_frames: int) -> float:
        return self.as_ppo().updates_per_batch(batch_frames)

    def minibatch_frames(self, batch_frames: int) -> float:
        return self.as_ppo().minibatch_frames(batch_frames)

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        self.as_ppo().check(num_envs, rollout_steps, model)
