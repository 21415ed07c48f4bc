"""Shows a run's progress on the terminal."""

from __future__ import annotations

import sys
import time
from typing import Any

from tqdm import tqdm

SECONDS_BETWEEN_LINES = 5.0
BAR = "{percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"


class Progress:
    """A bar on a terminal, and a line every few seconds elsewhere."""

    def __init__(self, frames: int, total: int) -> None:
        self._total, self._return, self._printed = total, "-", float("-inf")
        self._bar = None
        if sys.stdout.isatty():
            self._bar = tqdm(
                initial=frames, total=total, unit_scale=True, bar_format=BAR, file=sys.stdout
            )

    def show(self, row: dict[str, Any]) -> None:
        frames = row["frames"]
        if row["episode_return"] is not None:
            self._return = f"{row['episode_return']:.1f}"
        text = f"return {self._return}, {row['frames_per_second']:,.0f} frames/s"
        if self._bar is not None:
            self._bar.set_postfix_str(text, refresh=False)
            self._bar.update(frames - self._bar.n)
        elif frames >= self._total or time.monotonic() - self._printed >= SECONDS_BETWEEN_LINES:
            self._printed = time.monotonic()
            print(f"{frames:,}/{self._total:,} frames, {text}", flush=True)

    def say(self, line: str) -> None:
        tqdm.write(line, sys.stdout)
        sys.stdout.flush()

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()
