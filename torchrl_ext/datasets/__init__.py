"""Logged episodes on the disk: `.npz` files and Minari's datasets."""

from __future__ import annotations

from typing import NamedTuple

from torchrl_ext.datasets.log import Log, Writer
from torchrl_ext.datasets.minari import PREFIX, MinariLog, MinariWriter
from torchrl_ext.datasets.npz import NpzLog, NpzWriter
from torchrl_ext.errors import UsageError


class Format(NamedTuple):
    log: type[Log]
    writer: type[Writer]


def format_of(name: str) -> Format:
    if name.lower().startswith(PREFIX):
        return Format(MinariLog, MinariWriter)
    if name.lower().endswith(".npz"):
        return Format(NpzLog, NpzWriter)
    raise UsageError(f"Logged episodes are named FILE.npz or minari:DATASET_ID, not {name!r}.")
