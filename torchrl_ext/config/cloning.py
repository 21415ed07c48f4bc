"""The `algo` keys of behaviour cloning."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from torchrl_ext.config.model import ModelConfig
from torchrl_ext.config.schema import key
from torchrl_ext.errors import UsageError


@dataclass(kw_only=True)
class CloningConfig:
    name: str = key("bc", "The algorithm")
    demonstrations: str | None = key(
        None, "The logged episodes to clone: FILE.npz or minari:DATASET_ID"
    )
    lr: float = key(1e-3, "Adam's learning rate at the start", above=0)
    lr_schedule: Literal["linear", "constant"] = key("linear", "linear down to 0, or constant")
    batch_size: int = key(256, "Frames in each rank's minibatch", low=1)
    updates_per_iteration: int = key(100, "Updates for each row of metrics", low=1, high=100_000)
    sequence_steps: int = key(
        16, "The steps through which a recurrent policy's gradient flows", low=1, high=1024
    )
    max_grad_norm: float | None = key(1.0, "Clips the gradient's norm; null does not", above=0)
    buffer_on_host: bool = key(False, "Keep the episodes in host memory, not on the device")

    @property
    def iteration_frames(self) -> int:
        """What each rank draws from its episodes, in place of a batch that it would collect."""
        return self.updates_per_iteration * self.batch_size

    def updates_per_batch(self, batch_frames: int) -> float:
        return self.updates_per_iteration

    def minibatch_frames(self, batch_frames: int) -> float:
        return self.batch_size

    def check(self, num_envs: int, rollout_steps: int, model: ModelConfig) -> None:
        if model.recurrent and self.batch_size % self.sequence_steps:
            raise UsageError(
                f"A recurrent policy learns from whole sequences, so algo.batch_size="
                f"{self.batch_size} has to be a multiple of algo.sequence_steps="
                f"{self.sequence_steps}."
            )
