"""The `algo` keys of the algorithms that learn from a replay buffer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.replay import ReplayConfig
from torchrl_ext.config.schema import key
from torchrl_ext.errors import UsageError


@dataclass(kw_only=True)
class OffPolicyConfig(ReplayConfig):
    name: str = key("", "The algorithm")
    lr: float = key(3e-4, "Adam's learning rate at the start", above=0)
    lr_schedule: Literal["constant", "linear"] = key("constant", "constant, or linear down to 0")
    updates_per_frame: float = key(
        1.0, "Updates for each frame that a rank collects", above=0, high=1000
    )
    random_frames: int = key(
        5000,
        "Frames before the first update, over all ranks. Actions are random until then, except "
        "with init_from",
        low=0,
    )
    tau: float = key(0.005, "How far the target networks move at a time", above=0, high=1)
    max_grad_norm: float | None = key(None, "Clips the gradient's norm; null does not", above=0)

    def updates_per_batch(self, batch_frames: int) -> float:
        return batch_frames * self.updates_per_frame

    def minibatch_frames(self, batch_frames: int) -> float:
        return self.batch_size

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        if model.recurrent:
            raise UsageError(f"{self.name} replays single steps, so model.recurrent needs ppo.")
        if model.shared_cnn:
            raise UsageError(f"{self.name} trains each network apart; model.shared_cnn needs ppo.")
        if model.state_dependent_std or model.action_scale != 1:
            raise UsageError(
                f"model.state_dependent_std and model.action_scale need ppo, not {self.name}. "
                "For the size of actions, there is model.action_range."
            )
        self.check_replay(num_envs * rollout_steps)


@dataclass(kw_only=True)
class TwinCriticConfig(OffPolicyConfig):
    atoms: int | None = key(
        None, "The critics give a distribution over so many returns", low=2, high=1001
    )
    value_range: list[float] | None = key(
        None, "The [lowest, highest] return of the atoms; null fits that range to the returns"
    )
    critic_warm_up: int = key(
        5000, "With init_from a clone, the first updates, in which only the critics learn", low=0
    )

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        super().check(num_envs, rollout_steps, model)
        ends = self.value_range
        if self.atoms is not None and ends is not None and (len(ends) != 2 or ends[0] >= ends[1]):
            raise UsageError(
                "algo.value_range must be [low, high], wide enough for all discounted returns, or "
                "null to have it fitted."
            )


@dataclass(kw_only=True)
class SACConfig(TwinCriticConfig):
    name: str = key("sac", "The algorithm")
    alpha_init: float = key(1.0, "The first weight of the entropy, which is then learnt", above=0)
    target_entropy: float | None = key(
        None,
        "The entropy to aim at; null is minus the action's size, or for discrete actions half of "
        "the most that they can have",
    )


@dataclass(kw_only=True)
class TD3Config(TwinCriticConfig):
    name: str = key("td3", "The algorithm")
    policy_delay: int = key(2, "Updates of the critics for each of the actor", low=1, high=8)
    exploration_noise: float = key(0.1, "Standard deviation on actions, scaled to [-1, 1]", low=0)
    target_noise: float = key(0.2, "Standard deviation of the noise on the target's actions", low=0)
    target_noise_clip: float = key(0.5, "The limit of the noise on the target's actions", low=0)


@dataclass(kw_only=True)
class DQNConfig(OffPolicyConfig):
    name: str = key("dqn", "The algorithm")
    value_loss: Literal["squared", "huber"] = key("squared", "huber takes large errors lightly")
    target_every: int = key(1, "Updates between moves of the target network", low=1, high=1_000_000)
    epsilon_end: float = key(
        0.05, "The last probability of a random action; the first is 1", low=0, high=1
    )
    epsilon_frames: int = key(100_000, "Frames over which epsilon falls, over all ranks", low=1)

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        super().check(num_envs, rollout_steps, model)
        if model.action_range is not None or model.critic_hidden is not None:
            raise UsageError(
                "dqn has discrete actions and one network. Leave out model.action_range and "
                "model.critic_hidden."
            )


@dataclass(kw_only=True)
class CrossQConfig(SACConfig):
    name: str = key("crossq", "The algorithm")
    policy_delay: int = key(3, "Updates of the critics for each of the actor", low=1, high=8)
    renorm_warm_up: int = key(
        100_000, "A network's updates with plain batch normalisation, before it renormalises", low=1
    )

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        super().check(num_envs, rollout_steps, model)
        if self.atoms is not None or self.tau != SACConfig().tau:
            raise UsageError(
                "crossq has no target networks, which algo.atoms and algo.tau need. Leave those "
                "out, or use sac."
            )
        if model.factory is not None:
            raise UsageError(
                "crossq needs batch renormalisation in its networks, so it builds them itself. "
                "Leave model.factory out, or use sac."
            )
        if self.batch_size < 2:
            raise UsageError("crossq normalises by each minibatch. Raise algo.batch_size above 1.")
