"""What users are told about the path that their code takes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Plan:
    """How a collector or a fused function runs at present. Get one from its `plan`.

    Attributes:
        path: "fused" (one graph), "split" (graphs around calls to the env in Python) or "stock"
            (TorchRL's own loop, or the function as it is written).
        reason: What keeps it from a faster path.
        compiled: Whether the graph runs as native code.
    """

    path: Literal["fused", "split", "stock"]
    reason: str
    compiled: bool = False
