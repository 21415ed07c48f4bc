"""From logged actions to the samples of a head."""

from __future__ import annotations

import copy

import torch
from torch import Tensor

from torchrl_ext.modules.actions import Actions
from torchrl_ext.modules.heads import Head
from torchrl_ext.modules.heads.continuous import GaussianHead, TanhHead
from torchrl_ext.modules.heads.discrete import CategoricalHead

ROUNDING = 1e-3  # Of a bound. An action that is no further beyond it does not count as clipped.


class LoggedActions:
    """It works on the host, wherever the head lies."""

    def __init__(self, head: Head) -> None:
        self._head = copy.deepcopy(head).cpu()
        parts = list(self._head.modules())
        self._box = next((x for x in parts if isinstance(x, GaussianHead | TanhHead)), None)
        self._discrete = next((x for x in parts if isinstance(x, CategoricalHead)), None)

    def samples(self, actions: Actions) -> Tensor:
        """Continuous actions are clipped to the bounds first, as the policy's own are."""
        if (box := self._box) is not None:
            actions = actions | box.parts(box.parts.inverse(actions).clamp(box.low, box.high))
        return self._head.sample_of(actions)

    def count_clipped(self, actions: Actions) -> int:
        if (box := self._box) is None:
            return 0
        values = box.parts.inverse(actions).float()
        is_within = torch.isclose(values, values.clamp(box.low, box.high), ROUNDING, 1e-6)
        return int((~is_within).any(1).sum())

    def ruled_out(self, actions: Actions, allowed: Tensor) -> Tensor:
        """The steps whose mask forbids their action. One that allows nothing allows all."""
        assert self._discrete is not None
        chosen = self._discrete.parts.inverse(actions).long().split(1, 1)
        masks = allowed.split(list(self._discrete.counts), 1)
        pairs = zip(masks, chosen, strict=True)
        return torch.stack([x.any(1) & ~x.gather(1, i)[:, 0] for x, i in pairs]).any(0)
