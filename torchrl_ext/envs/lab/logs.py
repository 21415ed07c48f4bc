"""The terms in `extras["log"]` of an Isaac Lab or mjlab env, kept without waiting for its GPU."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

PREFIX = "log."


class LogTerms:
    """Turns each term into one number on the env's device, and keeps it in two ways.

    A batch has fixed keys, so only the terms that are known from the start get `columns`, which
    hold the number for the envs whose episodes have just ended. Running totals take any term.

    Args:
        shapes: The shape of each info entry in the specs. A "log.NAME" without one gets columns.
        num_envs: The batch size.
        device: Where the simulator runs.

    Attributes:
        columns: Under ("info", name) and ("has_info", name), what the last step logged.
        totalled: Whether to keep totals. Without them, a term that has no column gives a warning.
    """

    def __init__(
        self, shapes: Mapping[str, Sequence[int]], num_envs: int, device: torch.device
    ) -> None:
        known = [name for name in shapes if name.startswith(PREFIX)]
        names = [name for name in known if not shapes[name]]
        self.totalled = False
        self._device = device
        self._names = dict.fromkeys([*names, *known])  # Those with columns stay at the front.
        self._values = torch.zeros(len(names), num_envs, 1, device=device)
        self._given = torch.zeros_like(self._values, dtype=torch.bool)
        self.columns: dict[tuple[str, ...], Tensor] = {
            (group, name): rows[i]
            for group, rows in (("info", self._values), ("has_info", self._given))
            for i, name in enumerate(names)
        }
        self._totals = torch.zeros(len(known), 2, device=device)
        self._nan, self._zero, self._one = map(self._number, (torch.nan, 0, 1))
        self._last_log: object = None
        self._last_terms: dict[str, Any] = {}

    def begin_step(self) -> None:
        self._values.zero_()
        self._given.zero_()

    def add(self, extras: Mapping[str, Any], ended: Tensor) -> None:
        """Take the log of a call in which the episodes of the mask `ended`."""
        written = self.note(extras)
        terms = self._last_terms
        if not terms:
            return
        self._admit([name for name in terms if name not in self._names])
        values = torch.stack(
            [self._number(terms[name]) if name in terms else self._nan for name in self._names]
        )
        finite = values.isfinite()  # The mean over no episodes is NaN, and says nothing.
        values, stored = values.masked_fill(~finite, 0), len(self._values)
        given = finite[:stored, None, None] & ended[:, None]
        self._values.copy_(torch.where(given, values[:stored, None, None], self._values))
        self._given |= given
        if self.totalled:
            # Most terms are means over the episodes that ended, and so count once for each.
            least = torch.stack([self._one if n in written else self._zero for n in self._names])
            weights = finite * torch.maximum(ended.sum(dtype=least.dtype), least)
            self._totals += torch.stack([values * weights, weights], 1)

    def note(self, extras: Mapping[str, Any]) -> set[str]:
        """Say which terms the call wrote. Isaac Lab leaves the old ones lying until a reset."""
        log, terms = extras.get("log"), terms_of(extras)
        earlier = self._last_terms if log is self._last_log else {}
        self._last_log, self._last_terms = log, terms
        return {name for name, value in terms.items() if value is not earlier.get(name)}

    def take_totals(self) -> dict[str, Tensor]:
        """The weighted sum and the weight of each term since the last call."""
        totals, self._totals = self._totals, torch.zeros_like(self._totals)
        return dict(zip(self._names, totals, strict=True))

    def _admit(self, late: list[str]) -> None:
        if not late:
            return
        self._names |= dict.fromkeys(late)
        self._totals = torch.cat([self._totals, self._totals.new_zeros(len(late), 2)])
        if not self.totalled:
            warnings.warn(
                "torchrl_ext: the env has begun to log terms that its specs have no place for. "
                f"To store them, make it with info_keys={late}.",
                stacklevel=2,
            )

    def _number(self, value: Any) -> Tensor:
        """A term's mean. One from the host is filled in, as an upload would wait for the GPU."""
        if isinstance(value, Tensor):
            value = value.detach().float()
            value = value.mean() if value.ndim else value
            if value.device == self._device or not value.is_cpu:
                return value.to(self._device)
        elif not isinstance(value, int | float):
            value = np.mean(value) if np.size(value) else torch.nan
        number = float(value) if abs(value) <= torch.finfo(torch.float32).max else torch.nan
        return torch.full((), number, dtype=torch.float32, device=self._device)


def terms_of(extras: Mapping[str, Any]) -> dict[str, Any]:
    """The numbers and arrays of numbers in the log, by their dotted names."""
    return dict(_numeric(extras.get("log") or {}, PREFIX))


def _numeric(log: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in log.items():
        if isinstance(value, Mapping):
            yield from _numeric(value, f"{prefix}{name}.")
        elif isinstance(value, Tensor | int | float) or _is_host_array(value):
            yield f"{prefix}{name}", value


def _is_host_array(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(isinstance(item, int | float | np.number) for item in value)
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf"
