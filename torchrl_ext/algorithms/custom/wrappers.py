"""The functions that are fused around the user's.

`fuse` takes this module for the user's own code, so that it can split a call down through it.
"""

from __future__ import annotations

from typing import Any

from torchrl_ext.algorithms.custom.metrics import Row, as_row


def learn(source: Any, held: Any, name: str) -> Row:
    frames = source.next()
    logged = held.function(*held.args, frames, **held.keywords)
    source.finish(frames)
    return as_row(logged, name)


def update(algorithm: Any, batch: Any, name: str) -> Row:
    return as_row(algorithm.update(batch), name)
