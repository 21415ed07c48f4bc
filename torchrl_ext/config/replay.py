"""The keys of a replay buffer."""

from __future__ import annotations

from dataclasses import dataclass

from torchrl_ext.config.schema import key
from torchrl_ext.errors import UsageError


@dataclass(kw_only=True)
class ReplayConfig:
    gamma: float = key(0.99, "The discount", low=0, high=1)
    n_step: int = key(1, "Rewards that a target sums before it bootstraps", low=1, high=100)
    batch_size: int = key(256, "Frames in each rank's minibatch", low=1)
    buffer_frames: int = key(1_000_000, "The size of each rank's replay buffer", low=1)
    buffer_on_host: bool = key(False, "Keep the buffer in host memory, not on the device")
    prioritized: bool = key(False, "Replay frames with large TD errors more often")
    priority_alpha: float = key(
        0.6, "A frame's priority is its TD error to this power; 0 is uniform", low=0, high=1
    )
    priority_beta: float = key(
        0.4, "How far importance weights undo the bias of priorities; 1 is fully", low=0, high=1
    )
    hindsight: bool = key(False, "Also replay episodes with the goals that they have reached")
    hindsight_goals: int = key(4, "Relabelled copies of each frame, for hindsight", low=1, high=64)
    hindsight_steps: int = key(
        200, "A copy's goal was achieved within so many steps of its frame", low=1, high=100_000
    )
    demonstrations: str | None = key(
        None, "Logged episodes that fill the buffer first: FILE.npz or minari:DATASET_ID"
    )

    def check_replay(self, batch_frames: int) -> None:
        if self.buffer_frames < batch_frames:
            raise UsageError(
                f"algo.buffer_frames={self.buffer_frames} cannot hold the "
                f"{batch_frames} frames of one batch. Raise it."
            )
        if self.hindsight and self.buffer_frames < batch_frames * (1 + self.hindsight_goals):
            raise UsageError(
                f"algo.buffer_frames={self.buffer_frames} cannot hold the {batch_frames} frames of "
                f"one batch with algo.hindsight_goals={self.hindsight_goals} copies of each. "
                "Raise it."
            )
