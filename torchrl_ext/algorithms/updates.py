"""Repeats an algorithm's update through fusion, with gradients averaged over the ranks."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable

import torch
from tensordict import TensorDict, TensorDictBase
from torch import Tensor

from torchrl_ext import upstream
from torchrl_ext.devices import CPU
from torchrl_ext.distributed.collectives import bind_sum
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
        fuse: Whether to trace and compile it, or "auto".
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
        self._update, self._device, self._warm = update, ranks.device, False
        fuse = total >= COMPILE_UPDATES if fuse == "auto" else fuse
        self._told: set[str] = set()
        self._sum, self._world_size = _Sum(ranks), ranks.world_size
        self._loop = FusedLoop(
            "update", self._step, state, lambda value: value is ranks or value is self
        )
        self._loop.builder.compile = True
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

    def warm_up(self, written: Iterable[Tensor], before_each: Callable[[], object]) -> None:
        """The first time, trace and compile on updates that are then undone.

        A traced update rounds differently from a compiled one. This way every update that counts
        is compiled, wherever a run was resumed.
        """
        if self._warm or not self.fused:
            return
        self._warm, saved = True, [(tensor, tensor.clone()) for tensor in written]
        generators = {
            g: g.get_state() for g in (CPU.default_generator(), self._device.default_generator())
        }
        for _ in range(TRACES_BEFORE_TRUST + 2):
            before_each()
            self.run(1)
        for tensor, value in saved:
            tensor.copy_(value)
        for generator, state in generators.items():
            generator.set_state(state)

    def _warn(self) -> None:
        warnings.warn(f"torchrl_ext: the update runs unfused: {self._loop.refusal}.", stacklevel=3)

    def _step(self, carry: TensorDictBase) -> tuple[TensorDictBase, TensorDictBase]:
        return TensorDict({"metrics": self._update()}), carry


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
