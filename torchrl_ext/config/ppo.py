"""The `algo` keys of PPO."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.schema import key
from torchrl_ext.errors import UsageError


@dataclass(kw_only=True)
class SymmetryConfig:
    mirror: str | None = key(None, "FILE:FUNCTION that mirrors observations and actions")
    augment: bool = key(True, "Learn from the mirror image of each frame too")
    loss_coef: float = key(0.0, "The weight of a loss on the policy's lack of symmetry", low=0)

    def check(self, model: ModelConfig) -> None:
        if self.loss_coef and not self.mirror:
            raise UsageError("algo.symmetry.loss_coef needs a function in algo.symmetry.mirror.")
        if self.mirror and model.recurrent:
            raise UsageError(
                "A hidden state has no mirror image. Leave out model.recurrent or algo.symmetry."
            )


@dataclass(kw_only=True)
class RNDConfig:
    weight: float = key(
        0.0, "The weight of the reward for novel observations; 0 is no curiosity", low=0
    )
    final_weight: float | None = key(None, "What algo.rnd.weight moves to; null keeps it", low=0)
    from_frames: int = key(0, "The frame at which that weight starts to move", low=0)
    until_frames: int | None = key(
        None, "The frame at which that weight arrives; null is total_frames", low=0
    )
    keys: list[str] | None = key(
        None, "The observations that are to be novel; null is what the critic sees"
    )
    hidden: list[int] = key(
        [64, 64], "The hidden layer sizes of the target and the predictor", low=1, high=16_384
    )
    outputs: int = key(16, "The output size of the target and the predictor", low=1, high=16_384)
    lr: float = key(1e-3, "Adam's learning rate for the predictor", above=0)
    updates: int = key(4, "The predictor's updates on each batch", low=1, high=32)

    @property
    def enabled(self) -> bool:
        return bool(self.weight or self.final_weight)

    def check(self, batch_frames: int) -> None:
        if self.final_weight is None and (self.from_frames or self.until_frames is not None):
            raise UsageError("algo.rnd.from_frames and until_frames need algo.rnd.final_weight.")
        if self.until_frames is not None and self.until_frames < self.from_frames:
            raise UsageError("algo.rnd.until_frames cannot come before algo.rnd.from_frames.")
        if self.keys == []:
            raise UsageError("algo.rnd.keys cannot be empty; null is what the critic sees.")
        if self.enabled and self.updates > batch_frames:
            raise UsageError(f"algo.rnd.updates is above the {batch_frames} frames of a batch.")


@dataclass(kw_only=True)
class PPOConfig:
    name: str = key("ppo", "The algorithm")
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
    adam_eps: float = key(1e-5, "What Adam adds to each gradient's scale", low=1e-15, high=1)
    separate_grad_norms: bool = key(False, "Clip the actor's and the critic's gradients apart")
    normalize_advantages: bool = key(True, "Standardise the advantages over all ranks")
    normalize_rewards: bool = key(
        True, "Divide rewards by the standard deviation of the discounted return"
    )
    normalize_values: bool = key(False, "The critic learns standardised targets")
    symmetry: SymmetryConfig = field(default_factory=SymmetryConfig)
    rnd: RNDConfig = field(default_factory=RNDConfig)

    def updates_per_batch(self, batch_frames: int) -> float:
        return self.epochs * self.minibatches

    def minibatch_frames(self, batch_frames: int) -> float:
        return batch_frames / self.minibatches

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        self.symmetry.check(model)
        self.rnd.check(num_envs * rollout_steps)
        if self.normalize_values and model.factory:
            raise UsageError(
                "algo.normalize_values rescales the last layer of the built-in critic. With "
                "model.factory, use algo.normalize_rewards."
            )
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
