"""All that a run writes or prints. On every rank but 0 it does nothing."""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Any

from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.training.config import Config
from torchrl_ext.training.reporting import Progress, draw_curves
from torchrl_ext.training.run_dir import RunDir


class Record:
    def __init__(self, config: Config, ranks: Ranks) -> None:
        self._config, self._ranks = config, ranks
        self._dir = RunDir(config) if ranks.rank == 0 else None
        self._progress: Progress | None = None
        self._started = 0.0
        self.path = Path(
            os.fsdecode(ranks._send_bytes(bytes(self._dir.path) if self._dir else b""))
        )

    def open(self) -> bytes:
        """The checkpoint to resume from, if any. Rank 0 sends it, so nodes need share no files."""
        return self._ranks._ask_first(self._dir.open if self._dir else bytes)

    def begin(self, frames: int, last_frame: int, path: str) -> None:
        if self._dir is not None:
            config, ranks = self._config, self._ranks
            self._started = time.perf_counter() - self._dir.begin(frames)
            start = f"Resuming at {frames:,} frames:" if frames else "Training"
            print(
                f"{start} {config.algo.name} on {config.env.name}, {ranks.world_size} x "
                f"{ranks.device}, {path} collector, in {self.path}",
                flush=True,
            )
            self._progress = Progress(frames, last_frame, config.logger, self.path)

    def add(self, row: dict[str, Any]) -> None:
        if self._dir is not None and self._progress is not None:
            row = {**row, "seconds": time.perf_counter() - self._started}
            self._dir.append(row)
            self._progress.show(row)

    def save(self, checkpoint: dict[str, Any]) -> None:
        if self._dir is not None:
            self._dir.save_checkpoint(checkpoint)

    def rate(self) -> float:
        """Frames per second over the whole run, without the iteration that traced and compiled."""
        rows = self._dir.rows() if self._dir else []
        seconds = [float(row["seconds"]) for row in rows]
        frames = [int(row["frames"]) for row in rows]
        rate = 0.0
        if len(rows) > 1:
            rate = (frames[-1] - frames[0]) / (seconds[-1] - seconds[0])
        elif rows:
            rate = frames[0] / seconds[0]
        return float(self._ranks._send_bytes(repr(rate).encode()))

    def finish(self, summary: dict[str, Any]) -> None:
        if self._dir is not None:
            self._stop_progress()
            draw_curves(self._dir.rows(), self.path / "curves.png")
            self._dir.finish(summary)
            print(f"{describe(summary)}. Results are in {self.path}", flush=True)

    def close(self) -> None:
        self._stop_progress()
        if self._dir is not None:
            self._dir.close()

    def _stop_progress(self) -> None:
        if self._progress is not None:
            self._progress.close()
            self._progress = None


def describe(result: dict[str, Any]) -> str:
    return (
        f"Evaluation return {result['eval_return']:.1f} +/- {result['eval_return_std']:.1f} "
        f"({result['eval_return_min']:.1f} to {result['eval_return_max']:.1f}) over "
        f"{result['eval_episodes']} episodes"
    )
