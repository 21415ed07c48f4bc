"""Where the atoms of distributional critics lie: fitted to their targets, or given and watched."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from torchrl_ext.algorithms.off_policy.distributional import Support, extremes
from torchrl_ext.algorithms.off_policy.output_layers import move_atoms_
from torchrl_ext.algorithms.replay.n_step import STEPS
from torchrl_ext.config.off_policy import TwinCriticConfig
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.errors import UsageError

Ends = tuple[float, float]

# Room beyond the targets, as a share of their span. With less than the first, the range widens.
LEAST_ROOM, ROOM = 0.1, 0.3
WINDOW_UPDATES = 100  # The range narrows if the targets of so many updates need under half of it.
LEAST_WIDTH = 1e-6  # While all rewards are 0.
LONGEST_HORIZON = 1000  # In steps, where the discount sets no shorter one.
ROUNDING = 1e-3  # Of the width.
TOLERATED_MISS = 0.05  # Of the width of a given range.


class ValueRange:
    """Decides alike on all ranks, between iterations. Nothing of it is in the fused update.

    Attributes:
        ends: The lowest and the highest atom, once they are known.
    """

    def __init__(self, support: Support, config: TwinCriticConfig, ranks: Ranks) -> None:
        self._support, self._config, self._ranks = support, config, ranks
        self.ends: Ends | None = None

    def prepare(self, frames: dict[str, Tensor]) -> None:
        """Before an iteration's updates, with all frames of this rank's buffer."""
        raise NotImplementedError

    def review(self, updates: int) -> None:
        """After them."""
        raise NotImplementedError

    def start_from(self, state: dict[str, Any] | None) -> None:
        """Go on with the critics of another run. Earlier releases saved no such state."""
        raise NotImplementedError

    def metrics(self) -> dict[str, float | None]:
        return {}

    def state_dict(self) -> dict[str, Any]:
        return {"ends": self.ends}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        pass

    def _place(self, ends: Ends) -> None:
        self.ends = ends
        self._support.place(*ends)

    def _discount(self, frames: dict[str, Tensor]) -> Tensor:
        return self._support.discount(frames["terminated"], frames.get(STEPS))

    def _means(self, frames: dict[str, Tensor]) -> tuple[float, float]:
        """The mean reward, and the value that a critic which saw no state would converge to."""
        reward, discount = frames["reward"], self._discount(frames)
        sums = torch.stack([reward.sum(), (1 - discount).sum(), reward.new_tensor(len(reward))])
        rewards, fading, count = self._ranks.sum(sums).tolist()
        return rewards / count, rewards / max(fading, count / LONGEST_HORIZON)

    def _pooled(self, own: Tensor) -> Tensor:
        """The `extremes` of all ranks, on the host."""
        table = own.new_zeros(self._ranks.world_size, *own.shape)
        table[self._ranks.rank] = own
        return self._ranks.sum(table).amax(0)

    def _take_extremes(self) -> Tensor:
        """Those of the updates since the last call."""
        found = self._pooled(self._support.extremes)
        self._support.extremes.fill_(-math.inf)
        return found


class GivenRange(ValueRange):
    """`algo.value_range`. It stays as it is, and one warning says if targets lie outside it."""

    ends: Ends

    def __init__(self, support: Support, config: TwinCriticConfig, ranks: Ranks) -> None:
        super().__init__(support, config, ranks)
        assert config.value_range is not None
        low, high = config.value_range
        self._place((low, high))
        self._prepared = self._warned = False

    def prepare(self, frames: dict[str, Tensor]) -> None:
        """However long episodes are, the mean return lies between the two means."""
        if not self._prepared:
            self._prepared, means = True, self._means(frames)
            if min(means) > self.ends[1] or max(means) < self.ends[0]:
                self._warn(f"the mean return is about {means[1]:.3g}")

    def review(self, updates: int) -> None:
        """What a target loses at an end, it loses again at each step of the horizon."""
        (low, high), config = self.ends, self._config
        below, highest = self._take_extremes()[0].tolist()
        fading = max(1 - config.gamma**config.n_step, 1 / LONGEST_HORIZON)
        slack = TOLERATED_MISS * (high - low) * fading
        if highest > high + slack:
            self._warn(f"a target is {highest:.4g}")
        if -below < low - slack:
            self._warn(f"a target is {-below:.4g}")

    def start_from(self, state: dict[str, Any] | None) -> None:
        if state and state["ends"] not in (None, self.ends):
            raise UsageError(
                f"The critics of init_from have learnt returns in {list(state['ends'])}, and mean "
                f"something else with algo.value_range={list(self.ends)}. Set it to null: the "
                "range then starts as theirs, and follows the returns."
            )

    def _warn(self, finding: str) -> None:
        if not self._warned and self._ranks.rank == 0:
            warnings.warn(
                f"torchrl_ext: algo.value_range={list(self.ends)} misses the returns: {finding}. "
                "The critics cannot tell apart what lies beyond an end. Widen the range, or set it "
                "to null to have it fitted.",
                stacklevel=2,
            )
        self._warned = True


class FittedRange(ValueRange):
    """Covers 0, each reward that was ever drawn, and the recent targets with some room.

    Args:
        layers: The `output_layers` of the critics and of their targets.
    """

    def __init__(
        self,
        support: Support,
        config: TwinCriticConfig,
        ranks: Ranks,
        layers: list[tuple[Tensor, Tensor]],
    ) -> None:
        super().__init__(support, config, ranks)
        self._layers, self._updates = layers, 0
        self._seen = torch.zeros(3, 2, dtype=torch.float64, device="cpu")  # As `extremes`.

    def prepare(self, frames: dict[str, Tensor]) -> None:
        if self.ends is None:
            reward, value = frames["reward"], self._means(frames)[1]
            found = extremes(reward, self._discount(frames), 0.0, value)
            self._seen = self._pooled(found).clamp_min(0)
            self._place(self._needed(ROOM))

    def review(self, updates: int) -> None:
        assert self.ends is not None
        self._seen = self._seen.maximum(self._take_extremes())
        self._updates += updates
        (low, high), least, wanted = self.ends, self._needed(LEAST_ROOM), self._needed(ROOM)
        if max(low - least[0], least[1] - high) > ROUNDING * (high - low):
            self._move((min(low, wanted[0]), max(high, wanted[1])))
        elif self._updates >= WINDOW_UPDATES and wanted[1] - wanted[0] < (high - low) / 2:
            self._move(wanted)
        if self._updates >= WINDOW_UPDATES:
            self._updates, self._seen[:2] = 0, 0

    def start_from(self, state: dict[str, Any] | None) -> None:
        if state is None:
            raise UsageError(
                "init_from does not say where the atoms of its critics lie. Give the "
                "algo.value_range of its config.yaml."
            )
        if state["ends"] is not None:
            self._place(state["ends"])

    def metrics(self) -> dict[str, float | None]:
        low, high = self.ends or (None, None)
        return {"lowest_atom": low, "highest_atom": high}

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"seen": self._seen, "updates": self._updates}

    def load_state_dict(self, state: dict[str, Any] | None) -> None:
        assert state is not None
        self.start_from(state)
        self._seen, self._updates = state["seen"].clone(), state["updates"]

    def _needed(self, room: float) -> Ends:
        """No room is left where no return can lie, so critics that overrate cannot run away."""
        targets, limits, rewards = self._seen
        reached = targets.maximum(rewards)
        below, high = reached.maximum(limits.minimum(reached + room * reached.sum())).tolist()
        return 0.0 - below, max(high, LEAST_WIDTH - below)

    def _move(self, ends: Ends) -> None:
        before = self._support.atoms.clone()
        self._place(ends)
        for weight, bias in self._layers:
            move_atoms_(weight, bias, before, self._support.atoms)
