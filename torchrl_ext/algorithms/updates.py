"""Repeats an algorithm's update through fusion, with gradients averaged over the ranks."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Iterable
from functools import partial

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext import upstream
from torchrl_ext.devices import CPU
from torchrl_ext.devices.compare import agree
from torchrl_ext.distributed.collectives import adopt_rank_zero, bind_sum
from torchrl_ext.distributed.ranks import Ranks
from torchrl_ext.fusion import (
    TRACES_BEFORE_TRUST,
    FusedLoop,
    HostCallback,
    Key,
    OutputBuffer,
    Shortcut,
    UnguardedCall,
)

COMPILE_UPDATES = 1000  # With fuse="auto", a run of fewer updates is not worth compiling.


class Updates:
    """Runs `update() -> metrics` many times. The update keeps all its state in tensors.

    Args:
        update: One step of the optimiser. It averages gradients by calling `average`.
        state: What it reads and writes, by name.
        ranks: The ranks to average over.
        fuse: Whether to trace and compile it, or "auto". "exact" traces it, and compiles nothing.
        total: How many updates the whole run has.
    """

    def __init__(
        self,
        update: Callable[[], Tensor],
        state: dict[str, object],
        ranks: Ranks,
        fuse: bool | str,
        total: int,
    ) -> None:
        self._update, self._ranks, self._warm = update, ranks, False
        exact, ahead = fuse == "exact", total if fuse == "auto" else math.inf
        fuse = fuse and ahead >= COMPILE_UPDATES
        self._told: set[str] = set()
        self._sum, self._world_size = _Sum(ranks), ranks.world_size
        self._loop = FusedLoop(
            "update", self._step, state, lambda value: value is ranks or value is self
        )
        builder = self._loop.builder
        builder.compile, builder.exact, builder.steps_ahead = not exact, exact, ahead
        self._loop.refusal = upstream.obstacle() if fuse else "fusion is off"
        if fuse and not self.fused:
            self._warn()

    @property
    def fused(self) -> bool:
        return self._loop.refusal is None

    def average(self, flat: Tensor) -> Tensor:
        if self._world_size == 1:
            return flat
        return self._loop.call(self._sum, TensorDict({"flat": flat})).get("flat") / self._world_size

    def run(self, count: int) -> Tensor:
        """The metrics of each of `count` updates, stacked."""
        output, done = OutputBuffer(count), 0
        with torch.no_grad():
            if self.fused:
                _, done = self._loop.run(TensorDict(), output)
                if not self.fused:
                    self._warn()
                for note in self._loop.builder.notes.keys() - self._told:
                    self._told.add(note)
                    warnings.warn(f"torchrl_ext: in the update, {note}.", stacklevel=2)
            for index in range(done, count):
                output.write(index, self._step(TensorDict())[0])
        return output.columns[0]

    @torch.no_grad()
    def warm_up(self, written: Iterable[Tensor], before_each: Callable[[], object]) -> None:
        """The first time, trace and compile on updates that are then undone.

        A traced update rounds differently from a compiled one. This way every update that counts
        is compiled, wherever a run was resumed. The first trace is also compared with a plain
        update, as a gradient that tracing loses would otherwise pass for zero.

        Args:
            written: The weights and the optimisers' state.
            before_each: Makes the data ready for one update.
        """
        if self._warm or not self.fused:
            return
        self._warm, tensors = True, list(written)
        start = [tensor.clone() for tensor in tensors]
        devices = (CPU, self._ranks.device)
        generators = {g: g.get_state() for g in (each.default_generator() for each in devices)}

        def attempt(*updates: Callable[[], object]) -> list[Tensor]:
            for update in updates:
                before_each()
                update()
            results = [tensor.clone() for tensor in tensors]
            for tensor, value in zip(tensors, start, strict=True):
                tensor.copy_(value)
            for generator, state in generators.items():
                generator.set_state(state)
            return results

        once = partial(self.run, 1)
        plain, traced = attempt(self._update), attempt(once)
        if self.fused and not all(map(_same_change, start, traced, plain)):
            self._loop.refusal = "tracing changes its gradients"
            self._warn()
        attempt(*[once] * (TRACES_BEFORE_TRUST + 1))

    def synchronize(self, written: Iterable[Tensor]) -> None:
        """Make the ranks' weights and optimisers bit-equal again, after an iteration's updates.

        All ranks step on the same gradient, but need not round alike: an NPU's norm adds in no
        fixed order, and nodes may have different CPUs. Left alone, those last bits would drift.
        """
        adopt_rank_zero(self._ranks, [tensor for tensor in written if tensor.is_floating_point()])

    def _warn(self) -> None:
        warnings.warn(f"torchrl_ext: the update runs unfused: {self._loop.refusal}.", stacklevel=3)

    def _step(self, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        return TensorDict({"metrics": self._update()}), carry


def _same_change(start: Tensor, actual: Tensor, expected: Tensor) -> bool:
    """Small gradients hide within any tolerance, so it also counts the values that never moved."""
    unmoved = ((actual == start) & (expected != start)).sum()
    return agree(actual, expected, 1e-2) and int(unmoved) <= start.numel() // 1000


class _Sum(HostCallback):
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def __str__(self) -> str:
        return "the all-reduce"

    def __call__(self, data: TensorDictBase) -> TensorDictBase:
        total = torch.empty_like(flat := data.get("flat"))
        bind_sum(self._ranks, flat, total)()
        return TensorDict({"flat": total})

    def fake(self, data: TensorDictBase) -> TensorDictBase:
        return data

    def shortcut(self, inputs: dict[Key, Tensor], outputs: dict[Key, Tensor]) -> Shortcut:
        return UnguardedCall(bind_sum(self._ranks, inputs["flat",], outputs["flat",]))
