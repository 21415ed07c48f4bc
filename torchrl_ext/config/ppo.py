"""The `algo` keys of PPO."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.schema import derived, key
from torchrl_ext.errors import UsageError


@dataclass(kw_only=True)
class PPOConfig:
    name: Literal["ppo"] = key("ppo", "The algorithm")
    lr: float = key(3e-4, "Adam's learning rate at the start", above=0)
    lr_schedule: Literal["linear", "constant", "adaptive"] = key(
        "linear", "linear falls to 0, constant stays, adaptive follows target_kl"
    )
    target_kl: float = key(0.01, "The KL that the adaptive schedule aims at", above=0)
    stop_kl: float | None = key(None, "Skip the remaining epochs after one above this KL", above=0)
    epochs: int = key(10, "Passes over each batch", low=1, high=1000)
    minibatches: int = key(8, "Updates per pass", low=1)
    gamma: float = key(0.99, "The discount", low=0, high=1)
    gae_lambda: float = key(0.95, "GAE's trade of bias against variance", low=0, high=1)
    clip: float = key(0.2, "How far the probability ratio may leave 1", above=0)
    value_clip: float | None = key(None, "How far the value may move; null is no limit", above=0)
    value_coef: float = key(0.5, "The weight of the critic's squared error", low=0)
    entropy_coef: float = key(0.0, "The weight of the entropy bonus", low=0)
    max_grad_norm: float | None = key(0.5, "Clips the gradient's norm; null does not", above=0)
    normalize_advantages: bool = key(True, "Scale them to mean 0 and deviation 1 over all ranks")
    normalize_rewards: bool = key(True, "Divide by the deviation of the discounted return")
    version: int = derived(2)  # The run's.

    def updates_per_batch(self, batch_frames: int) -> float:
        return self.epochs * self.minibatches

    def minibatch_frames(self, batch_frames: int) -> float:
        return batch_frames / self.minibatches

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        if model.recurrent and self.minibatches > num_envs:
            raise UsageError(
                f"A recurrent policy learns from whole rollouts, so algo.minibatches="
                f"{self.minibatches} cannot be above env.num_envs={num_envs}."
            )
        if self.minibatches > num_envs * rollout_steps:
            raise UsageError(
                f"algo.minibatches={self.minibatches} is above the {num_envs * rollout_steps} "
                "frames of a batch. Lower it, or raise env.num_envs or rollout_steps."
            )
