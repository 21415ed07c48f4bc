"""How a step ends a run early: it puts an empty entry into its carry.

A replay goes on only from a structure of the carry that some trace has begun with. No trace begins
with this entry, so every kind of program stops there, and no simulator is stepped once too often.
"""

from __future__ import annotations

from tensordict import TensorDictBase

STOP = "_stop_here"


def mark_stop(carry: TensorDictBase) -> TensorDictBase:
    return carry.set(STOP, carry.empty())


def has_stop(carry: TensorDictBase) -> bool:
    return carry.get(STOP, None) is not None
