"""The means of the env's `info` entries over an iteration and over all ranks."""

from __future__ import annotations

import json

import torch
from tensordict import TensorDictBase
from torch import Tensor
from torchrl.envs import EnvBase

from torchrl_ext.devices.host_copies import Download
from torchrl_ext.distributed.collectives import broadcast_bytes, gather_bytes
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.envs.adapter import Adapter
from torchrl_ext.envs.unwrapping import innermost


class InfoMeans:
    """Pools entries by name, because an env may begin to log one at any time, and on one rank."""

    def __init__(self, env: EnvBase, ranks: Ranks) -> None:
        self._env = innermost(env)
        self._ranks = ranks
        self._names: list[str] = []  # The same on every rank, so that their sums line up.

    def measure(self, batch: TensorDictBase) -> None:
        """Sum up this rank's entries, and start them on their way to the host for `pool`."""
        logged = self._env.take_log_totals() if isinstance(self._env, Adapter) else {}
        totals = {**_batch_totals(batch, logged), **logged}
        stacked = torch.stack(list(totals.values())) if totals else torch.zeros(0, 2)
        self._measured = list(totals), Download(stacked, self._ranks.device)

    def pool(self, others: Tensor) -> tuple[dict[str, float | None], list[float]]:
        """Every rank calls it once an iteration. It takes one collective, unless a name is new.

        Args:
            others: Numbers on the host, which are summed in the same collective.

        Returns:
            The mean of each entry, or None if no step gave it; and the sums of `others`.
        """
        names, download = self._measured
        totals = dict(zip(names, download.result(), strict=True))
        while True:
            new = totals.keys() - self._names
            own = [totals.get(name, torch.zeros(2)) for name in self._names]
            sums = self._ranks.sum(torch.cat([torch.tensor([len(new)]), others, *own])).tolist()
            if not sums[0]:
                break
            self._names += self._of_any_rank(new)
        rest = sums[1 + len(others) :]
        pairs = zip(self._names, rest[::2], rest[1::2], strict=True)
        means = {name: total / count if count else None for name, total, count in pairs}
        return means, sums[1 : 1 + len(others)]

    def _of_any_rank(self, names: set[str]) -> list[str]:
        parts = gather_bytes(self._ranks, json.dumps(list(names)).encode())
        union = sorted({name for part in parts for name in json.loads(part)})
        return json.loads(broadcast_bytes(self._ranks, json.dumps(union).encode()))


def _batch_totals(batch: TensorDictBase, known: dict[str, Tensor]) -> dict[str, Tensor]:
    """For each other entry under "info": the sum and the count of the finite numbers given."""
    info, totals = batch.get(("next", "info"), None), {}
    if not isinstance(info, TensorDictBase):
        return {}
    for name in set(info.keys()) - set(known):
        value = info.get(name)
        if torch.is_tensor(value):
            value = value.float().reshape(*batch.shape, -1)
            given = value.isfinite()
            if (present := batch.get(("next", "has_info", name), None)) is not None:
                given &= present.reshape(*batch.shape, -1)
            totals[name] = torch.stack([value.where(given, 0).sum(), given.float().sum()])
    return totals
