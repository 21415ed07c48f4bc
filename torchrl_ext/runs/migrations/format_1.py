"""From format 1 to 2. It held replay buffers whole, and knew no callbacks or state of envs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch

CHUNK_BYTES = 1 << 22


def upgrade(state: dict[str, Any]) -> tuple[dict[str, Any], Iterator[dict[str, Any]]]:
    buffers = {}
    for rank, own in enumerate(state["ranks"]):
        env = {"transforms": [], "of_format_1": True}
        own |= {"env_state": env, "env_settings": {}, "callbacks": []}
        if replay := own["experience"]:
            frames = replay.pop("frames")
            replay["count"] = len(frames.get("reward", ()))
            if replay["count"]:
                buffers[rank] = frames, replay["count"], replay["cursor"]
    return state | {"format": 2, "interface": None, "eval_return": None}, _chunks(buffers)


def _chunks(buffers: dict[int, Any]) -> Iterator[dict[str, Any]]:
    """The oldest frames first, of each rank in turn."""
    if not buffers:
        return
    columns, counts, _ = zip(*buffers.values(), strict=True)
    rows = max(1, CHUNK_BYTES // sum(column[0].nbytes for column in columns[0].values()))
    for start in range(0, max(counts), rows):
        for rank, (frames, count, cursor) in buffers.items():
            if start < count:
                places = (torch.arange(start, min(count, start + rows)) + cursor) % count
                yield {"rank": rank, "frames": {name: x[places] for name, x in frames.items()}}
