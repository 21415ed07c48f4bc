"""Moves the ranks' replay buffers to and from rank 0, one small chunk at a time."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from torchrl_ext.algorithms.replay.buffer import Buffer
from torchrl_ext.distributed.collectives import broadcast_bytes, gather_bytes
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.runs.checkpoints import decode, encode
from torchrl_ext.training import events


def save(buffers: dict[str, Buffer], ranks: Ranks) -> Iterator[events.Event]:
    """The ranks take turns, so that the chunks of all lie in the order of their age."""
    for name, replay in buffers.items():
        chunks = replay.chunks()
        frames = next(chunks, None)
        while ranks.sum(torch.tensor(frames is not None)):
            chunk = {"rank": ranks.rank, "buffer": name, "frames": frames}
            contents = gather_bytes(ranks, b"" if frames is None else encode(chunk))
            yield from map(events.Chunk, filter(None, contents))
            frames = next(chunks, None)


def load(
    buffers: dict[str, Buffer], ranks: Ranks, chunks: Iterator[bytes]
) -> Iterator[events.Event]:
    while content := broadcast_bytes(ranks, next(chunks, b"") if ranks.rank == 0 else b""):
        chunk = decode(content)
        buffers[chunk["buffer"]].load_chunk(chunk["rank"], chunk["frames"])
        yield events.Loaded()
