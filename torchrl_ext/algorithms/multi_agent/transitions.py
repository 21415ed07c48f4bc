"""From a batch of an env's steps to the transitions of a group's agents.

A *transition* leads from one of an agent's actions to its next, or to the end of its episode. It
has all that the agent has earned on the way, which the env reports at its end.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext.algorithms.minibatches import Data
from torchrl_ext.algorithms.multi_agent.team import GroupPolicy
from torchrl_ext.envs.multi_agent.roster import IS_ACTING, IS_DONE, IS_FIRST, IS_TERMINATED
from torchrl_ext.envs.spaces import as_key

DONE = ("next", "done")


class Transitions:
    """One whose end lies beyond its batch waits for the next, so none is lost or cut short.

    Args:
        policy: Has acted in the batches.
        keys: Of the observations that are learnt from.
    """

    def __init__(self, policy: GroupPolicy, keys: Iterable[Any]) -> None:
        self._policy, self._keys = policy, list(map(as_key, keys))
        self._waiting: Data = {}  # The start of each row's last transition,
        self._is_waiting: Tensor | None = None  # and whether that has not ended.

    def __call__(self, batch: TensorDictBase) -> TensorDictBase:
        """[rows, steps] if each row has a transition at each step, or else a `stream`."""
        group, after = self._policy.group, batch.get("next")
        starts: Data = group.observe(batch, self._keys)
        starts |= {k: group.rows(batch, batch.get(n)) for k, n in self._policy.records.items()}
        if getattr(self._policy.policy, "hidden_states", None):
            starts["is_init"] = group.flag(batch, IS_FIRST)
        ends: Data = {("next", *key): x for key, x in group.observe(after, self._keys).items()}
        ends["next", "reward"] = group.rows(after, group.rewards(after))
        ends["next", "terminated"] = group.flag(after, IS_TERMINATED)
        ends[DONE] = done = group.flag(after, IS_DONE)
        begins = closes = torch.ones_like(done)
        if group.has_flags:
            begins, closes = group.flag(batch, IS_ACTING), done | group.flag(after, IS_ACTING)
        if self._policy.own is not None:
            begins = begins & self._policy.own.unsqueeze(1)
        elif not group.has_flags or (self._is_waiting is None and bool((begins & closes).all())):
            return TensorDict(starts | ends, done.shape)
        return self._join(starts, ends, begins, closes)

    def _join(self, starts: Data, ends: Data, begins: Tensor, closes: Tensor) -> TensorDictBase:
        """Each start with the first end at or after it."""
        begins, closes, (rows, steps) = begins.cpu(), closes.cpu(), begins.shape
        places = torch.arange(steps).expand(rows, steps)
        end_of = places.where(closes, steps).flip(1).cummin(1).values.flip(1)
        if self._is_waiting is not None:
            starts = {key: torch.cat([self._waiting[key], x], 1) for key, x in starts.items()}
            begins = torch.cat([self._is_waiting, begins], 1)
            end_of = torch.cat([end_of[:, :1], end_of], 1)
        device, is_open = ends[DONE].device, begins & (end_of == steps)
        every, last = torch.arange(rows, device=device), is_open.long().argmax(1).to(device)
        self._waiting = {key: x[every, last].unsqueeze(1) for key, x in starts.items()}
        self._is_waiting = is_open.any(1, keepdim=True) if is_open.any() else None
        row, step = (begins & ~is_open).nonzero().unbind(1)
        is_last = row != torch.cat([row[1:], row.new_full((min(1, len(row)),), -1)])
        row, step, end, is_last = (x.to(device) for x in (row, step, end_of[row, step], is_last))
        data = {key: x[row, step] for key, x in starts.items()}
        data |= {key: x[row, end] for key, x in ends.items()}
        data[DONE] = data[DONE] | is_last
        return TensorDict(data, row.shape).unsqueeze(0)


def stream(transitions: TensorDictBase) -> TensorDictBase:
    """All rows end to end, as [1, transitions].

    Each row's last is marked as done, like one at a time limit. So nothing is summed from one agent
    into another, and the value of what follows is still counted.
    """
    return _cut_at_row_ends(transitions).reshape(1, -1)


def fitted(transitions: TensorDictBase, shape: tuple[int, int]) -> TensorDictBase:
    """As [rows, steps], for an update whose shapes are fixed.

    The stream is read round and round from a random place, so each transition is taken equally
    often, give or take one.
    """
    if transitions.shape == shape and len(transitions) > 1:
        return transitions
    whole, count = stream(transitions)[0], transitions.numel()
    places = (torch.randint(count, ()) + torch.arange(shape[0] * shape[1])) % count
    places = places.view(shape).to(whole.get(DONE).device)
    batch = _cut_at_row_ends(whole[places])
    if "is_init" in batch:
        batch.set("is_init", batch.get(DONE).roll(1, 1))
    return batch


def _cut_at_row_ends(transitions: TensorDictBase) -> TensorDictBase:
    done = transitions.get(DONE).clone()
    done[:, -1:] = True
    return transitions.copy().set(DONE, done)
