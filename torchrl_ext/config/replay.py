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
    hindsight: bool = key(False, "Also replay episodes with the goals that they have reached")
    demonstrations: str | None = key(
        None, "Logged episodes that fill the buffer first: FILE.npz or minari:DATASET_ID"
    )

    def check_replay(self, batch_frames: int) -> None:
        if self.buffer_frames < batch_frames:
            raise UsageError(
                f"algo.buffer_frames={self.buffer_frames} cannot hold the "
                f"{batch_frames} frames of one batch. Raise it."
            )
