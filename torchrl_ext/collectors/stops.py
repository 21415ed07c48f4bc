"""How a step ends a run early: it puts an empty entry into its carry.

A replay goes on only from a structure of the carry that some trace has begun with. No trace begins
with this entry, so every kind of program stops there, and no simulator is stepped once too often.
"""

from __future__ import annotations

from dataclasses import replace

from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_ext.envs.unwrapping import overrides
from torchrl_ext.fusion import TreeSpec

STOP = "_stop_here"


def mark_stop(carry: TensorDictBase) -> TensorDictBase:
    return carry.set(STOP, carry.empty())


def with_or_without_stop(spec: TreeSpec) -> TreeSpec:
    """The structure of a carry with a stop if it has none, and else without it."""
    entries = dict(spec.entries)
    if entries.pop(STOP, None) is None:
        entries[STOP] = TreeSpec(spec.batch_size, spec.device, spec.names, ())
    return replace(spec, entries=tuple(sorted(entries.items())))


def has_stop(carry: TensorDictBase) -> bool:
    return carry.get(STOP, None) is not None


def resets_as_usual(env: EnvBase) -> bool:
    """Whether the last thing that a step does is EnvBase's own `maybe_reset`."""
    names = ("step_and_maybe_reset", "_step_and_maybe_reset", "maybe_reset", "any_done")
    is_compiled = vars(env).get("_compiled_step_and_maybe_reset") is not None
    return not (is_compiled or overrides(env, EnvBase, *names))
