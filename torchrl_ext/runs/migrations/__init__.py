"""Turns the checkpoints of earlier releases into current ones, in memory, as they are read.

Only these modules and `config/migrations.py` know the earlier formats.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torchrl_ext.runs.migrations import format_1, format_2
from torchrl_ext.runs.migrations.weights import finish_policy

__all__ = ["finish_policy", "upgrade"]

State = dict[str, Any]


def upgrade(state: State, chunks: Iterator[State]) -> tuple[State, Iterator[State]]:
    """A checkpoint and the chunks of its replay buffers, in the current format.

    Its policies are whole only after `finish_policy`.
    """
    if state["format"] == 1:
        state, chunks = format_1.upgrade(state)
    if state["format"] == 2:
        state, chunks = format_2.upgrade(state, chunks)
    return state, chunks
