"""What users are told about the path that their code takes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Plan:
    """How a collector or a fused function runs at present. Get one from its `plan`.

    Attributes:
        path: "fused" (one graph), "split" (graphs around an env or some lines that Python runs)
            or "stock" (TorchRL's own loop, or the function as it is written).
        reason: What keeps it from a faster path.
        compiled: Whether the graph runs as native code.
        obstacles: What Python still runs of a fused function, each with its line.

    Examples:
        >>> from torchrl_ext import SyncDataCollector, make_env
        >>> plan = SyncDataCollector(make_env("gym:CartPole-v1", 4), frames_per_batch=64).plan
        >>> plan.path, plan.reason
        ('split', '... calls a simulator')
    """

    path: Literal["fused", "split", "stock"]
    reason: str
    compiled: bool = False
    obstacles: tuple[str, ...] = ()
    # The part of the reason that says why an accelerator's work is not one compiled graph.
    notes: tuple[str, ...] = field(default=(), repr=False, compare=False)
    # The clauses that the reason joins. Empty if the reason is to be shown as a whole.
    parts: tuple[str, ...] = field(default=(), repr=False, compare=False)
    # The clause that says that the env calls a simulator, which no edit of the env removes.
    simulator: str | None = field(default=None, repr=False, compare=False)
    # Whether the last clause says that tracing is off, which `fuse=True` would change.
    switched_off: bool = field(default=False, repr=False, compare=False)
