"""One step of `EnvBase.rollout`, in a form that traces. Uses private names of `EnvBase`."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from tensordict import TensorDictBase
from torchrl.envs import EnvBase

from torchrl_ext import upstream
from torchrl_ext.collectors.stops import STOP, mark_stop

_any_ended = upstream.find("torchrl.envs.utils:_terminated_or_truncated")

Until = Literal["any", "all", "never"]

# Once some envs have ended, the carry has the mask of the others and the latest row under this key.
_PARTIAL = "_partial_rollout"


@dataclass(eq=False)
class RolloutStep:
    """Acts and steps the env.

    Attributes:
        policy: None draws actions from the spec.
        until: Whether the rollout stops when any env has ended, when all have, or never. In the
            last case envs are reset. In the second, each that has ended repeats its last row.
    """

    env: EnvBase
    policy: Callable[[TensorDictBase], TensorDictBase] | None
    until: Until

    @property
    def resets(self) -> bool:
        return self.until == "never"

    @property
    def masks(self) -> bool:
        return self.until == "all"

    def __call__(self, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        env = self.env
        if self.until == "never":
            return env.step_and_maybe_reset(self._act(carry))
        earlier = carry.pop(_PARTIAL, None) if self.masks else None
        stepped = env.step(self._act(carry))
        following = env._step_mdp(stepped)
        if env._post_step_mdp_hooks is not None:
            stepped, following = env._post_step_mdp_hooks(stepped, following)
        row, spec = stepped.copy(), env.output_spec["full_done_spec"]
        if self.until == "any":
            return row, mark_stop(following) if _any_ended(following, spec, None) else following

        running = None if earlier is None else earlier.get("running")
        if earlier is not None and running is not None and not running.all():
            row.pop("_step", None)
            row = torch.where(running.view(row.shape), row, earlier.get("row"))
        _any_ended(following, spec, "_neg_step")
        if (ended := following.pop("_neg_step", None)) is not None:
            running = ~ended if running is None else running & ~ended
        if running is None:
            return row, following
        if not running.any():
            return row, mark_stop(following)
        following.set("_step", running)
        following.set(_PARTIAL, following.empty().update({"running": running, "row": row}))
        return row, following

    def last(self, carry: TensorDictBase) -> TensorDictBase:
        """The last row of a rollout that never stops early. No reset follows it."""
        return self.env.step(self._act(carry))

    def resume(self, carry: TensorDictBase) -> TensorDictBase | None:
        return self.env.maybe_reset(carry.exclude(STOP).copy()) if self.resets else None

    def _act(self, carry: TensorDictBase) -> TensorDictBase:
        return carry.update((self.env.rand_action if self.policy is None else self.policy)(carry))
